"""`ringbatch init`."""

import json
import shlex
from typing import Annotated

import typer
from rich.filesize import decimal

import ringbatch as rb
from ringbatch.cli.options import SOURCES, Fields, Topic
from ringbatch.cli.terminal import plain
from ringbatch.errors.url_secrets import HIDDEN, without_secrets
from ringbatch.files.reading import open_source
from ringbatch.frames.spec import Spec
from ringbatch.ring.settings import DEFAULT_CAPACITY

_RING_BYTES = 512 << 20
_CONFIG = """\
# Save this as robot.toml, and run:
#   ringbatch serve robot.toml
#   {publish}
name = "robot"
# listen = 5555  # For producers that come over ZeroMQ.

[streams.{stream}]
spec = "{spec}"
capacity = {capacity}  # Frames that can wait. With as many again held as views, the ring takes {memory}.
overflow = "overwrite"  # Or "block", which makes producers wait and loses nothing.
device = "auto"  # Or "cpu", "cuda" or "cuda:1".
"""
_CONVERSION = """
# To get frames of one size from images of any size, use these in place of the spec above.
# spec = "float32[3,640,640]"
# convert.resize = "letterbox"
# convert.scale = 0.00392157
# For what a pretrained model expects, run: ringbatch init --model microsoft/resnet-50
"""
_CAMERA = """
# With these lines, the daemon opens the camera itself, and no publish is needed.
# [cameras.camera]
# url = {url}
"""


def init(
    file: Annotated[str | None, typer.Argument(help=SOURCES)] = None,
    model: Annotated[str | None, typer.Option(help="A model's name on huggingface.co, or its folder.")] = None,
    topic: Topic = None,
    fields: Fields = None,
) -> None:
    """Print a commented config that fits a file, or that makes a model's input."""
    source = open_source(file, topic, fields) if file else None
    made = rb.stream_for(model) if model else None
    if not (spec := Spec.parse(made["spec"]) if made else source and source.natural_spec()):
        raise rb.ConfigError("init needs a file or a camera to fit, or a model such as --model microsoft/resnet-50.")
    stream = "lidar" if spec.ragged else "cam" if len(spec.fields[0].shape) == 3 else "imu"
    options = [word for flag, value in (("--topic", topic), ("--fields", fields)) if value for word in (flag, value)]
    capacity = max(8, min(DEFAULT_CAPACITY, _RING_BYTES // spec.max_bytes // 32 * 32))
    shown = without_secrets(file or "video.mp4")
    shown = shown.replace(HIDDEN, "${CAMERA_PASSWORD}") if shown.count(HIDDEN) == 1 else shown
    publish = plain(shlex.join(["ringbatch", "publish", "robot", stream, shown, *options]))
    memory = decimal(2 * capacity * spec.max_bytes)
    text = _CONFIG.format(publish=publish, stream=stream, spec=spec, capacity=capacity, memory=memory)
    if made:
        text += "".join(f"convert.{key} = {json.dumps(value)}\n" for key, value in made["convert"].items())
        text += '# convert.color = "bgr"  # If a producer pushes OpenCV\'s images.\n'
    if made or (stream == "cam" and spec.fields[0].dtype == "uint8"):
        text += _CONVERSION * (not made) + _CAMERA.format(url=json.dumps(shown)) * bool(source and source.live)
    print(text, end="")
