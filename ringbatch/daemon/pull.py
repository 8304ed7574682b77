"""`--pull`: frames from plain PUSH senders, which can't be told of a refusal."""

from collections import deque

import zmq

from ringbatch.daemon.hosted import Hosted, find
from ringbatch.daemon.loop import Loop
from ringbatch.daemon.refusals import Refusals
from ringbatch.daemon.zmq_input import ZmqInput, stream_name
from ringbatch.errors import Error
from ringbatch.frames.chunk import Chunk
from ringbatch.wire import header
from ringbatch.wire.credit import messages_in_flight


class Pull(ZmqInput):
    """While a "block" ring is full this reads nothing, and ZeroMQ makes the senders wait."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        endpoint: str,
        loop: Loop,
        streams: dict[str, Hosted],
        refusals: Refusals,
    ) -> None:
        socket = context.socket(zmq.PULL)
        socket.rcvhwm = min(messages_in_flight(hosted.gate.spec) for hosted in streams.values())
        self._queue: deque[tuple[Hosted, Chunk]] = deque()
        self._start = 0
        super().__init__(socket, endpoint, loop, streams, refusals)

    def read(self) -> None:
        if not self._queue and not self._fill():
            return
        if self._queue:
            hosted, chunk = self._queue[0]
            if not (count := hosted.write(chunk, self._start, _unheard, self.read)):
                self.socket.getsockopt(zmq.EVENTS)  # Quietens the descriptor, which would else wake the loop for ever.
                return
            self._start += count
            if self._start == chunk.count:
                self._start = 0
                self._queue.popleft()
        self.loop.soon(self.read)

    def _fill(self) -> bool:
        if not (parts := self.receive()):
            return False
        refusals = self.refusals
        try:
            hosted = find(self.streams, stream_name(parts))
            refusals = hosted.refusals
            chunk = header.decode(hosted.gate, header.unpack(parts[1].bytes), parts[2:])
        except Error as error:
            refusals.add(error)
        else:
            if chunk.count:
                self._queue.append((hosted, chunk))
        return True


def _unheard(count: int) -> None:
    """A PUSH sender takes no acknowledgement."""
