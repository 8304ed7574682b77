import io
import socket
import threading

import numpy as np
import pytest

import ringbatch as rb
from tests.support.helpers import sensor_file

av, Image = pytest.importorskip("av"), pytest.importorskip("PIL.Image")
pytest.importorskip("pypcd4")

PCD = """VERSION 0.7
FIELDS x y z intensity label
SIZE 4 4 4 4 4
TYPE F F F F U
COUNT 1 1 1 1 1
WIDTH 2
HEIGHT 2
POINTS 4
DATA ascii
1 2 3 0.5 7
nan nan nan 0 0
4 5 6 0.25 8
7 8 9 1 9
"""


def frames(*arguments, **options):
    return [frame for frame, _ in rb.read(*arguments, **options)]


def write_video(file, kind, count, rotation=0):
    """Frames that are white in their top left quarter."""
    with av.open(file, "w", format=kind) as container:
        stream = container.add_stream("mpeg4", rate=20, width=64, height=32)
        if rotation:
            stream.set_display_rotation(rotation)
        pixels = np.zeros((32, 64, 3), np.uint8)
        pixels[:16, :32] = 255
        for _ in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    ("name", "count", "mean"),
    [
        ("source.ply", 69792, [0.2733, -1.0860, -0.6203]),
        ("target.ply", 69088, [0.3231, -0.9780, -0.6287]),
        ("parasaurolophus_6700.ply", 6700, [12.1772, -21.4604, -630.7646]),
        *[
            (f"pcd/{name}.pcd", 213, [0.0091, 0.1517, 0])
            for name in ("ascii", "ascii_with_underscore", "binary", "binary_compressed")
        ],
        *[
            (f"pcd/{name}.pcd", 8, [0.5] * 3)
            for name in ("ascii_multi_count", "ascii_organized", "binary_compressed_organized")
        ],
    ],
)
def test_real_clouds(name, count, mean):
    (points,) = frames(sensor_file(f"clouds/{name}"))
    assert points.shape == (count, 3) and points.mean(0, np.float64) == pytest.approx(mean, abs=1e-4)


def test_a_real_folder_goes_on_past_its_broken_files():
    errors = []
    clouds = frames(sensor_file("clouds/pcd"), on_error=errors.append)
    assert sorted(map(len, clouds)) == [0, 8, 8, 8, 213, 213, 213, 213]
    assert ["ascii_empty.pcd" in str(errors[0]), "ascii_invalid_header.pcd" in str(errors[1])] == [True] * len(errors)
    assert frames(sensor_file("clouds/source.ply"), "float32[<=70000,4]")[0].shape == (69792, 4)
    assert [frame.shape for frame in frames(sensor_file("images"), "uint8[3,8,6]")] == [(3, 8, 6)] * 5


@pytest.mark.parametrize(
    "saved",
    [PCD, PCD.replace("\n", "\r\n"), "\ufeff# a scan\n" + PCD + "\n\n", PCD.replace(" ", "\t").replace("\n", " \r")],
)
def test_a_clouds_fields_are_chosen_and_points_with_no_position_left_out(tmp_path, saved):
    (path := tmp_path / "SCAN.PCD").write_bytes(saved.encode())
    (frame,) = frames(path, {"points": "float32[n<=3,4]", "labels": "int64[n<=3,1]"})
    assert frame["points"].tolist() == [[1, 2, 3, 0.5], [4, 5, 6, 0.25], [7, 8, 9, 1]]
    assert frame["labels"].tolist() == [[7], [8], [9]]
    assert frames(path, fields="Z, x")[0].tolist() == [[3, 1], [6, 4], [9, 7]]
    assert np.isnan(frames(path, "float32[2,2,3]")[0][0, 1]).all()


def test_a_cloud_that_does_not_fit_is_refused_not_cut(tmp_path):
    (path := tmp_path / "a.pcd").write_text(PCD)
    for spec, fields, cause in [
        ("float32[<=2,3]", None, "3 rows of x,y,z don't fit"),
        ("int64[<=9]", "intensity", "would change"),
        ("float32[<=9,1]", "ring", "no column.*only.*label"),
    ]:
        with pytest.raises(rb.FrameError, match=f"a.pcd.*{cause}"):
            frames(path, spec, fields=fields)


def test_kitti_and_npy(tmp_path):
    points = np.arange(20, dtype=np.float32).reshape(5, 4)
    points.tofile(tmp_path / "0.bin")
    np.save(tmp_path / "1.npy", points.astype(float))
    assert [cloud.tolist() for cloud in frames(tmp_path, "float32[<=5,4]")] == [points.tolist()] * 2


