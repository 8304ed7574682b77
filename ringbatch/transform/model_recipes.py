"""`rb.stream_for`: the spec and recipe that give a model the tensor that it was trained on.

Hugging Face's processors keep much of what they do in code, and not in their settings. So a recipe is chosen by trying
it beside the processor on test pictures.
"""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import ConfigError, checks, import_extra, quoted
from ringbatch.frames.spec import Field, notation
from ringbatch.transform.converter import Converter
from ringbatch.transform.recipe import Recipe

# By Pillow's numbers and by name.
_INTERPOLATIONS = {
    0: "nearest",
    2: "linear",
    3: "cubic",
    "nearest": "nearest",
    "bilinear": "linear",
    "bicubic": "cubic",
}
# Wide, tall and small, with odd sides, so that each way of rounding shows.
_TEST_SIZES = (603, 1067), (893, 502), (97, 131)
# Two passes may each round a tie the other way. A wrong filter, or a crop that is a pixel off, differs by far more.
_MOST_LEVELS = 2.1


def stream_for(model: Any) -> dict[str, Any]:
    """`{"spec": ..., "convert": ...}`, for `rb.Ring(**...)` or a config's stream.

    `model` is a name on huggingface.co, a folder, a model or processor of transformers, or a timm model or its config.
    """
    if isinstance(model, str | os.PathLike):
        return _from_files(os.path.expanduser(model).removeprefix("hf-hub:").removeprefix("hf_hub:"))
    if timm_config := _timm_config(model):
        return _from_timm(timm_config)
    if hasattr(processor := getattr(model, "image_processor", model), "preprocess") and not isinstance(model, type):
        return _from_processor(processor)
    if name := getattr(model, "name_or_path", None):
        return _from_files(name)
    raise ConfigError(
        "stream_for takes a model's name or folder, a model or image processor of transformers, or a timm model or "
        f"its pretrained_cfg, not {quoted(model)}."
    )


def _from_files(name: str) -> dict[str, Any]:
    if name.startswith((".", "/")) and not os.path.exists(name):
        raise ConfigError(f"there is no folder {quoted(name)}.")
    transformers = import_extra("transformers", "models")
    try:
        config = transformers.PretrainedConfig.get_config_dict(name)[0]
        if not (timm_config := _timm_config(config)):
            # Under its public name, this class demands torchvision, although it works with Pillow alone.
            loader = import_extra("transformers.models.auto.image_processing_auto", "models").AutoImageProcessor
            processor = loader.from_pretrained(name, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"can't load how {quoted(name)} prepares its images: {cause}") from None
    return _from_timm(timm_config) if timm_config else _from_processor(processor)


def _timm_config(model: Any) -> Mapping[str, Any] | None:
    if isinstance(model, Mapping):
        return model.get("pretrained_cfg") or (model if "input_size" in model else None)
    found = getattr(model, "pretrained_cfg", None) or getattr(model, "data_config", None)
    return found if isinstance(found, Mapping) else None


def _from_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults of timm's `resolve_data_config`."""
    mode, fraction = config.get("crop_mode") or "center", config.get("crop_pct") or 0.875
    if mode not in ("center", "squash") or fraction > 1:
        raise _unmatched(f"pads its pictures (crop_mode {quoted(mode)}, crop_pct {fraction})")
    if len(shape := checks.listed(config.get("input_size") or (3, 224, 224))) != 3:
        raise ConfigError(f"a timm config's input_size is channels, height and width, not {quoted(shape)}.")
    convert = {
        "resize": "crop" if mode == "center" else "stretch",
        "crop_fraction": fraction,
        "crop_rounding": "timm",
        **_filter(config.get("interpolation") or "bicubic"),
        "scale": 1 / 255,
        "mean": list(config.get("mean") or (0.485, 0.456, 0.406)),
        "std": list(config.get("std") or (0.229, 0.224, 0.225)),
    }
    Recipe.checked(convert, shape[0])
    return {"spec": notation("float32", shape), "convert": convert}


