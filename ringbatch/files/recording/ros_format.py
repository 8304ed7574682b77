"""Version 2, `--format ros2`: a stream's input in ROS 2's messages, each followed by a `Frame` with its label."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ringbatch.errors import FrameError, quoted
from ringbatch.files.bags.types import VIDEO
from ringbatch.files.recording import ros_types as ros
from ringbatch.files.recording.container import Container
from ringbatch.files.recording.decoding import size_of
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.index import Channel
from ringbatch.files.recording.plain_format import offer_of
from ringbatch.frames import labels
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import ENCODINGS, Packet
from ringbatch.transform.conversion import recipe_of
from ringbatch.video.jpeg_parts import BGR_START

# Any further sources share their stream's topics. Producers that name none get a new source with each start.
_MAX_SOURCES = 1024
_NO_BYTES = np.empty(0, np.uint8)
_STREAM_KEY, _FRAME_KEY = "ringbatch.stream", "ringbatch.frames"
# By the last word of a topic.
_KINDS = {"image_raw": ros.IMAGE, "compressed": ros.COMPRESSED, "video": VIDEO, "points": ros.CLOUD}


class RosFormat:
    version, profile = "2", "ros2"
    keeps_input = True

    def __init__(
        self, container: Container, streams: Mapping[str, RecordedStream], note: Callable[[str], None]
    ) -> None:
        self._container, self._streams, self._note = container, streams, note
        self._names: dict[tuple[str, str], str] = {}  # By what it lies in, and what it is for.
        self._taken: set[str] = set()
        self._sources = set[tuple[str, str]]()
        self._stamps: dict[str, int] = {}  # The stamp of each video's last packet.
        self._cameras: dict[str, tuple[bytes, ros.Fit | None]] = {}  # For each topic's last info.

    def write(self, entry: Entry) -> None:
        label, packet, spec = entry.label, entry.packet, self._streams[entry.stream].spec
        if len(self._sources) < _MAX_SOURCES:
            self._sources.add((entry.stream, label.source))
        source = label.source if (entry.stream, label.source) in self._sources else "others"
        base = self._name(self._name("", entry.stream), source)
        header, tensors = ros.header(entry.stamp, _frame_id(label)), []
        if packet:
            tensors.append(self._packet(entry, packet, base, header))
        for index, (name, (dtype, array, _)) in enumerate(entry.fields.items()):
            recipe, place = recipe_of(spec, index), self._name(base, name) if len(entry.fields) > 1 else base
            if recipe and not entry.finished:
                fit = ros.fit_input(array, recipe)
            else:
                fit = ros.fit_frame(array, spec.fields[index], recipe)
            if not fit:
                tensors.append(_tensor(name, dtype, array.shape, "", False, ros.flat(array)))
                continue
            if fit.kind == ros.IMAGE and not (recipe and entry.finished):  # Resizing has changed the camera's matrix.
                size = fit.values["height"], fit.values["width"]
                self._camera_info(entry, place, header, functools.partial(tuple, size))
            topic = self._add(entry, place, fit, header=header)
            tensors.append(_tensor(name, dtype, array.shape, topic, fit.channels_first))
        frame = {
            "stamp": entry.stamp,
            "seq": entry.seq,
            "missed": entry.missed,
            "finished": entry.finished,
            "encoding": packet.encoding if packet else "",
            "key": entry.key,
            "shown": entry.shown,
            "meta": np.frombuffer(label.meta or b"", np.uint8),
            "info": np.frombuffer(label.info or b"", np.uint8),
            "fields": tensors,
        }
        self._add(entry, base, ros.Fit(ros.FRAME, "frame", frame), header=ros.header(entry.stamp, label.source))

    @staticmethod
    def channel_of(record: Any) -> Channel:
        return Channel(record.topic, record.metadata.get(_STREAM_KEY, ""), record.metadata.get(_FRAME_KEY) == "true")

    @staticmethod
    def lost_channel(data: memoryview) -> Channel:
        raise FrameError("its channel is missing")

    @staticmethod
    def read(stream: str, arrival: int, data: memoryview, others: Mapping[str, memoryview]) -> Entry:
        """`others` has the last message of each topic."""
        frame, fields = ros.store().deserialize_cdr(data, ros.FRAME), {}
        meta, info = (labels.packed_meta(bytes(part)) if len(part) else None for part in (frame.meta, frame.info))
        label = Label(labels.source(frame.header.frame_id), labels.seq(frame.seq), frame.stamp, meta, info=info)
        for tensor in frame.fields:
            payload, shape = tensor.data, tensor.shape.tolist()
            if tensor.topic:
                if tensor.topic not in others:
                    raise FrameError(f"its message on {quoted(tensor.topic)} is missing")
                kind = _KINDS[tensor.topic.rpartition("/")[2]]
                payload = ros.store().deserialize_cdr(others[tensor.topic], kind).data
            offer = offer_of(tensor.dtype, [*shape[1:], shape[0]] if tensor.channels_first else shape, payload)
            fields[tensor.name] = Offer(offer.dtype, np.moveaxis(offer.array, 2, 0)) if tensor.channels_first else offer
        if not frame.encoding:
            return Entry(stream, arrival, label, fields, frame.finished, missed=frame.missed)
        if frame.encoding not in ENCODINGS:
            raise FrameError(f"its encoding is {quoted(frame.encoding)}")
        packet = Packet(frame.encoding, fields[""].array.tobytes(), label, frame.key, frame.shown)
        return Entry(stream, arrival, label, {}, False, packet, frame.missed)

    def _packet(self, entry: Entry, packet: Packet, base: str, header: Any) -> Any:
        form = "rgb8; jpeg compressed rgb8" if packet.data.startswith(BGR_START) else packet.encoding
        values = {"format": form, "data": np.frombuffer(packet.data, np.uint8)}
        if packet.key or base in self._cameras:
            self._camera_info(entry, base, header, lambda: size_of(packet))
        if not entry.is_video:
            topic = self._add(entry, base, ros.Fit(ros.COMPRESSED, "image_raw/compressed", values), header=header)
        else:
            fit = ros.Fit(VIDEO, "video", values)
            topic = self._add(entry, base, fit, timestamp=header.stamp, frame_id=header.frame_id)
            if not packet.key and entry.stamp < self._stamps.get(base, entry.stamp):
                self._note(
                    f"source {quoted(entry.label.source)} sends B-frames, which Foxglove can't play. "
                    "ringbatch and FFmpeg can. Turn them off in the camera."
                )
            self._stamps[base] = entry.stamp
        return _tensor("", "uint8", (len(packet.data),), topic, False)

    def _camera_info(self, entry: Entry, place: str, header: Any, size: Callable[[], Any]) -> None:
        if not (info := entry.label.info):
            return
        if self._cameras.get(place, (None,))[0] != info:
            self._cameras[place] = info, ros.camera_info(labels.unpack_meta(info), size)
        if fit := self._cameras[place][1]:
            self._add(entry, place, fit, header=header)

    def _add(self, entry: Entry, place: str, fit: ros.Fit, **stamped: Any) -> str:
        topic, about = f"{place}/{fit.leaf}", {"offered_qos_profiles": "", _STREAM_KEY: entry.stream}
        about[_FRAME_KEY] = "true" if fit.kind == ros.FRAME else "false"
        channel = self._container.channel(topic, "cdr", about, ros.schema(fit.kind))
        data = ros.store().serialize_cdr(ros.make(fit.kind, **stamped, **fit.values), fit.kind)
        self._container.add(channel, entry.arrival, entry.stamp, entry.seq, data)
        return topic

    def _name(self, within: str, text: str) -> str:
        """A part of a topic that ROS allows, and that nothing else there has."""
        if not (name := self._names.get((within, text))):
            word = re.sub("[^A-Za-z0-9]+", "_", text)[:60].strip("_")
            word = word if word[:1].isalpha() else f"n{word}"
            choices = (f"{within}/{word}" + f"_{number}" * (number > 1) for number in itertools.count(1))
            name = self._names[within, text] = next(choice for choice in choices if choice not in self._taken)
            self._taken.add(name)
        return name


def _frame_id(label: Label) -> str:
    """tf2 refuses one that begins with a slash, as a topic does."""
    given = (
        labels.unpack_meta(part).get("frame_id") for part in (label.meta, label.info) if part and b"frame_id" in part
    )
    return next((name for name in given if name and isinstance(name, str)), label.source.lstrip("/"))


def _tensor(name: str, dtype: str, shape: Any, topic: str, channels_first: bool, data: Any = _NO_BYTES) -> Any:
    sizes = np.array(shape, np.uint64)
    return ros.make(
        ros.TENSOR, name=name, dtype=dtype, shape=sizes, topic=topic, channels_first=channels_first, data=data
    )
