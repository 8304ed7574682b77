import struct
import zlib

import numpy as np
import pytest

import ringbatch as rb
from ringbatch.transform.images import decode_image
from tests.support.helpers import sensor_file

cv2, Image, tifffile = map(pytest.importorskip, ("cv2", "PIL.Image", "tifffile"))


def frames(*arguments, **options):
    return [frame for frame, _ in rb.read(*arguments, **options)]


def test_a_folder_of_images_in_every_mode_comes_in_natural_order(tmp_path):
    colour = Image.new("RGB", (8, 8), (255, 102, 0))
    files = {"1.png": "L", "2.PNG": "RGBA", "3.JPG": "CMYK", "10.png": "P", "11.Tiff": "RGB"}
    for name, mode in files.items():
        colour.convert(mode).save(tmp_path / f"Frame{name}")
    for stray in ("notes.txt", "._Frame1.png", "Thumbs.db"):
        (tmp_path / stray).write_text("not an image")
    got = np.array([frame[:, 1, 1] for frame in frames(tmp_path, "uint8[3,4,4]")], int)
    assert np.abs(got - [[136] * 3, *[[255, 102, 0]] * 4]).max() <= 2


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


def samples(dtype, *shape):
    """Over the dtype's whole range."""
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return random.normal(0, 1e3, shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def planes(pixels):
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "int32", "uint32", "float16", "float32", "float64"])
@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "byteorder": ">"}, {"bigtiff": True, "tile": (16, 16)}])
def test_a_deep_tiff_keeps_its_values_and_dtype(tmp_path, dtype, options):
    grey, colour, path = samples(dtype, 5, 7), samples(dtype, 5, 7, 3), tmp_path / "a.tif"
    for written, expected, layout in [
        (grey, grey, {}),
        (colour, colour, {"photometric": "rgb"}),
        (planes(colour), colour, {"photometric": "rgb", "planarconfig": "separate"}),
    ]:
        tifffile.imwrite(path, written, **options, **layout)
        (frame,) = frames(path)
        assert frame.dtype == dtype and np.array_equal(frame, planes(expected))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_png_of_16_bits_keeps_them(tmp_path, channels):
    pixels = samples("uint16", 5, 7, channels)
    cv2.imwrite(str(path := tmp_path / "a.png"), pixels)
    assert np.array_equal(frames(path)[0], planes(pixels[..., :3][..., ::-1]))
    with pytest.raises(rb.FrameError, match="Make the stream uint16"):
        frames(path, "uint8[3,5,7]")


@pytest.mark.parametrize(
    ("data", "values"),
    [
        (b"P5\n2 1\n4095\n" + struct.pack(">2H", 1500, 4000), [1500, 4000]),
        (b"P5 2 1 100 \x0a\x64", [10, 100]),
        (b"P2\r\n# depth\r\n2 1\r\n1023\r\n7 1000\r\n", [7, 1000]),
        (b"P6\n1 1\n1023\n" + struct.pack(">3H", 1, 500, 1023), [1, 500, 1023]),
    ],
)
def test_a_pgm_or_ppm_is_not_stretched(tmp_path, data, values):
    (path := tmp_path / "a.pgm").write_bytes(data)
    assert frames(path)[0].ravel().tolist() == values


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_honoured_in_every_format(tmp_path, orientation):
    grey, exif = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10, Image.Exif()
    exif[274] = orientation
    turns = [
        grey,
        grey[:, ::-1],
        np.rot90(grey, 2),
        grey[::-1],
        grey.T,
        np.rot90(grey, -1),
        np.rot90(grey, 2).T,
        np.rot90(grey),
    ]
    expected = turns[orientation - 1]
    for name, image, options in [
        ("a.tif", Image.fromarray(grey), {}),
        ("b.tif", Image.fromarray(grey), {"compression": "tiff_lzw"}),
        ("c.tif", Image.fromarray(grey).convert("RGB"), {}),
        ("d.tif", Image.fromarray(grey.astype(np.uint16)), {}),
        ("e.tif", Image.fromarray(grey.astype(np.float32)), {}),
        ("a.png", Image.fromarray(grey.astype(np.uint16)), {}),
        ("a.jpg", Image.fromarray(grey), {"quality": 100}),
    ]:
        image.save(path := tmp_path / name, exif=exif, **options)
        sizes = []
        pixels = planes(decode_image(path, name, check_size=lambda *size, sizes=sizes: sizes.append(size)))[0]
        assert sizes == [expected.shape[::-1]] and np.abs(pixels.astype(int) - expected).max() <= 2, name


