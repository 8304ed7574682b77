"""`--pull`: frames from plain PUSH senders, which can't be told of a refusal."""

from typing import Any

import zmq

from ringbatch.daemon.served_stream import ServedStream, find
from ringbatch.errors import Error
from ringbatch.frames.chunk import Chunk
from ringbatch.ingest.queue import Inbox
from ringbatch.ingest.zmq_auth import ZmqAuth
from ringbatch.ingest.zmq_input import ZmqInput, stream_name
from ringbatch.protocol import header
from ringbatch.protocol.credit import messages_in_flight


class Pull(ZmqInput):
    """While a "block" ring is full this reads nothing, and ZeroMQ makes the senders wait."""

    def __init__(self, guard: ZmqAuth, endpoint: str, streams: dict[str, ServedStream]) -> None:
        socket = guard.context.socket(zmq.PULL)
        socket.rcvhwm = min(messages_in_flight(hosted.gate.spec) for hosted in streams.values())
        self._inboxes = {hosted: Inbox(hosted, _unheard, self.read) for hosted in streams.values()}
        self._filled: dict[Inbox, None] = {}
        super().__init__(socket, guard, endpoint, streams)

    def read(self) -> None:
        if not self._filled:
            super().read()
        for inbox in list(self._filled):
            if inbox.write():
                self.loop.soon(self.read)
            if not inbox.chunks:
                del self._filled[inbox]
        if self._filled:
            self.socket.getsockopt(zmq.EVENTS)  # Quietens the descriptor, which would else wake the loop for ever.

    def take(self, parts: list[Any]) -> None:
        refusals = self.refusals
        try:
            hosted = find(self.streams, stream_name(parts))
            refusals = hosted.refusals
            chunk = header.decode(hosted.gate, header.unpack(parts[1].bytes), parts[2:])
        except Error as error:
            refusals.add(error)
        else:
            if (chunk := hosted.tally.fresh(chunk)).count:
                inbox = self._inboxes[hosted]
                inbox.chunks.append(chunk)
                self._filled[inbox] = None


def _unheard(piece: Chunk) -> None:
    """A PUSH sender takes no acknowledgement."""
