"""ROS 1 bags, ROS 2 bags and MCAP files of ROS 2 messages, through rosbags. No ROS is needed."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringbatch.errors import ConfigError, FrameError, import_extra, quoted
from ringbatch.files import ros
from ringbatch.files.items import Item, ItemSource
from ringbatch.files.source import unreadable

SUFFIXES = {".bag", ".db3", ".mcap"}
_DECODERS = {f"sensor_msgs/msg/{kind}": decode for kind, decode in ros.DECODERS.items()}


class Bag(ItemSource):
    """One topic of a bag."""

    def __init__(self, path: Path, topic: str | None, fields: str | None) -> None:
        self._path = path
        with self._open() as reader:
            topics = {name: info for name, info in reader.topics.items() if info.msgtype in _DECODERS}
        chosen = [name for name in topics if topic is None or name.strip("/") == topic.strip("/")]
        if len(chosen) != 1:
            listing = ", ".join(f"{quoted(name)} ({info.msgtype.split('/')[-1]})" for name, info in topics.items())
            raise ConfigError(f"choose a topic of {quoted(path.name)} with --topic. It has {listing or 'no sensor'}.")
        self._topic, info = chosen[0], topics[chosen[0]]
        super().__init__(self._topic, info.msgtype.endswith("Image"), fields)
        self.frames = info.msgcount

    def items(self) -> Iterator[Item]:
        with self._open() as reader:
            connections = [connection for connection in reader.connections if connection.topic == self._topic]
            for index, (connection, recorded, data) in enumerate(reader.messages(connections)):
                decode = functools.partial(_decode, reader, connection.msgtype, data, recorded)
                yield Item(f"{self._path.name}, {self._topic}, message {index}", decode)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        library, types = import_extra("rosbags.highlevel", "sensors"), import_extra("rosbags.typesys", "sensors")
        try:
            # Older ROS 2 bags don't hold their types.
            with library.AnyReader([self._path], default_typestore=types.get_typestore(types.Stores.LATEST)) as reader:
                yield reader
        except Exception as error:  # The library raises many kinds.
            raise unreadable(self._path.name, error) from error


def _decode(reader: Any, kind: str, data: bytes, recorded: int) -> tuple[Any, int]:
    try:
        message = reader.deserialize(data, kind)
    except Exception as error:
        raise FrameError(f"it is not a whole {kind} ({error!r}).") from error
    return _DECODERS[kind](message), ros.stamp(message) or recorded  # Some drivers leave the stamp at 0.
