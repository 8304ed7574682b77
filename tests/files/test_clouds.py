import struct

import numpy as np
import pytest

import ringbatch as rb
from tests.support.helpers import sensor_file

imagecodecs = pytest.importorskip("imagecodecs")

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


def write_pcd(path, points, form, height=1, edit=lambda header: header):
    kinds = [points.dtype[name] for name in points.dtype.names]
    header = (
        f"VERSION 0.7\nFIELDS {' '.join(points.dtype.names)}\n"
        f"SIZE {' '.join(str(kind.base.itemsize) for kind in kinds)}\n"
        f"TYPE {' '.join(kind.base.kind.upper() for kind in kinds)}\n"
        f"COUNT {' '.join(str(kind.itemsize // kind.base.itemsize) for kind in kinds)}\n"
        f"WIDTH {len(points) // height}\nHEIGHT {height}\nPOINTS {len(points)}\nDATA {form}\n"
    )
    body = points.tobytes()
    if form == "ascii":
        body = "\n".join(" ".join(str(value) for part in row for value in np.ravel(part)) for row in points).encode()
    if form == "binary_compressed":
        packed = imagecodecs.lzf_encode(b"".join(points[name].tobytes() for name in points.dtype.names))
        body = struct.pack("<II", len(packed), points.nbytes) + packed
    path.write_bytes(edit(header).encode() + body)
    return path


XYZ = [("x", "f4"), ("y", "f4"), ("z", "f4")]
FORMS = "ascii", "binary", "binary_compressed"


@pytest.mark.parametrize("form", FORMS)
def test_every_type_and_count_of_a_pcd_field_keeps_its_values(tmp_path, form):
    points = np.zeros(40, [*XYZ, ("_", "u1", 3), ("pair", "f4", 2), ("t", "u8"), ("id", "i8"), ("rgb", "f4")])
    points["x"], points["pair"] = np.arange(40) / 7, np.arange(80).reshape(40, 2)
    points["t"], points["id"] = 1673400472038356501 + np.arange(40), -(2**62) - 1
    points["rgb"] = np.array([0x00C8283C, 0x00010203] * 20, "u4").view("f4")
    path = write_pcd(tmp_path / "a.pcd", points, form)
    spec = "points=float32[n<=40,3];pair=float32[n<=40,2];t=uint64[n<=40];id=int64[n<=40];colors=uint8[n<=40,3]"
    (frame,) = frames(path, spec + ";rgb=uint32[n<=40]")
    assert all(np.array_equal(frame[name], points[name]) for name in ("pair", "t", "id"))
    assert np.array_equal(frame["points"][:, 0], points["x"]) and frame["rgb"][0] == 0xC8283C
    assert frame["colors"][:2].tolist() == [[200, 40, 60], [1, 2, 3]]
    assert frames(path, fields="pair__0001,rgb")[0][0].tolist() == [1, 200, 40, 60]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "edit",
    [
        lambda header: header.replace("COUNT 1 1 1\n", ""),
        lambda header: header.replace("0.7", ".6").replace("POINTS 2\n", ""),
        lambda header: "# Größe\nCOLUMNS x y z\n" + header[header.index("POINTS") :],
        lambda header: (
            header.replace(" z", " z _").replace("4\n", "4 1\n").replace("F\n", "F U\n").replace("1 1\n", "1 1 0\n")
        ),
        lambda header: header.replace("\n", " \r\n"),
        str.lower,
    ],
)
def test_old_and_odd_pcd_headers_are_read(tmp_path, form, edit):
    path = write_pcd(tmp_path / "a.pcd", np.array([(1, 2, 3), (4, 5, 6)], XYZ), form, edit=edit)
    assert frames(path)[0].tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_a_plys_vertices_are_found_among_lists_and_other_elements(tmp_path, form):
    header = (
        f"ply\nformat {form} 1.0\ncomment créé à Zürich\nobj_info end_header follows\n"
        "element face 2\nproperty list uchar int vertex_indices\n"
        "element vertex 2\nproperty double x\nproperty float32 y\nproperty list uchar short seen\nproperty int z\n"
        "element edge 1\nproperty int a\nend_header\n"
    )
    rows = [
        ("B3i", 3, 0, 1, 0),
        ("B4i", 4, 0, 1, 0, 1),
        ("dfB2hi", 0.5, 2, 2, 8, 9, 3),
        ("dfBi", 4, 5, 0, -6),
        ("i", 1),
    ]
    body = b"".join(struct.pack((">" if "big" in form else "<") + code, *values) for code, *values in rows)
    text = "\n".join(" ".join(map(str, row[1:])) for row in rows).encode()
    for encoding in ("utf-8", "latin-1"):
        (path := tmp_path / "a.ply").write_bytes(header.encode(encoding) + (text if form == "ascii" else body))
        assert frames(path)[0].tolist() == [[0.5, 2, 3], [4, 5, -6]]


