"""`--pull`: frames from plain PUSH senders, which can't be told of a refusal."""

from collections.abc import Mapping
from typing import Any

import zmq

from ringbatch.errors import Error
from ringbatch.frames.chunk import Chunk
from ringbatch.frames.packet import PACKETS_IN_FLIGHT
from ringbatch.ingest.feed import plain_check
from ringbatch.ingest.loop import Task
from ringbatch.ingest.queue import IngestQueue, find
from ringbatch.ingest.sender import Sender
from ringbatch.ingest.zmq_auth import ZmqAuth
from ringbatch.ingest.zmq_input import ZmqInput, stream_name
from ringbatch.protocol import header
from ringbatch.protocol.credit import messages_in_flight


class _Pushers(Sender):
    """All the senders on one socket to one stream."""

    def __init__(self, queue: IngestQueue, resume: Task) -> None:
        super().__init__()
        self._fills, self._resume = queue.fills, resume

    @property
    def is_behind(self) -> bool:
        return bool(self.chunks) or (self.in_flight >= PACKETS_IN_FLIGHT and not self._fills.has_any_of(self))

    def settled(self, piece: Chunk, failed: bool) -> None:
        self._resume()


class Pull(ZmqInput):
    """While a "block" ring is full this reads nothing, and ZeroMQ makes the senders wait."""

    def __init__(self, auth: ZmqAuth, endpoint: str, queues: Mapping[str, IngestQueue]) -> None:
        socket = auth.socket(zmq.PULL)
        socket.rcvhwm = min(messages_in_flight(sum(queue.check.sent_bytes)) for queue in queues.values())
        self._senders: dict[IngestQueue, _Pushers] = {}
        self._waiting: dict[IngestQueue, _Pushers] = {}
        super().__init__(socket, auth, endpoint, queues)

    def serve(self, queues: Mapping[str, IngestQueue], settings: None = None) -> None:
        super().serve(queues)
        self._senders = {queue: sender for queue, sender in self._senders.items() if queue in queues.values()}
        self.loop.soon(self.read)

    def read(self) -> None:
        self._waiting = {
            queue: sender for queue, sender in self._waiting.items() if sender.is_behind and not queue.life.is_removed
        }
        if self._waiting and not self.socket.closed:
            self.socket.getsockopt(zmq.EVENTS)  # Quietens the descriptor, which would else wake the loop for ever.
        else:
            super().read()
            for queue in self._waiting:
                queue.pump()

    def take(self, parts: list[Any]) -> None:
        refusals = self.refusals
        try:
            queue = find(self.queues, stream_name(parts))
            refusals = queue.refusals
            fields = header.unpack(parts[1].bytes)
            chunk, session = header.decode(plain_check(queue), fields, parts[2:]), header.session(fields)
        except Error as error:
            return refusals.add(error)
        if not (sender := self._senders.get(queue)):
            sender = self._senders[queue] = _Pushers(queue, lambda: self.loop.soon(self.read))
        queue.add(sender, chunk, queue.tracker.session(chunk.label.source, session, chunk.label.seq))
        self._waiting[queue] = sender
