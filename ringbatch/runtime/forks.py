"""Cuts a forked child off from what it inherited: it must neither use nor keep alive its parent's connections."""

import os
import weakref
from typing import Protocol


class Inheritable(Protocol):
    def disown(self) -> None: ...


_inheritable: weakref.WeakSet[Inheritable] = weakref.WeakSet()


def disown_in_children(thing: Inheritable) -> None:
    _inheritable.add(thing)


def _disown_all() -> None:
    for thing in list(_inheritable):
        thing.disown()
    _inheritable.clear()


os.register_at_fork(after_in_child=_disown_all)
