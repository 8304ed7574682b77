"""The rest of a robot: a node that publishes as drivers do, and reads the bridge's diagnostics."""

import contextlib
import signal
import sys
import threading
import time

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image

from tests.ros.messages import STAMP, image, stamped
from tests.support.helpers import ROOT, freeze, wait_until

BRIDGE = sys.executable, ROOT / "producers/ros2_bridge.py", "--ros-args"


class Robot(Node):
    def __init__(self):
        super().__init__("robot")
        self._reports = {}
        self.create_subscription(DiagnosticArray, "/diagnostics", self._hear, 10)

    def driver(self, kind, topic, qos=qos_profile_sensor_data):
        """A publisher that the bridge hears from its first message on."""
        return self.drivers({topic: kind}, qos)[topic]

    def drivers(self, kinds, qos=qos_profile_sensor_data):
        publishers = {topic: self.create_publisher(kind, topic, qos) for topic, kind in kinds.items()}
        wait_until(lambda: all(publisher.get_subscription_count() for publisher in publishers.values()))
        self._reports.clear()  # The bridge's end of the match can come later than this one.
        for topic in kinds:
            self.report(topic, lambda report: report["type"])
        return publishers

    def report(self, topic, condition=bool):
        """Waits for diagnostics of the topic that meet the condition."""
        try:
            return wait_until(lambda: (report := self._reports.get(topic)) and condition(report) and report)
        except AssertionError:
            raise AssertionError(f"the last diagnostics were {self._reports.get(topic)}") from None

    def fresh_report(self, topic):
        """One that was made at least a second from now."""
        for _ in range(2):
            self._reports.clear()
            report = self.report(topic)
        return report

    def _hear(self, message):
        for status in message.status:
            values = {pair.key: int(pair.value) if pair.value.isdigit() else pair.value for pair in status.values}
            level = ["OK", "WARN", "ERROR"][status.level[0]]
            self._reports[status.hardware_id] = values | {"level": level, "message": status.message}


@contextlib.contextmanager
def running_robot():
    """Its executor runs on a thread."""
    rclpy.init()
    node, executor = Robot(), SingleThreadedExecutor()
    executor.add_node(node)
    (thread := threading.Thread(target=executor.spin)).start()
    try:
        yield node
    finally:
        executor.shutdown()
        thread.join()
        node.destroy_node()
        rclpy.try_shutdown()


@contextlib.contextmanager
def stalled(process):
    freeze(process.pid)
    yield
    process.send_signal(signal.SIGCONT)


def camera(pipe, topic, reliable=False):
    """A driver in its own process, as Fast DDS reads its settings once. It is told `(pixels, numbers, period)`."""
    with running_robot() as robot:
        publisher = robot.driver(Image, topic, 5 if reliable else qos_profile_sensor_data)
        while (order := pipe.send("ready") or pipe.recv()) != "report":
            pixels, numbers, period = order
            message, start = image(pixels), time.monotonic()
            for index, number in enumerate(numbers):
                time.sleep(max(0, start + index * period - time.monotonic()))
                publisher.publish(stamped(message, STAMP + number))
        pipe.send(robot.fresh_report(topic))
