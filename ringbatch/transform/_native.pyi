from typing import Any

from numpy.typing import NDArray

def kernels() -> list[str]: ...
def convert(
    plan: bytes, components: tuple[NDArray[Any], ...], out: NDArray[Any], kernel: int, streaming: bool, /
) -> None: ...
