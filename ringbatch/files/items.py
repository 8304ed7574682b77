"""Sources whose frames are decoded one by one, so that a bad one spoils no other: files, and messages in a bag."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ringbatch.errors import Error, FrameError, quoted
from ringbatch.files import clouds, columns, picture
from ringbatch.files.source import OnError, Reading, Source, unreadable
from ringbatch.frames.spec import Spec
from ringbatch.transform.images import decode_image

_LOOKED_AT = 20


class Item(NamedTuple):
    name: str
    # Gives pixels or columns, and a stamp.
    decode: Callable[[], tuple[Any, int | None]]


class ItemSource(Source):
    def __init__(self, name: str, pictures: bool, fields: str | None) -> None:
        super().__init__(name)
        self._pictures = pictures
        self._choice = columns.parse_choice(fields)

    @abstractmethod
    def items(self) -> Iterator[Item]: ...

    def natural_spec(self) -> Spec:
        errors: list[Error] = []
        decoded = (reading.frame for reading in self._each(lambda data: data, errors.append))
        samples = list(itertools.islice(decoded, 1 if self._pictures else _LOOKED_AT))
        if not samples:
            raise errors[0] if errors else unreadable(self.name, "it has no frames")
        try:
            return picture.natural_spec(samples[0]) if self._pictures else columns.natural_spec(samples, self._choice)
        except FrameError as error:
            raise unreadable(self.name, error) from None

    def read(self, spec: Spec, on_error: OnError) -> Iterator[Reading]:
        if self._pictures:
            return self._each(picture.Picture(spec).fit, on_error)
        return self._each(lambda data: columns.fit(data, spec, self._choice), on_error)

    def _each(self, fit: Callable[[Any], Any], on_error: OnError) -> Iterator[Reading]:
        items = self.items()
        while True:
            item = None
            try:
                if not (item := next(items, None)):
                    return
                data, stamp = item.decode()
                reading = Reading(fit(data), stamp)
            except FrameError as error:
                on_error(unreadable(item.name, error) if item and quoted(item.name) not in str(error) else error)
            else:
                yield reading


class Files(ItemSource):
    """Images, or clouds: one frame in each file."""

    def __init__(self, name: str, paths: list[Path], fields: str | None) -> None:
        super().__init__(name, paths[0].suffix.lower() not in clouds.SUFFIXES, fields)
        self._paths = paths
        self.frames = len(paths)

    def items(self) -> Iterator[Item]:
        for path in self._paths:
            yield Item(path.name, functools.partial(self._decode, path))

    def _decode(self, path: Path) -> tuple[Any, None]:
        return decode_image(path, quoted(path.name)) if self._pictures else clouds.read_cloud(path), None
