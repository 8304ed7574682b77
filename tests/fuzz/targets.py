"""Each parser of outside input, as a function of bytes. It may raise `rb.Error`, and nothing else."""

import contextlib
import functools
import socket
import tempfile
from pathlib import Path

import msgpack

import ringbatch as rb
from ringbatch.daemon.config import Config
from ringbatch.frames.spec import Spec
from ringbatch.protocol import address, header
from ringbatch.transform.image_check import check_for

SPECS = {"a": "uint8[2]", "b": "uint8[<=2]", "c": "a=uint8[n<=2,1];b=uint8[]", "d": "uint8[1,1,2]"}
GATES = [check_for(name, Spec.parse(spec).converting({} if name == "d" else None)) for name, spec in SPECS.items()]


def frame_header(data):
    """A byte picks the stream, and one the payloads."""
    gate, sizes = GATES[data[0] % 4], [data[1] % 8, data[1] // 8 % 8][: 1 + data[1] // 128]
    with contextlib.suppress(rb.FrameError):
        chunk = header.decode(gate, header.unpack(data[2:]), list(map(bytes, sizes)))
        assert sum(array.nbytes for array in chunk.arrays) <= sum(sizes)


def spec(data):
    with contextlib.suppress(rb.ConfigError):
        parsed = Spec.parse(data.decode(errors="surrogateescape"))
        assert Spec.parse(str(parsed)) == parsed


def config(data):
    with tempfile.NamedTemporaryFile(buffering=0) as file, contextlib.suppress(rb.ConfigError):
        file.write(data)
        Config.load(Path(file.name))


@functools.cache
def daemon():
    streams = {name: {"spec": spec, **({"convert": {}} if name == "d" else {})} for name, spec in SPECS.items()}
    return rb.Server({"name": "fuzz", "streams": streams, "device": "cpu", "capacity": 4})


def control(data):
    """One conversation on the Unix socket: the first message, and when that is answered, the rest."""
    server, splitter = daemon(), msgpack.Unpacker()
    splitter.feed(data)
    with contextlib.suppress(ValueError, msgpack.UnpackException):
        splitter.skip()
    with socket.socket(socket.AF_UNIX) as peer, address.shortened(address.socket_path("fuzz")) as path:
        peer.settimeout(0.05)
        peer.connect(path)
        with contextlib.suppress(OSError):
            peer.sendall(data[: splitter.tell()])
            peer.recv(1 << 16)
            peer.sendall(data[splitter.tell() :])
            peer.shutdown(socket.SHUT_WR)
            while peer.recv(1 << 16):
                pass
    try:
        rb.status("fuzz")
    finally:
        assert not server.wait(0)


def _packed(*messages):
    return b"".join(map(msgpack.packb, messages))


_LABELS = {"source": "s", "seq": 1, "session": "x", "stamp": 2, "meta": {"k": [1, {2: 3.5}]}, "v": 1}
_FIELDS = [
    {"name": "a", "shape": [2, 1], "dtype": "uint8", "lengths": [1, 1]},
    {"name": "b", "shape": [2], "dtype": "uint8"},
]
_PRODUCE = {"protocol": 1, "op": "produce", "source": "s", "session": "x", "seq": 0, "finished": False}
_CONSUME = {"protocol": 1, "op": "consume", "stream": "a", "older": True, "program": "p"}
_OPTIONS = [
    {"batch_size": 2, "max_wait": 0.0, "start": "now", "copy": True, "latest": True, "group": "g", "redeliver": True},
    {"batch_size": 2, "step": 1},
    {"sources": ["s", "t"], "tolerance": 0.5, "max_wait": 0.0},
    {"batch_size": 3, "visits": "sample"},
]
_TOML = b"""name = "r"\nlisten = [5555, "ipc://a"]\nmetrics = 9100\ninsecure = true
unix_group = 1\nconsumer_timeout = 1.5
[streams.a]\nspec = "uint8[3,2,2]"\ncapacity = "4"\nconvert = { color = "bgr", mean = [1, 2, 3.5], max_bytes = 99 }
[[inputs]]\nconnect = "[::1]:1"\nformat = "raw"\nspec = "int8[<=4]"\ntopics = ["t"]\n"""

# Well-formed inputs to start from.
SEEDS = {
    frame_header: [
        b"\x00\x02" + _packed({"shape": [2], "dtype": "uint8", **_LABELS}),
        b"\x01\x04" + _packed({"shape": [2, 2], "dtype": "uint8", "lengths": [1, 2], "stamps": [1, 2]}),
        b"\x02\x92" + _packed({"fields": _FIELDS, **_LABELS}),
        b"\x03\x06" + _packed({"shape": [1, 2, 3], "dtype": "uint8"}),
    ],
    spec: [text.encode() for text in SPECS.values()],
    config: [_TOML],
    control: [
        _packed({"protocol": 1, "op": "status"}),
        _packed({**_PRODUCE, "stream": "a"}, ["at", 5, True], 1, 2, "hurry", [1, 1, b"\x80", [None]], ["end", 9]),
        _packed({**_PRODUCE, "stream": "c"}, [2, bytes(16), None, [[1, 2], None]]),
        _packed({**_PRODUCE, "stream": "d"}, ["image", 1, b"\x81\x01\x02", "uint8", [1, 2, 3]]),
        *(
            _packed(
                {**_CONSUME, "options": options}, 0.0, "watch", 0.0, {"op": "leave", "last_lease": 1, "finished": True}
            )
            for options in _OPTIONS
        ),
    ],
}
