"""Ctrl-C at every line of a call: at most that call's frames are in doubt, and all that follow are right."""

import contextlib
import gc
import itertools
import linecache
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
from zmq.utils import garbage

import ringbatch as rb
from tests.support.helpers import PATIENCE, ROOT, Child, free_port, slow
from tests.support.rig import Rig

PACKAGE = str(ROOT / "ringbatch")
# Python itself swallows an exception in these.
FINALIZERS = "close", "__del__", "_close_all"


@contextlib.contextmanager
def interrupt_at(line):
    """Yields a list that gets the interrupt, with its traceback, if the block runs that many lines of ringbatch."""
    lines, caught = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE) or frame.f_code.co_name in FINALIZERS:
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        return trace

    gc.disable()  # The collector runs callbacks, in which Python would swallow the interrupt.
    sys.settrace(trace)
    try:
        yield caught
    except KeyboardInterrupt as interrupt:
        caught.append(interrupt)
    finally:
        sys.settrace(None)
        gc.enable()


def by_push(sender, frames):
    for frame in frames:
        sender.push(frame, stamp=int(frame[0]))


def by_extend(sender, frames):
    sender.extend(frames, stamps=frames[:, 0], meta={"a": 1})


def by_loan(sender, frames):
    with sender.loan(stamp=int(frames[0, 0])) as slot:
        slot[...] = frames[0]


WAYS = [("embedded", 8), ("lane", 8), ("lane", 20_000), *slow(("zmq", 8), ("zmq", 20_000))]


@pytest.mark.parametrize("overflow", ["block", *slow("overwrite")])
@pytest.mark.parametrize(("send", "count"), [(by_push, 1), (by_extend, 3), (by_loan, 1)])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_later_frames_are_right_after_an_interrupted_send(cleanup, way, send, count, overflow):
    transport, words = way
    if (transport, send) == ("embedded", by_loan):
        pytest.skip("an embedded ring has no loans")
    rig = Rig(cleanup, transport, "cpu", f"int64[{words}]", capacity=8, overflow=overflow)
    sender, consumer, numbers = (
        rig.ring if rig.embedded else rig.producer(),
        rig.consumer(8, max_wait=0),
        itertools.count(),
    )
    received = 0

    def frames(n):
        return np.repeat(np.array([next(numbers) for _ in range(n)])[:, None], words, 1)

    for line in itertools.count():
        before, doubtful, after = frames(1), frames(count), frames(2)
        sender.push(before[0], stamp=int(before[0, 0]), timeout=PATIENCE)
        with interrupt_at(line) as caught:
            send(sender, doubtful)
        sender.extend(after, stamps=after[:, 0], timeout=PATIENCE)
        if not rig.embedded:
            sender.flush(PATIENCE)
        batch = consumer.get(PATIENCE)
        got, whole = batch.stamps.tolist(), np.concatenate([before, doubtful, after])[:, 0].tolist()
        assert (batch.tensor.numpy() == batch.stamps[:, None]).all() and not batch.missed, caught
        assert got == whole[: len(got) - 2] + whole[-2:] and len(got) >= 3, caught
        assert batch.seqs.tolist() == list(range(received, received := received + len(got))), caught
        if not caught:
            break
    assert line > 30 and got == whole


def test_a_frame_that_an_interrupt_left_half_sent_arrives_with_no_further_call(cleanup):
    rig = Rig(cleanup, "lane", "cpu", "int64[]", overflow="block")
    producer, consumer = rig.producer(), rig.consumer(1)
    for line in itertools.count():
        producer.connect(PATIENCE)
        seq = producer._link.seq
        with interrupt_at(line) as caught:
            producer.push(line)
        if producer._link.seq > seq:
            assert consumer.get(PATIENCE).tensor.tolist() == [line]
        if not caught:
            break


def interrupt_the_check_of_zeromqs_collector(pipe, endpoint):
    failures = []
    threading.excepthook = failures.append

    def trace(frame, event, _):
        if event == "line" and "lock.acquire(block" in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
            raise KeyboardInterrupt
        return trace if frame.f_locals.get("self") is garbage.gc.thread else None

    frame = np.zeros(20_000, np.int64)
    with rb.Producer(endpoint, "s") as producer:
        producer.connect(PATIENCE)
        producer.push(frame)
        with pytest.raises(KeyboardInterrupt):
            sys.settrace(trace)
            producer.push(frame)
        for _ in range(3):
            producer.push(frame)
        producer.flush(PATIENCE)
    pipe.send([repr(failure.exc_value) for failure in failures])


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="is_alive is one call into C")
def test_an_interrupt_inside_pyzmq_leaves_its_collector_of_sent_buffers_working(cleanup):
    config = {"streams": {"s": "int64[20000]"}, "listen": (endpoint := f"tcp://127.0.0.1:{free_port()}")}
    cleanup.enter_context(rb.Server(config | {"device": "cpu", "overflow": "block"}))
    child = Child(interrupt_the_check_of_zeromqs_collector, endpoint)
    cleanup.callback(child.kill)
    assert child.pipe.poll(PATIENCE) and child.pipe.recv() == []


OPTIONS = [
    {"batch_size": 2},
    {"batch_size": 2, "copy": True},
    {"batch_size": 2, "group": "g"},
    {"batch_size": 1, "step": 1},
    {"sources": ["a", "b"]},
    {"sources": ["a", "b"], "tolerance": 0},
    {"batch_size": 2, "latest": True},
    {"batch_size": 2, "one_per_source": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("transport", ["embedded", "lane"])
def test_an_interrupted_get_gives_its_batch_again_or_counts_it(cleanup, transport, options):
    rig = Rig(cleanup, transport, "cpu", "int64[600]", capacity=4, hold=8, overflow="block")
    consumer, got, sent = rig.consumer(**options), [], 0

    def take(batch):
        assert batch.is_view != bool(options.get("copy")), caught
        got.extend(batch.tensor.unique(dim=1).flatten().tolist())

    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Of leases that were leaked.
        for line in itertools.count():
            for source in "ab":
                rig.push(np.full(600, (sent := sent + 1)), source=source, stamp=line)
            batch = None
            with interrupt_at(line) as caught:
                batch = next(consumer)
            if batch:
                take(batch)
            with contextlib.suppress(rb.Timeout):
                while True:
                    take(consumer.get(0))
            if not caught:
                break
    assert line > 50 and got == sorted(set(got)) and len(got) + consumer.missed == sent
    assert consumer.missed == 0 or not {"group", "step"} & set(options) or rig.embedded
    closer = threading.Thread(target=consumer.close)
    closer.start()
    closer.join(PATIENCE)
    assert not closer.is_alive()


def test_a_signals_handler_can_close_a_consumer_that_is_waiting(make):
    consumer = make("int64[]").consumer()
    previous = signal.signal(signal.SIGUSR1, lambda *_: consumer.close())
    threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
    try:
        assert list(consumer) == []
    finally:
        signal.signal(signal.SIGUSR1, previous)