def test_broken_files_are_named_and_give_no_frame(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
    np.save(pickled := io.BytesIO(), np.array([{}]))
    ply = b"ply\nformat binary_little_endian 1.0\nelement vertex 9\nproperty float x\nend_header\n1234"
    for name, data in {
        "cut.jpg": jpeg.getvalue()[:900],
        "text.png": b"hello",
        "cut.pcd": PCD[:-10].encode(),
        "cut_binary.pcd": PCD.split("ascii")[0].encode() + b"binary\n" + bytes(40),
        "cut.ply": ply,
        "cut.bin": bytes(17),
        "pickle.npy": pickled.getvalue(),
        "cut.bag": b"#ROSBAG V2.0\n",
        "cut.mcap": b"\x89MCAP0\r\n",
        "empty.mp4": b"",
    }.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(rb.FrameError, match=name):
            next(rb.read(tmp_path / name))


def test_a_folder_of_images_in_every_mode_comes_in_natural_order(tmp_path):
    colour = Image.new("RGB", (8, 8), (255, 102, 0))
    files = {"1.png": "L", "2.PNG": "RGBA", "3.JPG": "CMYK", "10.png": "P", "11.Tiff": "RGB"}
    for name, mode in files.items():
        colour.convert(mode).save(tmp_path / f"Frame{name}")
    for stray in ("notes.txt", "._Frame1.png", "Thumbs.db"):
        (tmp_path / stray).write_text("not an image")
    got = np.array([frame[:, 1, 1] for frame in frames(tmp_path, "uint8[3,4,4]")], int)
    assert np.abs(got - [[136] * 3, *[[255, 102, 0]] * 4]).max() <= 2


def test_exif_orientation_is_honoured(tmp_path):
    image, exif = Image.new("L", (32, 16)), Image.Exif()
    image.paste(255, (0, 0, 16, 8))
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    image.save(tmp_path / "a.jpg", exif=exif)
    ((frame,),) = frames(tmp_path / "a.jpg")
    assert frame.shape == (32, 16) and (frame[4::16, 4::8] > 128).tolist() == [[False, True], [False, False]]


def test_depth_maps_keep_their_values(tmp_path):
    depth = np.array([[1000, 60000]], np.uint16)
    Image.fromarray(depth).save(path := tmp_path / "depth.png")
    assert frames(path)[0].dtype == np.uint16 and frames(path, "float32[1,4]")[0].tolist() == [
        [1000, 1000, 60000, 60000]
    ]
    with pytest.raises(rb.FrameError, match=r"depth.png.*uint16"):
        frames(path, "uint8[1,1,2]")


def test_images_go_to_a_converting_stream_as_it_expects_them(tmp_path):
    Image.new("RGB", (40, 10), (255, 102, 0)).save(path := tmp_path / "a.png")
    ring = rb.Ring("uint8[3,8,8]", device="cpu", convert={"color": "bgr", "resize": "letterbox"})
    ring.extend(frames(path, ring.spec))
    frame = ring.consumer().get().tensor[0]
    assert frame[:, 4, 4].tolist() == [255, 102, 0] and not frame[:, 0].any()


def test_a_videos_rotation_and_stamps_are_honoured(tmp_path):
    write_video(str(path := tmp_path / "phone.mp4"), "mp4", 3, rotation=-90)
    assert [(frame.shape, stamp) for frame, stamp in rb.read(path)] == [((3, 64, 32), n * 50_000_000) for n in range(3)]
    assert (frames(path, "uint8[8,4]")[0][1::5, ::3] > 128).tolist() == [[False, True], [False, False]]


def test_a_video_that_is_cut_off_says_so(tmp_path):
    data = sensor_file("video/vtest.avi").read_bytes()
    (path := tmp_path / "cut.avi").write_bytes(data[: len(data) // 20])
    with pytest.raises(rb.FrameError, match=r"cut.avi.*(cut off|damaged)"):
        frames(path, "uint8[3,8,8]")


def test_a_live_source_is_opened_again_when_it_drops(caplog):
    write_video(clip := io.BytesIO(), "mpegts", 10)
    with socket.create_server(("127.0.0.1", 0)) as server:

        def camera():
            for _ in range(2):
                with server.accept()[0] as connection:
                    connection.sendall(clip.getvalue())

        threading.Thread(target=camera, daemon=True).start()
        readings = rb.read(f"tcp://user:secret@127.0.0.1:{server.getsockname()[1]}", "uint8[3,8,8]")
        stamps = [next(readings).stamp for _ in range(20)]
    assert stamps == sorted(stamps) and "Trying again" in caplog.text and "secret" not in caplog.text
