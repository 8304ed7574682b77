"""One topic on its way to one stream, and how well that goes."""

import sys
import time
from typing import Any

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo

from ringbatch_ros import calibration, dds
from ringbatch_ros.listener import Listener
from ringbatch_ros.losses import Losses
from ringbatch_ros.parameters import RouteSettings
from ringbatch_ros.sender import Sender, Waiting

# How many messages may wait: about a second of a fast sensor of each kind.
_IMAGES = {"Image": 30, "CompressedImage": 30, "FFMPEGPacket": 30}
DEPTHS = _IMAGES | {"PointCloud2": 20, "CustomMsg": 20, "LaserScan": 50, "Imu": 1000, "JointState": 1000}
# Seconds for which diagnostics show a loss, and after which they call a topic silent.
RECENT = 5.0


class Route:
    def __init__(self, node: Node, settings: RouteSettings) -> None:
        self._node, self._settings, self._log = node, settings, node.get_logger()
        self._depths = {kind: settings.depth or depth for kind, depth in DEPTHS.items()}
        self.losses = Losses(settings.topic, self._warn)
        self.sender = Sender(settings, self.losses)
        self._listener = Listener(
            node, settings.given, self._depths, self._take, self._lose, reliable=settings.reliable
        )
        beside = calibration.topic_beside(settings.topic)
        self._calibration = Listener(node, beside, {"CameraInfo": 5}, self._calibrate, takes_latched=True)
        self._info: dict[str, Any] | None = None
        self._received, self._heard_time = 0, time.monotonic()
        self._reported_sent, self._reported_time = 0, time.monotonic()
        self._sending_time = -RECENT

    def follow_publishers(self) -> None:
        listener, topic = self._listener, self._settings.topic
        terms, mismatch = listener.terms, listener.mismatch
        listener.follow()
        if listener.terms and listener.terms.kind.__name__ in _IMAGES:
            self._calibration.follow()
        if listener.terms and listener.terms != terms:
            self._heard_time = time.monotonic()
            self._log.info(f"sending {topic} ({listener.terms.kind.__name__}, {self._reliability()})")
        if listener.mismatch and listener.mismatch != mismatch:
            self._log.error(f"{topic}: {listener.mismatch}")

    def report(self) -> DiagnosticStatus:
        self.sender.count_dropped()
        self.losses.log()
        now, sent, terms = time.monotonic(), self.sender.sent, self._listener.terms
        rate = (sent - self._reported_sent) / max(now - self._reported_time, 1e-3)
        self._reported_sent, self._reported_time = sent, now
        if rate:
            self._sending_time = now
        values = {
            "type": terms.kind.__name__ if terms else "",
            "reliability": self._reliability(),
            "publishers": self._listener.publishers,
            "calibrated": str(bool(self._info and self._info["K"][0])).lower(),  # ROS marks none with K[0] = 0.
            "rate": f"{rate:.1f}",
            "received": self._received,
            "sent": sent,
            **self.losses.counts,
        }
        level, message = self._health(now)
        return DiagnosticStatus(
            level=level,
            name=f"{self._node.get_name()}: {self._settings.topic} to {self._settings.stream}",
            message=message,
            hardware_id=self._settings.topic,
            values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
        )

    def _health(self, now: float) -> tuple[bytes, str]:
        if self._listener.mismatch:
            return DiagnosticStatus.ERROR, self._listener.mismatch
        if now - self.losses.last_time < RECENT:
            level = DiagnosticStatus.WARN if now - self._sending_time < RECENT else DiagnosticStatus.ERROR
            return level, f"messages were lost: {self.losses.reason}"
        if not self._listener.publishers:
            return DiagnosticStatus.WARN, "nothing publishes this topic."
        if now - self._heard_time >= RECENT:
            return DiagnosticStatus.WARN, f"it has a publisher, but nothing came for {now - self._heard_time:.0f} s."
        return DiagnosticStatus.OK, "sending"

    def _reliability(self) -> str:
        terms = self._listener.terms
        return "" if not terms else "reliable" if terms.reliable else "best_effort"

    def _take(self, message: Any) -> None:
        self._received, self._heard_time = self._received + 1, time.monotonic()
        self.sender.put(Waiting(message, self._info, self._listener.position), self._depths[type(message).__name__])

    def _warn(self, line: str) -> None:
        if self._node.context.ok():
            self._log.warning(line)
        else:  # The last count comes after ROS has shut down, and its logger would complain.
            print(line, file=sys.stderr)

    def _lose(self, count: int) -> None:
        self.losses.add("lost_in_middleware", f"the middleware did not deliver them. {dds.ADVICE}", count)

    def _calibrate(self, message: CameraInfo) -> None:
        if (info := calibration.as_info(message)) != self._info:
            self._info = info
