"""Video decoded by an NVIDIA GPU, whose pictures stay in its memory."""

import logging
from dataclasses import replace
from typing import Any

from ringbatch.errors import import_extra
from ringbatch.transform.image import Image
from ringbatch.transform.video_frames import levels_of

log = logging.getLogger("ringbatch")


def nvdec_context(name: str, gpu: int) -> Any:
    """None, with a warning, where there is no NVDEC. For a profile that NVDEC lacks, the context uses the CPU."""
    av, hwaccel = import_extra("av", "video"), import_extra("av.codec.hwaccel", "video")
    try:
        # torch has made the GPU's primary context, and FFmpeg refuses to share that one if its flags differ.
        device = hwaccel.HWAccel("cuda", gpu, True, {"primary_ctx": "0"}, is_hw_owned=True)
        return av.CodecContext.create(name, "r", hwaccel=device)
    except (av.FFmpegError, OSError, RuntimeError) as error:
        log.warning("NVDEC can't be opened on cuda:%d, so the CPU decodes %s: %s", gpu, name, error)
        return None


def image_on_gpu(frame: Any) -> Image:
    """A view of a frame of NVDEC's, which is NV12, or P010 for video of 10 bits."""
    from torch.utils.dlpack import from_dlpack

    luma, chroma = (from_dlpack(plane.__dlpack__()) for plane in frame.planes[:2])
    image = Image("nv12" if luma.element_size() == 1 else "p010", [luma, chroma])
    matrix, full_range = levels_of(frame)
    return replace(image, matrix=matrix, full_range=full_range)
