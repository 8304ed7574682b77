"""Takes replies to the producers that sent the frames. One that doesn't read them holds nobody up."""

import secrets
import weakref
from collections.abc import Callable

from ringbatch.ingest.seq_tracker import Session
from ringbatch.protocol.replies import WINDOW_BYTES, Answer

# Origins are random, so that a frame of an earlier daemon, session or stream leads nowhere.
_by_origin = weakref.WeakValueDictionary[int, "WayBack"]()


class WayBack:
    """The way back along one connection. `send` says whether that is still open."""

    def __init__(self, session: Session, send: Callable[[Answer], bool]) -> None:
        session.origin = self._origin = session.origin or 1 + secrets.randbits(62)
        self._send, self._sent, self._received = send, 0, 0
        _by_origin[self._origin] = self

    def note_received(self, cost: int) -> None:
        self._received = min(cost, self._sent)

    def close(self) -> None:
        if _by_origin.get(self._origin) is self:
            del _by_origin[self._origin]
        self._send = lambda answer: False  # Else it would keep its connection alive.

    def deliver(self, answer: Answer) -> bool:
        if self._sent - self._received + answer.cost > WINDOW_BYTES or not self._send(answer):
            return False
        self._sent += answer.cost
        return True


def deliver(answer: Answer) -> bool:
    """False if it is dropped."""
    way_back = _by_origin.get(answer.origin)
    return bool(way_back and way_back.deliver(answer))
