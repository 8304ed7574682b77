"""Lane protocol 1, as compiled programs speak it. Never change version_1.json, nor a number in this file.

That file has what the first ringbatch.h wrote for some calls. Today's daemon must take those bytes, and today's header
must still write them, whatever else a later daemon says. So nothing here comes from the package's own constants.
"""

import json
import mmap
import os
import socket
from pathlib import Path

import msgpack
import numpy as np
import pytest

import ringbatch as rb
from tests.c.programs import OK, REFUSED
from tests.support.helpers import PATIENCE, wait_until
from tests.support.raw_peers import connected

CASES = json.loads(Path(__file__).with_name("version_1.json").read_text())
WRITTEN, WRITING, ASLEEP, READ, RECEIVED, PUBLISHED, ENDED, FAILED, OPEN = 0, 1, 16, 32, 33, 34, 35, 36, 37
SHIFTS, LIMITS = 64, 128
WAKE, WAKE_AT_2 = b"\x91\xa4wake", b"\x92\xa7wake_at\xd3\0\0\0\0\0\0\0\2"
NUMBERS = [None, True, 1.5, *(sign << bits for sign in (1, -1) for bits in (0, 7, 9, 17, 33))]
SIZED = [
    value
    for size in (0, 1, 2, 4, 8, 16, 40, 300, 70_000)
    for value in ("x" * size, b"\xc1" * size, msgpack.ExtType(1, bytes(size)), [0] * size, dict.fromkeys(range(size)))
]
UNKNOWN = {"later": {"depth": 1, "spec": NUMBERS}, 7: [[[]]]}


class Memory:
    """The descriptors of a welcome, as arrays."""

    def __init__(self, fds, fields):
        state, self.notes, *areas = (np.frombuffer(mmap.mmap(fd, 0), np.uint8) for fd in fds)
        self.words, self.lanes, self.rings = state.view("<i8"), areas[:fields], areas[fields:]
        for fd in fds:
            os.close(fd)

    def pieces(self, case):
        """The area, the places in it and the bytes of each field of each frame."""
        for field, position, data in case["data"]:
            area = (self.rings or self.lanes)[field]
            start, values = position + self.words[SHIFTS + field], list(bytes.fromhex(data))
            assert not self.rings or position + len(values) <= self.words[LIMITS + field]
            yield area, (start + np.arange(len(values))) % len(area), values


def greeting(case, session):
    return session.encode().join(map(bytes.fromhex, case["greeting"]))


def has_all_of(value, frozen):
    if isinstance(frozen, dict):
        return all(has_all_of(value[key], frozen[key]) for key in frozen)
    if isinstance(frozen, list):
        return len(value) == len(frozen) and all(map(has_all_of, value, frozen))
    return type(value) is int and value > 0 if frozen == "any size" else value == frozen


def sized(frozen, key=""):
    """A welcome as a later daemon might send it."""
    if isinstance(frozen, dict):
        return UNKNOWN | {key: sized(value, key) for key, value in frozen.items()}
    if isinstance(frozen, list):
        return [sized(value) for value in frozen]
    return (4 if key == "depth" else 1 << 18) if frozen == "any size" else frozen


@pytest.fixture
def listener(socket_folder, cleanup, monkeypatch):
    socket_folder.mkdir()
    monkeypatch.chdir(socket_folder)
    listening = cleanup.enter_context(socket.create_server("robot.sock", family=socket.AF_UNIX))
    listening.settimeout(PATIENCE)
    return listening


def welcome_as_a_later_daemon(peer, case):
    welcome = {"more": SIZED, "life": "a"} | sized(case["welcome"])
    fields = welcome["lane"]["fields"]
    sizes = [4096, 1 << 18, *(field[key] for key in ("lane_bytes", "ring_bytes") for field in fields if field[key])]
    fds = [os.memfd_create("test") for _ in sizes]
    for fd, size in zip(fds, sizes, strict=True):
        os.ftruncate(fd, size)
    memory = Memory([os.dup(fd) for fd in fds], len(fields))
    memory.words[[ASLEEP, ENDED]] = 1, -1
    for field, ring in enumerate(memory.rings):  # The first frame goes round the ring's end.
        memory.words[[OPEN, SHIFTS + field, LIMITS + field]] = 1, 3 * len(ring) - 2, 1000
    packed = msgpack.packb(welcome)
    socket.send_fds(peer, [packed[:1]], fds)
    peer.sendall(packed[1:] + msgpack.packb(["unheard_of", UNKNOWN]))
    for fd in fds:
        os.close(fd)
    return memory


