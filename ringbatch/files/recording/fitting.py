"""Makes a recording's entries into frames: those that the live model saw, or others that a reader asks for."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from ringbatch.errors import ConfigError, FrameError, quoted
from ringbatch.files.picture import Picture, Pixels, as_seen
from ringbatch.files.recording.decoding import target_of
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.restoring import placed, placements_of, remainder, restored, without_bars
from ringbatch.frames.check import FrameCheck, Offer
from ringbatch.frames.spec import Spec
from ringbatch.transform.colors import FORMATS
from ringbatch.transform.conversion import ConvertingSpec, recipe_of, stored_spec
from ringbatch.transform.image import Image
from ringbatch.transform.image_check import check_for
from ringbatch.transform.originals import shown_label
from ringbatch.transform.placement import chained, handed_on
from ringbatch.transform.recipe import Recipe


@functools.lru_cache(64)
def _check(stream: str, spec: Spec) -> FrameCheck:
    return check_for(stream, spec, converts=True)


def offers_for(check: FrameCheck, entry: Entry) -> list[Offer]:
    check.check_names(list(entry.fields), entry.label.source)
    return [entry.fields[name] for name in check.spec.names]


def converted(entry: Entry, spec: Spec) -> Entry:
    """As a stream of this spec would hold it, by the daemon's own steps. Its packet must have been decoded."""
    if len(spec.fields) == len(entry.fields) == 1:
        entry = replace(entry, fields={spec.names[0]: next(iter(entry.fields.values()))})
    if entry.reduction and (target := target_of(spec)):
        chunk = target.planned(entry.fields[spec.names[0]].array, entry.reduction, entry.label)
    else:
        check = _check(entry.stream, spec)
        if (chunk := check.admit(offers_for(check, entry), entry.label)).count != 1:
            raise check.refusal(entry.label.source, f"{chunk.count} frames at once.")
        if not chunk.transform:
            return replace(entry, finished=True)
        chunk = chunk.transform.plan(chunk)
    stored = stored_spec(spec)
    sizes = zip(stored.fields, chunk.bounds, strict=True)
    slots = [np.empty((rows[-1] if rows else 1, *field.row_shape), field.carrier) for field, rows in sizes]
    assert chunk.transform
    chunk.transform.fill(chunk, slots)
    fields = {
        field.name: Offer(field.dtype, slot if field.ragged else slot[0, ...])
        for field, slot in zip(spec.fields, slots, strict=False)
    }
    return replace(entry, label=shown_label(stored, chunk.label), fields=fields, finished=True, reduction=0)