def test_real_per_point_times_stay_apart():
    folder = sensor_file("clouds/vlp16")
    clouds = frames(folder, fields="points=x,y,z;t=time_stamp")
    assert [len(cloud["t"]) for cloud in clouds] == [14673, 14818, 14916, 14672, 14820]
    assert (clouds[0]["t"].min(), clouds[0]["t"].max()) == (1673400472.0383565, 1673400472.137224)
    assert clouds[0]["points"].dtype == np.float32
    with pytest.raises(rb.FrameError, match=r"time_stamp.*Make that field float64"):
        frames(folder, "float32[<=20000,4]", fields="x,y,z,time_stamp")


@pytest.mark.parametrize(
    ("name", "dtype", "values", "stream", "kept"),
    [
        ("v", "f8", [0.1, -630.7646], "float32", True),
        ("v", "f8", [5400000.1, 5400000.2], "float32", False),
        ("v", "f8", [1e39, 0], "float32", False),
        ("v", "f4", [0.1, 80.3], "float16", True),
        ("v", "f4", [70000, 0], "float16", False),
        ("time", "f8", [3000.0001, 3000.0002], "float32", False),
        ("t", "u4", [1, 99999999], "float32", True),
        ("t", "u8", [1673400472038356501, 1673400472038356599], "float64", False),
        ("label", "u4", [1, 2**24 + 1], "float32", False),
        ("label", "i8", [0, 2**53 + 1], "float64", False),
        ("label", "i4", [-1, 5], "uint32", False),
        ("label", "u8", [2**63, 5], "int64", False),
        ("label", "f4", [np.nan, 5], "int32", False),
    ],
)
def test_a_column_keeps_its_values_or_is_refused(tmp_path, name, dtype, values, stream, kept):
    np.save(path := tmp_path / "a.npy", np.array([(value,) for value in values], [(name, dtype)]))
    if kept:
        assert frames(path, f"{stream}[<=2]", fields=name)[0].tolist() == pytest.approx(values, rel=1e-3)
    else:
        with pytest.raises(rb.FrameError, match=f"values of {name}.*would change"):
            frames(path, f"{stream}[<=2]", fields=name)
        assert np.array_equal(frames(path, fields=name)[0][:, 0], np.array(values, dtype), equal_nan=True)


def test_map_coordinates_in_text_survive_a_header_that_calls_them_float(tmp_path):
    header = "ply\nformat ascii 1.0\nelement vertex 1\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    (path := tmp_path / "a.ply").write_text(header + "end_header\n500000.01 5400000.1 3\n")
    assert frames(path)[0].tolist() == [[500000.01, 5400000.1, 3]]
    path.write_text(header + "end_header\n500000.03 5400000.5 0.1\n")  # These are float32, printed.
    assert frames(path)[0].dtype == np.float32


def test_an_organised_cloud_keeps_its_grid_in_each_layout(tmp_path):
    grid = np.arange(2 * 6 * 4, dtype="f4").reshape(2, 6, 4)
    path = write_pcd(tmp_path / "a.pcd", grid.view([*XYZ, ("intensity", "f4")]).ravel(), "binary", height=2)
    for spec, fields, expected in [
        ("float32[2,6,3]", None, grid[..., :3]),
        ("float32[3,2,6]", None, grid[..., :3].transpose(2, 0, 1)),
        ("float32[4,2,6]", None, grid.transpose(2, 0, 1)),
        ("float32[1,2,6]", "z", grid[None, ..., 2]),
        ("float32[12,4]", None, grid.reshape(12, 4)),
        ("float32[4,12]", None, grid.reshape(12, 4).T),
    ]:
        assert np.array_equal(frames(path, spec, fields=fields)[0], expected), spec
    for spec, fields in [
        ("float32[6,2,3]", None),
        ("float32[3,4,3]", None),
        ("float32[2,3,6]", None),
        ("float32[6,2]", "z"),
    ]:
        with pytest.raises(rb.FrameError, match=r"Make the stream's field float32\[2,6,"):
            frames(path, spec, fields=fields)


def test_a_bad_line_of_text_is_quoted(tmp_path):
    (path := tmp_path / "a.pcd").write_text(PCD.replace("0.25", "0,25"))
    with pytest.raises(rb.FrameError, match=r'point 3 is "4 5 6 0,25 8".*5 numbers'):
        frames(path)


def test_a_colour_that_is_declared_a_float_but_printed_as_a_whole_number(tmp_path):
    header = "VERSION .7\nFIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH 2\nHEIGHT 1\nDATA ascii\n"
    (path := tmp_path / "a.pcd").write_text(f"{header}1 2 3 {0xFFFF0000}\n1 2 3 {0xFF010203}\n")
    ((frame, _),) = rb.read(path, fields="red,green,blue")
    assert frame.tolist() == [[255, 0, 0], [1, 2, 3]]
