"""Counts how many of 100 images at 30 Hz get from a driver, through the bridge, into a ring. See docs/performance.md.

python -m tests.ros.measure_losses 1920 1080
"""

import os
import subprocess
import sys
import tempfile
from unittest import mock

import numpy as np

import ringbatch as rb
from ros.ringbatch_ros import dds
from tests.support.helpers import ROOT, Child
from tests.support.isolation import isolated

SETTINGS = {
    "Fast DDS's defaults": {"FASTDDS_BUILTIN_TRANSPORTS": "DEFAULT"},
    "the bridge's own": {},
    "shared_memory.xml": {dds.profile_variable(): str(ROOT / "ros/config/shared_memory.xml")},
}


def measure(pixels, reliable):
    from tests.ros.robot import BRIDGE, camera

    streams = {"cam": {"spec": f"uint8{list(pixels.shape)}", "capacity": 8}}
    with (
        rb.Server({"streams": streams, "device": "cpu"}),
        subprocess.Popen([*BRIDGE, "-p", "topics:=['/cam:cam']"], stderr=subprocess.DEVNULL) as bridge,
    ):
        driver = Child(camera, "/cam", reliable)
        try:
            for order in [(pixels, range(100), 1 / 30), "report"]:
                driver.hear()
                driver.pipe.send(order)
            reported = driver.hear()["lost_in_middleware"]
            return 100 - rb.status("robot")["streams"]["cam"]["frames"], reported
        finally:
            driver.kill()
            bridge.terminate()


def main(width, height):
    print(f"{width}x{height} bgr8, with net.core.rmem_max = {dds.socket_limit()}")
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    for name, variables in SETTINGS.items():
        for reliable in (False, True):
            with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, variables, RINGBATCH_DIR=folder):
                lost, reported = measure(pixels, reliable)
            print(f"{name:20} {'reliable' if reliable else 'best effort':12} lost {lost:3}, reported {reported:3}")


if __name__ == "__main__":
    if sys.argv[1] == "--isolated":
        main(*map(int, sys.argv[2:]))
    else:
        print(isolated(sys.executable, "-m", "tests.ros.measure_losses", "--isolated", *sys.argv[1:]), end="")
