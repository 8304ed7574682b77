"""Tells a daemon which of its workers' batches a program has had, so that the rest come again in its next run."""

import contextlib
import uuid
from collections.abc import Callable
from typing import Any, TypeAlias

from ringbatch.errors import Error
from ringbatch.protocol.channel import Disconnected
from ringbatch.protocol.dialer import Dialer
from ringbatch.protocol.messages import Load

# The life of a batch's stream, and its lease.
Receipt: TypeAlias = tuple[str, int]

# In a worker: those of the batches that have yet to be collated.
taken: list[Receipt] = []


class WithReceipts:
    """A `collate_fn` whose items say which batches went into them."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, batches: Any) -> tuple[Any, list[Receipt]]:
        receipts, taken[:] = taken.copy(), []
        return self._collate(batches), receipts


class Signer:
    """Its connection closes when the program ends or drops its dataset."""

    def __init__(self, name: str, stream: str, has_no_group: bool) -> None:
        self._dialer, self._hello = Dialer(name), Load(stream, uuid.uuid4().hex, has_no_group)
        self.program = self._hello.program
        self._life: str | None = None

    def sign(self, receipts: list[Receipt]) -> None:
        for _ in range(2):  # Its daemon may have been restarted.
            try:
                return self._send(receipts)
            except Disconnected:
                self._life = None
                self._dialer.hang_up()

    def _send(self, receipts: list[Receipt]) -> None:
        if self._life is None or not self._dialer.channel:
            with contextlib.suppress(Error):  # The workers meet it too.
                self._life = (self._dialer.greet(self._hello, 0.0) or {}).get("life")
        if self._life and (channel := self._dialer.channel):
            channel.read()
            for life, lease in receipts:
                if life == self._life:
                    channel.send(lease)
