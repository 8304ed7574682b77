"""Point cloud files, as named columns."""

import codecs
import io
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import Error, import_extra
from ringbatch.files.columns import Columns
from ringbatch.files.source import unreadable

SUFFIXES = {".pcd", ".ply", ".bin", ".npy"}
_PLAIN_NAMES = "x", "y", "z", "intensity"


def read_cloud(path: Path) -> Columns:
    readers = {".pcd": _pcd, ".ply": _ply, ".bin": _kitti, ".npy": _npy}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy warns of a text file with no rows, which is a valid cloud.
            points = readers[path.suffix.lower()](path)
    except Error:
        raise
    except Exception as error:  # The libraries raise many kinds.
        raise unreadable(path.name, " ".join(str(error).split()[:30])) from error
    if points.dtype.names:
        return {name: points[name] for name in points.dtype.names}
    return {_PLAIN_NAMES[at] if at < 4 else f"c{at}": column for at, column in enumerate(points.T)}


def _tidied(path: Path, text_mark: bytes) -> io.BytesIO:
    """The libraries want a text file to have single spaces, plain line ends, no blank lines and no BOM."""
    data = path.read_bytes()
    if re.search(rb"[\r\n]\s*" + text_mark, data[:4096]):
        lines = (b" ".join(line.split()) for line in data.removeprefix(codecs.BOM_UTF8).splitlines())
        data = b"".join(line + b"\n" for line in lines if line)
    return io.BytesIO(data)


def _pcd(path: Path) -> NDArray[Any]:
    library = import_extra("pypcd4", "sensors")
    try:
        cloud = library.PointCloud.from_fileobj(_tidied(path, rb"DATA\s+ascii"))
    except ValueError as error:
        if "validation error" in str(error):
            raise unreadable(path.name, "its PCD header is missing or incomplete") from error
        raise
    points: NDArray[Any] = np.atleast_1d(cloud.pc_data)
    if len(points) != cloud.metadata.points:
        raise unreadable(path.name, f"its header says {cloud.metadata.points} points, but it has {len(points)}")
    return points


def _ply(path: Path) -> NDArray[Any]:
    elements = import_extra("plyfile", "sensors").PlyData.read(_tidied(path, rb"format\s+ascii"))
    if "vertex" not in elements:
        raise unreadable(path.name, "it has no vertex element")
    return np.array(elements["vertex"].data)


def _kitti(path: Path) -> NDArray[Any]:
    columns = 5 if path.name.lower().endswith(".pcd.bin") else 4  # nuScenes adds the ring.
    if (size := path.stat().st_size) % (4 * columns):
        raise unreadable(path.name, f"{size} bytes are not whole points of {columns} float32")
    return np.fromfile(path, "<f4").reshape(-1, columns)


def _npy(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        points: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    if points.dtype.names:
        return points.reshape(-1)
    if points.ndim not in (2, 3) or not 3 <= points.shape[-1] <= 64:
        raise unreadable(path.name, f"a cloud is [points, 3 to 64 columns], but this is {list(points.shape)}")
    return points.reshape(-1, points.shape[-1])
