"""One stream of a recording, as a source of frames."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringbatch.errors import ConfigError, FrameError, quoted
from ringbatch.files.recording.fitting import Fitter
from ringbatch.files.recording.playback import Playback
from ringbatch.files.recording.reader import RecordingFile, about_recording, warn
from ringbatch.files.source import OnError, Reading, Source, unreadable
from ringbatch.frames.check import Offer
from ringbatch.frames.spec import Spec


def chosen_stream(file: RecordingFile, wanted: str | None, how: str) -> str | None:
    """None if `wanted` may be a ROS topic of the file."""
    if wanted is None and len(file.streams) == 1:
        return next(iter(file.streams))
    for name in (wanted, wanted and wanted.strip().strip("/")):
        if name in file.streams:
            return name
    if wanted and "/" in wanted and file.keeps_input:
        return None
    if not file.streams:
        raise unreadable(file.path.name, "it is cut off before its first frame")
    listing = ", ".join(f"{quoted(name)} ({stream.spec})" for name, stream in list(file.streams.items())[:100])
    if wanted is not None:
        raise ConfigError(f"{quoted(file.path.name)} has no stream {quoted(wanted)}. It has {listing}.")
    raise ConfigError(f"choose a stream of {quoted(file.path.name)} {how}. It has {listing}.")


def open_recorded(path: Path, topic: str | None) -> "RecordedSource | None":
    """None for what must be read as a ROS bag."""
    if about_recording(path) is None:
        return None
    file = RecordingFile(path)
    return RecordedSource(file, stream) if (stream := chosen_stream(file, topic, "with --topic")) else None


class RecordedSource(Source):
    def __init__(self, file: RecordingFile, stream: str) -> None:
        super().__init__(stream)
        self._file, self._fitter = file, Fitter(file.streams, stream)
        if index := file.stored_index:
            self.frames = len(table.frames) if (table := index.tables.get(self._fitter.stored)) else 0

    def natural_spec(self) -> Spec:
        return Spec(self._fitter.spec.fields)

    def read(self, spec: Spec, on_error: OnError) -> Iterator[Reading]:
        fitter = self._fitter
        as_live = spec == self.natural_spec() or fitter.stored != fitter.stream
        playback = Playback({fitter.stored: fitter.decoded_for if as_live else None}, on_error)
        for entry in playback.all(self._file.entries(on_error, warn, [fitter.stored])):
            try:
                fields = {name: _own(offer) for name, offer in fitter.for_producer(entry, spec).fields.items()}
            except FrameError as error:
                on_error(unreadable(f"{self._file.path.name}, {self.name}, frame {entry.seq}", error))
            else:
                yield Reading(fields if len(fields) > 1 else next(iter(fields.values())), entry.stamp)


def _own(offer: Offer) -> Any:
    """Not a view of the file."""
    array = offer.array
    if not array.flags.writeable or min(array.strides, default=0) < 0:  # Torch can't view reversed channels.
        array = array.copy()
    if offer.dtype != "bfloat16":
        return array
    import torch  # NumPy has no such dtype.

    return torch.from_numpy(array).view(torch.bfloat16)
