"""What FFmpeg doesn't do for a V4L2 device: keep its format, and give up when it hangs."""

import contextlib
import fcntl
import os
import queue
import struct
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any

from ringbatch.errors import ResourceError

# From linux/videodev2.h, for 64 bits.
_GET_FORMAT, _STREAM_OFF, _CAPTURE = 0xC0D05604, 0x40045613, 1
_FORMAT = struct.Struct("=I12x4s188x")
_NAMES = {
    b"MJPG": "mjpeg",
    b"JPEG": "mjpeg",
    b"H264": "h264",
    b"HEVC": "hevc",
    b"YUYV": "yuyv422",
    b"UYVY": "uyvy422",
    b"NV12": "nv12",
    b"YU12": "yuv420p",
    b"422P": "yuv422p",
    b"RGB3": "rgb24",
    b"BGR3": "bgr24",
    b"GREY": "gray",
    b"Y16 ": "gray16le",
    b"Z16 ": "gray16le",
    b"RGBP": "rgb565le",
    b"BA81": "bayer_bggr8",
    b"GBRG": "bayer_gbrg8",
    b"GRBG": "bayer_grbg8",
    b"RGGB": "bayer_rggb8",
}


def present_format(path: str) -> str | None:
    """By FFmpeg's name."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as device:
        return _NAMES.get(_FORMAT.unpack(fcntl.ioctl(device, _GET_FORMAT, _FORMAT.pack(_CAPTURE, b"")))[1])
    return None


def watched_packets(container: Any, path: str, timeout: float) -> Generator[Any, None, None]:
    """FFmpeg waits for a device with no timeout. So it does that on another thread, which also closes the container."""
    packets, is_wanted = queue.SimpleQueue[Any](), True

    def read() -> None:
        try:
            with container:
                for packet in container.demux():
                    packets.put(packet)
                    if not is_wanted:
                        break
            packets.put(ResourceError("it has ended"))
        except Exception as error:
            packets.put(error)

    threading.Thread(target=read, name="ringbatch device", daemon=True).start()
    try:
        while not isinstance(packet := packets.get(timeout=timeout), Exception):
            yield packet
        raise packet
    except queue.Empty:
        _stop_streaming(path)
        raise ResourceError(f"it has been silent for {timeout:g} s") from None
    finally:
        is_wanted = False


def _stop_streaming(path: str) -> None:
    """This wakes the thread that waits, so that the device can be opened again."""
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.path.samefile(entry, path):
                fcntl.ioctl(int(entry.name), _STREAM_OFF, struct.pack("I", _CAPTURE))
