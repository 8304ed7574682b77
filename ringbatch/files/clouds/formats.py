"""Reads a cloud file by its suffix."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import ResourceError
from ringbatch.files.clouds.bin_width import width_of
from ringbatch.files.clouds.pcd import read_pcd
from ringbatch.files.clouds.ply import read_ply
from ringbatch.files.columns import Table
from ringbatch.files.source import unreadable

_PLAIN_NAMES = "x", "y", "z", "intensity"


class CloudReader:
    """For the files of one folder. `stated` is how many columns the user asks for, if that is known."""

    def __init__(self, stated: int | None) -> None:
        self._stated = stated
        self.width: int | None = None  # The columns of the last .bin file.

    def read(self, path: Path) -> Table:
        try:
            return _READERS.get(path.suffix.lower(), self._read_bin)(path)
        except ResourceError:
            raise
        except Exception as error:  # NumPy and the LZF codec raise many kinds.
            raise unreadable(path.name, " ".join(str(error).split()[:50])) from error

    def _read_bin(self, path: Path) -> Table:
        if (size := path.stat().st_size) % 4:
            raise ValueError(f"{size} bytes are not whole points of float32")
        if not len(values := np.fromfile(path, "<f4")):
            return _plain(values.reshape(0, max(self.width or 4, self._stated or 4)))
        by_name = 5 if path.name.lower().endswith(".pcd.bin") else None  # As nuScenes names its files.
        self.width = width_of(values, self._stated, self.width or by_name)
        return _plain(values.reshape(-1, self.width))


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


_READERS = {".pcd": read_pcd, ".ply": read_ply, ".npy": _read_npy}
SUFFIXES = {*_READERS, ".bin"}
