"""A finalizer that runs no Python. Ctrl-C could cut such code short, and would then be swallowed."""

from collections.abc import Callable


class OnDrop:
    """`call` is its `__del__` itself. `kept` lives until that has run."""

    __slots__ = "__del__", "_kept"

    def __init__(self, call: Callable[[], object], kept: object = None) -> None:
        self.__del__, self._kept = call, kept
