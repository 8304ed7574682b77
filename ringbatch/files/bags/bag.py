"""One topic of a bag, as a source of frames."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import ConfigError, FrameError, ResourceError, import_extra, quoted
from ringbatch.files.bags.parts import open_parts
from ringbatch.files.bags.storage import Message, Storage, Topic, decompressed, log
from ringbatch.files.items import Item, ItemSource
from ringbatch.files.ros import images, messages
from ringbatch.files.source import unreadable
from ringbatch.files.video.in_order import Gap, InOrder
from ringbatch.frames.packet import VIDEO_ENCODINGS
from ringbatch.video.bitstream import AccessUnits
from ringbatch.video.decoder import Coded, Picture

VIDEO = "foxglove_msgs/msg/CompressedVideo"
VIDEO_DEFINITION = "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
# The name of each kind that is read. Their definitions are the same in every release of ROS.
_TYPES = {kind: f"sensor_msgs/msg/{kind}" for kind in messages.DECODERS} | {"CompressedVideo": VIDEO}
_ZSTD = b"\x28\xb5\x2f\xfd"
_MAX_LISTED = 100


class Bag(ItemSource):
    def __init__(self, path: Path, topic: str | None, fields: str | None) -> None:
        self._path, self._parts = path, open_parts(path)
        counts: dict[Topic, int | None] = {}
        for part in self._parts:
            for each, count in part.topics().items() if isinstance(part, Storage) else ():
                before = counts.get(each, 0)
                counts[each] = None if count is None or before is None else before + count
        if not counts:
            errors = (part for part in self._parts if isinstance(part, FrameError))
            raise next(errors, unreadable(path.name, "it is empty, or cut off before its first topic"))
        self._topic = _chosen(counts, topic, path.name)
        self._kind = str(_kind(self._topic))
        super().__init__(self._topic.name, self._kind in messages.IMAGES, fields)
        self.frames = counts[self._topic]

    def items(self) -> Iterator[Item | FrameError]:
        video: _VideoTopic | None = None
        for index, entry in enumerate(self._messages()):
            if isinstance(entry, FrameError):
                yield from video.lose() if video else ()
                yield entry
            elif codec := images.video_codec(entry[0]):
                video = video or _VideoTopic(codec, f"{self._path.name}, {self.name}")
                yield from video.add(*entry)
            else:
                yield Item(self._name_of(index), functools.partial(self.decode, *entry))
        yield from video.finish() if video else ()

    def places(self) -> NDArray[np.int64]:
        """A row for each message, in order, for `message_at`. Files that can't be read are left out, with a warning."""
        found = [np.empty((0, 4), np.int64)]
        for number, part in enumerate(self._parts):
            if isinstance(part, FrameError):
                log.warning("%s", part)
                continue
            places = part.places(self._topic)
            found.append(np.insert(places[np.lexsort(places.T[::-1])], 0, number, axis=1))
        return np.concatenate(found)

    def message_at(self, place: NDArray[np.int64]) -> tuple[Any, int]:
        number, recorded, outer, inner = place.tolist()
        part = self._parts[number]
        assert isinstance(part, Storage)
        try:
            data = part.message_at(outer, inner)
        except ResourceError:
            raise
        except Exception as error:  # Each codec has its own kind.
            raise FrameError(f"it is damaged ({error!r}).") from None
        return self._deserialized(Message(recorded, data))

    def _messages(self) -> Iterator[tuple[Any, int] | FrameError]:
        entries = (entry for part in self._parts for entry in _entries(part, self._topic))
        for index, entry in enumerate(entries):
            try:
                yield entry if isinstance(entry, FrameError) else self._deserialized(entry)
            except FrameError as error:
                yield unreadable(self._name_of(index), error)

    def _deserialized(self, entry: Message) -> tuple[Any, int]:
        """With its stamp. Some drivers leave the header's at 0."""
        store = _types(self._topic.encoding)
        deserialize = store.deserialize_cdr if self._topic.encoding == "cdr" else store.deserialize_ros1
        try:
            # ROS 2 can compress each message. One that isn't starts with a 0.
            packed = self._topic.encoding == "cdr" and entry.data[:4] == _ZSTD
            message = deserialize(decompressed(entry.data, "zstd") if packed else entry.data, _TYPES[self._kind])
        except Exception as error:  # The library raises many kinds.
            raise FrameError(f"it is not a whole {self._kind} ({error!r})") from None
        return message, messages.stamp(message) or entry.recorded

    def _name_of(self, index: int) -> str:
        return f"{self._path.name}, {self.name}, message {index}"

    def decode(self, message: Any, stamp: int) -> tuple[Any, int]:
        return messages.DECODERS[self._kind](message), stamp


