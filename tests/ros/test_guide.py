"""The part of docs/ros.md that needs no ROS."""

import numpy as np
import torch

import ringbatch as rb
from tests.support.helpers import ROOT, blocks

MILLISECOND = 1_000_000


def test_the_guides_model_gets_each_cloud_with_its_image_motion_and_calibration(tmp_path, cleanup, device):
    guide, seen = ROOT / "docs/ros.md", []
    (tmp_path / "robot.toml").write_text(f'device = "{device}"\n' + blocks(guide, "toml")[0])
    cleanup.enter_context(rb.Server(tmp_path / "robot.toml"))
    sensor, reader = blocks(guide, "py")
    camera = [(np.full((48, 64, 3), n, np.uint8), (5 + 50 * n) * MILLISECOND) for n in range(6)]
    exec(sensor, {"camera": camera, "K": [500, 0, 32]})
    with rb.Producer("robot", "imu") as imu, rb.Producer("robot", "lidar") as lidar:
        imu.extend(torch.zeros(30, 10), stamps=[10 * n * MILLISECOND for n in range(30)])
        for n in (1, 2):
            lidar.push(torch.ones(n, 4), stamp=100 * n * MILLISECOND)
        lidar.end()

    class Model(torch.nn.Conv2d):
        def forward(self, points, image, motion, matrix):
            seen.append((len(points), round(float(image.max()) * 255), len(motion), matrix))
            return super().forward(image)

    exec(reader, names := {"model": Model(3, 1, 1)})
    for consumer in names["consumers"].values():
        consumer.close()
    assert seen == [(1, 2, 11, [500, 0, 32]), (2, 4, 10, [500, 0, 32])]
