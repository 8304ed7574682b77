"""The C kernel, where it was built. No torch."""

from ringbatch.frames.arrays import Array
from ringbatch.runtime import compiled
from ringbatch.transform.image import Image
from ringbatch.transform.plan import Plan

# The instructions that this CPU can run it with, the fastest first. Empty if there was no compiler.
KERNELS: list[str] = compiled.transform.kernels() if compiled.transform else []

# A slot was last touched a lap ago, so a plain store would first read it from memory. Smaller frames make rings that
# fit in the cache, where their consumers then find them.
_STREAMING_BYTES = 128 << 10


def convert(image: Image, out: Array, plan: Plan, kernel: int = 0) -> None:
    """The planes and `out` are NumPy arrays. `kernel` is a place in `KERNELS`."""
    streams = out.nbytes >= _STREAMING_BYTES
    compiled.transform.convert(plan.packed, tuple(image.components), plan.along_image(out), kernel, streams)
