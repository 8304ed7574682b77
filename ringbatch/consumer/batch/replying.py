"""Sends a model's replies to its daemon. They have a connection of their own, so any thread may send them."""

import functools
import os
import select
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ringbatch.consumer.batch.ragged import Ragged
from ringbatch.errors import ConfigError, FrameError, Timeout, quoted
from ringbatch.protocol.channel import Channel, Disconnected
from ringbatch.protocol.messages import Replies, raise_if_refusal
from ringbatch.protocol.replies import MAX_REPLY_BYTES, Answer, Answers
from ringbatch.runtime import deadline
from ringbatch.runtime.graph_capture import relaxed_if_torch_uses_cuda
from ringbatch.runtime.turn import Turn

# Seconds for which a daemon may take nothing.
_PATIENCE = 5.0


class Route(NamedTuple):
    """Where a batch came from."""

    socket: Path
    stream: str


def rows_of(rows: Any, count: int) -> list[Any]:
    """One value for each frame, on the host. None is for a frame that gets no reply."""
    if isinstance(rows, Mapping):
        columns = {name: rows_of(column, count) for name, column in rows.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(count)]
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable) or getattr(rows, "ndim", 1) == 0:
        raise FrameError(f"reply takes a row for each of the batch's {count} frames, not {quoted(rows)}.")
    if len(values := [on_host(row) for row in (rows if isinstance(rows, Ragged) else on_host(rows))]) != count:
        raise FrameError(f"reply takes a row for each of the batch's {count} frames, not {len(values)} rows.")
    return values


def on_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: on_host(its) for name, its in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    with relaxed_if_torch_uses_cuda():
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)  # NumPy has no bfloat16.


def send(route: Route | None, answers: list[Answer]) -> None:
    if not route:
        raise ConfigError("only frames from a daemon have a producer to reply to. These are from a Ring or a file.")
    connection = _connection(route.socket, os.getpid())
    connection.turn.run(deadline.NEVER, connection.hang_up, connection.send, route.stream, answers)


class _Connection:
    def __init__(self, socket: Path) -> None:
        self.turn, self._socket = Turn("reply"), socket
        self._channel: Channel | None = None

    def send(self, stream: str, answers: list[Answer]) -> None:
        """If the daemon has gone, so have the connections of its producers, and the replies are lost."""
        try:
            if self._channel and self._channel.wait(0.0):  # A daemon says nothing here, unless it has gone.
                self.hang_up()
            if channel := self._channel or self._connected():
                for part in _in_parts(answers):
                    channel.send(Answers(stream, part))
                    while not channel.flush():
                        if not channel.wait(deadline.after(_PATIENCE), select.POLLOUT):
                            self.hang_up()
                            raise Timeout(f"the daemon at {self._socket} has taken no reply for {_PATIENCE:g} s.")
        except Disconnected:
            self.hang_up()

    def hang_up(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _connected(self) -> Channel | None:
        if channel := Channel.connect(self._socket):
            channel.send(Replies())
            if not (welcome := channel.receive(deadline.after(_PATIENCE))):
                raise Timeout(f"the daemon at {self._socket} has not answered for {_PATIENCE:g} s.")
            raise_if_refusal(welcome)
        self._channel = channel
        return channel


@functools.lru_cache(64)
def _connection(socket: Path, pid: int) -> _Connection:
    return _Connection(socket)


def _in_parts(answers: list[Answer]) -> Iterable[list[Answer]]:
    """A daemon limits the size of a message."""
    part: list[Answer] = []
    size = 0
    for answer in answers:
        if part and size + answer.cost > MAX_REPLY_BYTES:
            yield part
            part, size = [], 0
        part.append(answer)
        size += answer.cost
    yield part
