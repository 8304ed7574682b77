"""Run by test_cluster.py, in a network of its own: a head, and nodes of which one claims two GPUs."""

import asyncio
import itertools
import os
import signal
import time
from collections import Counter

import msgpack
import pytest
import ray
import zmq
from ray.cluster_utils import Cluster as LocalNodes

import ringbatch as rb
from ringbatch.protocol import keys
from tests.cluster.actors import Model
from tests.support.helpers import COMMAND, PATIENCE, ROOT, blocks, numbered, run, wait_until

CONFIG = {"streams": {"s": "int32[3,5,7]"}, "device": "cpu", "listen": "*"}
HEADER = {"shape": [3, 5, 7], "dtype": "int32"}
SLOW = 120


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    os.environ["RINGBATCH_DIR"] = str(folder := tmp_path_factory.mktemp("sockets"))
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (other tests would starve the actors)
    small = {"object_store_memory": 80 << 20}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    local = LocalNodes(
        True, head_node_args={"num_cpus": 0, "include_dashboard": False, "_system_config": quick, **small}
    )
    local.workers = [local.add_node(num_cpus=1, num_gpus=gpus, **small) for gpus in (2, 0)]
    local.folder = folder
    ray.init(local.address, log_to_driver=False)
    yield local
    ray.shutdown()
    local.shutdown()


@pytest.fixture(autouse=True)
def socket_folder(nodes):
    return nodes.folder


def seen(cluster):
    """By daemon: what its model has had. A model that is being restarted has had nothing."""
    found = {}
    for name, models in cluster.models.items():
        try:
            found[name] = ray.get(models[0].tell.remote(), timeout=5)
        except ray.exceptions.RayError:
            found[name] = []
    return found


def crash(cluster):
    loop = cluster._service.loop
    loop.post(lambda: setattr(loop, "turn", lambda: 1 / 0))  # It outlives the failure of any one task.
    with pytest.raises(rb.ResourceError, match="ZeroDivisionError"):
        cluster.wait(PATIENCE)


