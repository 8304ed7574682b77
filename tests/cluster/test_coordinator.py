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
    status, models = {"streams": {}, "cameras": {}}, SimpleNamespace(ready=True)
    return SimpleNamespace(
        name=name, up=True, cores=4, status=status, models=models, up_since=0, objection=None, refused=lambda _: False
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
    waiting = describe(config, [], Shares())["cameras"]["door"]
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
    sites[1].objection = rb.ConfigError("no such variable")
    assert not shares.divide(config, 1, sites, 100)["b"].cameras
    sites[1].objection = None
    assert shares.divide(config, 1, sites, 200)["b"].cameras
