"""The package as colcon installs it. Run by test_ros.py, in a network of its own."""

import os
import signal

import numpy as np
import pytest
from sensor_msgs.msg import Image, Imu, PointCloud2

import ringbatch as rb
from ros.ringbatch_ros import dds
from tests.ros import launching
from tests.ros.messages import STAMP, cloud, image, imu
from tests.ros.robot import camera, stalled
from tests.support.helpers import PATIENCE, ROOT, blocks

LARGE = np.random.default_rng(1).integers(0, 256, (480, 640, 3), np.uint8)


@pytest.fixture(scope="module")
def sourced(tmp_path_factory):
    return launching.build(tmp_path_factory.mktemp("workspace"))


@pytest.fixture
def ros2_launch(launch, sourced, tmp_path):
    def start(variables=None, **arguments):
        command = launching.command_of("ringbatch_ros", "bridge.launch.xml", sourced, **arguments)
        own = {"RINGBATCH_DIR": os.environ["RINGBATCH_DIR"], **(variables or {})}
        return launch(*command, env=sourced | own, cwd=tmp_path)

    return start


@pytest.fixture
def cam(cleanup):
    cleanup.enter_context(rb.Server({"streams": {"cam": "uint8[480,640,3]"}, "device": "cpu"}))
    return cleanup.enter_context(rb.Consumer("robot", "cam"))


def test_the_guides_robot_from_the_launch_file_to_matched_batches(ros, ros2_launch, tmp_path, cleanup):
    guide = ROOT / "docs/ros.md"
    (tmp_path / "robot.toml").write_text('device = "cpu"\n' + blocks(guide, "toml")[0])
    (tmp_path / "bridge.yaml").write_text(blocks(guide, "yaml")[0])
    cleanup.enter_context(rb.Server(tmp_path / "robot.toml"))
    bridge = ros2_launch(params=tmp_path / "bridge.yaml")
    drivers = ros.drivers({"/front/image_raw": Image, "/points": PointCloud2, "/imu": Imu})
    for publisher, message in zip(drivers.values(), [image(), cloud(), imu()], strict=True):
        publisher.publish(message)
    consumers = {name: cleanup.enter_context(rb.Consumer("robot", name)) for name in ("lidar", "cam", "imu")}
    match = rb.Sync(consumers, on="lidar", tolerance=0.02, between=["imu"]).get(PATIENCE)
    assert [match[name].sources for name in ("cam", "lidar", "imu")] == [[topic] for topic in drivers]
    assert match["lidar"].tensor[0].tolist() == [[1, 2, 3, 9], [4, 5, 6, 8]]
    bridge.send_signal(signal.SIGINT)
    assert bridge.wait(PATIENCE) == 0
    log = "".join(bridge.communicate()).splitlines()
    assert all(line.startswith("[INFO]") or "keeps its default buffers" in line for line in log), log


@pytest.mark.parametrize("settings", ["launch file alone", "shared memory"])
def test_no_large_image_is_lost_while_the_bridge_stalls(settings, ros2_launch, sourced, cam, spawn, monkeypatch):
    variables = {}
    if settings == "shared memory":
        profile = launching.prefix_of("ringbatch_ros", sourced) / "share/ringbatch_ros/config/shared_memory.xml"
        variables = {dds.profile_variable(): str(profile)}
    elif dds.socket_limit() < dds.LEAST_SOCKET_LIMIT:
        pytest.skip("net.core.rmem_max is too low")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    bridge, driver = ros2_launch(variables), spawn(camera, "/front/image_raw")
    driver.hear()
    for lap in range(3):
        numbers = range(4 * lap, 4 * lap + 4)
        with stalled(bridge):
            driver.pipe.send((LARGE + lap, numbers, 0))
            driver.hear()
        for n in numbers:
            batch = cam.get(PATIENCE)
            assert batch.stamps.tolist() == [STAMP + n] and np.array_equal(batch.tensor[0], LARGE + lap)


def test_every_image_that_default_buffers_lose_is_reported(ros, ros2_launch, cam):
    bridge = ros2_launch({"FASTDDS_BUILTIN_TRANSPORTS": "DEFAULT"})
    driver = ros.driver(Image, "/front/image_raw")
    driver.publish(image())
    cam.get(PATIENCE)
    with stalled(bridge):
        for _ in range(4):
            driver.publish(image(LARGE))
    driver.publish(image())
    report = ros.report("/front/image_raw", lambda report: report["sent"] > 1 and report["lost_in_middleware"])
    assert (report["level"], report["sent"], report["lost_in_middleware"]) == ("WARN", 2, 4)
    bridge.send_signal(signal.SIGINT)
    assert "/front/image_raw has lost 4 messages: the middleware" in bridge.communicate(timeout=PATIENCE)[1]