def test_each_gpu_gets_a_daemon_with_its_models_and_a_failed_coordinator_leaves_them_to_the_next(nodes):
    @ray.remote
    class Idle:
        def __init__(self, daemon, label):
            self.label = label

        async def run(self):
            await asyncio.Event().wait()

        def whereabouts(self):
            return ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES"), self.label

    def places(cluster):
        wait_until(lambda: all(cluster.models.values()), SLOW)
        return {name: ray.get([m.whereabouts.remote() for m in models]) for name, models in cluster.models.items()}

    with rb.Cluster(CONFIG, Idle, args=["old"], models=2, per="gpu") as cluster:
        before = places(cluster)
        assert sorted(before.values()) == [[(nodes.workers[0].node_id, gpu, "old")] * 2 for gpu in "01"]
        with rb.Producer("robot-0", "s") as producer:
            producer.push(numbered(0, 1))
        crash(cluster)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(rb.ResourceError, match="has a CPU for a daemon"):
        patch.setattr("ringbatch.cluster.fleet._seats_on", lambda node, per_gpu: 0)
        rb.Cluster(CONFIG, Idle, args=["old"], models=2, per="node")
    with rb.Cluster(CONFIG, Idle, args=["new"], per="gpu") as cluster:
        assert places(cluster) == {name: [(*rows[0][:2], "new")] for name, rows in before.items()}
        with pytest.raises(rb.ResourceError, match=r"robot-\d, at .*Lower capacity or hold"):
            cluster.reload(CONFIG | {"streams": {"s": "float64[100000,100000]"}})
        assert cluster.reload(CONFIG | {"streams": CONFIG["streams"] | {"t": "uint8[1]"}})["added"] == ["stream t"]
        assert {name: row["frames"] for name, row in rb.status("robot-0")["streams"].items()} == {"s": 1, "t": 0}
    assert not ray.util.list_named_actors(all_namespaces=True)
    assert {row["state"] for row in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_a_daemon_that_cannot_start_says_why():
    with pytest.raises(rb.ResourceError, match=r"can't start on node \w+: .*Lower capacity or hold"):
        rb.Cluster(CONFIG | {"streams": {"s": "float64[100000,100000]"}})


def test_the_command_runs_models_and_plain_senders_can_ask_where_to_send(launch, tmp_path, nodes):
    (config := tmp_path / "site.toml").write_text(
        'name = "site"\nlisten = "*"\npull = "*"\ndevice = "cpu"\nstreams.cam = "int32[3,5,7]"'
    )
    (tmp_path / "detector.py").write_text(blocks(ROOT / "docs/cluster.md", "py")[0])
    command = launch(
        *COMMAND, "cluster", config, "--model", "detector:Detector", "--address", nodes.address, cwd=tmp_path
    )
    next(line for line in command.stdout if "ready" in line)
    with zmq.Context() as context, context.socket(zmq.DEALER) as ask, context.socket(zmq.PUSH) as push:
        ask.connect(rb.status("site")["listen"][0])
        ask.send_multipart([b"cam", msgpack.packb({"op": "where", "source": "plain"})])
        place = msgpack.unpackb(ask.recv())
        push.connect(place["pull"][0])
        push.send_multipart([b"cam", msgpack.packb(HEADER | {"source": "plain"}), numbered(0, 1).numpy()])
        wait_until(
            lambda: any(c["received"] for c in rb.status("site")["streams"][f"{place['name']}/cam"]["consumers"]), SLOW
        )
    assert all(f"stream site-{n}/cam" in run("status", "site").stdout for n in range(2))
    with pytest.raises(rb.ConfigError, match="the name of one of its daemons"):
        rb.Consumer("site", "cam").connect(PATIENCE)
    next(line for line in command.stdout if "['plain']: 52.0" in line)
    command.send_signal(signal.SIGTERM)
    assert command.wait(PATIENCE) == 0 and not list(nodes.folder.glob("*.sock"))


def test_a_killed_daemon_and_a_failed_model_are_restarted_behind_keys(tmp_path):
    for name in ("robot", "cam"):
        keys.generate(tmp_path / name)
    config = CONFIG | {"overflow": "block", "key": tmp_path / "robot.key_secret", "allow": tmp_path / "cam.key"}
    curve = {"key": tmp_path / "cam.key_secret", "server_key": tmp_path / "robot.key"}
    with (
        rb.Cluster(config, Model, args=["s"]) as cluster,
        rb.Producer(cluster.listen[0], "s", source="a", **curve) as producer,
    ):
        producer.push(numbered(0, 1), meta={"poison": str(tmp_path / "once")})
        name = cluster.where("a")["name"]
        wait_until(
            lambda: any("a poisoned frame" in (row["error"] or "") for row in rb.status("robot")["daemons"]), SLOW
        )
        producer.push(numbered(1, 2))
        wait_until(lambda: seen(cluster)[name] == [("a", 1, True)], SLOW)
        (model,) = rb.status(name)["streams"]["s"]["consumers"]
        os.kill(model["pid"], signal.SIGKILL)
        wait_until(
            lambda: [row for row in rb.status(name)["streams"]["s"]["consumers"] if row["id"] > model["id"]],
            SLOW,
        )
        os.kill(pid := rb.status(name)["pid"], signal.SIGKILL)
        producer.push(numbered(2, 3))
        wait_until(lambda: ("a", 2, True) in itertools.chain(*seen(cluster).values()), SLOW)
        wait_until(lambda: [row["state"] for row in rb.status("robot")["daemons"]] == ["up"] * 2, SLOW)
        assert rb.status(name)["pid"] != pid


@pytest.fixture
def calls_about_dead_actors_fail(monkeypatch):
    """Ray does this now and then, while it is finding out that a node has died."""
    kill, failed = ray.kill, []

    def failing(actor):
        kill(actor)
        failed.append(actor)
        raise ray.exceptions.RaySystemError("the node is shutting down")

    monkeypatch.setattr(ray, "kill", failing)
    yield
    assert failed


def test_when_a_node_dies_its_sources_move_and_the_gap_is_counted(nodes, calls_about_dead_actors_fail, cleanup):
    nodes.workers.append(nodes.add_node(num_cpus=1, object_store_memory=80 << 20))
    context = zmq.Context()
    cleanup.callback(context.destroy, 0)
    publishers = [cleanup.enter_context(context.socket(zmq.PUB)) for _ in range(3)]
    inputs = [
        {"connect": publisher.bind_to_random_port("tcp://127.0.0.1"), "source": f"pub{n}"}
        for n, publisher in enumerate(publishers)
    ]
    cluster = cleanup.enter_context(rb.Cluster(CONFIG | {"inputs": inputs}, Model))
    wait_until(lambda: len(rb.status("robot")["placed"]) == 3)
    producers = [cleanup.enter_context(rb.Producer(cluster.listen[0], "s", source=f"cam{n}")) for n in range(6)]
    counter = itertools.count()

    def send_and_hear_all_from(first):
        number = next(counter)
        for producer in producers:
            producer.push(numbered(number, number + 1))
        for n, publisher in enumerate(publishers):
            publisher.send_multipart(
                [b"s", msgpack.packb(HEADER | {"source": f"pub{n}"}), numbered(number, number + 1).numpy()]
            )
        time.sleep(0.05)
        return len({source for rows in live().values() for source, number, _ in rows if number >= first}) == 9

    def live():
        states = {row["name"]: row["state"] for row in rb.status("robot")["daemons"]}
        return {
            name: ray.get(models[0].tell.remote())
            for name, models in cluster.models.items()
            if name != victim and states[name] == "up"
        }

    def gaps():
        streams = rb.status("robot")["streams"].values()
        return {row["source"]: row["gaps"] for stream in streams for row in stream["sources"]}

    victim = None
    for producer in producers:
        producer.connect(PATIENCE)
    wait_until(lambda: send_and_hear_all_from(0), SLOW)
    before = rb.status("robot")
    assert [row["sources"] for row in before["daemons"]] == [3, 3, 3]
    for name, rows in live().items():
        assert {before["placed"][source] for source, *_ in rows} == {name} and all(view for *_, view in rows)
    for producer in producers:
        producer.flush(PATIENCE)
    victim = next(row["name"] for row in before["daemons"] if row["node"] == nodes.workers[2].node_id)
    nodes.remove_node(nodes.workers[2], allow_graceful=False)
    wait_until(lambda: send_and_hear_all_from(10**9) or victim not in cluster.models, SLOW)
    first = next(counter)
    counter = itertools.count(first)
    wait_until(lambda: send_and_hear_all_from(first), SLOW)
    wait_until(lambda: len(gaps()) == 9)  # The coordinator's reports are a moment old.
    after = rb.status("robot")
    assert Counter(row["state"] for row in after["daemons"]) == {"up": 2, "dead": 1} and after["moves"] == 3
    moved = {source for source, name in before["placed"].items() if name == victim}
    assert {source for source, name in after["placed"].items() if name != before["placed"][source]} == moved
    for producer in producers:
        assert gaps()[producer.source] == producer.dropped and bool(producer.dropped) == (producer.source in moved)
