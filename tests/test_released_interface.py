"""What release c27bcbf made public. Later releases may add to these lists, but nothing here may change."""

import inspect
import subprocess
import sys

import msgpack
import numpy as np
import pytest
import typer
import zmq

import ringbatch as rb
from ringbatch.cli.app import app
from tests.support.helpers import PATIENCE, ROOT, wait_until

CALLS = """
Ring(spec, capacity=128, *, hold=None, device='auto', overflow='overwrite', consumers=1, consumer_timeout=None)
Ring(spec, *, convert=None)
Ring.push(frame, *, stamp=None, meta=None, source='', timeout=None)
Ring.extend(frames, *, stamps=None, meta=None, source='', timeout=None)
Ring.consumer(batch_size=1, **options)
Ring.sample(n, timeout=None)
Ring.close()
Producer(name, stream, *, source=None, key=None, server_key=None)
Producer.connect(timeout=None)
Producer.push(frame, *, stamp=None, meta=None, timeout=None)
Producer.extend(frames, *, stamps=None, meta=None, timeout=None)
Producer.loan(length=None, *, stamp=None, meta=None, timeout=None)
Producer.flush(timeout=None)
Producer.end(timeout=None)
Producer.close(timeout=5.0)
Consumer(name, stream, batch_size=1, *, max_wait=None, start='oldest', copy=False, device=None, latest=False)
Consumer(name, stream, *, step=None, group=None, redeliver=True, sources=None, tolerance=None)
Consumer.connect(timeout=None)
Consumer.get(timeout=None, *, out=None)
Consumer.sample(n, timeout=None)
Consumer.fileno()
Consumer.close()
Ragged.padded(length=None)
Ragged.nested()
Ragged.batch_index()
Sync(consumers, on, tolerance, *, between=(), max_wait=None)
Sync.get(timeout=None)
Dataset(name, stream='', batch_size=1, **options)
Server(config)
Server.wait(timeout=None)
Server.close()
Cluster(config, model=None, *, args=(), models=1, per='auto')
Cluster.where(source)
Cluster.wait(timeout=None)
Cluster.close()
peek(name, stream, n=1, timeout=5.0)
status(name, timeout=5.0)
read(source, spec=None, *, topic=None, fields=None)
from_ros(message, spec, *, fields=None)
"""
COMMANDS = """
demo: file --seconds --rate --topic --fields --batch-size --device
init: file --topic --fields
serve: config --name --stream --capacity --hold --device --overflow --consumers --listen --pull --subscribe --topic
serve: config --format --consumer-timeout --key --allow --insecure --unix-group --metrics
cluster: config --model --models --per --address --insecure
publish: name stream files --rate --topic --fields --source --loop --end --timeout --key --server-key
status: name --json
top: name --interval --once
snapshot: name stream file --frames --field --force
record: name words --last --seconds --force
replay: name words --rate --end --timeout --key --server-key
keygen: name
doctor: config
bench: --shape --dtype --batch-size --capacity --chunk --producers --consumers --transport --device --rate --seconds
bench: --rounds --json --plot
"""
ERRORS = {
    "ConfigError": ValueError,
    "FrameError": ValueError,
    "Timeout": TimeoutError,
    "EndOfStream": EOFError,
    "ClosedError": ValueError,
    "ReadOnlyError": RuntimeError,
    "ResourceError": RuntimeError,
}
STATUS = {
    "daemon": "name pid uptime listen pull inputs metrics refused last_refusal streams",
    "stream": "spec convert device overflow capacity hold memory_bytes frames stored held unread age gaps duplicates "
    "missed refused last_refusal sources producers consumers",
    "sources": "source frames age gaps duplicates delay",
    "producers": "source transport pid frames",
    "consumers": "id pid program batch_size group received missed behind lag idle blocking timeouts",
}


