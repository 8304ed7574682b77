import shutil
from collections import Counter
from pathlib import Path

import pytest

import ringbatch as rb
from ringbatch.cluster.assignments import FORGET_AFTER, Assignments
from tests.support.isolation import need, pass_in_isolation

CONVERTING = {"spec": "uint8[3,8,8]", "convert": {"resize": "stretch"}}


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_on_several_ray_nodes(tmp_path):
    pytest.importorskip("ray")
    pass_in_isolation(Path(__file__).with_name("isolated_nodes.py"), tmp_path / "inner")


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_with_cameras_on_nodes_that_die_and_join(tmp_path):
    pytest.importorskip("ray")
    need(shutil.which("mediamtx"), "mediamtx")
    pass_in_isolation(Path(__file__).with_name("isolated_fleet.py"), tmp_path / "inner")


def test_sources_are_spread_evenly_and_only_those_of_a_dead_daemon_move():
    table, sources = Assignments(), [f"cam{n}" for n in range(12)]
    before = {source: table.place(source, ["a", "b", "c"], 0) for source in sources}
    after = {source: table.place(source, ["a", "c"], 1) for source in sources}
    assert Counter(before.values()) == dict.fromkeys("abc", 4) and Counter(after.values()) == dict.fromkeys("ac", 6)
    assert {before[source] for source in sources if before[source] != after[source]} == {"b"} and table.moves == 4
    assert table.place("new", ["a", "b", "c"], 1) == "b"
    table.age({"cam0"}, 2 + FORGET_AFTER)
    assert table.daemons == {"cam0": "a"} and table.place("next", ["a", "c"], 99) == "c"


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"listen": []}, {}, "needs listen"),
        ({"inputs": [{"bind": "*"}]}, {}, "couldn't move"),
        ({"streams": {"s": CONVERTING}, "cameras": {"usb": "/dev/video0"}}, {}, "device of one machine"),
        ({}, {"model": int}, "@ray.remote"),
        ({}, {"per": "rack"}, "per must be"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused_before_ray_starts(change, options, cause):
    pytest.importorskip("ray")
    with pytest.raises(rb.ConfigError, match=cause):
        rb.Cluster({"streams": {"s": "uint8[1]"}, "listen": "*"} | change, **options)
