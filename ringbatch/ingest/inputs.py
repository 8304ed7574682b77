"""The `[[inputs]]` of a config: sockets for publishers that exist already."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ringbatch import checks
from ringbatch.errors import ConfigError, quoted
from ringbatch.frames.spec import Field, Spec
from ringbatch.ingest.formats import FORMATS
from ringbatch.protocol import address, keys
from ringbatch.ring.settings import RingSettings
from ringbatch.transform.conversion import recipe_of

_KEYS = "socket", "connect", "bind", "format", "streams", "topics", "source", "spec", "key", "server_key"


@dataclass(frozen=True)
class Input:
    socket: str
    endpoint: str
    binds: bool
    format: str
    # Each of these gets every frame. If there are none, each message names its stream.
    streams: tuple[str, ...]
    topics: tuple[str, ...]
    source: str
    raw: Field | None
    curve: tuple[keys.KeyPair, bytes] | None

    @property
    def connection(self) -> tuple[object, ...]:
        """The settings that can't change while its socket is open. The format "image" needs a package."""
        return self.socket, self.binds, self.topics, self.curve, self.format == "image"

    @classmethod
    def checked(cls, table: object, streams: Mapping[str, RingSettings], folder: Path) -> "Input":
        if not isinstance(table, Mapping):
            raise ConfigError(f"it must be a table, not {quoted(table)}.")
        given = checks.keys(table, _KEYS)
        if ("bind" in given) == ("connect" in given):
            raise ConfigError("it needs one of bind and connect, with an endpoint.")
        kind = checks.choice("format", given.get("format", "ringbatch"), ("ringbatch", *FORMATS))
        socket = checks.choice("socket", given.get("socket", "sub"), ("sub", "pull", "rep"))
        names = _texts(given, "streams") or (list(streams) if kind != "ringbatch" and len(streams) == 1 else [])
        if any(name not in streams for name in names) or not (names or kind == "ringbatch"):
            raise ConfigError(f"streams must list some of {quoted(list(streams))}, not {quoted(names)}.")
        if "topics" in given and socket != "sub":
            raise ConfigError('topics are only for socket = "sub".')
        endpoint = address.endpoint(given.get("bind", given.get("connect")))
        source = given.get("source", endpoint)
        if not isinstance(source, str):
            raise ConfigError(f"source must be text, not {quoted(source)}.")
        raw = _raw_field(given, streams[names[0]].spec) if kind == "raw" else None
        curve = keys.client(given.get("key"), given.get("server_key"), folder)
        if curve and "bind" in given:
            raise ConfigError("key and server_key are for connect. What binds uses the daemon's own key and allow.")
        topics = tuple(_texts(given, "topics"))
        return cls(socket, endpoint, "bind" in given, kind, tuple(names), topics, source, raw, curve)


def _texts(table: dict[str, Any], key: str) -> list[str]:
    values = table.get(key, [])
    values = [values] if isinstance(values, str) else values
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
        raise ConfigError(f"{key} must be a list of names, not {quoted(values)}.")
    return list(dict.fromkeys(values))


def _raw_field(table: dict[str, Any], of_stream: Spec) -> Field:
    spec = Spec.parse(table.get("spec", of_stream))
    if recipe_of(spec) or len(spec.fields) > 1 or spec.fields[0].dtype == "bfloat16":
        raise ConfigError('raw bytes need a spec of one NumPy array, such as spec = "uint8[480,640,3]".')
    return spec.fields[0]
