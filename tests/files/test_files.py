import io

import numpy as np
import pytest

import ringbatch as rb

Image = pytest.importorskip("PIL.Image")


def test_broken_files_are_named_and_give_no_frame(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
    np.save(pickled := io.BytesIO(), np.array([{}]))
    ply = b"ply\nformat binary_little_endian 1.0\nelement vertex 9\nproperty float x\nend_header\n1234"
    pcd = b"FIELDS x y z\nPOINTS 2\nDATA "
    for name, data in {
        "cut.jpg": jpeg.getvalue()[:900],
        "text.png": b"hello",
        "cut.pcd": pcd + b"ascii\n1 2 3\n",
        "cut_binary.pcd": pcd + b"binary\n" + bytes(20),
        "cut.ply": ply,
        "cut.bin": bytes(17),
        "pickle.npy": pickled.getvalue(),
        "cut.bag": b"#ROSBAG V2.0\n",
        "cut.mcap": b"\x89MCAP0\r\n",
        "empty.mp4": b"",
        "empty.db3": b"",
        "cut.pgm": b"P5 4 4 4095 ab",
        "cut.tif": b"II*\0",
        "cut_lzf.pcd": pcd + b"binary_compressed\n" + bytes(4),
    }.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(rb.FrameError, match=name):
            next(rb.read(tmp_path / name))


@pytest.mark.parametrize(
    "names",
    [
        "100.05 100.1 100.15 100.2 101 101.5",
        "1673400472.038356501 1673400472.038356502 1673400472.1 1673400473.0",
        "cam1_9.95 cam1_10.0 cam1_10.25 Cam1_10.3 cam2_1.5",
        "take1.1 take1.2 take1.9 take1.10 take1.11 take2.1",
        "2024.1.9 2024.1.10 2024.2.1",
        "1e5 1e10 2e1 a-2 a-10",
    ],
)
def test_files_come_in_the_order_of_their_times_or_counters(tmp_path, names):
    for index, name in enumerate(names.split()):
        np.full(4, index, "f4").tofile(tmp_path / f"{name}.bin")
    assert [frame[0, 0] for frame, _ in rb.read(tmp_path)] == list(range(len(names.split())))


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("2", ". For a camera, give its device, such as /dev/video2."),
        ("127.0.0.1:8554/door", '. If it is a URL, start it with a scheme such as "rtsp://".'),
        ("clips/12:30.mp4", "."),
    ],
)
def test_a_camera_that_is_taken_for_a_file_gets_advice(monkeypatch, tmp_path, typed, advice):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rb.FrameError) as refusal:
        rb.read(typed)
    assert str(refusal.value) == f'can\'t read "{typed}": there is no such file{advice}'
