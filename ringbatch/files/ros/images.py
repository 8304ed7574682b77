"""Messages with an image, a compressed one, or a packet of video."""

import re
from typing import Any

import numpy as np

from ringbatch.errors import FrameError, quoted
from ringbatch.files.picture import Pixels
from ringbatch.files.ros.depth import compressed_depth
from ringbatch.files.ros.grid import grid
from ringbatch.transform.image import Image
from ringbatch.transform.images import decode_image
from ringbatch.video.bitstream import AccessUnits
from ringbatch.video.decoder import Coded, Decoder

_CHANNELS = {"mono": 1, "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
_NAMED = re.compile(r"(mono|rgba?|bgra?|bayer_(?:rggb|bggr|gbrg|grbg))(8|16)")
_OPENCV = re.compile(r"(8u|8s|16u|16s|32s|32f|64f)c([134]?)")
_PAIRS = {"yuv422": "uyvy", "uyvy": "uyvy", "yuv422_yuy2": "yuyv", "yuyv": "yuyv"}
_SEMIPLANAR = "nv12", "nv21", "nv24"
_VIDEO_CODECS = {"h264": "h264", "h265": "h265", "hevc": "h265", "vp9": "vp9", "av1": "av1"}
# An FFMPEGPacket names its encoder, such as libx264 or hevc_nvenc, or its codec and then three formats.
_IN_ENCODER_NAMES = {"264": "h264", "265": "h265", "hevc": "h265", "vp9": "vp9", "av1": "av1", "rav1e": "av1"}


def raw(message: Any) -> Pixels:
    encoding = message.encoding.strip().lower()
    if not message.height * message.width:
        raise FrameError("it has no pixels.")
    if encoding in _SEMIPLANAR:
        return _semiplanar(message, encoding)
    if encoding in _PAIRS:
        return _yuv(_PAIRS[encoding], _samples(message, "u1", 2))
    if named := _NAMED.fullmatch(encoding):
        color, code, channels = named[1], f"u{int(named[2]) // 8}", _CHANNELS.get(named[1], 1)
    elif typed := _OPENCV.fullmatch(encoding):
        code, channels = typed[1][-1].replace("s", "i") + str(int(typed[1][:-1]) // 8), int(typed[2] or 1)
        color = "bgr" if code[0] == "u" else "rgb"  # Colours are in OpenCV's order. Other values keep theirs.
    else:
        raise FrameError(
            f"its encoding is {quoted(message.encoding)}. Those that are read are mono, rgb, rgba, bgr, bgra and "
            f"bayer of 8 or 16 bits, {', '.join([*_PAIRS, *_SEMIPLANAR])}, and 8UC1 to 64FC4 without 2 channels."
        )
    samples = _samples(message, code, channels)
    if channels == 1:
        return Image(color, [samples[..., 0]]) if color.startswith("bayer") else samples[..., 0]
    return np.asarray(samples[..., 2::-1] if color.startswith("bgr") else samples[..., :3])


def compressed(message: Any) -> Pixels:
    """image_transport's format is such as "bayer_rggb8; png compressed " or "rgb8; jpeg compressed bgr8"."""
    if video_codec(message):
        return key_frame(message)
    encoding, _, transport = (part.strip() for part in message.format.lower().rpartition(";"))
    if "compresseddepth" in transport:
        return compressed_depth(bytes(message.data), encoding, transport)
    pixels = decode_image(bytes(message.data), f"its {quoted(message.format)} image")
    if pixels.ndim == 2:
        return Image(encoding.rstrip("0123456789"), [pixels]) if encoding.startswith("bayer_") else pixels
    # OpenCV's encoders take any array for BGR, and for TIFF the publisher doesn't reorder it first.
    given = transport.partition("compressed")[2].strip() or (encoding if "tiff compressed" in transport else "")
    return pixels[..., ::-1] if given.startswith("rgb") else pixels


def video_codec(message: Any) -> str | None:
    """The encoding, if the message is a packet of a video."""
    if hasattr(message, "format"):
        return _VIDEO_CODECS.get(message.format.strip().lower().replace(".", ""))
    encoder = "" if hasattr(message, "step") else getattr(message, "encoding", "").lower().partition(";")[0]
    return next((codec for part, codec in _IN_ENCODER_NAMES.items() if part in encoder), None)


def color_in_luma(message: Any) -> str | None:
    """ffmpeg_image_transport puts a grey image or a Bayer mosaic, unchanged, in the Y of a video."""
    given = "".join(getattr(message, "encoding", "").lower().split(";")[2:3])
    return "grey" if given == "mono8" else given[:-1] if _NAMED.fullmatch(given) and "bayer" in given else None


def as_published(image: Image, color_in_luma: str | None) -> Image:
    return Image(color_in_luma, image.planes[:1]) if color_in_luma else image


def key_frame(message: Any) -> Pixels:
    if not (codec := video_codec(message)):
        came = message.format if hasattr(message, "format") else message.encoding
        raise FrameError(f"its format is {quoted(came)}, not one of {', '.join(_VIDEO_CODECS)}.")
    decoder, unit = Decoder(), AccessUnits(codec).read(bytes(message.data))
    for run in decoder.decode(Coded(None, codec, unit.data, unit.key)) + decoder.drain():
        if isinstance(run, list):
            return as_published(run[0].image, color_in_luma(message))
    raise FrameError("it is not a whole key frame. The other frames of a video can only be read in order, from a bag.")


def _samples(message: Any, code: str, channels: int) -> Any:
    step = channels * np.dtype(code).itemsize
    return grid(message, code, message.step or message.width * step, step, 0, channels)


def _semiplanar(message: Any, encoding: str) -> Image:
    height, width, data = message.height, message.width, memoryview(message.data)
    step, thirds = message.step or width, 6 if encoding == "nv24" else 3
    if data.nbytes == step * height:
        # Drivers make that product hold, as in other encodings, by counting U and V in the step or in the height.
        if 2 * step == thirds * width:
            step = width
        elif 2 * height % thirds == 0:
            height = 2 * height // thirds
    pairs = (height, width) if encoding == "nv24" else ((height + 1) // 2, (width + 1) // 2)
    pair_step = 2 * step if encoding == "nv24" else step + step % 2
    if step < width or data.nbytes < step * height + pair_step * (pairs[0] - 1) + 2 * pairs[1]:
        raise FrameError(f"it has {data.nbytes} bytes, too few for {encoding} of {width}x{height} in rows of {step}.")
    luma = np.ndarray((height, width), np.uint8, data, 0, (step, 1))
    chroma = np.ndarray((*pairs, 2), np.uint8, data, step * height, (pair_step, 2, 1))
    return _yuv("i444", luma, chroma[..., 0], chroma[..., 1]) if encoding == "nv24" else _yuv(encoding, luma, chroma)


def _yuv(color: str, *planes: Any) -> Image:
    return Image(color, planes, matrix=None, full_range=None)  # A message says neither.
