"""The programs in producers/ and consumers/, run as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ringbatch as rb
from tests.support.helpers import COMMAND, PATIENCE, ROOT, run, sensor_file

CAM = "cam:uint8[3,256,224]"


def test_the_plain_producer_needs_no_ringbatch(serve, launch):
    daemon = serve("--stream", CAM, "--overflow", "block", "--pull", "*")
    producer = launch(sys.executable, ROOT / "producers/plain_push.py", daemon.banner[-1].split()[1])
    with rb.Consumer("robot", "cam", 32) as consumer:
        assert [n for _ in range(8) for n in consumer.get(PATIENCE).tensor[:, 2, -1, -1].tolist()] == list(range(256))
    assert producer.wait(PATIENCE) == 0


@pytest.mark.slow
def test_the_camera_producer_sends_a_whole_file(serve, launch):
    video = sensor_file("video/cup.mp4")
    serve("--stream", CAM, "--overflow", "block")
    launch(sys.executable, ROOT / "producers/camera.py", "robot", "cam", video)
    assert sum(len(batch) for batch in rb.Consumer("robot", "cam", 32)) == 217


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_two_classifiers_label_a_real_video_from_views(serve, launch, tmp_path):
    video = sensor_file("video/cup.mp4")
    pytest.importorskip("transformers")
    (config := tmp_path / "robot.toml").write_text(run("init", "--model", "microsoft/resnet-50").stdout)
    daemon = serve(config, "--overflow", "block", "--consumers", "2", "--listen", "*")
    launch(*COMMAND, "publish", daemon.banner[-1].split()[1], "cam", video, "--rate", "max", "--end")
    program = "env", "OMP_NUM_THREADS=1", sys.executable, ROOT / "consumers/classify.py", "robot", "cam"
    for classifier in [launch(*program), launch(*program)]:
        output, errors = classifier.communicate()
        assert classifier.returncode == 0, errors
        frames = [line.split("\t") for line in output.splitlines() if not line.startswith("#")]
        assert [int(seq) for seq, *_ in frames] == list(range(217))
        assert "view: False" not in output and "[32, 3, 224, 224], view: True" in output
        assert len({label for *_, label in frames}) > 1 and any("cup" in label for *_, label in frames)


@pytest.mark.slow
def test_the_trainers_loss_falls(launch):
    pytest.importorskip("sklearn")
    output, errors = launch(sys.executable, ROOT / "consumers/train_digits.py").communicate()
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert losses[0] > 2 and losses[-1] < 0.7 and not errors


@pytest.mark.slow
def test_the_point_network_keeps_clouds_apart(serve, launch):
    serve("--stream", "lidar:float32[<=250000,3]", "--capacity", "16")
    small, large = (np.random.default_rng(0).random((n, 3), np.float32) * np.float32(n / 1000) for n in (700, 69792))
    with rb.Producer("robot", "lidar") as producer:
        producer.extend([small, large, small[:0], small[::-1], large])
        producer.end()
    output, errors = launch(sys.executable, ROOT / "consumers/point_net.py", "robot", "lidar").communicate()
    rows = np.array([line.split() for line in output.splitlines()], float)
    assert rows[:, 0].tolist() == [700, 69792, 0, 700, 69792], errors
    assert np.allclose(rows[:2], rows[3:], atol=0.002) and not np.allclose(rows[0, 1:], rows[1, 1:], atol=0.002)


def test_the_lidar_producer_sends_real_scans(serve, launch):
    scans = sensor_file("clouds")
    serve("--stream", "lidar:float32[<=250000,3]", "--capacity", "8")
    launch(sys.executable, ROOT / "producers/lidar.py", "robot", "lidar", scans)
    assert [batch.tensor.lengths.tolist() for batch in rb.Consumer("robot", "lidar", 8)] == [[6700, 69792, 69088]]


@pytest.mark.skipif(
    not os.environ.get("CI") and not Path("/usr/include/msgpack.hpp").exists(), reason="see publisher.cpp"
)
@pytest.mark.slow
def test_the_cpp_producer_builds_and_sends(serve, launch, tmp_path):
    program = tmp_path / "publisher"
    build = ["c++", "-std=c++17", "-Wall", "-Werror", "-DMSGPACK_NO_BOOST", ROOT / "producers/publisher.cpp", "-lzmq"]
    subprocess.run([*build, "-o", program], check=True)
    daemon = serve("--stream", CAM, "--pull", "*")
    assert launch(program, daemon.banner[-1].split()[1]).wait(PATIENCE) == 0
    batch = rb.Consumer("robot", "cam", 64).get(PATIENCE)
    assert batch.tensor[:, 2, -1, -1].tolist() == batch.seqs.tolist() == list(range(64)) and batch.sources[0] == "cpp"


@pytest.mark.slow
def test_the_policy_that_learnt_from_episodes_reaches_better_than_chance(launch):
    output, errors = launch(sys.executable, ROOT / "consumers/learn_to_reach.py").communicate()
    distances = dict(line.split(": ") for line in output.splitlines()[-2:])
    assert float(distances["policy"]) < 0.7 * float(distances["chance"]), output + errors


@pytest.mark.slow
def test_robots_without_torch_each_find_their_own_light(launch):
    output, errors = launch(sys.executable, ROOT / "consumers/shared_policy.py").communicate()
    policy, *robots = [line.split() for line in output.splitlines()]
    assert int(policy[3]) == 1200 > int(policy[-2]), errors
    assert len(robots) == 12 and all(float(words[2]) < 0.01 and words[-1] == "False" for words in robots)
