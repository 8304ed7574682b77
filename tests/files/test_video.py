import io
import itertools
import socket
import struct
import tempfile
import threading

import numpy as np
import pytest

import ringbatch as rb
from ringbatch.files.picture import Picture
from ringbatch.frames.spec import Spec
from ringbatch.video.frames import image_of, reformat
from tests.support.helpers import sensor_file

av = pytest.importorskip("av")


def frames(*arguments, **options):
    return [frame for frame, _ in rb.read(*arguments, **options)]


def write_video(file, kind, count):
    """Frames that are white in their top left quarter."""
    with av.open(file, "w", format=kind) as container:
        stream = container.add_stream("mpeg4", rate=20, width=64, height=32)
        pixels = np.zeros((32, 64, 3), np.uint8)
        pixels[:16, :32] = 255
        for _ in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def set_display_matrix(path, a, b, c, d):
    data, matrix = path.read_bytes(), struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    at = data.index(b"tkhd") + 44
    path.write_bytes(data[:at] + matrix + data[at + 36 :])


def test_a_videos_rotation_and_stamps_are_honoured(tmp_path):
    write_video(str(path := tmp_path / "phone.mp4"), "mp4", 3)
    set_display_matrix(path, 0, 1, -1, 0)  # A quarter turn clockwise.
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


BLOCKS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
OPTIONS = {
    "libx264": {"g": "10", "sc_threshold": "0"},
    "libx265": {"x265-params": "log-level=none:keyint=10", "preset": "ultrafast"},
    "libvpx-vp9": {"g": "10", "deadline": "realtime"},
    "mpeg4": {"bf": "2"},
}


def write_clip(path, codec="libx264", count=40, pixel_format="yuv420p", muxer=None):
    """Blocks that move a pixel in each frame, at 10 frames a second."""
    with av.open(str(path), "w", options=muxer) as container:
        container.metadata["title"] = "cafXX"
        stream = container.add_stream(codec, rate=10, width=64, height=48, options=OPTIONS.get(codec, {}))
        stream.codec_context.pix_fmt = pixel_format
        for index in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(BLOCKS, index, 1))))
        container.mux(stream.encode())
    return path


def remux(source, target, change):
    with av.open(str(source)) as given, av.open(str(target), "w") as out:
        stream = out.add_stream_from_template(given.streams.video[0])
        for index, packet in enumerate(packet for packet in given.demux() if packet.size):
            change(index, packet)
            packet.stream = stream
            out.mux(packet)
    return target


def read(path, spec=None):
    errors = []
    return list(rb.read(path, spec, on_error=errors.append)), [str(error) for error in errors]


def steps(readings):
    return {later.stamp - earlier.stamp for earlier, later in itertools.pairwise(readings)}


def test_a_real_videos_colours_and_rate():
    readings = list(itertools.islice(rb.read(sensor_file("video/cup.mp4")), 12))
    with av.open(str(sensor_file("video/cup.mp4"))) as container:
        first = next(container.decode(video=0))
    assert np.array_equal(readings[0].frame, first.to_ndarray(format="rgb24").transpose(2, 0, 1))
    exact = first.reformat(format="yuv444p").to_ndarray(format="gbrp")  # The usual way to 8 bits is a level too dark.
    resized = next(iter(rb.read(sensor_file("video/cup.mp4"), "uint8[3,240,320]")))
    assert resized.frame.mean((1, 2)) == pytest.approx(exact.mean((0, 1)), abs=0.3)
    assert list(steps(readings)) == pytest.approx([1e9 / 26.777] * len(steps(readings)), rel=1e-2)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *[(f"a.{suffix}", "libx264") for suffix in ("avi", "h264", "mp4", "mkv", "ts", "m2ts", "flv")],
        *[("a.hevc", "libx265"), ("a.ts", "libx265"), ("a.avi", "mpeg4"), ("a.webm", "libvpx-vp9")],
    ],
)
def test_a_whole_video_has_every_frame_at_its_rate(tmp_path, name, codec):
    readings, errors = read(write_clip(tmp_path / name, codec))
    assert (len(readings), steps(readings), errors) == (40, {100_000_000}, [])


def test_an_mp4_with_times_in_the_order_of_decoding_is_stamped_in_order(tmp_path):
    path = remux(
        write_clip(tmp_path / "a.mp4"), tmp_path / "b.mp4", lambda _, packet: setattr(packet, "pts", packet.dts)
    )
    assert steps(read(path)[0]) == {100_000_000}


