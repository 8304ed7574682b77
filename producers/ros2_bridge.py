"""Runs the ROS 2 package in ros/ from a checkout, without building it. See docs/ros.md.

python producers/ros2_bridge.py --ros-args -p 'topics:=["/front/image_raw:cam", "/points:lidar:x,y,z,intensity"]'
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "ros"))

from ringbatch_ros.bridge import Bridge
from ringbatch_ros.main import main

__all__ = ["Bridge", "main"]

if __name__ == "__main__":
    main()
