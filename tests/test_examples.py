"""The programs in producers/ and consumers/, run as a user would."""

import sys

import numpy as np
import pytest

import ringbatch as rb
from tests.support.helpers import COMMAND, PATIENCE, ROOT, sensor_file

CAM = "cam:uint8[3,256,224]"


def test_the_plain_producer_needs_no_ringbatch(serve, launch):
    daemon = serve("--stream", CAM, "--overflow", "block", "--pull", "*")
    producer = launch(sys.executable, ROOT / "producers/plain_push.py", daemon.banner[-1].split()[1])
    with rb.Consumer("robot", "cam", 32) as consumer:
        assert [n for _ in range(8) for n in consumer.get(PATIENCE).tensor[:, 2, -1, -1].tolist()] == list(range(256))
    assert producer.wait(PATIENCE) == 0


def test_the_camera_producer_sends_a_whole_file(serve, launch):
    video = sensor_file("video/cup.mp4")
    serve("--stream", CAM, "--overflow", "block")
    launch(sys.executable, ROOT / "producers/camera.py", "robot", "cam", video)
    assert sum(len(batch) for batch in rb.Consumer("robot", "cam", 32)) == 217


@pytest.mark.timeout(900)
def test_two_classifiers_label_a_real_video_from_views(serve, launch):
    video = sensor_file("video/cup.mp4")
    pytest.importorskip("transformers")
    daemon = serve("--stream", CAM, "--overflow", "block", "--consumers", "2", "--listen", "*")
    launch(*COMMAND, "publish", daemon.banner[-1].split()[1], "cam", video, "--rate", "max", "--end")
    program = "env", "OMP_NUM_THREADS=1", sys.executable, ROOT / "consumers/classify.py", "robot", "cam"
    for classifier in [launch(*program), launch(*program)]:
        output, errors = classifier.communicate()
        assert classifier.returncode == 0, errors
        frames = [line.split("\t") for line in output.splitlines() if not line.startswith("#")]
        assert [int(seq) for seq, *_ in frames] == list(range(217))
        assert "view: False" not in output and "[32, 3, 256, 224], view: True" in output
        assert len({label for *_, label in frames}) > 1 and any("cup" in label for *_, label in frames)


def test_the_trainers_loss_falls(launch):
    pytest.importorskip("sklearn")
    output, errors = launch(sys.executable, ROOT / "consumers/train_digits.py").communicate()
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert losses[0] > 2 and losses[-1] < 0.7 and not errors


def test_the_point_network_keeps_clouds_apart(serve, launch):
    serve("--stream", "lidar:float32[<=250000,3]", "--capacity", "16")
    small, large = (np.random.default_rng(0).random((n, 3), np.float32) * n / 1000 for n in (700, 69792))
    with rb.Producer("robot", "lidar") as producer:
        producer.extend([small, large, small[:0], small[::-1], large])
        producer.end()
    output, errors = launch(sys.executable, ROOT / "consumers/point_net.py", "robot", "lidar").communicate()
    rows = np.array([line.split() for line in output.splitlines()], float)
    assert rows[:, 0].tolist() == [700, 69792, 0, 700, 69792], errors
    assert np.allclose(rows[:2], rows[3:], atol=0.002) and not np.allclose(rows[0, 1:], rows[1, 1:], atol=0.002)