def as_sent(image: Image, recipe: Recipe) -> Any:
    """The one array that `Image.of` would take apart into this image. None if the recipe describes no such array."""
    form, (height, width) = FORMATS[recipe.color], image.size
    if recipe.channels_first:
        shape = (len(image.planes), height, width)
    elif form.packing in ("planar", "semiplanar"):
        shape = (height * 3 // 2 if form.halved[0] else 2 * height, width + width % 2)  # type: ignore[assignment]
    else:
        shape = image.planes[0].shape
    if image.color != recipe.color or recipe.size_of(shape) != image.size:
        return None
    array = np.zeros(shape, image.dtype)
    target = Image.of(array, recipe)
    if target.describe() != image.describe():
        return None
    for into, plane in zip(target.planes, image.planes, strict=True):
        into[...] = plane
    return array


class Fitter:
    """For one stream of a recording. A derived stream that was left out is made from the entries of `stored`."""

    def __init__(self, streams: Mapping[str, RecordedStream], stream: str) -> None:
        self.stream, self.spec, line = stream, streams[stream].spec, [stream]
        while not streams[line[0]].stored:
            if (parent := streams[line[0]].parent or "") not in streams or parent in line:
                raise ConfigError(f"stream {quoted(line[0])} is from {quoted(parent)}, which the recording lacks.")
            line.insert(0, parent)
        self.stored, self._parents = line[0], [streams[name].spec for name in line[:-1]]
        self.decoded_for = streams[self.stored]

    def live(self, entry: Entry) -> Entry:
        entry = self._input(entry)
        return entry if entry.finished else converted(entry, self.spec)

    def for_model(self, entry: Entry, spec: Spec) -> Entry:
        """With a recipe, `spec` converts the stream's input if the recording has that, and else its restored frames."""
        if not isinstance(spec, ConvertingSpec):
            return self.for_producer(entry, spec)
        entry, fields, earlier = self._input(entry), {}, {}
        for index, name in enumerate(spec.names):
            recipe = recipe_of(spec, index)
            offer, earlier[name] = self._offer(
                entry, name or None, bool(recipe), bool(recipe and recipe.resize != "none")
            )
            if recipe and not isinstance(offer.array, Image) and not recipe.size_of(offer.array.shape):
                pixels = _pixels(offer)  # Such as [3,H,W], for a recipe that says nothing of layout.
                image = pixels if isinstance(pixels, Image) else Image("grey" if pixels.ndim == 2 else "rgb", [pixels])
                offer = Offer(offer.dtype, image)
            fields[name] = offer
        if not entry.finished:
            return converted(replace(entry, fields=fields), spec)
        spec = ConvertingSpec(spec.fields, tuple(map(self._remainder, spec.names, spec.recipes)))
        if not any(earlier.values()):
            return converted(replace(entry, fields=fields), spec)
        frame = converted(placed(replace(entry, fields=fields), {}), spec)
        later = placements_of(frame, spec)
        return placed(frame, {name: chained(earlier[name], later.get(name)) for name in fields})

    def for_producer(self, entry: Entry, spec: Spec) -> Entry:
        """What a stream of `spec` can be sent."""
        converts = isinstance(spec, ConvertingSpec)
        if not converts and spec.fields == self.spec.fields:
            return self.live(entry)
        entry = self._input(entry)
        if converts and entry.finished and isinstance(self.spec, ConvertingSpec):
            raise ConfigError(
                f"the frames of {quoted(self.stream)} are converted already. Send them with `ringbatch replay`."
            )
        if len(spec.fields) > 1 or spec.ragged or spec.fields[0] in self.spec.fields[len(self.spec.fields) == 1 :]:
            frame = entry if converts else self.live(entry)
            names = frame.fields if len(frame.fields) == 1 else set(spec.names) & frame.fields.keys()
            frame = replace(frame, fields={name: frame.fields[name] for name in names})
            return frame if converts else converted(frame, spec)
        pixels = _pixels(self._offer(entry, spec.names[0] or None)[0])
        recipe = recipe_of(self.spec, self.spec.names.index(spec.names[0]) if spec.names[0] in self.spec.names else 0)
        if (
            recipe and isinstance(pixels, Image) and not (converts or entry.finished)
        ):  # As the ring's frames were turned.
            pixels = as_seen(pixels, False).with_view(recipe.view)
        array = _picture(spec).fit(pixels)
        entry = placed(entry, {}) if placements_of(entry, self.spec) else entry
        return replace(entry, fields={spec.names[0]: Offer(array.dtype.name, array)})

    def pixels(self, entry: Entry) -> Pixels:
        """The pixels of the first field, as near as can be to what the camera sent."""
        return _pixels(self._offer(self._input(entry), None)[0])

    def _input(self, entry: Entry) -> Entry:
        for spec, child in itertools.pairwise([*self._parents, self.spec]):
            entry = replace(entry if entry.finished else converted(entry, spec), finished=False)
            if isinstance(child, ConvertingSpec):
                entry.label = handed_on(entry.label, spec.names)
        return replace(entry, finished=True) if self._parents and not isinstance(self.spec, ConvertingSpec) else entry

    def _remainder(self, name: str, wanted: Recipe | None) -> Recipe | None:
        done = recipe_of(self.spec, self.spec.names.index(name) if name in self.spec.names else 0)
        return remainder(wanted, done) if wanted and done else wanted

    def _offer(self, entry: Entry, name: str | None, as_image: bool = True, trim: bool = True) -> tuple[Offer, Any]:
        """By default the first field, read as its recipe says. With it comes the resize that it has had, if any."""
        if len(self.spec.fields) > 1 and name is not None and name not in entry.fields:
            raise ConfigError(f"stream {quoted(self.stream)} has no field {quoted(name)}: it is {self.spec}.")
        index = self.spec.names.index(name) if name in self.spec.names else 0
        offer, resize = list(entry.fields.values())[index], placements_of(entry, self.spec).get(self.spec.names[index])
        if not (recipe := recipe_of(self.spec, index)) or (entry.finished and not as_image):
            return offer, resize
        if not entry.finished:
            return Offer(offer.dtype, Image.of(offer.array, recipe)), None
        image = restored(offer, recipe)
        if trim and resize and recipe.resize == "letterbox":
            image, resize = without_bars(image, resize, recipe.fill)
        return Offer(image.dtype, image), resize


_picture = functools.lru_cache(16)(Picture)


def _pixels(offer: Offer) -> Pixels:
    if isinstance(array := offer.array, Image):
        return array
    if array.ndim == 3 and array.shape[0] in (1, 3):
        array = np.moveaxis(array, 0, 2)
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)) or offer.dtype in ("bfloat16", "bool"):
        raise FrameError(f"its frames are {offer.dtype}{list(offer.array.shape)}, which is no image. Use its own spec.")
    return np.asarray(array[..., 0] if array.shape[2:] == (1,) else array)
