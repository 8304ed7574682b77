"""Each parser of outside input, as a function of bytes. It may raise `rb.Error`, and nothing else."""

import base64
import contextlib
import functools
import io
import itertools
import json
import socket
import tempfile
from pathlib import Path

import msgpack
from PIL import Image

import ringbatch as rb
from ringbatch.daemon.config import Config
from ringbatch.frames.packet import ENCODINGS
from ringbatch.frames.spec import Spec
from ringbatch.ingest import formats
from ringbatch.ingest.lerobot import LeRobotReader
from ringbatch.protocol import address, header
from ringbatch.protocol.header import MAX_RAGGED_FRAMES
from ringbatch.protocol.messages import LOCAL_PROTOCOL
from ringbatch.transform.conversion import converting
from ringbatch.transform.image_check import check_for
from tests.support.raw_peers import PRODUCE, connected, note, write_notes
from tests.support.video import clip

SPECS = {"a": "uint8[2]", "b": "uint8[<=2]", "c": "a=uint8[n<=2,1];b=uint8[]", "d": "uint8[1,1,2]"}
CHECKS = [check_for(name, converting(Spec.parse(spec), {} if name == "d" else None)) for name, spec in SPECS.items()]


def frame_header(data):
    """A byte picks the stream, and one the payloads."""
    check, sizes = CHECKS[data[0] % 4], [data[1] % 8, data[1] // 8 % 8][: 1 + data[1] // 128]
    with contextlib.suppress(rb.FrameError):
        chunk = header.decode(check, header.unpack(data[2:]), list(map(bytes, sizes)))
        assert sum(array.nbytes for array in chunk.arrays) <= sum(sizes)


def packets(data):
    """A byte picks the encoding. The rest are its packets, between marks."""
    with rb.Ring("uint8[3,4,4]", 2, convert={"resize": "crop", "max_bytes": 1 << 16}, device="cpu") as ring:
        for packet in data[1:].split(_MARK):
            with contextlib.suppress(rb.FrameError):
                ring.push_encoded(packet, ENCODINGS[data[0] % 4])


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
    _check_daemon(server)


def notes(data):
    """A byte picks the stream, and the rest are a lane's notes."""
    server, hello = daemon(), {**PRODUCE, "stream": list(SPECS)[data[0] % 4], "session": str(next(_sessions))}
    with connected("fuzz") as peer, contextlib.suppress(ConnectionError):
        write_notes(peer, hello, data[1:])
        peer.shutdown(socket.SHUT_WR)
        while peer.recv(1 << 16):
            pass
    _check_daemon(server)


def _check_daemon(server):
    try:
        assert "unforeseen" not in str(rb.status("fuzz"))
    finally:
        assert not server.wait(0)


def _input_format(name):
    def target(data):
        """A byte says where the second part begins, and one picks the stream."""
        kind, check = formats.FORMATS[name], CHECKS[data[1] % 4]
        parts = [data[2:]] if kind.parts == 1 else [data[2 : 2 + data[0]], data[2 + data[0] :]]
        with contextlib.suppress(rb.FrameError):
            decoded = kind.decode(list(map(memoryview, parts)), formats.Wanted(check.spec.fields[0], [check]))
            assert formats.chunk_of(decoded, "", check).count <= max(MAX_RAGGED_FRAMES, decoded.array.size)

    target.__name__ = name.replace("-", "_")
    return target


imagezmq, send_array, msgpack_numpy, image, raw = map(_input_format, formats.FORMATS)


def lerobot(data):
    """A byte picks the stream for pictures. The rest are the message's parts, between marks."""
    with contextlib.suppress(rb.FrameError):
        for part in LeRobotReader().read([memoryview(part) for part in data[1:].split(_MARK)], "s"):
            with contextlib.suppress(rb.FrameError):
                assert part.chunk_for(_STATE if part.is_state else CHECKS[data[0] % 4]).count <= len(data)


def _two_parts(header, payload):
    return bytes([len(text := json.dumps(header).encode()), 3]) + text + payload


def _encoded(kind):
    Image.new("RGB", (2, 1), "red").save(file := io.BytesIO(), kind)
    return file.getvalue()


def _packed(*messages):
    return b"".join(map(msgpack.packb, messages))


def _clip(encoding):
    return bytes([ENCODINGS.index(encoding)]) + _MARK.join(data for _, data in clip(encoding, 4, 2, (16, 16), _BRIEF))


_STATE = check_for("state", Spec.parse("float16[2]"))
_TEXT = base64.b64encode(_encoded("JPEG")).decode()
_MARK, _BRIEF = b"next", ":info=0"
_LABELS = {"source": "s", "seq": 1, "session": "x", "stamp": 2, "meta": {"k": [1, {2: 3.5}]}, "v": 1}
_FIELDS = [
    {"name": "a", "shape": [2, 1], "dtype": "uint8", "lengths": [1, 1]},
    {"name": "b", "shape": [2], "dtype": "uint8"},
]
_CONSUME = {"protocol": LOCAL_PROTOCOL, "op": "consume", "stream": "a", "older": True, "program": "p"}
_sessions = itertools.count()
_OPTIONS = [
    {"batch_size": 2, "max_wait": 0.0, "start": "now", "copy": True, "latest": True, "group": "g", "redeliver": True},
    {"batch_size": 2, "step": 1},
    {"sources": ["s", "t"], "tolerance": 0.5, "max_wait": 0.0},
    {"batch_size": 2, "one_per_source": True},
    {"batch_size": 3, "visits": "sample"},
]
_TOML = b"""name = "r"\nlisten = [5555, "ipc://a"]\nmetrics = 9100\ninsecure = true
unix_group = 1\nconsumer_timeout = 1.5
[streams.a]\nspec = "uint8[3,2,2]"\ncapacity = "4"\nconvert = { color = "bgr", mean = [1, 2, 3.5], max_bytes = 99 }
[[inputs]]\nconnect = "[::1]:1"\nformat = "raw"\nspec = "int8[<=4]"\ntopics = ["t"]
[cameras.c]\nurl = "rtsp://u:${P}@h/x?k=v"\nfps = 5\ninfo = { K = [1] }
[cameras.d]\nurl = "/dev/v"\nsize = "4x3"\nformat = "yuyv"\nstreams = ["a"]\n"""

# Well-formed inputs to start from.
SEEDS = {
    frame_header: [
        b"\x00\x02" + _packed({"shape": [2], "dtype": "uint8", **_LABELS}),
        b"\x01\x04" + _packed({"shape": [2, 2], "dtype": "uint8", "lengths": [1, 2], "stamps": [1, 2]}),
        b"\x02\x92" + _packed({"fields": _FIELDS, **_LABELS}),
        b"\x03\x06" + _packed({"shape": [1, 2, 3], "dtype": "uint8"}),
        b"\x03\x06" + _packed({"encoding": "h264", "shown": False, "frame_seq": 3, **_LABELS}),
    ],
    packets: [_clip(encoding) for encoding in ENCODINGS],
    spec: [text.encode() for text in SPECS.values()],
    config: [_TOML],
    control: [
        _packed({"protocol": LOCAL_PROTOCOL, "op": "status"}),
        _packed({"protocol": LOCAL_PROTOCOL, "op": "replies"}, ["a", [["answer", 1, 2, 3, b"x"]]]),
        _packed(
            {"protocol": LOCAL_PROTOCOL, "op": "observe", "inputs": {"a": {"offsets": [0]}}}, ["look", 0.0, 1, 2, True]
        ),
        _packed({**PRODUCE, "stream": "a"}, ["wake"], ["wake_at", 5], ["open_gpu_lane"]),
        _packed(_CONSUME | {"options": {}}, ["read_clock", "s"], ["resync", 1, b"token"], ["ask", 0.0, True]),
        *(
            _packed(_CONSUME | {"options": options}, ["ask", 0.0], ["watch"], ["leave", 1, True])
            for options in _OPTIONS
        ),
    ],
    notes: [
        b"\0" + note(seq=5) + note(seq=6) + note(seq=7, flags=1, meta=b"\x80", info=b"\x80") + note(0, seq=9),
        b"\2" + note(2, stamps=bytes(16), lengths=[[1, 2], None]),
        b"\3" + note(meta=b"\x81\x01\x02", forms=[{"dtype": "uint8", "shape": [1, 2, 3]}]),
        b"\3" + note(encoding="h264", packet_bytes=9, frame_seq=4) + note(seq=1, encoding="jpeg", shown=False),
    ],
    imagezmq: [
        _two_parts({"msg": "a", "dtype": "uint8", "shape": [1, 2, 3]}, bytes(6)),
        _two_parts({"msg": "a"}, _encoded("JPEG")),
    ],
    send_array: [_two_parts({"dtype": "|u1", "shape": [1, 2, 3]}, bytes(6))],
    msgpack_numpy: [bytes(2) + _packed({b"nd": True, b"type": "|u1", b"kind": b"", b"shape": [2], b"data": bytes(2)})],
    image: [b"\0\3" + _encoded("PNG"), b"\0\3" + _encoded("JPEG")],
    lerobot: [
        b"\3" + json.dumps({"timestamps": {"c": 1.5}, "images": {"c": _TEXT}}).encode(),
        b"\0" + json.dumps({"a": 1, "b": 2.5, "c": _TEXT, "d": ""}).encode(),
        b"\3" + json.dumps({"a": 1, "b": 2, "_cams": ["c"]}).encode() + _MARK + _encoded("JPEG"),
        b"\3" + _packed({"images": {"c": {b"type": "|u1", b"shape": [1, 2, 3], b"data": bytes(6)}}, "timestamp": 2}),
    ],
    raw: [bytes(4), b"\0\1\7"],
}
