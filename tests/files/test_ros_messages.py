import itertools
import struct

import numpy as np
import pytest

import ringbatch as rb

bags, cv2 = pytest.importorskip("tests.support.bags"), pytest.importorskip("cv2")

RANDOM = np.random.default_rng(0)
DEPTH = np.array([[0, 0, 1500, 1499], [65535, 0, 1, 30000], [7, 7, 0, 0]], np.uint16)


def frame(message, spec, **options):
    return rb.from_ros(message, spec, **options).frame


def compressed(form, suffix, pixels, header=b""):
    return bags.message("CompressedImage", form, header + cv2.imencode(suffix, pixels)[1].tobytes())


@pytest.mark.parametrize(
    ("encoding", "dtype", "channels", "order"),
    [
        *[(f"rgb{bits}", code, 3, [0, 1, 2]) for bits, code in ((8, "u1"), (16, ">u2"))],
        *[("bgr16", "u2", 3, [2, 1, 0]), ("rgba16", "u2", 4, [0, 1, 2]), ("bgra16", "u2", 4, [2, 1, 0])],
        *[("8UC4", "u1", 4, [2, 1, 0]), ("16UC3", "u2", 3, [2, 1, 0]), ("32FC3", "f4", 3, [0, 1, 2])],
        *[(name, code, 1, [0]) for name, code in {"8SC1": "i1", "16SC1": ">i2", "32SC1": "i4", "64FC1": "f8"}.items()],
    ],
)
def test_plain_encodings_keep_their_values(encoding, dtype, channels, order):
    pixels = RANDOM.integers(-(2**30), 2**30, (4, 6, channels)).astype(dtype)
    got = frame(bags.image(pixels, encoding), f"{pixels.dtype.name}[4,6,{len(order)}]")
    assert np.array_equal(got, pixels[..., order])


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
@pytest.mark.parametrize("bits", [8, 16])
def test_bayer_becomes_colour_raw_or_compressed(pattern, bits):
    colour = dict(zip("rgb", np.array([200, 100, 30]) << (bits - 8), strict=True))
    mosaic = np.tile(np.array([colour[site] for site in pattern], f"uint{bits}").reshape(2, 2), (4, 4))
    encoding = f"bayer_{pattern}{bits}"
    for message in (bags.image(mosaic, encoding), compressed(f"{encoding}; png compressed ", ".png", mosaic)):
        for side in (8, 4):
            assert (frame(message, f"uint{bits}[{side},{side},3]") == list(colour.values())).all()
        ring = rb.Ring(f"uint{bits}[3,8,8]", convert={"color": f"bayer_{pattern}"}, device="cpu")
        assert np.array_equal(frame(message, ring.spec), mosaic)


@pytest.mark.parametrize(
    ("encoding", "color"),
    [
        ("yuv422", "uyvy"),
        ("uyvy", "uyvy"),
        ("yuv422_yuy2", "yuyv"),
        ("yuyv", "yuyv"),
        ("nv12", "nv12"),
        ("nv21", "nv21"),
    ],
)
def test_yuv_agrees_with_opencv(encoding, color):
    data = RANDOM.integers(16, 236, (12, 8) if "nv" in color else (8, 8, 2), np.uint8)
    expected = cv2.cvtColor(data, getattr(cv2, f"COLOR_YUV2RGB_{color.upper()}")).astype(int)
    ring = rb.Ring("uint8[3,8,8]", convert={"color": color}, device="cpu")
    for height, step in [(8, 8), (12, 8), (8, 12)] if "nv" in color else [(8, 16)]:
        message = bags.message("Image", height, 8, encoding, 0, step, data.tobytes())
        assert np.abs(frame(message, "uint8[8,8,3]") - expected).max() <= 2
        assert np.array_equal(frame(message, ring.spec), data)


def test_nv24():
    message = bags.message("Image", 2, 2, "nv24", 0, 2, bytes([81] * 4 + [90, 240] * 4))
    assert np.abs(frame(message, "uint8[2,2,3]") - np.array([255, 0, 0])).max() <= 2


