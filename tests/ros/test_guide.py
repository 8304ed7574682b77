"""The part of docs/ros.md that needs no ROS."""

import numpy as np
import torch

import ringbatch as rb
from tests.support.helpers import PATIENCE, ROOT, blocks

MS = 1_000_000


def test_the_guides_model_gets_a_cloud_with_its_image_and_motion(tmp_path, cleanup, device):
    guide, seen = ROOT / "docs/ros.md", []
    (tmp_path / "robot.toml").write_text(f'device = "{device}"\n' + blocks(guide, "toml")[0])
    cleanup.enter_context(rb.Server(tmp_path / "robot.toml"))
    cam, imu, lidar = (cleanup.enter_context(rb.Producer("robot", name)) for name in ("cam", "imu", "lidar"))
    cam.extend([np.full((48, 64, 3), n, np.uint8) for n in range(6)], stamps=[(5 + 50 * n) * MS for n in range(6)])
    imu.extend(torch.arange(30.0)[:, None].expand(30, 10), stamps=[10 * n * MS for n in range(30)])
    lidar.extend([torch.ones(n, 4) for n in (1, 2)], stamps=[100 * MS, 200 * MS])
    for producer in cam, imu, lidar:
        producer.end(), producer.flush(PATIENCE)

    def model(points, image, motion):
        seen.append((len(points), round(float(image.max()) * 255), motion[:, 0].tolist()))

    exec(blocks(guide, "py")[0].replace("inputs)", "inputs, max_age=None)"), {"model": model})
    assert seen == [(2, 4, [20, 18, 16, 14, 12])]
