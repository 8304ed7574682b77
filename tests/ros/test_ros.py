import importlib.util
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ros.ringbatch_ros import dds
from tests.support.isolation import need, pass_in_isolation


@pytest.mark.timeout(900)
@pytest.mark.slow
@pytest.mark.parametrize("part", ["bridge", "package", "labeller", "signals"])
def test_over_real_dds(tmp_path, part):
    if sys.version_info[:2] != (3, 11) and not importlib.util.find_spec("rclpy"):
        pytest.skip("CI's rclpy is for Python 3.11")
    need(importlib.util.find_spec("rclpy"), "rclpy: see docs/ros.md")
    need(part != "package" or shutil.which("colcon"), "colcon: see docs/ros.md")
    pass_in_isolation(Path(__file__).with_name(f"isolated_{part}.py"), tmp_path / "inner")


def test_the_bridge_takes_a_large_socket_where_linux_allows_one():
    profile, _ = dds.choose({"RMW_IMPLEMENTATION": "rmw_fastrtps_cpp", "ROS_LOCALHOST_ONLY": "0"}, 4 << 20)
    assert int(ElementTree.parse(profile).findtext(".//{*}receiveBufferSize")) >= 4 << 20
    profile, line = dds.choose({}, 212992)
    assert profile is None and "sysctl -w net.core.rmem_max=" in line


@pytest.mark.parametrize(
    "environment",
    [
        {"FASTRTPS_DEFAULT_PROFILES_FILE": "mine.xml"},
        {"FASTDDS_DEFAULT_PROFILES_FILE": "mine.xml"},
        {"FASTDDS_BUILTIN_TRANSPORTS": "LARGE_DATA"},
        {"ROS_LOCALHOST_ONLY": "1"},
        {"RMW_IMPLEMENTATION": "rmw_cyclonedds_cpp"},
        {},
    ],
)
def test_the_users_own_middleware_settings_are_kept(environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not environment:
        (tmp_path / "DEFAULT_FASTRTPS_PROFILES.xml").touch()
    assert dds.choose(environment, 64 << 20)[0] is None
