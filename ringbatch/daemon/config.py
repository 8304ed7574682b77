"""A daemon's configuration, from a TOML file or a dict of the same shape. See docs/config.md."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tomli

from ringbatch.errors import ConfigError, FrameError, checks, quoted
from ringbatch.errors.url_secrets import lacks_scheme
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import Spec
from ringbatch.ingest.access import KEYS as ACCESS_KEYS
from ringbatch.ingest.access import Access
from ringbatch.ingest.inputs import Input, with_cameras_apart
from ringbatch.protocol import address
from ringbatch.ring.settings import RingSettings
from ringbatch.transform.conversion import converting, warn_of_missing_scale
from ringbatch.transform.image_check import check_for
from ringbatch.video.camera.settings import CameraSettings, checked_cameras

DEFAULT_NAME = "robot"
MAX_FILE_BYTES = 4 << 20
_LONGEST_HISTORY = 1e9  # For `inf`, which the JSON of a status can't hold.
RING_KEYS: tuple[str, ...] = ("capacity", "hold", "device", "overflow", "consumers", "consumer_timeout", "direct")
RING_KEYS += ("history", "history_bytes")


@dataclass(frozen=True)
class StreamSettings(RingSettings):
    direct: bool = True  # Whether its only producer may write into the ring.
    parent: str | None = None  # The stream that it is made from.
    history: float = 0.0  # Seconds of its input to keep.
    history_bytes: int | None = None  # The most memory that they may take.


@dataclass(frozen=True)
class Config:
    name: str
    streams: dict[str, StreamSettings]
    listen: list[str]
    # Each endpoint, and the streams that it takes frames for.
    pull: list[tuple[str, list[str]]]
    inputs: list[Input]
    access: Access
    metrics: str | None
    cameras: dict[str, CameraSettings] = field(default_factory=dict)
    # The file that it came from, and the flags that went with that.
    origin: tuple[Path, Mapping[str, Any]] | None = field(default=None, compare=False)

    @classmethod
    def load(cls, source: str | os.PathLike[str] | Mapping[str, Any], flags: Mapping[str, Any] = {}) -> "Config":
        """`flags` are top-level keys that win over the file, even over a stream's own. Streams and inputs add up."""
        if isinstance(source, Mapping):
            return _parse(source, flags, Path())
        table = _read(Path(source))
        try:
            return replace(_parse(table, flags, Path(source).parent), origin=(Path(source).absolute(), flags))
        except ConfigError as error:
            raise ConfigError(f"{source}: {error}") from None

    def read_again(self) -> "Config":
        if not self.origin:
            raise ConfigError("this daemon was not started from a config file, so it has none to read again.")
        return Config.load(*self.origin)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) <= MAX_FILE_BYTES:
            return dict(msgspec.to_builtins(tomli.loads(text)))  # Dates, as in an `info`, become ISO 8601 text.
        problem = f"a config file can be up to {MAX_FILE_BYTES} bytes"
    except OSError as error:
        if lacks_scheme(str(path)) and not os.path.lexists(path):  # `Path` has made any "://" into ":/".
            raise ConfigError(
                "a config is a TOML file, not a URL. A camera's URL goes in its [cameras.NAME]."
            ) from None
        problem = str(error.strerror)
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text. Save it as UTF-8"
    except (ValueError, RecursionError) as error:
        problem = f"it is not valid TOML: {error}"
    raise ConfigError(f"can't read {path}: {problem}.")


