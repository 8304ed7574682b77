"""The free and claimed bytes of one mirrored block of memory."""

from itertools import chain

from ringbatch.ring.coverage import Coverage


class Space:
    """A circle of bytes with a write head. The `clear` bytes from `head` on are known to be free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.head = 0
        self.clear = size
        self._claims = Coverage()

    def claim(self, offset: int, nbytes: int, change: int) -> None:
        stop = offset + nbytes
        if stop > self.size:
            self._claims.add(0, stop - self.size, change)
            stop = self.size
        self._claims.add(offset, stop, change)

    def advance(self, nbytes: int) -> None:
        self.head = (self.head + nbytes) % self.size
        self.clear -= nbytes

    def seek(self, start: int, nbytes: int) -> bool:
        """Moves the head to the first free stretch of at least `nbytes`, going round once from `start`."""
        for low, high in chain(self._claims.gaps(start, self.size), self._claims.gaps(0, start)):
            if high == self.size:
                wrapped = next(self._claims.gaps(0, low), (0, 0))
                high += 0 if wrapped[0] else wrapped[1]
            if high - low >= nbytes:
                self.head, self.clear = low, high - low
                return True
        return not nbytes
