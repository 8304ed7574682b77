"""Images as planes, the arrays that drivers give, and the recipe's keys."""

import msgpack
import numpy as np
import pytest
import torch

import ringbatch as rb
from ringbatch.frames.spec import Field
from ringbatch.transform.colors import FORMATS
from ringbatch.transform.converter import Converter
from ringbatch.transform.image import Image
from ringbatch.transform.recipe import Recipe
from ringbatch.video.frames import reformat
from tests.support.helpers import PATIENCE
from tests.transform.pictures import random_conversion

# Of an image that is 4 high and 6 wide.
ARRAYS = {
    "pixels": (4, 6, 3),
    "grey": (4, 6),
    "mosaic": (4, 6),
    "semiplanar": (6, 6),
    "pairs": (4, 6, 2),
    "i420": (6, 6),
    "i422": (8, 6),
    "i444": (3, 4, 6),
}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def rgb_of(image, recipe=None):
    recipe = recipe or Recipe()
    out = np.empty((3, *Image.of(image, recipe).size), np.float32)
    Converter(recipe, Field("", "float32", out.shape)).convert(image, out)
    return out


@pytest.mark.parametrize("color", FORMATS)
def test_a_stream_takes_each_format_as_one_array_or_a_stack(color):
    form = FORMATS[color]
    array = noise(*(ARRAYS.get(color) or ARRAYS[form.packing])).astype(form.dtypes[0]) << 8 * (color == "p010")
    ring = rb.Ring("float32[3,4,6]", 4, device="cpu", convert={"color": color.upper()})
    ring.push(array)
    ring.extend(np.stack([array, array]))
    assert ring.consumer(3).get().tensor.tolist() == [rgb_of(array, Recipe(color)).tolist()] * 3
    assert all(np.shares_memory(plane, array) for plane in Image.of(array, Recipe(color)).components)


@pytest.mark.parametrize("color", ["grey", "bayer_grbg"])
def test_an_array_with_one_channel_is_one_image(make, color):
    rig, image = make("float32[3,4,6]", capacity=8, convert={"color": color, "resize": "stretch"}), noise(4, 6, 1)
    rig.push(image)
    rig.extend(np.stack([image, image]))
    expected = np.stack([rgb_of(image[..., 0], Recipe(color))] * 3)
    np.testing.assert_allclose(rig.consumer(3).get(PATIENCE).tensor.cpu(), expected, atol=0.01)
    with pytest.raises(rb.FrameError, match="use push for one image"):
        rig.extend(image)


@pytest.mark.parametrize("color", ["bgr", "grey", "nv12", "yuyv", "i420", "i422", "bayer_rggb"])
def test_width_leaves_out_the_padding_of_rows(color):
    array = noise(*(ARRAYS.get(color) or ARRAYS[FORMATS[color].packing]))
    padded = np.concatenate([array, array[:, :4]], 1)
    if color in ("i420", "i422"):  # A row of U or V is half as long, and has half the padding.
        padded[4:] = np.pad(array[4:].reshape(-1, 3), ((0, 0), (0, 2))).reshape(-1, 10)
    np.testing.assert_array_equal(rgb_of(padded, Recipe(color, width=6)), rgb_of(array, Recipe(color)))
    assert "convert.width" in Recipe(color, width=12).misfit("uint8", padded.shape, (4, 12))