def test_compressed_colours_are_in_the_order_that_image_transport_gives_them():
    rgb = RANDOM.integers(0, 65536, (4, 6, 3), np.uint16)
    for message in (
        compressed("rgb16; png compressed bgr16", ".png", rgb[..., ::-1]),
        compressed("rgb16; tiff compressed ", ".tiff", rgb),
    ):
        assert np.array_equal(frame(message, "uint16[4,6,3]"), rgb)


def rvl(depth):
    """The slow way, from Wilson's description of the format."""
    runs = [list(run) for _, run in itertools.groupby([0, *depth.ravel().tolist()], bool)]
    runs[0].pop()
    numbers, before, digits = [], 0, ""
    for zeros, others in itertools.zip_longest(runs[::2], runs[1::2], fillvalue=[]):
        numbers += [len(zeros), len(others)]
        for value in others:
            numbers.append(2 * (value - before) if value >= before else 2 * (before - value) - 1)
            before = value
    for number in numbers:
        *low, high = reversed(f"{number:o}")
        digits += "".join(f"{int(digit) + 8:x}" for digit in low) + high
    words = [int(digits[at : at + 8].ljust(8, "0"), 16) for at in range(0, len(digits), 8)]
    return struct.pack(f"<{2 + len(words)}I", *depth.shape[::-1], *words)


@pytest.mark.parametrize("codec", ["", " png", " rvl"])
def test_compressed_depth(codec):
    body = rvl(DEPTH) if "rvl" in codec else cv2.imencode(".png", DEPTH)[1].tobytes()
    data = struct.pack("<iff", 0, 10100, -1009) + body
    whole, metres = (
        bags.message("CompressedImage", f"{kind}; compressedDepth{codec}", data) for kind in ("16UC1", "32FC1")
    )
    assert np.array_equal(frame(whole, "uint16[3,4]"), DEPTH)
    np.testing.assert_allclose(frame(metres, "float32[3,4]"), np.where(DEPTH, 10100 / (DEPTH + 1009.0), np.nan), 1e-6)
    with pytest.raises(rb.FrameError):
        frame(bags.message("CompressedImage", whole.format, data[: 12 + len(body) * 2 // 3]), "uint16[3,4]")


def test_64_bit_boolean_and_packed_point_fields():
    points = np.array([(1, 2, 3, -(2**62) - 1, 2**64 - 1, True, 0xFFC8283C)], ">f4,>f4,>f4,>i8,>u8,?,>u4")
    names, types = ["x", "y", "z", "id", "t", "valid", "rgb"], [7, 7, 7, 9, 10, 11, 7]
    offsets = [offset for _, offset in points.dtype.fields.values()]
    fields = [
        bags.STORE.types["sensor_msgs/msg/PointField"](*each, 1) for each in zip(names, offsets, types, strict=True)
    ]
    cloud = bags.message("PointCloud2", 1, 1, fields, True, points.itemsize, 0, points.tobytes(), True)
    got = frame(cloud, "id=int64[<=1];t=uint64[<=1];valid=bool[<=1];colors=uint8[<=1,3]")
    assert [values.tolist() for values in got.values()] == [[-(2**62) - 1], [2**64 - 1], [True], [[200, 40, 60]]]


def test_a_laser_scan_gives_points_or_all_of_its_ranges(tmp_path):
    ranges = np.array([1, 2, np.inf, 0], "f4")
    scan = bags.message("LaserScan", 0, 1.5 * np.pi, np.pi / 2, 0, 0.1, 0.1, 30, ranges, np.array([5, 6, 7, 8], "f4"))
    np.testing.assert_allclose(frame(scan, "float32[<=4,4]"), [[1, 0, 0, 5], [0, 2, 0, 6]], atol=1e-6)
    np.testing.assert_allclose(frame(scan, "float32[<=4,2]"), [[1, 0], [0, 2]], atol=1e-6)
    assert frame(scan, "float32[4]").tolist() == frame(scan, "float32[<=9]").tolist() == ranges.tolist()
    assert frame(scan, "ranges=float32[4];intensities=uint8[4]")["intensities"].tolist() == [5, 6, 7, 8]
    assert next(rb.read(bags.write_mcap(tmp_path / "a.mcap", [scan]))).frame.shape == (2, 3)
