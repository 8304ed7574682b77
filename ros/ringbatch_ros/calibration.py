"""CameraInfo as a source's `info`."""

from typing import Any

from sensor_msgs.msg import CameraInfo

# image_transport puts these below the topic of the raw image.
_TRANSPORTS = "compressed", "compressedDepth", "ffmpeg", "h264", "h265"


def topic_beside(image_topic: str) -> str:
    """Where ROS's convention puts the calibration: /front/image_raw/compressed has /front/camera_info."""
    camera, _, last = image_topic.rpartition("/")
    return f"{camera.rpartition('/')[0] if last in _TRANSPORTS else camera}/camera_info"


def as_info(message: CameraInfo) -> dict[str, Any]:
    """It has no stamp, so a driver that repeats its calibration with each image changes nothing."""
    roi = message.roi
    return {
        "frame_id": message.header.frame_id,
        "width": message.width,
        "height": message.height,
        "distortion_model": message.distortion_model,
        **{name: [float(value) for value in getattr(message, name.lower())] for name in "DKRP"},
        "binning_x": message.binning_x,
        "binning_y": message.binning_y,
        "roi": {name: getattr(roi, name) for name in ("x_offset", "y_offset", "width", "height", "do_rectify")},
    }