@pytest.mark.parametrize(
    ("name", "color", "bits"),
    [
        ("yuv420p", "i420", None),
        ("yuv422p10le", "i422", 10),
        ("yuv444p12le", "i444", 12),
        ("nv12", "nv12", None),
        ("nv21", "nv21", None),
        ("p010le", "p010", 10),
        ("yuyv422", "yuyv", None),
        ("uyvy422", "uyvy", None),
        ("bgra", "bgra", None),
        ("rgb48le", "rgb", 16),
    ],
)
def test_a_decoded_frame_of_odd_size_is_read_where_it_lies(name, color, bits):
    av = pytest.importorskip("av")
    rows, columns = np.mgrid[:35, :51]
    rgb = np.stack([200 - rows, 40 + columns, 90 + rows // 2 + columns // 2], 2).astype(np.uint8)
    frame = reformat(av.VideoFrame.from_ndarray(rgb, "rgb24"), format=name)
    buffers = [(plane, plane.line_size) for plane in frame.planes]
    image = Image.from_buffers(color, (35, 51), buffers, "uint16" if bits else "uint8", bits=bits)
    assert np.shares_memory(image.planes[0], np.frombuffer(frame.planes[0], np.uint8))
    assert np.abs(rgb_of(image).transpose(1, 2, 0) - rgb).max() < 4


def test_what_an_image_says_of_itself_wins_over_the_recipe():
    planes, recipe = noise(3, 4, 6).astype(np.uint16) * 4, Recipe("i444", bits=12, matrix="bt2020", range="full")
    own = Image("i444", planes, 10, "bt709", False)
    np.testing.assert_array_equal(rgb_of(own, recipe), rgb_of(planes, Recipe("i444", bits=10, matrix="bt709")))
    np.testing.assert_array_equal(rgb_of(Image("i444", planes, None, None, None), recipe), rgb_of(planes, recipe))
    with pytest.raises(rb.FrameError, match="needs bits"):
        rgb_of(Image("i444", planes))


@pytest.mark.parametrize("color", FORMATS)
def test_an_image_comes_back_from_its_bytes(device, color):
    for seed in range(6):
        image = random_conversion(color, seed).image
        description = msgpack.unpackb(msgpack.packb(image.describe()))
        assert image.nbytes == sum(plane.nbytes for plane in image.planes)
        image.write_to(written := np.zeros(image.nbytes, np.uint8))
        for flat in written, torch.from_numpy(written).to(device):
            np.testing.assert_allclose(rgb_of(Image.from_bytes(flat, description)), rgb_of(image), atol=0.01)
            with pytest.raises(rb.FrameError, match="don't hold the image"):
                Image.from_bytes(flat[:-1], description)


@pytest.mark.parametrize(
    ("color", "planes", "more", "cause"),
    [
        ("i420", [noise(5, 5), noise(2, 2), noise(2, 2)], {}, r"uint8\[2,2\]\] are not the planes of one i420"),
        ("i444", [noise(2, 2), noise(2, 2), noise(2, 2).astype("uint16")], {}, "not the planes"),
        ("bayer_rggb", [noise(1, 8)], {}, "not the planes"),
        ("yuyv", [noise(2, 3, 2)], {}, "not the planes"),
        ("grey", [noise(0, 3)], {}, "not the planes"),
        ("grey", [], {}, "not the planes"),
        ("p010", [noise(2, 2), noise(1, 1, 2)], {}, "all uint16"),
        ("cmyk", [noise(2, 2, 4)], {}, "color is one of rgb"),
        ("grey", [noise(2, 2)], {"bits": 17}, "8 to 16 bits"),
        ("grey", [noise(2, 2)], {"matrix": "srgb"}, "one of bt601"),
    ],
)
def test_planes_that_are_no_image_are_refused(color, planes, more, cause):
    with pytest.raises(rb.FrameError, match=cause):
        Image(color, planes, **more)


def test_deep_yuv_without_bits_is_refused_by_the_check():
    with pytest.raises(rb.FrameError, match=r"convert\.bits"):
        rb.Ring("uint8[3,4,6]", 2, device="cpu", convert={"color": "i420"}).push(np.zeros((6, 6), np.uint16))


def test_a_recipes_table_reads_back_and_has_keys_only_where_they_are_set():
    plain = Recipe.checked({"color": "nv12", "antialias": "False", "matrix": "BT601"}, 3)
    assert plain.table() == {"color": "nv12"} and Recipe.checked(plain.table(whole=True), 3) == plain
    assert plain.antialias is False
    new = {"bits": 12, "matrix": "bt709", "range": "full", "interpolation": "nearest", "width": 6, "originals": True}
    recipe = Recipe.checked(new, 3)
    assert recipe.table() == new
    assert Recipe.checked(msgpack.unpackb(msgpack.packb(recipe.table())), 3) == recipe


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"bits": 7}, "bits must be a whole number from 8 to 16"),
        ({"matrix": "709"}, 'matrix must be "bt601" or "bt709"'),
        ({"range": True}, 'range must be "limited" or "full"'),
        ({"originals": "no"}, 'originals must be "true" or "false"'),
        ({"interpolation": "nearest", "antialias": True}, "Leave one out"),
        ({"color": "uyvy", "width": 5}, "must be even"),
    ],
)
def test_a_mistake_in_a_new_key_is_named(table, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        Recipe.checked(table, 3)
