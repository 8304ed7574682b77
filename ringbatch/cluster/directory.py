"""The coordinator's `listen` socket: it takes no frames, and tells each sender where to send."""

import contextlib
from collections.abc import Callable
from typing import Any

import zmq

from ringbatch.errors import Error, FrameError, ResourceError
from ringbatch.frames import labels
from ringbatch.ingest.zmq_auth import ZmqAuth
from ringbatch.ingest.zmq_input import ZmqInput, stream_name
from ringbatch.protocol import header
from ringbatch.protocol.messages import UNKNOWN, Goto, Refusal, encode


class Directory(ZmqInput):
    def __init__(self, auth: ZmqAuth, endpoint: str, where: Callable[[str], dict[str, Any]]) -> None:
        self._where = where
        super().__init__(auth.socket(zmq.ROUTER), auth, endpoint, {})

    def take(self, parts: list[Any]) -> None:
        peer, fields = parts.pop(0).bytes, {}
        reply: object
        try:
            stream_name(parts)
            if (fields := header.unpack(parts[1].bytes)).get("op") not in ("produce", "where"):
                raise FrameError("frames came to a cluster's coordinator. Ask it where to send them.")
            place = self._where(labels.source(fields.get("source")))
            reply = Goto(place["listen"]) if fields["op"] == "produce" else place
        except Error as error:
            self.refusals.add(error)
            # A producer asks again after "unknown", and takes a refusal to its user.
            reply = UNKNOWN if isinstance(error, ResourceError) and fields["op"] == "produce" else Refusal.of(error)
        with contextlib.suppress(zmq.Again):
            self.socket.send_multipart([peer, encode(reply)], zmq.NOBLOCK)
