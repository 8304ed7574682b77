"""Stopping both ROS programs at the worst moment. Run by test_ros.py, in a network of its own."""

import sys

import pytest
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image

import ringbatch as rb
from tests.ros.messages import STAMP, image
from tests.support.helpers import PATIENCE, wait_until

# rclpy's C++ calls this constructor as it takes a message, and turns an exception there into a RuntimeError.
SIGNAL_WHILE_TAKING = """import signal, threading
from sensor_msgs.msg import Image
construct = Image.__init__
def interrupted(message, **fields):
    if threading.current_thread() is threading.main_thread():
        signal.raise_signal(signal.{name})
        signal.raise_signal(signal.{name})
        print("the take went on", flush=True)
    construct(message, **fields)
Image.__init__ = interrupted
"""
BRIDGE = "from producers.ros2_bridge import main; main()"
LABELLER = "from consumers import ros2_node as node; node.resnet = lambda *_: {model}; node.main()"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_the_bridge_sends_the_message_that_it_was_taking_and_ends(ros, launch, cleanup, name):
    cleanup.enter_context(rb.Server({"streams": {"cam": "uint8[48,64,3]"}, "device": "cpu"}))
    cam = cleanup.enter_context(rb.Consumer("robot", "cam"))
    program = SIGNAL_WHILE_TAKING.format(name=name) + BRIDGE
    bridge = launch(sys.executable, "-c", program, "--ros-args", "-p", f"topics:=['/{name}:cam']")
    ros.driver(Image, f"/{name}").publish(image())
    output, log = bridge.communicate(timeout=PATIENCE)
    assert (bridge.returncode, output) == (0, "the take went on\n") and "invalid" not in log, log
    assert cam.get(PATIENCE).stamps.tolist() == [STAMP]


def label_until_the_end(ros, launch, program):
    node = launch(sys.executable, "-c", program)
    camera = ros.create_publisher(Image, "image", qos_profile_sensor_data)
    wait_until(lambda: camera.publish(image()) or node.poll() is not None, 120)
    return node.returncode, *node.communicate()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_the_labeller_finishes_its_take_and_ends(ros, launch, name):
    program = SIGNAL_WHILE_TAKING.format(name=name) + LABELLER.format(model="lambda images: images[:, 0].abs()")
    status, output, log = label_until_the_end(ros, launch, program)
    assert (status, output) == (0, "the take went on\n") and "invalid" not in log, log


def test_the_labeller_fails_when_its_model_does(ros, launch):
    status, _, log = label_until_the_end(ros, launch, LABELLER.format(model="lambda images: 1 / 0"))
    assert status == 1 and log.count("Traceback") == 1 and "ZeroDivisionError" in log, log
