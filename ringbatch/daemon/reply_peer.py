"""The daemon's end of a model's replies."""

import contextlib
from collections.abc import Callable
from typing import Any

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import ConfigError
from ringbatch.ingest import way_back
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.peer import Peer
from ringbatch.ingest.refusals import Refusals
from ringbatch.protocol.channel import Channel
from ringbatch.protocol.replies import MAX_REPLY_BYTES, Answers


class ReplyPeer(Peer):
    def __init__(self, channel: Channel, loop: Loop, refusals: Refusals, find: Callable[[str], ServedStream]) -> None:
        super().__init__(channel, loop, refusals, Answers)
        self._find = find
        self.send({"replies": True})

    def handle(self, messages: list[Any]) -> None:
        for message in messages:
            sent = sum(len(answer.packed) <= MAX_REPLY_BYTES and way_back.deliver(answer) for answer in message.answers)
            with contextlib.suppress(ConfigError):  # A reload has removed the stream.
                served = self._find(message.stream)
                served.replies, served.replies_dropped = (
                    served.replies + sent,
                    served.replies_dropped + len(message.answers) - sent,
                )
