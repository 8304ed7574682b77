"""consumers/watch_cameras.py, with its config and a real model."""

import sys

import av
import pytest
from PIL import Image

from tests.support.helpers import ROOT, sensor_file


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_each_camera_s_objects_are_told_apart(serve, launch, monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    with av.open(str(fruit := tmp_path / "fruit.mp4"), "w") as output:
        stream = output.add_stream("libx264", 5, width=512, height=512)
        frame = av.VideoFrame.from_image(Image.open(sensor_file("images/orange.jpg")))
        output.mux([*stream.encode(frame), *stream.encode()])
    monkeypatch.setenv("DOOR_URL", str(sensor_file("video/vtest.avi")))
    monkeypatch.setenv("YARD_URL", str(fruit))
    example = ROOT / "consumers/watch_cameras"
    serve(example.with_suffix(".toml"))
    program = launch(sys.executable, example.with_suffix(".py"), "site", "cam", "--batches", "1")
    output, errors = program.communicate()
    assert program.returncode == 0, errors
    seen = {camera: objects for camera, _, objects in (line.split("\t") for line in output.splitlines())}
    assert "person" in seen["door"] and "orange" in seen["yard"] and "person" not in seen["yard"]
