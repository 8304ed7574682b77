"""`Producer.loan`: the next frame's own memory, for its sensor to fill."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ringbatch.frames.arrays import dtype_name
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Chunk, Label
from ringbatch.producer.loan_request import Request
from ringbatch.producer.send_loop import SendLoop
from ringbatch.ring.memory.host import LentPages

# Copying a smaller array costs less than lending its pages.
_LENT_BYTES = 128 << 10


class _Exit:
    """`with` keeps the bound `__exit__` for just as long as its block runs. So that tells whether the block does,
    even if an interrupt came before `__exit__` could begin."""

    def __get__(self, loan: "Loan | None", owner: "type[Loan]") -> Callable[..., None]:
        if loan is None:
            return owner.finish
        bound = loan.finish
        loan.block = weakref.ref(bound)
        return bound


class Loan:
    def __init__(self, loop: SendLoop, request: Request, label: Label, timeout: float | None) -> None:
        self._loop, self._request, self._label, self._timeout = loop, request, label, timeout
        self._pages: list[LentPages] = []
        self._lent: dict[str, Any] = {}
        self.thread = 0
        self.block: Callable[[], object] = lambda: True

    def __enter__(self) -> Any:
        self.thread = threading.get_ident()
        self._loop.run(self._timeout, self._lend)
        return self._lent.get("", self._lent)

    def finish(self, failure: object = None, *_: object) -> None:
        try:
            self.take_back()
            if failure is None:
                self._loop.run(self._timeout, self._send, loan=self)
        finally:
            self.block = lambda: None
        if failure is not None and not self._loop.closed:
            self._loop.run(None, lambda *_: None)  # Any turn of the loop notices that the loan is over.

    __exit__ = _Exit()

    def in_use(self) -> bool:
        return self.block() is not None

    def take_back(self) -> None:
        for array in self._lent.values():
            array.flags.writeable = False
        for pages in self._pages:
            pages.take_back()

    def _lend(self, until: float, timeout: float | None) -> None:
        loop, link, late = self._loop, self._loop.link, False
        loop.wait(lambda: link.check, until, timeout)
        assert link.check
        forms = self._request.forms(link.check, self._label)
        while not link.room() and not late:
            late = loop.wait_for_room(until, timeout)
            forms = self._request.forms(link.check, self._label)  # A reload may have changed the check.
        if link.blocking and not link.room():
            raise loop.timeout(timeout)
        loop.loan = self
        # With no room the sensor's loop goes on, with a frame that will most likely be dropped.
        arrays = filled = [np.empty(shape, dtype) for shape, dtype in forms]
        if link.lane and link.room() and sum(array.nbytes for array in arrays) >= _LENT_BYTES:
            area = link.area_for(arrays)
            link.lending = bool(area.flag)
            arrays = link.lane.next_arrays(area, *zip(*forms, strict=True))
            for field, array in enumerate(arrays):
                offset = link.lane.offset(area, field)
                self._pages.append(LentPages(area.mirrors[field], area.fds[field], offset, max(1, array.nbytes)))
            filled = [np.ndarray(*form, pages.bytes) for form, pages in zip(forms, self._pages, strict=True)]
        fields = link.check.spec.fields
        self._chunk: Chunk = link.check.admit([Offer(dtype_name(array), array) for array in arrays], self._label)
        self._lent = {f.name: array if f.ragged else array[0, ...] for f, array in zip(fields, filled, strict=True)}

    def _send(self, until: float, timeout: float | None) -> None:
        loop, chunk = self._loop, self._chunk
        loop.loan = None
        if not loop.link.send(chunk, 0):
            chunk.arrays = [array.copy() for array in chunk.arrays]  # The link may break while it waits.
            loop.link.lending = False
            loop.link.leave_area()
            loop.send([chunk], until, timeout)
        loop.link.lending = False
