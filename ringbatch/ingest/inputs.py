"""The `[[inputs]]` of a config: sockets for publishers that exist already."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ringbatch.errors import ConfigError, checks, quoted
from ringbatch.frames.spec import Field, Spec
from ringbatch.ingest.formats import FORMATS
from ringbatch.protocol import address, keys
from ringbatch.ring.settings import RingSettings
from ringbatch.transform.conversion import recipe_of

_KEYS = "socket connect bind format streams state topics source spec key server_key latency".split()  # noqa: SIM905
FORMAT_NAMES = "ringbatch", "lerobot", *FORMATS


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
    state: str | None = None  # The last of `streams`, which gets a message's numbers and no pictures.
    latency: float = 0.0
    camera_prefix: str = ""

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
        kind = checks.choice("format", given.get("format", "ringbatch"), FORMAT_NAMES)
        socket = checks.choice("socket", given.get("socket", "sub"), ("sub", "pull", "rep"))
        if (state := given.get("state")) is not None:
            _check_state(state, kind, streams)
        others = [name for name in streams if name != state]
        names = _texts(given, "streams") or (others if kind != "ringbatch" and len(others) == 1 else [])
        names = [name for name in names if name != state] + [str(state)] * bool(state and (names or not others))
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
        latency = checks.latency(given.get("latency", 0))
        return cls(socket, endpoint, "bind" in given, kind, tuple(names), topics, source, raw, curve, state, latency)


def with_cameras_apart(inputs: list[Input]) -> list[Input]:
    """Where several of LeRobot's senders feed one stream, an input's `source` goes before the names of its cameras."""
    fed = Counter(name for one in inputs if one.format == "lerobot" for name in one.streams if name != one.state)
    return [
        replace(one, camera_prefix=f"{one.source}/")
        if one.source != one.endpoint and any(fed[name] > 1 for name in one.streams)
        else one
        for one in inputs
    ]


def _check_state(state: object, kind: str, streams: Mapping[str, RingSettings]) -> None:
    if kind != "lerobot":
        raise ConfigError('state is only for format = "lerobot".')
    if not isinstance(state, str) or state not in streams:
        raise ConfigError(f"state must be one of the streams {quoted(list(streams))}, not {quoted(state)}.")
    field, *others = streams[state].spec.fields
    if others or len(field.shape) != 1 or not field.dtype.startswith("float"):
        raise ConfigError(
            f'the stream for state must be a row of floats, such as "float32[9]", not {streams[state].spec}.'
        )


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
