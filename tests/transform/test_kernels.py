"""Every kernel that this CPU runs, and the torch version, against the slow way and against OpenCV."""

import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ringbatch as rb
from ringbatch.frames.spec import Field
from ringbatch.transform import host_kernel, reference
from ringbatch.transform.colors import FORMATS
from ringbatch.transform.converter import Converter
from ringbatch.transform.image import Image
from ringbatch.transform.recipe import Recipe
from tests.support.helpers import PATIENCE, ROOT
from tests.support.isolation import need
from tests.transform.pictures import random_conversion


def noise(*shape, most=255, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, most + 1, shape, dtype)


def converted(image, spec, crop=None, **recipe):
    field = Field("", *spec)
    out = np.empty(field.shape, field.carrier)
    Converter(Recipe.checked(recipe, field.shape[0]), field).convert(image, out, crop)
    return out


@pytest.fixture
def built():
    need(host_kernel.KERNELS, "the C module: python setup.py build_ext --inplace")


@pytest.fixture(params=[*host_kernel.KERNELS, "torch"])
def each_kernel(request, monkeypatch):
    """Makes every Converter use one kernel."""
    if request.param == "torch":
        monkeypatch.setattr(host_kernel, "KERNELS", [])
    else:
        convert, kernel = host_kernel.convert, host_kernel.KERNELS.index(request.param)
        monkeypatch.setattr(host_kernel, "convert", lambda *arguments: convert(*arguments, kernel))


@pytest.mark.parametrize("color", FORMATS)
def test_the_kernels_agree_with_the_slow_way_and_bit_for_bit_with_each_other(built, color):
    for seed in range(60):
        conversion = random_conversion(color, seed)
        outs, plan = [conversion.blank() for _ in host_kernel.KERNELS], conversion.plan
        for kernel, out in enumerate(outs):
            host_kernel.convert(conversion.image, out, plan, kernel)
            # Vectors add a filter's taps in another order than the last kernel does.
            if host_kernel.KERNELS[kernel] != "scalar" or not (plan.recipe.antialias or plan.interpolation == "cubic"):
                np.testing.assert_array_equal(out, outs[0], f"seed {seed}, {host_kernel.KERNELS[kernel]}")
        conversion.check(outs[0])
        conversion.check(outs[-1])


@pytest.mark.parametrize("color", FORMATS)
def test_the_torch_version_agrees_with_the_slow_way(color):
    for seed in range(40):
        conversion = random_conversion(color, seed)
        reference.convert(conversion.image, out := conversion.blank(), conversion.plan)
        resized_as_bytes = conversion.image.dtype == "uint8" and color in ("rgb", "bgr", "grey")
        conversion.check(out, 1.01 if resized_as_bytes else 0.02)


@pytest.mark.parametrize(
    ("color", "shape", "code"),
    [
        ("nv12", (36, 70), "YUV2RGB_NV12"),
        ("nv21", (36, 70), "YUV2RGB_NV21"),
        ("i420", (33, 70), "YUV2RGB_I420"),
        ("yuyv", (24, 70, 2), "YUV2RGB_YUYV"),
        ("uyvy", (24, 70, 2), "YUV2RGB_UYVY"),
        ("bgra", (23, 71, 4), "BGRA2RGB"),
        *[(f"bayer_{name}", (23, 71), f"Bayer{name.upper()}2RGB") for name in ("rggb", "bggr", "grbg", "gbrg")],
    ],
)
def test_formats_mean_what_they_mean_to_opencv(color, shape, code):
    cv2 = pytest.importorskip("cv2")
    image = noise(*shape, most=64) + 96  # Nothing is clamped, so it doesn't matter which step comes first.
    rgb = cv2.cvtColor(image, getattr(cv2, f"COLOR_{code}")).astype(np.float32)
    for size in rgb.shape[:2], (9, 31), (40, 90):
        got = converted(image, ("float32", (3, *size)), color=color, resize="stretch").transpose(1, 2, 0)
        inner = slice(3, -3) if "bayer" in color else slice(None)  # OpenCV copies the edges from their neighbours.
        assert np.abs(got - cv2.resize(rgb, size[::-1]))[inner, inner].max() <= 1


@pytest.mark.parametrize(
    ("matrix", "limited", "full"),
    [
        ("bt601", (81, 90, 240), (76, 85, 255)),
        ("bt709", (63, 102, 240), (54, 99, 255)),
        ("bt2020", (74, 97, 240), (67, 92, 255)),
    ],
)
def test_each_standards_red_is_red(matrix, limited, full):
    for name, codes in ("limited", limited), ("full", full):
        pixel = np.array(codes, np.uint8).reshape(3, 1, 1)
        got = converted(pixel, ("uint8", (3, 1, 1)), color="i444", matrix=matrix, range=name)
        assert got.ravel().tolist() == pytest.approx([255, 0, 0], abs=1)