@pytest.mark.parametrize("call", CALLS.strip().splitlines())
def test_calls_keep_their_arguments_and_defaults(call):
    name, _, arguments = call.partition("(")
    released = inspect.signature(eval(f"lambda {arguments[:-1]}: None")).parameters.values()
    today = [p for p in inspect.signature(eval(f"rb.{name}")).parameters.values() if p.name != "self"]
    by_name = {parameter.name: parameter for parameter in today}
    for place, old in enumerate(released):
        new = today[place] if old.kind is old.POSITIONAL_OR_KEYWORD else by_name[old.name]
        assert (new.name, new.default) == (old.name, old.default)
        assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD)


@pytest.mark.parametrize("line", COMMANDS.strip().splitlines())
def test_commands_keep_their_arguments_and_flags(line):
    name, *words = line.replace(":", "").split()
    parameters = typer.main.get_command(app).commands[name].params
    flags = {flag for parameter in parameters for flag in parameter.opts if flag.startswith("-")}
    arguments = [word for word in words if not word.startswith("-")]
    assert flags >= set(words) - set(arguments)
    assert sum(parameter.param_type_name == "argument" for parameter in parameters) == len(arguments)


def test_errors_keep_their_bases():
    assert all(issubclass(getattr(rb, name), base) for name, base in ERRORS.items())
    assert all(issubclass(getattr(rb, name), rb.Error) for name in ERRORS)


def test_objects_keep_their_attributes_and_status_its_keys():
    with (
        rb.Server({"streams": {"s": "int64[<=2]"}, "device": "cpu"}) as server,
        rb.Producer("robot", "s") as producer,
        rb.Consumer("robot", "s") as consumer,
    ):
        producer.push([1])
        batch, report = consumer.get(PATIENCE), rb.status("robot")
        for thing, names in [
            (server, "name listen pull inputs metrics"),
            (producer, "source dropped"),
            (consumer, "batch_size device"),
            (rb.Ring("int64[]", device="cpu"), "spec capacity device shape"),
            (producer.connect().fields[0], "name dtype shape ragged"),
            (batch, "tensor keys sources meta seqs stamps arrivals present missed is_view redelivered restarted"),
            (batch.tensor, "values offsets lengths"),
            (rb.Sync({"s": consumer}, "s", 0), "unmatched"),
        ]:
            assert [name for name in names.split() if not hasattr(thing, name)] == []
    stream = report["streams"]["s"]
    for part, keys in STATUS.items():
        assert set(keys.split()) <= set({"daemon": report, "stream": stream}.get(part) or stream[part][0])


class ReleasedProducer:
    """The messages of release 4840ae4's `rb.Producer` over ZeroMQ, and what it needs of the replies."""

    def __init__(self, cleanup, endpoint, stream):
        self.socket = cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.DEALER))
        self.socket.linger, self.socket.rcvtimeo, self.stream = 0, PATIENCE * 1000, stream
        self.socket.connect(endpoint)

    def say(self, header, *payloads):
        self.socket.send_multipart([self.stream.encode(), msgpack.packb(header), *payloads])

    def hear(self):
        return msgpack.unpackb(self.socket.recv())

    def greet(self, finished=False, **revision):
        who = {"source": "old", "session": "a1", "seq": 0, "finished": finished, **revision}
        self.say({"protocol": 1, "op": "produce", "stream": self.stream, **who})
        return self.hear()

    def confirm(self, progress):
        self.say({"op": "hurry"})
        wait_until(lambda: self.hear()[:3] == progress)