def _from_processor(processor: Any) -> dict[str, Any]:
    pictures = [np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8) for size in _TEST_SIZES]
    wanted = [_processed(processor, picture) for picture in pictures]
    if len(shape := wanted[0].shape) != 3 or shape[0] not in (1, 3):
        raise _unmatched(f"cuts a picture into patches or tiles, and gives {notation('float32', shape)}")
    if other := next((each.shape for each in wanted if each.shape != shape), None):
        raise _unmatched(f"gives each picture a shape of its own, such as {list(shape)} and {list(other)}", processor)
    field, levels = Field("", "float32", shape), _levels(processor, shape[0])
    per_level = np.abs(levels.get("scale", 1) / np.reshape(levels.get("std", 1), (-1, 1, 1)))

    def agrees(table: dict[str, Any], picture: NDArray[Any], expected: NDArray[Any]) -> bool:
        Converter(Recipe.checked(table, shape[0]), field).convert(picture, out := np.empty(shape, np.float32))
        return bool((np.abs(out - expected) <= _MOST_LEVELS * per_level).all())

    for resizing in _resizings(processor, shape[1]):
        if all(map(agrees, itertools.repeat(resizing | levels), pictures, wanted)):
            return {"spec": str(field), "convert": resizing | levels}
    pads = getattr(processor, "do_pad", False)
    raise _unmatched("pads its pictures in its own way" if pads else "resizes or crops in its own way", processor)


def _processed(processor: Any, picture: NDArray[Any]) -> NDArray[Any]:
    try:
        values = processor(images=import_extra("PIL.Image", "models").fromarray(picture))["pixel_values"]
        return np.asarray(values if np.ndim(values[0]) == 1 else values[0], np.float32)
    except (ImportError, KeyError, TypeError, ValueError) as error:
        raise _unmatched(f"doesn't give pixel_values for a picture alone ({error!r})") from None


def _levels(processor: Any, channels: int) -> dict[str, Any]:
    """The processor's own numbers where they explain what it does to plain colours, and else measured ones."""

    def middle(*color: int) -> NDArray[Any]:
        frame = _processed(processor, np.full((64, 64, 3), color, np.uint8))
        return frame[:, frame.shape[1] // 2, frame.shape[2] // 2].astype(float)

    black, white, red = middle(0, 0, 0), middle(255, 255, 255), middle(255, 0, 0)
    stated: dict[str, Any] = {"scale": processor.rescale_factor} if getattr(processor, "do_rescale", False) else {}
    if getattr(processor, "do_normalize", False) and getattr(processor, "image_mean", None) is not None:
        stated |= {"mean": np.ravel(processor.image_mean).tolist(), "std": np.ravel(processor.image_std).tolist()}
    ends = (np.array([[0], [255]]) * stated.get("scale", 1) - stated.get("mean", 0)) / stated.get("std", 1)
    if not np.allclose(ends, [black, white], atol=1e-4):
        if np.isclose(white, black).any():
            raise _unmatched("sets the contrast of each picture by itself")
        std = 1 / (white - black)
        stated = {"scale": 1 / 255, "mean": (-black * std).round(7).tolist(), "std": std.round(7).tolist()}
    return ({"to": "bgr"} if channels == 3 and np.isclose(red[2], white[2]) else {}) | stated


def _resizings(processor: Any, height: int) -> Iterator[dict[str, Any]]:
    """The simplest first."""
    size: Any = getattr(processor, "size", None) or {}
    resample = getattr(processor, "resample", None)
    sides = [size.get(key) for key in ("shortest_edge", "height")] if hasattr(size, "get") else [size]
    fractions = [getattr(processor, "crop_pct", None), *(height / side for side in sides if side), 0.875, 1]
    ways: list[dict[str, Any]] = [{"resize": "stretch"}, {"resize": "letterbox"}]
    for fraction, resize in itertools.product(dict.fromkeys(fractions), ("crop", "stretch")):
        ways += [{"resize": resize, "crop_fraction": fraction}] if fraction and 0.01 <= fraction <= 1 else []
    smooth = _filter(2 if resample is None else getattr(resample, "value", resample))
    for sampling, way in itertools.product((smooth, {"interpolation": smooth["interpolation"]}), ways):
        yield way | sampling


def _filter(name: Any) -> dict[str, Any]:
    if name not in _INTERPOLATIONS:
        known = {1: "lanczos", 4: "box", 5: "hamming"}.get(name, name)
        raise _unmatched(f"resizes with the filter {quoted(known)}")
    return {"interpolation": _INTERPOLATIONS[name]} | (
        {} if _INTERPOLATIONS[name] == "nearest" else {"antialias": True}
    )


def _unmatched(what: str, processor: Any = None) -> ConfigError:
    mean, std = (getattr(processor, key, None) for key in ("image_mean", "image_std"))
    numbers = f" Its mean is {np.ravel(mean).tolist()} and its std {np.ravel(std).tolist()}." if mean and std else ""
    return ConfigError(
        f"this model's processor {what}, which no recipe can do. Write a convert table that is near enough for you, "
        f"or keep the stream's images as they come and call the processor.{numbers}"
    )
