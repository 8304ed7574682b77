"""One topic of a bag, as a source of frames."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import ConfigError, FrameError, ResourceError, quoted
from ringbatch.files.bags.parts import open_parts
from ringbatch.files.bags.storage import Message, Storage, Topic, log
from ringbatch.files.bags.types import deserializer, kind_of
from ringbatch.files.items import Item, ItemSource
from ringbatch.files.ros import images, messages
from ringbatch.files.ros.joints import JointOrder
from ringbatch.files.source import unreadable
from ringbatch.files.video.in_order import Gap, InOrder
from ringbatch.frames.packet import VIDEO_ENCODINGS
from ringbatch.video.bitstream import AccessUnits
from ringbatch.video.decoder import Coded, Picture

_MAX_LISTED = 100


class Bag(ItemSource):
    def __init__(self, path: Path, topic: str | None, fields: str | None) -> None:
        self._path, self._parts, self._fields = path, open_parts(path), fields
        counts: dict[Topic, int | None] = {}
        for part in self._parts:
            for each, count in part.topics().items() if isinstance(part, Storage) else ():
                before = counts.get(each, 0)
                counts[each] = None if count is None or before is None else before + count
        if not counts:
            errors = (part for part in self._parts if isinstance(part, FrameError))
            raise next(errors, unreadable(path.name, "it is empty, or cut off before its first topic"))
        self._topic = _chosen(counts, topic, path.name)
        self._kind = str(kind_of(self._topic))
        definitions = (part.definitions.get(self._topic) for part in self._parts if isinstance(part, Storage))
        self._definition = next(filter(None, definitions), b"")
        super().__init__(self._topic.name, self._kind in messages.IMAGES, fields)
        self.frames = counts[self._topic]

    def items(self) -> Iterator[Item | FrameError]:
        video: _VideoTopic | None = None
        for index, entry in enumerate(self._messages()):
            if isinstance(entry, FrameError):
                yield from video.lose() if video else ()
                yield entry
            elif codec := images.video_codec(entry[0]):
                video = video or _VideoTopic(codec, images.color_in_luma(entry[0]), f"{self._path.name}, {self.name}")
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
        try:
            message = deserializer(self._topic, self._definition)(entry.data)
            return message, messages.stamp(message) or entry.recorded
        except ResourceError:
            raise
        except Exception as error:  # The libraries raise many kinds.
            raise FrameError(f"it is not a whole {self._kind} ({error!r})") from None

    def _name_of(self, index: int) -> str:
        return f"{self._path.name}, {self.name}, message {index}"

    def decode(self, message: Any, stamp: int) -> tuple[Any, int]:
        if self._kind == "JointState":
            self._joint_order.apply(message)
        return messages.DECODERS[self._kind](message), stamp

    @functools.cached_property
    def _joint_order(self) -> JointOrder:
        return JointOrder(next(one[0] for one in self._messages() if not isinstance(one, FrameError)), self._fields)


class _VideoTopic:
    """Messages that are the packets of one video."""

    def __init__(self, codec: str, color: str | None, name: str) -> None:
        self._name, self._color, self._count = name, color, 0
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
                yield Item(f"{self._name}, frame {self._count}", functools.partial(self._stamped, picture, stamp))
                self._count += 1

    def _stamped(self, picture: Picture, stamp: int) -> tuple[Any, int]:
        return images.as_published(picture.image, self._color), stamp


def _entries(part: Storage | FrameError, topic: Topic) -> Iterator[Any]:
    try:
        yield from part.messages(topic) if isinstance(part, Storage) else [part]
    except ResourceError:
        raise
    except Exception as error:  # Such as a file that has gone since it was opened.
        yield part.damage(error) if isinstance(part, Storage) else part


def _chosen(counts: dict[Topic, int | None], wanted: str | None, bag: str) -> Topic:
    sensors = [topic for topic in counts if kind_of(topic)]
    chosen = [topic for topic in sensors if wanted is None or topic.name.strip("/") == wanted.strip().strip("/")]
    chosen = [topic for topic in chosen if counts[topic] != 0] or chosen
    if len(chosen) == 1:
        return chosen[0]

    def listing(topics: list[Topic]) -> str:
        entries = [
            f"{quoted(topic.name)} ({kind_of(topic) or f'{quoted(topic.type)} in {quoted(topic.encoding)}'})"
            + ("" if counts[topic] is None else f" with {counts[topic]} messages")
            for topic in sorted(topics)[:_MAX_LISTED]
        ]
        return ", ".join(entries) + f" and {len(topics) - _MAX_LISTED} more" * (len(topics) > _MAX_LISTED)

    text = f"choose a topic of {quoted(bag)} with --topic"
    text += f", other than {quoted(wanted)}" if wanted is not None and not chosen else ""
    text += f". It has {listing(sensors) or 'no sensor'}."
    if others := [topic for topic in counts if topic not in sensors]:
        text += (
            f" It also has {listing(others)}, but only {', '.join(messages.DECODERS)} can be read, in ROS or protobuf."
        )
    raise ConfigError(text)
