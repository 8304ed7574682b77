"""Run by test_cluster.py: RTSP cameras on nodes that each have a network of their own.

The tests share one fleet, and run in this order. The RTSP server is the witness of which cameras were opened again.
"""

import contextlib
import os
import signal
from collections import Counter

import pytest
import ray

import ringbatch as rb
from tests.cluster.rig import SLOW, FleetRig, eventually, pictures
from tests.support.cameras import PASSWORD
from tests.support.helpers import run


@pytest.fixture(scope="module")
def fleet():
    with contextlib.ExitStack() as cleanup:
        rig = FleetRig(cleanup, nodes=2)
        rig.write_config({f"cam{n}": "light" for n in range(12)})
        rig.start_coordinator()
        yield rig


@pytest.fixture(autouse=True)
def socket_folder(fleet):
    yield
    print(fleet.log.read_text())


def reopened(fleet, before):
    """Of the cameras that had a reader."""
    now = fleet.rtsp.readers()
    return {camera for camera in before.keys() & fleet.cameras.keys() if now.get(camera) != before[camera]}


def test_cameras_are_spread_and_each_is_read_once_by_its_daemons_node(fleet):
    placed = fleet.settled()
    assert Counter(placed.values()) == {"robot-0": 6, "robot-1": 6}
    hosts = {camera: [host for host, _ in readers] for camera, readers in fleet.rtsp.readers().items()}
    assert hosts == {camera: [fleet.node_of(daemon).host] for camera, daemon in placed.items()}
    assert [row["cameras"] for row in fleet.daemons().values()] == [6, 6]


def test_frames_flow_without_a_coordinator_and_the_next_one_disturbs_nothing(fleet):
    placed, readers = fleet.settled(), fleet.rtsp.readers()
    lives = {daemon: ray.get(fleet.model(daemon).life.remote()) for daemon in fleet.daemons()}
    with rb.Producer(rb.status("robot")["listen"][0], "cam", source="pushed") as producer:
        producer.connect(SLOW)
        sources = eventually(lambda: (status := rb.status("robot"))["placed"].get("pushed") and status["placed"])
        fleet.coordinator.kill()
        fleet.coordinator.wait()
        eventually(lambda: sum(not job["IsDead"] for job in ray._private.state.jobs()) == 1)  # Ray has tidied up.
        fleet.await_frames(placed)
        fleet.start_coordinator()
        assert rb.status("robot")["placed"] == sources
    assert fleet.settled() == placed and not reopened(fleet, readers)
    assert {daemon: ray.get(fleet.model(daemon).life.remote()) for daemon in lives} == lives


def test_a_new_node_takes_its_share_and_a_second_coordinator_is_refused(fleet):
    before, readers = fleet.settled(), fleet.rtsp.readers()
    fleet.add_node()
    (other := fleet.folder / "other.toml").write_text(fleet.config.read_text().replace(":5555", ":5556"))
    assert fleet.launch(other, RINGBATCH_DIR=str(fleet.folder / "elsewhere")).wait(SLOW) == 1
    assert f"has a coordinator already: pid {fleet.coordinator.pid}" in fleet.log.read_text()
    eventually(lambda: rb.status("robot")["moves"])
    after = fleet.settled()
    assert Counter(after.values()) == {"robot-0": 4, "robot-1": 4, "robot-2": 4}
    assert reopened(fleet, readers) == {camera for camera in before if after[camera] == "robot-2"}


def test_a_dead_nodes_cameras_move_before_ray_gives_up_on_it(fleet):
    before, readers, moves = fleet.settled(), fleet.rtsp.readers(), rb.status("robot")["moves"]
    fleet.node_of("robot-0").power_off()
    eventually(lambda: rb.status("robot")["moves"] > moves)
    after = fleet.settled()
    assert list(fleet.daemons("down")) == ["robot-0"]
    assert Counter(after.values()) == {"robot-1": 6, "robot-2": 6}
    assert reopened(fleet, readers) == {camera for camera in before if before[camera] == "robot-0"}


def test_a_reload_with_an_unknown_variable_changes_nothing(fleet):
    placed, readers, cameras = fleet.settled(), fleet.rtsp.readers(), fleet.cameras
    fleet.write_config({}, f'[cameras.new]\nurl = "{fleet.rtsp.url("light", "${NO_SUCH_NAME}")}"')
    refused = run("reload", "robot")
    fleet.write_config(cameras)
    assert refused.returncode and "robot-1, at 192.0.2." in refused.stderr.replace("robot-2", "robot-1")
    assert "${NO_SUCH_NAME}" in refused.stderr
    assert fleet.settled() == placed and not reopened(fleet, readers)


def test_a_reload_touches_no_other_camera_and_heavy_cameras_are_parted_once_measured(fleet):
    fleet.rtsp.play("heavy", pictures(25, (1080, 1920)), 25, preset="superfast", b="4M")
    placed, readers = fleet.settled(), fleet.rtsp.readers()
    removed = [camera for camera in placed if placed[camera] == "robot-1"][:3]
    kept = {camera: clip for camera, clip in fleet.cameras.items() if camera not in removed}
    fleet.write_config(kept | {"heavy0": "heavy", "heavy1": "heavy"})
    told = run("reload", "robot").stdout.splitlines()
    assert told == [*(f"added camera heavy{n}" for n in (0, 1)), *(f"removed camera {c}" for c in removed), "reloaded"]
    after = rb.status("robot")["placed"]
    assert after["heavy0"] == after["heavy1"] == "robot-1" and not reopened(fleet, readers)
    eventually(lambda: not fleet.rtsp.readers().keys() & set(removed))
    eventually(lambda: (now := rb.status("robot")["placed"])["heavy0"] != now["heavy1"])
    fleet.write_config(kept)
    assert not run("reload", "robot").returncode


def test_a_daemon_that_hangs_and_comes_back_lets_go_of_its_cameras(fleet):
    fleet.settled()
    host, daemon = fleet.daemons()["robot-2"]["host"], fleet.node_of("robot-2").actor("Member")
    daemon.suspend()
    eventually(lambda: {row["daemon"] for row in rb.status("robot")["cameras"].values()} == {"robot-1"})
    fleet.settled()
    daemon.resume()
    eventually(lambda: all(reader != host for readers in fleet.rtsp.readers().values() for reader, _ in readers))


def test_a_node_that_lacks_the_password_says_so_before_any_camera_moves_there(fleet):
    fleet.settled()
    host = fleet.add_node("MISTYPED").host
    daemon = eventually(lambda: [name for name, row in fleet.daemons().items() if row["host"] == host and row["error"]])
    assert "${CAMERA_PASSWORD}" in fleet.daemons()[daemon[0]]["error"]
    assert run("reload", "robot").returncode == 0
    assert daemon[0] not in rb.status("robot")["placed"].values()


def test_one_status_shows_all_without_the_password_and_sigterm_leaves_nothing_in_ray(fleet):
    fleet.settled()
    shown = run("status", "robot").stdout
    assert all(word in shown for word in (*fleet.cameras, "robot-0", "stream robot-1/cam", "live"))
    assert PASSWORD[:4] not in shown + str(rb.status("robot")) + fleet.log.read_text()
    os.kill(fleet.coordinator.pid, signal.SIGTERM)
    assert fleet.coordinator.wait(SLOW) == 0 and not ray.util.list_named_actors(all_namespaces=True)