def test_the_released_producer_is_understood_over_zeromq(cleanup):
    streams = {"s": {"spec": "x=int8[n<=3];y=int8[]", "overflow": "block", "capacity": 8}}
    server = cleanup.enter_context(rb.Server({"streams": streams, "device": "cpu", "listen": "*"}))
    old = ReleasedProducer(cleanup, server.listen[0], "s")
    old.say({"op": "hurry"})
    assert old.hear() == "unknown"
    welcome = old.greet(revision=1)
    expected = {"spec": "x=int8[n<=3];y=int8[]", "convert": None, "overflow": "block", "progress": [0, 0, -1, 0, -1]}
    assert {key: welcome[key] for key in expected} == expected and not {"error", "goto"} & set(welcome)
    assert welcome["depth"] >= 2 and welcome["life"]
    fields = [
        {"name": "x", "shape": [3], "dtype": "int8", "lengths": [1, 2]},
        {"name": "y", "shape": [2], "dtype": "int8"},
    ]
    frames = {"op": "frames", "source": "old", "seq": 0, "stamps": [5, 6], "meta": {1: 2}, "fields": fields}
    for _ in range(2):
        old.say(frames | {"redelivered": True}, b"\1\2\3", b"\7\10")
    old.say({"op": "end", "seq": 2})
    old.confirm([2, 2, 2])
    old.say({"op": "leave"})
    (batch,) = rb.Consumer("robot", "s", 4)
    assert [row.tolist() for row in batch["x"]] == [[1], [2, 3]] and batch["y"].tolist() == [7, 8]
    assert (batch.stamps.tolist(), batch.meta, batch.redelivered) == ([5, 6], [{1: 2}] * 2, True)
    old.stream = "other"
    assert old.greet(revision=1) == {"error": "ConfigError", "message": 'there is no stream "other" here, only "s".'}


@pytest.mark.parametrize("finished", [False, True])
def test_the_released_producer_can_read_a_converting_streams_welcome(cleanup, finished):
    streams = {"s": {"spec": "uint8[3,2,2]", "convert": {"color": "bgr", "resize": "stretch"}}}
    server = cleanup.enter_context(rb.Server({"streams": streams, "device": "cpu", "listen": "*"}))
    old = ReleasedProducer(cleanup, server.listen[0], "s")
    recipe = old.greet(finished, revision=1)["convert"]  # It refuses any key that it doesn't know.
    assert recipe == {"color": "bgr", "resize": "stretch"}
    image = np.full((4, 4, 3), (1, 2, 3), np.uint8)
    sent = image[:2, :2, ::-1].transpose(2, 0, 1) if finished else image
    old.say({"op": "frames", "source": "old", "seq": 0, "name": "", "shape": sent.shape, "dtype": "uint8"}, sent.copy())
    old.confirm([1, 1, -1])
    assert rb.peek("robot", "s").tensor[0, :, 0, 0].tolist() == [3, 2, 1]


def test_a_producer_of_the_first_release_is_told_to_upgrade(cleanup):
    server = cleanup.enter_context(rb.Server({"streams": {"s": "int8[]"}, "device": "cpu", "listen": "*"}))
    reply = ReleasedProducer(cleanup, server.listen[0], "s").greet()
    assert reply["error"] == "ConfigError"
    assert all(words in reply["message"] for words in ("first release", rb.__version__, "Upgrade"))


RELEASED_PRODUCER = """
import sys, numpy as np, ringbatch as rb
assert "released" in rb.__file__
for stream, shape in ("plain", (3,)), ("converted", (6, 8, 3)):
    with rb.Producer(sys.argv[1], stream, source="old") as producer:
        producer.push(np.full(shape, 0, np.uint8), meta={"a": 1})
        producer.extend(np.stack([np.full(shape, n, np.uint8) for n in range(1, 99)]))
        producer.push(np.full(shape, 99, np.uint8))
        producer.flush()
        producer.end()
"""


@pytest.mark.slow
def test_the_released_code_itself_can_send_to_this_daemon(cleanup, tmp_path):
    archive = subprocess.run(["git", "-C", ROOT, "archive", "4840ae4", "ringbatch"], capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    (released := tmp_path / "released").mkdir()
    subprocess.run(["tar", "-xC", released], input=archive.stdout, check=True)
    streams = {"plain": "uint8[3]", "converted": {"spec": "uint8[3,1,1]", "convert": {"resize": "stretch"}}}
    server = cleanup.enter_context(rb.Server({"listen": "*", "streams": streams, "overflow": "block", "device": "cpu"}))
    subprocess.run([sys.executable, "-c", RELEASED_PRODUCER, server.listen[0]], cwd=released, check=True)
    for stream in streams:
        with rb.Consumer("robot", stream, 128) as consumer:
            (batch,) = consumer
        assert batch.tensor.flatten(1).tolist() == [[n] * 3 for n in range(100)] and batch.meta[0]["a"] == 1


def test_a_cluster_is_a_server():
    assert issubclass(rb.Cluster, rb.Server)
