"""The file format: MCAP, with a channel for each stream and a msgpack map for each frame."""

import contextlib
import importlib.metadata
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from ringbatch.errors import ConfigError, FrameError, ResourceError, import_extra, quoted
from ringbatch.files.source import OnError
from ringbatch.frames import unpacking
from ringbatch.frames.spec import Spec

# Files of every version so far must stay readable: tests/recording keeps one of each.
VERSION = 1
_NAME = "ringbatch"
_CHUNK_BYTES = 4 << 20
MAX_CHUNK_BYTES = 1 << 30


class Entry(NamedTuple):
    """One frame. `arrival` is the wall time in nanoseconds at which the ring took it."""

    arrival: int
    message: dict[str, Any]


class Writer:
    def __init__(self, path: Path, specs: Mapping[str, Spec], overwrite: bool) -> None:
        mcap = import_extra("mcap.writer", "record")
        self._path = path
        self.specs = specs
        self.frames = 0
        try:
            self._file = path.open("wb" if overwrite else "xb")
        except FileExistsError:
            raise ConfigError(f"{path} exists already. Choose another name, or replace it with --force.") from None
        except OSError as error:
            raise ResourceError(f"can't write {path}: {error.strerror}.") from error
        with self._writing():
            self._mcap = mcap.Writer(self._file, _CHUNK_BYTES, mcap.CompressionType.NONE)
            self._mcap.start(library=f"{_NAME} {importlib.metadata.version(_NAME)}")
            self._mcap.add_metadata(_NAME, {"version": str(VERSION)})
            self._channels = {
                name: self._mcap.register_channel(name, "msgpack", 0, {"spec": str(spec)})
                for name, spec in specs.items()
            }
            self._mcap.flush()

    def write(self, entry: Entry) -> None:
        arrival, message = entry
        with self._writing():
            channel, packed = self._channels[message["stream"]], msgpack.packb(message)
            self._mcap.add_message(channel, arrival, packed, max(0, message["stamp"]), message["seq"] % (1 << 32))
            self._file.flush()  # Else the end of a finished chunk would wait for the next.
        self.frames += 1

    def end_chunk(self) -> None:
        with self._writing():
            self._mcap.flush()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._file.closed:
            with self._writing():
                self._mcap.finish()
                self._file.flush()
                os.fsync(self._file.fileno())
                self._file.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.close()
            raise ResourceError(
                f"can't write {self._path}: {error.strerror}. All but its last chunk can still be replayed."
            ) from error


def read(path: Path, on_error: OnError, on_cut: OnError) -> Iterator[Entry]:
    """A damaged chunk goes to `on_error`, and the rest follow. The end of an unfinished file goes to `on_cut`."""
    records = import_extra("mcap.records", "record")
    version = None
    for record in _records(path, on_error, on_cut):
        if isinstance(record, records.Metadata) and record.name == _NAME:
            version = record.metadata.get("version")
            if version != str(VERSION):
                raise ConfigError(
                    f"{path} has format version {quoted(version)}, but this ringbatch reads up to {VERSION}."
                )
        elif isinstance(record, records.Message):
            if version is None:
                break
            try:
                yield Entry(record.log_time, _message(record.data))
            except ValueError as error:
                on_error(FrameError(f"{path} has a damaged message: {error}."))
    if version is None:
        raise ConfigError(f"{path} was not made by `ringbatch record`. For a ROS bag, use `ringbatch publish`.")


def _records(path: Path, on_error: OnError, on_cut: OnError) -> Iterator[Any]:
    reader, records = import_extra("mcap.stream_reader", "record"), import_extra("mcap.records", "record")
    try:
        file = path.open("rb")
    except OSError as error:
        raise ResourceError(f"can't read {path}: {error.strerror}.") from error
    with file:
        size = os.fstat(file.fileno()).st_size  # Its recorder may still be writing.
        try:
            for record in reader.StreamReader(file, emit_chunks=True, record_size_limit=MAX_CHUNK_BYTES).records:
                if not isinstance(record, records.Chunk):
                    yield record
                    continue
                try:
                    if record.uncompressed_size > MAX_CHUNK_BYTES:
                        raise ValueError(f"it is over the limit of {MAX_CHUNK_BYTES} bytes")
                    inside = reader.breakup_chunk(record, validate_crc=True)
                except Exception as error:  # The library and its codecs raise many kinds.
                    if file.tell() < size:
                        on_error(FrameError(f"{path} has a damaged chunk before byte {file.tell()}: {error}."))
                else:
                    yield from inside
        except Exception as error:
            if file.tell() <= len(b"\x89MCAP0\r\n"):
                raise ConfigError(f"{path} is not an MCAP file.") from None
            if file.tell() < size:
                on_error(FrameError(f"{path} can't be read past byte {file.tell()}: {quoted(error)}."))
            else:
                on_cut(
                    FrameError(
                        f"{path} is unfinished, as when its recorder was killed. It ends with its last whole chunk."
                    )
                )


def _message(packed: bytes) -> dict[str, Any]:
    match message := unpacking.unpack(packed):
        case {"stream": str(), "source": str(), "seq": int(), "payloads": list(payloads)} if all(
            type(payload) is bytes for payload in payloads
        ):
            return dict(message)
    raise ValueError("it lacks its stream, source, seq or payloads")