def _parse(table: Mapping[str, Any], flags: Mapping[str, Any], folder: Path) -> Config:
    own_keys = "name", "listen", "pull", "streams", "inputs", "cameras", "metrics"
    top = checks.keys(table, (*own_keys, *RING_KEYS, *ACCESS_KEYS))
    if isinstance(listed := top.get("streams", {}), Mapping):
        top |= {
            **flags,
            "inputs": [*checks.listed(top.get("inputs", [])), *flags.get("inputs", [])],
            "streams": {**listed, **flags.get("streams", {})},
        }
    if not isinstance(top["streams"], Mapping) or not top["streams"]:
        raise ConfigError('there is no stream. Add a table such as [streams.cam], with spec = "uint8[3,256,224]".')
    for kind in ("streams", "cameras"):
        for name, entry in top[kind].items() if isinstance(top.get(kind), Mapping) else ():
            if isinstance(entry, list) and entry and isinstance(entry[0], Mapping):
                raise ConfigError(f"{quoted(name)} in {kind} is a list. Write [{kind}.NAME], with single brackets.")
    defaults = {key: top[key] for key in RING_KEYS if key in top}
    streams = {}
    pull = [(endpoint, list(top["streams"])) for endpoint in _endpoints(top, "pull")]
    for name, entry in top["streams"].items():
        checks.name("stream", name)
        try:
            own = checks.keys(
                entry if isinstance(entry, Mapping) else {"spec": entry},
                ("spec", "convert", "from", "pull", *RING_KEYS),
            )
            if "spec" not in own:
                raise ConfigError('it has no spec. Add one such as spec = "uint8[3,256,224]".')
            pull += [(endpoint, [name]) for endpoint in _endpoints(own, "pull")]
            own.pop("pull", None)
            given = defaults | own | {key: flags[key] for key in RING_KEYS if key in flags}
            if "history_bytes" in own and "history" not in given:
                raise ConfigError("history_bytes only limits a history. Add its seconds, as in history = 30.")
            streams[name] = _stream(given)
        except ConfigError as error:
            raise ConfigError(f"stream {quoted(name)}: {error}") from None
    for name in streams:
        _check_derivation(name, streams)
    inputs = []
    for number, entry in enumerate(top["inputs"], 1):
        try:
            inputs.append(Input.checked(entry, streams, folder))
        except ConfigError as error:
            raise ConfigError(f"input {number}: {error}") from None
    listen = _endpoints(top, "listen")
    bound = [endpoint for endpoint in listen + [endpoint for endpoint, _ in pull] if not endpoint.endswith((":0", "*"))]
    if twice := next((endpoint for endpoint in set(bound) if bound.count(endpoint) > 1), None):
        raise ConfigError(f"{twice} is named twice. Each listen and pull needs an endpoint of its own.")
    access = Access.checked(top, folder)
    for endpoint in (
        *listen,
        *(endpoint for endpoint, _ in pull),
        *(given.endpoint for given in inputs if given.binds),
    ):
        access.check_bind(endpoint)
    name = address.daemon_name(top.get("name", DEFAULT_NAME))
    fed = {name: settings.spec for name, settings in streams.items() if not settings.parent}
    cameras = checked_cameras(top.get("cameras", {}), fed, folder)
    return Config(name, streams, listen, pull, with_cameras_apart(inputs), access, _metrics(top, access), cameras)


def _stream(given: dict[str, Any]) -> StreamSettings:
    spec = converting(Spec.parse(given.pop("spec")), table := given.pop("convert", None))
    warn_of_missing_scale(spec, table)
    direct, parent = checks.flag("direct", given.pop("direct", True)), given.pop("from", None)
    given = {key: _as_number(value) for key, value in given.items()}
    history, cap = checks.seconds("history", given.pop("history", 0)), given.pop("history_bytes", None)
    return StreamSettings(
        **vars(RingSettings.checked(spec, **given)),
        direct=direct,
        parent=None if parent is None else checks.name("stream", parent),
        history=min(history, _LONGEST_HISTORY),
        history_bytes=None if cap is None else checks.size("history_bytes", cap, 1 << 40),
    )


def _check_derivation(name: str, streams: dict[str, StreamSettings]) -> None:
    line = [name]
    while parent := streams[line[-1]].parent:
        if parent not in streams:
            raise ConfigError(f"stream {quoted(line[-1])} is from {quoted(parent)}, but there is no such stream.")
        if parent in line:
            raise ConfigError(f"stream {quoted(parent)} is made from itself, by way of {quoted(line)}.")
        line.append(parent)
    if len(line) > 1:
        fields = streams[line[1]].spec.fields
        frame = [Offer(one.dtype, np.broadcast_to(one.carrier.type(), one.shape)) for one in fields]
        try:
            check = check_for(name, streams[name].spec)
            check.check_names([one.name for one in fields], line[1])
            if check.admit(frame, Label(line[1], None, 0)).count != 1:
                raise check.refusal(line[1], f"{streams[line[1]].spec}.")
        except FrameError as error:
            raise ConfigError(f"stream {quoted(name)} can't be made from {quoted(line[1])}: {error}") from None


def _metrics(top: dict[str, Any], access: Access) -> str | None:
    endpoints = _endpoints(top, "metrics")
    if len(endpoints) > 1 or not all(endpoint.startswith("tcp://") for endpoint in endpoints):
        raise ConfigError(f"metrics takes one port or HOST:PORT, not {quoted(top['metrics'])}.")
    if endpoints and not address.is_local(endpoints[0]) and not access.insecure:
        raise ConfigError(
            f"metrics at {endpoints[0]} is beyond loopback, and no key guards it. Accept that with --insecure."
        )
    return endpoints[0] if endpoints else None


def _as_number(value: Any) -> Any:
    """A number may be in quotes, and a whole one may be written as 1e9."""
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,12}(\.[0-9]*)?\s*", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value


def _endpoints(table: dict[str, Any], key: str) -> list[str]:
    values = table.get(key, [])
    try:
        return [address.endpoint(value) for value in checks.listed(values)]
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None
