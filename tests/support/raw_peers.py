"""Peers on the Unix socket that say exactly what a test tells them to."""

import contextlib
import mmap
import os
import socket

import msgpack

from ringbatch.protocol.address import shortened, socket_path
from ringbatch.protocol.lane import NOTE

PRODUCE = {"op": "produce", "lane": 1, "stream": "s", "source": "liar", "session": "a", "seq": 0}


@contextlib.contextmanager
def connected(name, timeout=30):
    with socket.socket(socket.AF_UNIX) as peer, shortened(socket_path(name)) as path:
        peer.settimeout(timeout)
        peer.connect(path)
        yield peer


def note(frames=1, seq=0, flags=0, **details):
    packed = msgpack.packb(details) if details else b""
    return NOTE.pack(seq, 1, len(packed), frames, flags) + packed


def write_notes(peer, hello, notes):
    peer.sendall(msgpack.packb(hello))
    _, fds, *_ = socket.recv_fds(peer, 1 << 16, 200)
    with mmap.mmap(fds[0], 0) as state, mmap.mmap(fds[1], 0) as queue:
        queue[: len(notes)] = notes
        state[:8] = len(notes).to_bytes(8, "little")
    for fd in fds:
        os.close(fd)
    peer.sendall(msgpack.packb(["wake"]))