def test_stamps_go_on_where_recordings_were_joined(tmp_path):
    (path := tmp_path / "b.ts").write_bytes(write_clip(tmp_path / "a.ts").read_bytes() * 2)
    readings, _ = read(path)
    assert len(readings) >= 78 and min(steps(readings)) > 0


def test_a_video_that_was_trimmed_by_stream_copy_is_whole(tmp_path):
    def shift(_, packet):
        packet.pts, packet.dts = (time - int(1.5 / packet.time_base) for time in (packet.pts, packet.dts))

    readings, errors = read(remux(write_clip(tmp_path / "a.mp4"), tmp_path / "b.mp4", shift))
    assert (len(readings), errors) == (25, [])


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [
        *[(f"a.{suffix}", "libx264", None) for suffix in ("mkv", "ts", "avi", "flv")],
        ("a.ts", "libx265", None),
        ("a.webm", "libvpx-vp9", {"live": "1"}),
        ("a.mp4", "libx264", {"movflags": "faststart"}),
        ("a.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_a_cut_video_gives_its_whole_frames_and_one_error(tmp_path, name, codec, muxer):
    whole, errors = read(path := write_clip(tmp_path / name, codec, muxer=muxer))
    assert not errors
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 8 // 10 | 1])
    readings, (error,) = read(path)
    assert 10 < len(readings) < 40 and f"cut off after {len(readings)} frames" in error
    assert {frame.tobytes() for frame, _ in readings} <= {frame.tobytes() for frame, _ in whole}


def test_an_mp4_that_lost_its_index_says_so(tmp_path):
    (path := tmp_path / "b.mp4").write_bytes(write_clip(tmp_path / "a.mp4").read_bytes()[:3000])
    with pytest.raises(rb.FrameError, match="cut off before its index"):
        rb.read(path)


@pytest.mark.parametrize("damaged", [10, 14])
def test_reading_goes_on_at_the_key_frame_after_damage(tmp_path, damaged):
    def spoil(index, packet):
        if index == damaged:
            packet.update(b"\xff" * packet.size)

    path = write_clip(tmp_path / "a.mp4")
    whole = {stamp: frame for frame, stamp in read(path)[0]}
    readings, (error,) = read(remux(path, tmp_path / "b.mp4", spoil))
    assert {*range(10), *range(20, 40)} <= {stamp // 10**8 for _, stamp in readings} and len(readings) == 20 + damaged
    assert all(np.array_equal(frame, whole[stamp]) for frame, stamp in readings) and "next key frame" in error


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_a_hole_in_the_container_is_reported(tmp_path, name):
    muxer = {"cluster_time_limit": "900"} if name.endswith("mkv") else {}
    data = bytearray((path := write_clip(tmp_path / name, muxer=muxer)).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 1000] = bytes(1000)
    path.write_bytes(data)
    readings, errors = read(path)
    assert 20 <= len(readings) < 40 and "damaged" in errors[0]


def test_latin_1_metadata_and_a_file_in_shared_memory_are_ordinary(tmp_path):
    with tempfile.NamedTemporaryFile(suffix=".avi", dir="/dev/shm", buffering=0) as file:
        file.write(write_clip(tmp_path / "a.avi", count=3).read_bytes().replace(b"cafXX", b"caf\xe9 "))
        assert len(frames(file.name)) == 3


@pytest.mark.parametrize(("codec", "pixel_format"), [("ffv1", "gray16le"), ("png", "gray16be"), ("ffv1", "gray12le")])
def test_a_depth_video_keeps_its_values(tmp_path, codec, pixel_format):
    depth = np.array([[1500, 4000]], np.uint16).repeat(32, 1).repeat(48, 0)
    with av.open(str(path := tmp_path / ("depth.mov" if codec == "png" else "depth.mkv")), "w") as container:
        stream = container.add_stream(codec, rate=10, width=64, height=48)
        stream.codec_context.pix_fmt = pixel_format
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(depth, pixel_format)))
        container.mux(stream.encode())
    assert frames(path)[0].dtype == np.uint16 and np.array_equal(frames(path)[0][0], depth)
    assert set(frames(path, "float32[5,7]")[0].ravel()) == {1500, 4000}
    readings, (error,) = read(path, "uint8[48,64]")
    assert not readings and "Make the stream uint16" in error


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv422p"])
def test_every_display_matrix_is_honoured(tmp_path, pixel_format):
    path = write_clip(tmp_path / "a.mp4", count=1, pixel_format=pixel_format)
    stored = frames(path)[0]
    y, x = np.indices(stored.shape[1:])
    for one, other in itertools.product((1, -1), repeat=2):
        for a, b, c, d in ((one, 0, 0, other), (0, one, other, 0)):
            set_display_matrix(path, a, b, c, d)
            across, down = a * x + c * y, b * x + d * y
            shown = frames(path)[0][:, down - down.min(), across - across.min()]
            assert np.abs(shown.astype(int) - stored).max() <= 1


def test_motion_jpeg_is_turned_as_its_exif_says(tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    (exif := pillow.Exif()).update({274: 6, 271: "a maker"})
    pillow.fromarray(BLOCKS).save(jpeg := io.BytesIO(), "JPEG", exif=exif, quality=100, subsampling=0)
    (path := tmp_path / "a.mjpeg").write_bytes(jpeg.getvalue() * 2)
    assert np.abs(frames(path, "uint8[64,48,3]")[1].astype(int) - np.rot90(BLOCKS, -1)).max() <= 3


def test_raw_video_that_is_stored_from_the_bottom_up(tmp_path):
    data = write_clip(path := tmp_path / "a.avi", "rawvideo", 2, "bgr24").read_bytes()
    assert np.array_equal(frames(path, "uint8[48,64,3]")[0], BLOCKS)
    path.write_bytes(data.replace(struct.pack("<2i", 64, -48), struct.pack("<2i", 64, 48)))
    assert np.array_equal(frames(path, "uint8[48,64,3]")[0], BLOCKS[::-1])


def test_a_10_bit_video_suits_every_dtype_at_any_size(tmp_path):
    path = write_clip(tmp_path / "a.mkv", "ffv1", 1, "yuv444p10le")
    assert frames(path)[0].dtype == np.uint8
    for dtype, white in (("uint8", 255), ("uint16", 1023), ("float32", 1)):
        assert np.abs(frames(path, f"{dtype}[6,8,3]")[0] * (255 / white) - BLOCKS[::8, ::8]).max() <= 2.5


def test_a_stream_of_yuv_gets_a_videos_planes_if_their_matrix_agrees(tmp_path):
    path = write_clip(tmp_path / "a.mp4", count=1)
    with av.open(str(path)) as container:
        planes = next(container.decode(video=0)).to_ndarray()
    agrees, differs = (
        rb.Ring("uint8[3,48,64]", convert={"color": "i420", "matrix": matrix}, device="cpu")
        for matrix in ("bt601", "bt709")
    )
    assert np.array_equal(frames(path, agrees.spec)[0], planes)
    with pytest.raises(rb.FrameError, match=r"bt601.*convert.matrix"):
        frames(path, differs.spec)


ORANGE = np.full((6, 10, 3), (220, 120, 30), np.uint8)


def colour_of(frame):
    image = image_of(frame)
    pixel = Picture(Spec.parse("float32[3,6,10]")).fit(image)[:, 2, 2]
    return pixel / 257 if image.dtype == "uint16" and not image.bits else pixel * 255


PIXEL_FORMATS = """
yuv420p yuvj420p yuv422p10le yuv444p12be yuv420p16le yuva420p nv12 nv21 p010le yuyv422 uyvy422 yuv411p yuvj440p nv24
p210le rgb24 bgr24 bgra argb bgr0 gbrp gbrp10le gbrap rgb48be bgr48le rgba64le rgb565le
"""


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS.split())
def test_every_pixel_format_gives_the_same_colour(pixel_format):
    levels = "JPEG" if "j" in pixel_format else "MPEG"
    frame = reformat(av.VideoFrame.from_ndarray(ORANGE), format=pixel_format, dst_color_range=levels)
    assert colour_of(frame) == pytest.approx(ORANGE[0, 0], abs=6 if "565" in pixel_format else 2.5)


@pytest.mark.parametrize(("colorspace", "red", "blue"), [(2, 0.299, 0.114), (1, 0.2126, 0.0722), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv440p"])
def test_a_frames_matrix_and_range_are_honoured(colorspace, red, blue, full, pixel_format):
    r, g, b = ORANGE[0, 0] / 255
    y = red * r + (1 - red - blue) * g + blue * b
    chroma = 128 + np.array([(b - y) / (1 - blue), (r - y) / (1 - red)]) * (127.5 if full else 112)
    frame = av.VideoFrame(10, 6, pixel_format)
    frame.colorspace, frame.color_range = colorspace, 1 + full
    for plane, value in zip(frame.planes, [255 * y if full else 16 + 219 * y, *chroma], strict=True):
        plane.update(bytes([round(value)]) * plane.buffer_size)
    assert colour_of(frame) == pytest.approx(ORANGE[0, 0], abs=1.5)
    assert np.shares_memory(image_of(frame).planes[0], np.frombuffer(frame.planes[0], "u1")) == (
        pixel_format == "yuv420p"
    )