def test_a_caller_can_refuse_an_image_by_its_header():
    def refuse(width, height):
        raise rb.FrameError(f"not {width}x{height}")

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    # Decoding this would fail in another way.
    png = (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">II5B", 8000, 7000, 8, 2, 0, 0, 0)) + chunk(b"IDATnothing")
    )
    with pytest.raises(rb.FrameError, match=r"^not 8000x7000$"):
        decode_image(png, "it", check_size=refuse)


@pytest.mark.parametrize("size", [(256, 224), (40, 50), (600, 700)])
def test_resizing_is_close_to_opencvs(size):
    """OpenCV averages over a box where we use a triangle, which alone makes 1.5 levels at the smallest size."""
    path = sensor_file("images/butterfly.jpg")
    method = cv2.INTER_AREA if size[0] < 600 else cv2.INTER_LINEAR
    expected = cv2.resize(np.asarray(Image.open(path), np.float32), size[::-1], interpolation=method)
    assert np.abs(frames(path, "uint8[{},{},3]".format(*size))[0] - expected).mean() < 2
    assert np.abs(frames(path, "float32[{},{},3]".format(*size))[0] * 255 - expected).mean() < 2


def test_thin_lines_neither_vanish_nor_fill_a_picture_that_shrinks(tmp_path):
    lines = np.zeros((90, 700), np.uint8)
    lines[:, ::7] = 210
    Image.fromarray(lines).save(path := tmp_path / "a.png")
    (small,) = frames(path, "uint8[10,25]")
    assert small.min() >= 15 and small.max() <= 45 and small.mean() == pytest.approx(30, abs=5)


@pytest.mark.parametrize("dtype", ["int16", "uint32", "float32", "float64"])
def test_measurements_of_any_dtype_are_resized_without_blending(tmp_path, dtype):
    tifffile.imwrite(path := tmp_path / "a.tif", pixels := samples(dtype, 9, 12))
    assert np.array_equal(frames(path, f"{dtype}[3,4]")[0], pixels[1::3, 1::3])


def test_a_converting_stream_gets_true_depths_or_names_the_setting(tmp_path):
    depth = np.full((8, 8), 1500, np.uint16)
    depth[:, 3:] = 4000
    Image.fromarray(depth).save(path := tmp_path / "depth.png")

    def through(spec, **convert):
        ring = rb.Ring(spec, convert=convert, device="cpu")
        ring.extend(frames(path, ring.spec))
        return sorted(set(ring.consumer().get().tensor.flatten().tolist()))

    assert through("uint16[1,4,4]", resize="stretch", color="grey", interpolation="nearest") == [1500, 4000]
    assert through("float32[1,4,4]") == through("float32[1,8,8]", resize="letterbox") == [1500, 4000]
    assert through("uint8[3,8,8]", bits=12) == [93, 249] and through("uint8[1,8,8]", scale=0.01) == [15, 40]
    for spec, convert, way_out in [
        ("uint16[1,4,4]", {"resize": "stretch"}, 'interpolation = "nearest"'),
        ("uint8[3,8,8]", {}, "bits or scale"),
        ("uint8[3,8,8]", {"scale": 0.1}, "convert.scale"),
        ("uint8[3,8,8]", {"bits": 10}, "convert.bits is 10"),
    ]:
        with pytest.raises(rb.FrameError, match=way_out):
            through(spec, **convert)
