"""Short clips whose frames say which they are, and the slow way to get the same frames."""

import functools
import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

SIZE = 96, 160
CODECS = {"h264": "libx264", "h265": "libx265"}
SPEC, CONVERT = "uint8[3,48,80]", {"resize": "stretch"}


def picture(number, size=SIZE):
    """Its left quarter is as bright as its number, modulo 50. The rest is noise that slides, so damage would show."""
    noise = np.random.default_rng(0).integers(0, 256, (size[0] // 4, size[1] // 4, 3), np.uint8)
    pixels = np.roll(noise.repeat(4, 0).repeat(4, 1), 2 * (number % 50), 1)
    pixels[:, : size[1] // 4] = 5 * (number % 50)
    return pixels


def number_of(frame):
    return round(float(frame[:, :, 2 : frame.shape[2] // 8].float().mean()) / 5)


def encoder_options(encoding, gop=10, b_frames=0, more=""):
    common = f"keyint={gop}:min-keyint={gop}:scenecut=0:bframes={b_frames}:b-adapt=0:qp=12"
    quiet = ":log-level=none:pools=none:frame-threads=1" * (encoding == "h265")
    tune = {} if b_frames else {"tune": "zerolatency"}
    return {f"x{encoding[1:]}-params": common + quiet + more, "preset": "ultrafast", **tune}


@functools.cache
def clip(encoding, count=20, b_frames=0, size=SIZE, more="", pixels="yuv420p"):
    """Each packet's frame number and bytes, in decoding order. There is a key frame in every ten."""
    if encoding not in CODECS:
        return [(number, still(picture(number, size), encoding)) for number in range(count)]
    encoder = av.CodecContext.create(CODECS[encoding], "w")
    (encoder.height, encoder.width), encoder.pix_fmt, encoder.time_base = size, pixels, Fraction(1, 25)
    encoder.options, encoder.thread_count = encoder_options(encoding, 10, b_frames, more), 1
    packets = []
    for number in range(count):
        (frame := av.VideoFrame.from_ndarray(picture(number, size))).pts = number
        packets += encoder.encode(frame)
    return [(packet.pts, bytes(packet)) for packet in packets + encoder.encode()]


def still(pixels, encoding):
    Image.fromarray(pixels).save(file := io.BytesIO(), encoding.upper(), quality=95)
    return file.getvalue()


def write_clip(path, codec="h264", count=25, rate=50, b_frames=0):
    with av.open(str(path), "w") as container:
        options = encoder_options(codec, 10, b_frames) if codec in CODECS else {"qmax": "2"}
        stream = container.add_stream(CODECS.get(codec, codec), rate, options=options)
        (stream.codec_context.height, stream.codec_context.width), stream.codec_context.pix_fmt = (
            SIZE,
            "yuvj420p" if codec == "mjpeg" else "yuv420p",
        )
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number))))
        container.mux(stream.encode())
    return path


def is_whole(frame):
    """For a frame of `SPEC`. Lossy coding and 4:2:0 colour leave about half of this error."""
    expected = picture(number_of(frame))[::2, ::2].transpose(2, 0, 1).mean(0)
    return np.abs(frame.cpu().numpy().mean(0) - expected).mean(1).max() < 12
