"""Finds and opens the files of a bag."""

import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from ringbatch.errors import FrameError, ResourceError, import_extra, quoted
from ringbatch.files.bags.mcap_file import McapFile
from ringbatch.files.bags.ros1_file import open_ros1
from ringbatch.files.bags.storage import Storage
from ringbatch.files.order import in_order
from ringbatch.files.source import unreadable

METADATA = "metadata.yaml"


def _open_db3(path: Path) -> Storage:
    from ringbatch.files.bags.sqlite_file import SqliteFile  # Some builds of Python lack sqlite3.

    return SqliteFile(path)


_OPENERS: dict[str, Callable[[Path], Storage]] = {".bag": open_ros1, ".db3": _open_db3, ".mcap": McapFile}


def is_part(path: Path) -> bool:
    return _suffix(path) in _OPENERS


def open_parts(path: Path) -> list[Storage | FrameError]:
    """Each file says what it holds, so a folder's metadata is only asked which files there should be."""
    if not path.is_dir():
        return [_open(path)]
    files = {file for file in path.iterdir() if is_part(file) and file.is_file() and not file.name.startswith(".")}
    # Playing a compressed bag leaves its files beside it, decompressed.
    found = in_order(file for file in files if file.with_name(f"{file.name}.zstd") not in files)
    listed, names = _listed(path / METADATA), {file.name for file in files}
    missing = [name for name in listed if name not in names] if len(found) < len(listed) else []
    errors = [unreadable(path.name, f"its file {quoted(name)} is missing") for name in missing]
    return [*map(_open, found), *errors] or [unreadable(path.name, "it has no .db3 or .mcap file")]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".active").removesuffix(".zstd")).suffix


def _listed(metadata: Path) -> list[str]:
    yaml = import_extra("ruamel.yaml", "sensors")
    try:
        about = yaml.YAML(typ="safe").load(metadata)["rosbag2_bagfile_information"]
        return [Path(name).name for name in about["relative_file_paths"]]
    except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        return []


def _open(path: Path) -> Storage | FrameError:
    try:
        if path.suffix.lower() != ".zstd":
            return _OPENERS[_suffix(path)](path)
        folder = tempfile.TemporaryDirectory(prefix="ringbatch-")
        with path.open("rb") as packed, (plain := Path(folder.name, path.stem)).open("wb") as file:
            import_extra("zstandard", "sensors").ZstdDecompressor().copy_stream(packed, file)
        storage = _OPENERS[_suffix(path)](plain)
        weakref.finalize(storage, folder.cleanup)
        return storage
    except ResourceError:
        raise
    except Exception as error:  # The libraries raise many kinds.
        return unreadable(path.name, error)
