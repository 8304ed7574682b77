"""Video decoded by an NVIDIA GPU, whose pictures stay in its memory."""

import logging
from dataclasses import replace
from typing import Any

from ringbatch.errors import import_extra
from ringbatch.transform.image import Image
from ringbatch.video.bitstream import AccessUnits
from ringbatch.video.frames import levels_of

log = logging.getLogger("ringbatch")


def suits_nvdec(encoding: str, key_frame: bytes) -> bool:
    """NVDEC can decode more, but PyAV hands over only these pictures."""
    return AccessUnits(encoding, key_frame).sampling in ((1, 8), (1, 10))


def nvdec_context(name: str, gpu: int) -> Any:
    """None, with a warning, where there is no NVDEC. For a profile that NVDEC lacks, the context uses the CPU."""
    import torch

    av, hwaccel = import_extra("av", "video"), import_extra("av.codec.hwaccel", "video")
    # It must share torch's context. Asked for the primary one, FFmpeg would refuse it for having other flags.
    device = hwaccel.HWAccel("cuda", gpu, True, {"primary_ctx": "0", "current_ctx": "1"}, is_hw_owned=True)
    try:
        with torch.cuda.device(gpu):
            torch.cuda.default_stream(gpu).synchronize()  # This makes the context current on a new thread.
            return av.CodecContext.create(name, "r", hwaccel=device)
    except (av.FFmpegError, OSError, RuntimeError) as error:
        log.warning("NVDEC can't be opened on cuda:%d, so the CPU decodes %s: %s", gpu, name, error)
        return None


def image_on_gpu(frame: Any) -> Image:
    """A view of a frame of NVDEC's, which is NV12, or P010 for video of 10 bits."""
    import torch
    from torch.utils.dlpack import from_dlpack

    luma, chroma = (from_dlpack(plane.__dlpack__()) for plane in frame.planes[:2])
    # FFmpeg has only queued its copy of the picture. A wait for the stream itself would spin.
    torch.cuda.default_stream(luma.device).record_event(torch.cuda.Event(blocking=True)).synchronize()
    image = Image("nv12" if luma.element_size() == 1 else "p010", [luma, chroma])
    matrix, full_range = levels_of(frame)
    return replace(image, matrix=matrix, full_range=full_range)
