"""Reads a cloud file by its suffix."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import ResourceError
from ringbatch.files.clouds.pcd import read_pcd
from ringbatch.files.clouds.ply import read_ply
from ringbatch.files.columns import Table
from ringbatch.files.source import unreadable

_PLAIN_NAMES = "x", "y", "z", "intensity"


def read_cloud(path: Path) -> Table:
    try:
        return _READERS[path.suffix.lower()](path)
    except ResourceError:
        raise
    except Exception as error:  # NumPy and the LZF codec raise many kinds.
        raise unreadable(path.name, " ".join(str(error).split()[:50])) from error


def _read_kitti(path: Path) -> Table:
    columns = 5 if path.name.lower().endswith(".pcd.bin") else 4  # nuScenes adds the ring.
    if (size := path.stat().st_size) % (4 * columns):
        raise ValueError(f"{size} bytes are not whole points of {columns} float32")
    return _plain(np.fromfile(path, "<f4").reshape(-1, columns))


def _read_npy(path: Path) -> Table:
    with path.open("rb") as file:
        points: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    if not points.dtype.names:
        return _plain(points)
    flat = points.reshape(-1)
    columns = {name: flat[name] for name in points.dtype.names if flat[name].dtype.kind in "biuf"}
    return Table(columns, (points.shape[0], points.shape[1]) if points.ndim == 2 else None)


def _plain(points: NDArray[Any]) -> Table:
    if points.ndim not in (2, 3) or not 3 <= points.shape[-1] <= 64 or points.dtype.kind not in "biuf":
        raise ValueError(f"a cloud is [points, 3 to 64 columns] of numbers, not {points.dtype}{list(points.shape)}")
    flat = points.reshape(-1, points.shape[-1])
    columns = {_PLAIN_NAMES[at] if at < 4 else f"c{at}": column for at, column in enumerate(flat.T)}
    return Table(columns, (points.shape[0], points.shape[1]) if points.ndim == 3 else None)


_READERS = {".pcd": read_pcd, ".ply": read_ply, ".bin": _read_kitti, ".npy": _read_npy}
SUFFIXES = set(_READERS)
