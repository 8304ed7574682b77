"""A real video goes over ZeroMQ, through a ring, to two model processes that check every frame."""

import os
import zlib

import av
import torch

import ringbatch as rb
from tests.support.helpers import COMMAND, PATIENCE, sensor_file


def run_model(pipe):
    torch.set_num_threads(1)
    checksums, all_views = [], True
    with rb.Consumer("robot", "cam", 8) as consumer, torch.inference_mode():
        model = torch.nn.Conv2d(3, 4, 16, 16).to(consumer.device)
        for batch in consumer:
            on_host = batch.tensor.cpu()
            assert torch.allclose(model(batch.tensor / 255), model(on_host.to(consumer.device) / 255), atol=1e-4)
            checksums += [zlib.crc32(frame.numpy()) for frame in on_host]
            all_views &= batch.is_view
        pipe.send((consumer.device.type, all_views, checksums))


def test_two_models_get_every_frame_of_a_video_as_views(device, serve, launch, spawn):
    video = os.environ.get("RINGBATCH_TEST_VIDEO") or sensor_file("video/cup.mp4")
    with av.open(video) as container:
        frames = (frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in container.decode(video=0))
        shapes, expected = zip(*((frame.shape, zlib.crc32(frame.tobytes())) for frame in frames), strict=True)
    ring = "--device", device, "--capacity", "21", "--hold", "64", "--overflow", "block", "--consumers", "2"
    daemon = serve("--stream", f"cam:uint8{list(shapes[0])}", *ring, "--listen", "*")
    models = [spawn(run_model) for _ in range(2)]
    publisher = launch(*COMMAND, "publish", daemon.banner[-1].split()[1], "cam", video, "--rate", "max", "--end")
    assert [model.hear() for model in models] == [(device, True, list(expected))] * 2
    assert publisher.wait(PATIENCE) == 0