def test_nearest_invents_no_depth(each_kernel):
    depth = np.where(noise(48, 64) < 128, 1000, 5000).astype(np.uint16)
    for size in (24, 32), (31, 97):
        got = converted(depth, ("uint16", (1, *size)), color="grey", resize="stretch", interpolation="nearest")
        assert set(got.ravel()) == {1000, 5000}


@pytest.mark.parametrize("shape", [(6, 40), (6, 40, 3)])
def test_a_hole_in_float_depth_stays_where_it_is(each_kernel, shape):
    depth = noise(*shape).astype(np.float32)
    depth[1, 1::6], depth[3, 5::8], depth[2] = np.nan, np.inf, -np.inf
    planes, color = np.atleast_3d(depth).transpose(2, 0, 1), "grey" if len(shape) == 2 else "rgb"
    np.testing.assert_array_equal(converted(depth, ("float32", planes.shape), color=color), planes)
    halved = converted(depth, ("float32", (len(planes), 3, 20)), color=color, resize="stretch", interpolation="nearest")
    np.testing.assert_array_equal(halved, planes[:, 1::2, 1::2])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "uint8", "uint16"])
def test_every_cast_rounds_as_torch_does(each_kernel, dtype):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((halves[1:] + halves[:-1]) / 2, np.float32(65520))
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.float32([np.inf, np.nan, 65535.6, 3.4e38])])
    values = np.stack([values, -values])
    expected = torch.from_numpy(values)
    if dtype.startswith("uint"):
        expected = expected.nan_to_num(0).round().clamp(0, np.iinfo(dtype).max)
    got = torch.from_numpy(converted(values, (dtype, (1, *values.shape)), color="grey")).view(getattr(torch, dtype))
    np.testing.assert_array_equal(got[0].float(), expected.to(got.dtype).float())


def test_bits_bring_white_to_255_unless_the_frame_is_uint16(each_kernel):
    image = np.array([[0, 819, 4095]], np.uint16)
    assert converted(image, ("uint8", (1, 1, 3)), color="grey", bits=12).ravel().tolist() == [0, 51, 255]
    assert converted(image, ("uint16", (1, 1, 3)), color="grey", bits=12).ravel().tolist() == [0, 819, 4095]
    assert converted(image.astype("uint8"), ("uint8", (1, 1, 3)), color="grey", bits=12).ravel().tolist()[1] == 51


@pytest.mark.parametrize(
    ("dtype", "frame", "recipe", "advice"),
    [
        ("uint16", "uint8", {}, "convert.bits"),
        ("uint8", "uint8", {"mean": 0.5, "std": 0.25}, "convert.scale"),
        ("uint16", "uint8", {"bits": 16}, None),
        ("uint16", "uint8", {"scale": 1 / 16}, None),
        ("uint16", "uint16", {}, None),
        ("uint16", "float32", {}, None),
        ("uint8", "int8", {"mean": 128}, None),
    ],
)
def test_wholesale_clamping_is_warned_of_once(caplog, dtype, frame, recipe, advice):
    ring = rb.Ring(f"{frame}[1,4,5]", 4, device="cpu", convert={"color": "grey", "resize": "stretch", **recipe})
    for width in 5, 6:
        ring.push(np.zeros((4, width), dtype))
    assert [advice in message for message in caplog.messages] == [True] * bool(advice)


def test_a_crop_is_converted_as_that_part_alone_would_be(each_kernel):
    image, recipe = noise(40, 90, 3), {"resize": "letterbox", "fill": 9}
    part = converted(image[7:30, 11:80], ("float32", (3, 16, 16)), **recipe)
    np.testing.assert_array_equal(converted(image, ("float32", (3, 16, 16)), np.array([7, 11, 23, 69]), **recipe), part)
    for wrong in (-1, 0, 5, 5), (0, 0, 41, 5), (3, 3, 0, 5), (0, 86, 5, 5), (0.5, 0, 5, 5), (1, 2, 3):
        with pytest.raises(rb.FrameError, match="40 high and 90 wide"):
            converted(image, ("float32", (3, 16, 16)), wrong, **recipe)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_tensors_and_strided_frames_get_the_same_values(device, dtype):
    image, field = noise(30, 50), Field("", dtype, (3, 12, 40))
    converter = Converter(Recipe("nv12", resize="letterbox"), field)
    expected = torch.empty(field.shape, dtype=getattr(torch, dtype))
    converter.convert(image, expected)
    for source in image, torch.from_numpy(image).to(device):
        canvas = torch.zeros(14, 44, 3, dtype=expected.dtype, device=device)
        converter.convert(source, canvas[1:13, 2:42].permute(2, 0, 1))
        got = canvas.cpu().float().permute(2, 0, 1)
        torch.testing.assert_close(got, torch.nn.functional.pad(expected.float(), (2, 2, 1, 1)), rtol=0, atol=1)
    with pytest.raises(rb.FrameError, match=r"can't go into float64\[3,12,40\]"):
        converter.convert(image, np.empty(field.shape))


