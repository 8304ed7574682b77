import importlib.util
import sys
from pathlib import Path

import pytest

from tests.support.isolation import need, pass_in_isolation


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_nodes_over_real_dds(tmp_path):
    if sys.version_info[:2] != (3, 11) and not importlib.util.find_spec("rclpy"):
        pytest.skip("CI's rclpy is for Python 3.11")
    need(importlib.util.find_spec("rclpy"), "rclpy: see docs/ros.md")
    pass_in_isolation(Path(__file__).with_name("isolated_nodes.py"), tmp_path / "inner")
