"""Sources whose frames are decoded one by one, so that a bad one spoils no other: files, and messages in a bag."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ringbatch.errors import Error, FrameError, quoted
from ringbatch.files import columns, picture
from ringbatch.files.clouds import formats as clouds
from ringbatch.files.source import OnError, Reading, Source, unreadable
from ringbatch.frames.spec import Spec
from ringbatch.transform.images import decode_image

_LOOKED_AT = 20


class Item(NamedTuple):
    name: str
    # Gives pixels or a table, and a stamp.
    decode: Callable[[], tuple[Any, int | None]]


class ItemSource(Source):
    def __init__(self, name: str, pictures: bool, fields: str | None) -> None:
        super().__init__(name)
        self.pictures = pictures
        self._choice = columns.parse_choice(fields)

    @abstractmethod
    def items(self) -> Iterator[Item | FrameError]:
        """With an error in the place of what is missing."""

    def natural_spec(self) -> Spec:
        errors: list[Error] = []
        decoded = (reading.frame for reading in self._each(lambda data: data, errors.append))
        samples = list(itertools.islice(decoded, 1 if self.pictures else _LOOKED_AT))
        if not self.pictures:  # A sensor that is starting up sends empty clouds, which may have no columns.
            full = (table for table in itertools.chain(samples, decoded) if table.rows)
            samples = list(itertools.islice(full, _LOOKED_AT)) or samples
        if not samples:
            raise errors[0] if errors else unreadable(self.name, "it has no frames")
        try:
            return picture.natural_spec(samples[0]) if self.pictures else columns.natural_spec(samples, self._choice)
        except FrameError as error:
            raise unreadable(self.name, error) from None

    def read(self, spec: Spec, on_error: OnError) -> Iterator[Reading]:
        if self.pictures:
            return self._each(picture.Picture(spec).fit, on_error)
        return self._each(lambda data: columns.fit(data, spec, self._choice), on_error)

    def _each(self, fit: Callable[[Any], Any], on_error: OnError) -> Iterator[Reading]:
        for item in self.items():
            if isinstance(item, FrameError):
                on_error(item)
                continue
            try:
                data, stamp = item.decode()
                reading = Reading(fit(data), stamp)
            except FrameError as error:
                on_error(error if quoted(item.name) in str(error) else unreadable(item.name, error))
            else:
                yield reading


class Files(ItemSource):
    """Images, or clouds: one frame in each file."""

    def __init__(self, name: str, paths: list[Path], fields: str | None) -> None:
        super().__init__(name, paths[0].suffix.lower() not in clouds.SUFFIXES, fields)
        self._paths = paths
        self.frames = len(paths)
        self._clouds = clouds.CloudReader(columns.stated_width(self._choice))

    def read(self, spec: Spec, on_error: OnError) -> Iterator[Reading]:
        if not self._clouds.width:
            self._clouds = clouds.CloudReader(columns.stated_width(self._choice, spec))
        return super().read(spec, on_error)

    def items(self) -> Iterator[Item]:
        for path in self._paths:
            yield Item(path.name, functools.partial(self._decode, path))

    def _decode(self, path: Path) -> tuple[Any, None]:
        return decode_image(path, quoted(path.name)) if self.pictures else self._clouds.read(path), None
