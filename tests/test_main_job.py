"""A real video goes over ZeroMQ and as a camera through a ring that converts, to two models that check every frame."""

import json
import os
import signal

import av
import torch
from torch.nn.functional import interpolate

import ringbatch as rb
from tests.support.helpers import COMMAND, PATIENCE, sensor_file

SIZE = 120, 160


def the_slow_way(video):
    with av.open(video) as container:
        for frame in container.decode(video=0):
            image = torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)[None] / 255
            yield interpolate(image, SIZE, mode="bilinear")[0]


def run_model(pipe, video):
    """Each frame must be close to the one with its number, and closer to it than to any that differs from that."""
    torch.set_num_threads(1)
    expected, seqs, all_views = torch.stack(list(the_slow_way(video))), {"zmq": [], "camera": []}, True
    with rb.Consumer("robot", "cam", 8, max_wait=0.2) as consumer, torch.inference_mode():
        model, expected = torch.nn.Conv2d(3, 4, 16, 16).to(consumer.device), expected.to(consumer.device)
        pipe.send("ready")
        while min(map(len, seqs.values())) < len(expected):
            batch = consumer.get(PATIENCE)
            wanted = expected[batch.seqs % len(expected)]
            errors = (batch.tensor - wanted).abs().mean((1, 2, 3))
            before = expected[(batch.seqs - 1) % len(expected)]
            assert errors.max() < 2 / 255 and (errors <= (batch.tensor - before).abs().mean((1, 2, 3)) + 1e-4).all()
            assert torch.allclose(model(batch.tensor), model(wanted), atol=0.05)
            all_views &= batch.is_view
            for source, seq in zip(batch.sources, batch.seqs.tolist(), strict=True):
                seqs[source].append(seq)
        in_order = all(numbers == list(range(len(numbers))) for numbers in seqs.values())
        pipe.send((consumer.device.type, all_views, in_order))


def test_two_models_get_every_frame_of_a_video_as_views(device, serve, launch, spawn, tmp_path):
    video = str(os.environ.get("RINGBATCH_TEST_VIDEO") or sensor_file("video/cup.mp4"))
    (config := tmp_path / "robot.toml").write_text(f"""
        streams.cam = {{ spec = "float32[3,120,160]", convert = {{ resize = "stretch", scale = {1 / 255} }} }}
    """)
    ring = "--device", device, "--capacity", "21", "--hold", "64", "--overflow", "block", "--consumers", "2"
    daemon = serve(config, *ring, "--listen", "*")
    models = [spawn(run_model, video) for _ in range(2)]
    assert [model.hear() for model in models] == ["ready"] * 2
    config.write_text(f"cameras.camera = {json.dumps(video)}\n{config.read_text()}")
    daemon.send_signal(signal.SIGHUP)
    publisher = launch(*COMMAND, "publish", daemon.banner[-1].split()[1], "cam", video, "--source", "zmq")
    assert [model.hear() for model in models] == [(device, True, True)] * 2
    assert publisher.wait(PATIENCE) == 0
