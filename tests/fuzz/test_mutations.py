"""The fuzzers' targets, on seeded changes to well-formed input."""

import random

import msgpack
import pytest

from tests.fuzz import targets

ODD = [None, True, -1, 0, 2**62, 2**63, 2**64 - 1, 1e308, float("inf"), float("nan"), "", "\x1b", b"\xff", [], [[]], {}]
ODD += [{"a": 1}, ["a", "a"], msgpack.ExtType(1, b"")]


def with_each_value_replaced(value):
    yield from ODD
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            for changed in with_each_value_replaced(value[key]):
                copy = value.copy()
                copy[key] = changed
                yield copy


@pytest.fixture(autouse=True)
def fresh_daemon():
    yield
    targets.daemon().close()
    targets.daemon.cache_clear()


@pytest.mark.parametrize("target", targets.SEEDS, ids=lambda target: target.__name__)
def test_changed_bytes_are_refused_or_understood(target):
    dice = random.Random(0)
    for _ in range(300 if target in (targets.control, targets.notes) else 1500):
        data = bytearray(dice.choice(targets.SEEDS[target]))
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(data))
            data[at : at + dice.randint(0, 1)] = bytes([dice.choice([dice.randrange(256), dice.choice(data)])])
        target(bytes(data))


@pytest.mark.parametrize(
    ("target", "skip"), [(targets.frame_header, 2), (targets.control, 0)], ids=["header", "control"]
)
def test_a_value_of_any_other_kind_is_refused_or_understood(target, skip):
    for seed in targets.SEEDS[target]:
        unpacker = msgpack.Unpacker(strict_map_key=False)
        unpacker.feed(seed[skip:])
        for messages in with_each_value_replaced(list(unpacker)):
            if isinstance(messages, list):
                target(seed[:skip] + b"".join(map(msgpack.packb, messages)))
