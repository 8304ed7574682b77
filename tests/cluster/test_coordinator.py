"""The coordinator's decisions and a daemon's side of them, with no Ray running."""

from collections import Counter
from types import SimpleNamespace

import pytest

import ringbatch as rb
from ringbatch.cluster import member
from ringbatch.cluster.member import Member, Superseded
from ringbatch.daemon.config import Config
from tests.support.video import CONVERT, SPEC, write_clip

pytest.importorskip("ray")

from ringbatch.cluster.report import describe
from ringbatch.cluster.shares import Shares
from ringbatch.cluster.site import SILENCE

STREAMS = {"streams": {"cam": {"spec": SPEC, "convert": CONVERT}}, "device": "cpu"}


def site(name):
    return SimpleNamespace(
        name=name,
        seat=SimpleNamespace(node="node"),
        host="127.0.0.1",
        cores=4,
        up=True,
        up_since=0,
        gone=False,
        status={"streams": {}, "cameras": {}, "listen": [None], "refused": 0, "last_refusal": None},
        models=SimpleNamespace(ready=True, error=None),
        error=None,
        refusal=None,
        refused=lambda _: False,
        objections={},
    )


def test_a_coordinator_that_was_cut_off_does_not_give_everything_to_the_first_daemon_that_it_hears_again():
    cameras = {f"cam{n}": f"{n}.mp4" for n in range(9)}
    config = Config.load(STREAMS | {"cameras": cameras, "inputs": [{"connect": 7000 + n} for n in range(3)]})
    shares, sites = Shares(), [site(name) for name in "abc"]
    before = shares.divide(config, 0, sites, 0)
    assert [(len(share.inputs), len(share.cameras)) for share in before.values()] == [(1, 3)] * 3
    for now, heard in [(1, ""), (60, ""), (60.5, "a"), (61, "ab")]:
        for one in sites:
            one.up = one.name in heard
        assert shares.divide(config, 0, sites, now) == before
    after = shares.divide(config, 0, sites, 60 + SILENCE)
    assert after["c"] == ([], {}) and Counter(shares.cameras.daemons.values()) == {"a": 5, "b": 4}


def test_a_producer_with_a_cameras_name_is_sent_to_that_cameras_daemon():
    shares, sites = Shares(), [site(name) for name in "abc"]
    shares.divide(Config.load(STREAMS | {"cameras": {"x": "x.mp4", "y": "y.mp4"}}), 0, sites, 0)
    assert shares.daemon_of("y", "abc", 0) == shares.cameras.daemons["y"] == "b"


def test_a_camera_that_waits_for_a_daemon_is_shown_like_any_other_and_without_its_password(tmp_path):
    with rb.Server(STREAMS | {"cameras": {"file": write_clip(tmp_path / "clip.mp4")}}):
        running = rb.status("robot")["cameras"]["file"]
    config = Config.load(STREAMS | {"cameras": {"door": "rtsp://viewer:made-up@127.0.0.1/main"}})
    waiting = describe(config, [], Shares(), 0)["cameras"]["door"]
    assert waiting.keys() == {*running, "daemon"} and waiting["state"] == "waiting" and "made-up" not in str(waiting)


def test_a_daemon_follows_another_coordinator_only_once_its_own_has_fallen_silent(monkeypatch, cleanup):
    monkeypatch.setattr(member, "dedicate", lambda: None)
    monkeypatch.setattr(member, "LEASE", 3600)
    cleanup.callback((daemon := Member()).close)
    assert daemon.report("first").status is None
    daemon.follow("first", Config.load(STREAMS))
    with pytest.raises(Superseded):
        daemon.follow("second", other := Config.load({"streams": {"other": "uint8[1]"}, "device": "cpu"}))
    assert list(daemon.report(None).status["streams"]) == ["cam"] and daemon.report(None).coordinator == "first"
    monkeypatch.setattr(member, "LEASE", 0)
    daemon.follow("second", other)
    assert list(daemon.report("second").status["streams"]) == ["other"]


def test_a_daemon_whose_node_objects_to_the_cameras_gets_none_however_idle_it_is():
    config = Config.load(STREAMS | {"cameras": {f"cam{n}": f"{n}.mp4" for n in range(9)}})
    shares, sites = Shares(), [site(name) for name in "ab"]
    shares.divide(config, 0, sites[:1], 0)
    sites[1].objections = {"cam3": rb.ConfigError("no such variable")}
    assert not shares.divide(config, 1, sites, 100)["b"].cameras
    sites[1].objections = {}
    assert shares.divide(config, 1, sites, 200)["b"].cameras


def test_a_camera_that_the_last_node_cannot_open_keeps_no_other_dark_and_says_why():
    config = Config.load(STREAMS | {"cameras": {f"cam{n}": f"{n}.mp4" for n in range(4)}})
    shares, sites = Shares(), [site("a")]
    sites[0].objections = {"cam2": rb.ConfigError("no such variable")}
    assert sorted(shares.divide(config, 0, sites, 0)["a"].cameras) == ["cam0", "cam1", "cam3"]
    status = describe(config, sites, shares, 0)
    assert status["cameras"]["cam2"]["last_error"] == status["daemons"][0]["error"] == "no such variable"


def test_a_status_that_ray_no_longer_feeds_does_not_look_healthy():
    config, sites = Config.load(STREAMS), [site("a")]
    assert describe(config, sites, Shares(), 1)["daemons"][0]["state"] == "up"
    (daemon,) = describe(config, sites, Shares(), 30)["daemons"]
    assert daemon["state"] == "down"
    assert "Ray has not answered for 30 s" in daemon["error"]