@pytest.mark.parametrize("shift", [0, 4, 60])
def test_a_large_frame_is_whole_wherever_it_starts(each_kernel, shift):
    image, field = noise(131, 203, 3), Field("", "float32", (3, 131, 203))
    memory = np.zeros(field.max_bytes + 192, np.uint8)
    out = np.ndarray(field.shape, np.float32, memory, -memory.ctypes.data % 64 + shift)
    Converter(Recipe(), field).convert(image, out)
    np.testing.assert_array_equal(out, image.transpose(2, 0, 1))
    out[:] = 0
    assert not memory.any()


def test_antialiasing_still_averages_what_bilinear_skips():
    stripes = np.tile(np.array([0, 240, 0], np.uint8), (12, 12))
    for antialias, value in (False, 240), (True, 80):
        got = converted(stripes, ("uint8", (1, 4, 12)), color="grey", resize="stretch", antialias=antialias)
        assert np.abs(got[..., 1:-1].astype(int) - value).max() <= 1


def test_threads_share_a_converter_through_more_sizes_than_it_keeps():
    converter = Converter(Recipe("grey", resize="stretch"), Field("", "uint16", (1, 40, 40)))

    def values(width):
        converter.convert(np.full((5, width), width, np.uint16), out := np.empty((1, 40, 40), np.uint16))
        return np.unique(out).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(values, range(1, 700))) == [[width] for width in range(1, 700)]
    assert len(converter._plans) < 300


def test_python_runs_while_the_kernel_does(built):
    field, seen = Field("", "uint8", (1, 2000, 2000)), threading.Event()
    converter, out = Converter(Recipe("grey", resize="stretch"), field), np.zeros(field.shape, np.uint8)
    corners = out.reshape(-1)[:: out.size - 1]

    def convert():
        for value in range(1, 2000):
            if not seen.is_set():
                converter.convert(np.full((2, 2), value % 2, np.uint8), out)

    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(convert)
        while not work.done():
            if len(set(corners.tolist())) == 2:  # Only halfway through a frame.
                seen.set()
        work.result(PATIENCE)
    assert seen.is_set()


def test_no_array_of_the_images_size_is_made(built):
    image, out = noise(720, 640, dtype=np.uint16).astype(">u2"), np.empty((3, 64, 64), np.float32)
    converter = Converter(Recipe("i420", resize="crop", bits=10), Field("", "float32", out.shape))
    tracemalloc.start()
    converter.convert(image, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.nbytes / 20


def test_converting_on_the_host_imports_no_torch(built):
    program = """
import sys, numpy as np
from ringbatch.frames.spec import Field
from ringbatch.transform.converter import Converter, Recipe
out = np.empty((3, 4, 4), np.int16)
Converter(Recipe("nv12", resize="stretch"), Field("", "bfloat16", out.shape)).convert(np.zeros((9, 8), np.uint8), out)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_the_c_module_refuses_a_plan_for_other_arrays(built):
    image, out = Image("grey", [noise(8, 8)]), np.empty((1, 4, 4), np.uint8)
    plan = Converter(Recipe(resize="stretch"), Field("", "uint8", out.shape)).plan(image)
    for planes, frame in ([noise(8, 7)], out), ([noise(8, 8, dtype=np.uint16)], out), (image.planes, out[:, :3]):
        with pytest.raises(ValueError, match="doesn't fit"):
            host_kernel.convert(Image("grey", planes), frame, plan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "flags", "emulator", "kernel"),
    [
        ("cc", ["-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"], [], "scalar"),
        ("cc", ["-O3"], [], "scalar"),
        ("aarch64-linux-gnu-gcc", ["-O3", "-static"], ["qemu-aarch64"], "neon"),
    ],
    ids=["sanitizers", "optimised", "arm64"],
)
def test_the_c_stays_inside_images_that_end_at_a_pages_edge(tmp_path, compiler, flags, emulator, kernel):
    for program in compiler, *emulator:
        need(shutil.which(program), program)
    native, program = ROOT / "ringbatch/transform/native", tmp_path / "page_edges"
    sources = [ROOT / "tests/transform/page_edges.c", *(path for path in native.glob("*.c") if path.stem != "module")]
    strict = ["-std=c11", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([compiler, *strict, *flags, f"-I{native}", *sources, "-o", program], check=True)
    result = subprocess.run([*emulator, program, "4000"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("4000 jobs agree") and kernel in result.stdout