class _VideoTopic:
    """Messages that are the packets of one video."""

    def __init__(self, codec: str, name: str) -> None:
        self._name, self._count = name, 0
        self._units, self._decoder = AccessUnits(codec), InOrder(name, codec in VIDEO_ENCODINGS)

    def add(self, message: Any, stamp: int) -> Iterator[Item | FrameError]:
        unit = self._units.read(bytes(message.data))
        packet = Coded(stamp, self._units.encoding, unit.data, unit.key, True, unit.follows)
        return self._items(self._decoder.decode(packet) if unit.has_picture and unit.data else ())

    def lose(self) -> Iterator[Item | FrameError]:
        return self._items(self._decoder.lose("a message is missing"))

    def finish(self) -> Iterator[Item | FrameError]:
        return self._items(self._decoder.finish())

    def _items(self, runs: Iterable[list[Picture] | Gap]) -> Iterator[Item | FrameError]:
        for run in runs:
            if isinstance(run, Gap):
                yield unreadable(self._name, run.text(self._count))
                continue
            for picture, stamp in zip(run, sorted(picture.token for picture in run), strict=True):
                yield Item(f"{self._name}, frame {self._count}", functools.partial(_stamped_image, picture, stamp))
                self._count += 1


def _stamped_image(picture: Picture, stamp: int) -> tuple[Any, int]:
    return picture.image, stamp


def _entries(part: Storage | FrameError, topic: Topic) -> Iterator[Any]:
    try:
        yield from part.messages(topic) if isinstance(part, Storage) else [part]
    except ResourceError:
        raise
    except Exception as error:  # Such as a file that has gone since it was opened.
        yield part.damage(error) if isinstance(part, Storage) else part


def _kind(topic: Topic) -> str | None:
    """None for a topic that can't be read."""
    name = topic.type if "/msg/" in topic.type else topic.type.replace("/", "/msg/")
    return next((kind for kind in _TYPES if _TYPES[kind] == name and topic.encoding in ("cdr", "ros1")), None)


def _chosen(counts: dict[Topic, int | None], wanted: str | None, bag: str) -> Topic:
    sensors = [topic for topic in counts if _kind(topic)]
    chosen = [topic for topic in sensors if wanted is None or topic.name.strip("/") == wanted.strip().strip("/")]
    chosen = [topic for topic in chosen if counts[topic] != 0] or chosen
    if len(chosen) == 1:
        return chosen[0]

    def listing(topics: list[Topic]) -> str:
        entries = [
            f"{quoted(topic.name)} ({_kind(topic) or f'{quoted(topic.type)} in {quoted(topic.encoding)}'})"
            + ("" if counts[topic] is None else f" with {counts[topic]} messages")
            for topic in sorted(topics)[:_MAX_LISTED]
        ]
        return ", ".join(entries) + f" and {len(topics) - _MAX_LISTED} more" * (len(topics) > _MAX_LISTED)

    text = f"choose a topic of {quoted(bag)} with --topic"
    text += f", other than {quoted(wanted)}" if wanted is not None and not chosen else ""
    text += f". It has {listing(sensors) or 'no sensor'}."
    if others := [topic for topic in counts if topic not in sensors]:
        text += f" It also has {listing(others)}, but only ROS's {', '.join(_TYPES)} can be read."
    raise ConfigError(text)


@functools.cache
def _types(encoding: str) -> Any:
    library = import_extra("rosbags.typesys", "sensors")
    store = library.get_typestore(library.Stores.ROS2_HUMBLE if encoding == "cdr" else library.Stores.ROS1_NOETIC)
    store.register(library.get_types_from_msg(VIDEO_DEFINITION, VIDEO))
    return store
