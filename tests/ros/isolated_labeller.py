"""The node with a ring inside. Run by test_ros.py, in a network of its own."""

import signal
import sys
import threading

import numpy as np
import pytest
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image

import ringbatch as rb
from consumers.ros2_node import Labeller
from tests.ros.messages import PIXELS, STAMP, image
from tests.support.helpers import PATIENCE, ROOT, wait_until


def test_the_node_takes_images_while_its_model_is_busy_and_answers_with_their_stamps(ros, cleanup):
    free, heard = threading.Event(), []

    def brightness(images):
        free.wait()
        return ((images[:, 0, :2, :3] * 0.229 + 0.485) * 255).round()

    node = Labeller(brightness)
    cleanup.callback(node.destroy_node)
    cleanup.callback(free.set)
    ros.executor.add_node(node)
    cleanup.callback(ros.executor.remove_node, node)
    labels = ros.create_subscription(Image, "labels", heard.append, 10)
    camera = ros.create_publisher(Image, "image", qos_profile_sensor_data)
    wait_until(lambda: camera.get_subscription_count() and ros.count_publishers(labels.topic_name))
    with node.ring.consumer(latest=True, copy=True) as watcher:
        for n in range(30):
            camera.publish(image(np.full_like(PIXELS, n), STAMP + n))
            assert watcher.get(PATIENCE).stamps.tolist() == [STAMP + n]
    assert not heard
    free.set()
    wait_until(lambda: heard and rb.from_ros(heard[-1], "uint16[2,3]").stamp == STAMP + 29)
    for message in heard:
        classes, stamp = rb.from_ros(message, "uint16[2,3]")
        assert (classes == stamp - STAMP).all() and message.header.frame_id == "base"
    assert 4 < len(heard) < 30


def test_the_node_runs_as_a_program(ros, launch, tmp_path):
    transformers = pytest.importorskip("transformers")
    small = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, num_labels=5)
    transformers.ResNetForImageClassification(small).save_pretrained(tmp_path / "model")
    program = ROOT / "consumers/ros2_node.py"
    node, heard = (
        launch(sys.executable, program, "--ros-args", "-p", f"model:={tmp_path}/model", "-r", "image:=/cam"),
        [],
    )
    ros.create_subscription(Image, "labels", heard.append, 10)
    camera = ros.create_publisher(Image, "/cam", qos_profile_sensor_data)
    wait_until(camera.get_subscription_count, 120)
    wait_until(lambda: camera.publish(image()) or heard)
    classes, stamp = rb.from_ros(heard[0], "uint16[7,7]")
    assert stamp == STAMP and (heard[0].height, heard[0].width) == (7, 7) and classes.max() < 5
    node.send_signal(signal.SIGINT)
    assert node.wait(PATIENCE) == 0, node.stderr.read()