@pytest.mark.parametrize("name", CASES)
def test_todays_header_writes_the_same_bytes_and_ignores_what_it_does_not_know(driver_of, listener, name):
    case, driver = CASES[name], driver_of("robot", "s", "front")
    driver.begin("connect", PATIENCE)
    with listener.accept()[0] as peer:
        hello = peer.recv(4096)
        session = msgpack.unpackb(hello)["session"]
        assert hello == greeting(case, session)
        memory = welcome_as_a_later_daemon(peer, case)
        assert driver.answer() == (OK, case["welcome"]["spec"])
        for call in case["calls"]:
            driver(call)
        assert memory.notes[: memory.words[WRITTEN]].tobytes().hex() == case["notes"] and not memory.words[WRITING]
        assert all(area[places].tolist() == values for area, places, values in memory.pieces(case))
        assert peer.recv(4096) == WAKE and not memory.words[ASLEEP]
        driver.begin("flush", PATIENCE)
        assert peer.recv(4096) == WAKE_AT_2
        memory.words[[PUBLISHED, ENDED]] = 2
        peer.sendall(WAKE)
        assert driver.answer()[0] == OK


@pytest.mark.parametrize("name", CASES)
def test_todays_daemon_takes_what_the_first_header_wrote(name):
    case = CASES[name]
    with rb.Server({"device": "cpu", "streams": {"s": case["stream"]}}), rb.Consumer("robot", "s", 2) as consumer:
        for session in "a" * 40, "b" * 40:  # The second begins in the middle of the ring.
            with connected("robot") as peer:
                peer.sendall(greeting(case, session))
                packed, fds, *_ = socket.recv_fds(peer, 1 << 16, 200)
                welcome, notes = msgpack.unpackb(packed), bytes.fromhex(case["notes"])
                memory = Memory(fds, len(welcome["lane"]["fields"]))
                assert has_all_of(welcome, case["welcome"]) and type(welcome["life"]) is str
                assert welcome["lane"]["notes_bytes"] >= 1 << 17 and memory.words[OPEN] == bool(memory.rings)
                assert memory.words[[ASLEEP, RECEIVED, PUBLISHED, ENDED]].tolist() == [1, 0, 0, -1]
                memory.words[WRITING] = 1
                for area, places, values in memory.pieces(case):
                    area[places] = values
                memory.notes[: len(notes)] = list(notes)
                memory.words[[WRITTEN, WRITING, ASLEEP]] = len(notes), 0, 0
                peer.sendall(WAKE + WAKE_AT_2)
                assert peer.recv(4096) == WAKE
                assert memory.words[[READ, RECEIVED, PUBLISHED, ENDED, FAILED]].tolist() == [len(notes), 2, 2, 2, 0]
            (batch,) = consumer
            found = {
                field["name"]: [row.tolist() for row in batch[field["name"]]] for field in welcome["lane"]["fields"]
            }
            found |= {"stamps": batch.stamps.tolist(), "sources": batch.sources, "meta": batch.meta, "info": batch.info}
            assert {key: found[key] for key in case["batch"]} == case["batch"]
            wait_until(lambda: not rb.status("robot")["streams"]["s"]["producers"])


@pytest.mark.parametrize(
    "answer",
    [b"HTTP/1.1 400", msgpack.packb({"life": "a"}), msgpack.packb({"life": "a"} | sized(CASES["ring"]["welcome"]))],
    ids=["text", "no layout", "no descriptors"],
)
def test_an_answer_that_is_no_welcome_is_an_error(driver_of, listener, answer):
    (driver := driver_of()).begin("connect", PATIENCE)
    with listener.accept()[0] as peer:
        peer.sendall(answer)
        result, text = driver.answer()
    assert result == REFUSED and "lane protocol 1" in text
