"""An exception at any line of the queue's step costs at most that piece, and every frame is received or counted."""

import itertools
import sys
import threading

import numpy as np
import pytest

import ringbatch as rb
from ringbatch.ingest import queue
from tests.support.helpers import PATIENCE, ROOT, slow, wait_until
from tests.support.rig import Rig

FILES = tuple(str(ROOT / "ringbatch" / part) for part in ("ingest/queue.py", "ingest/fills.py", "ring/"))
STREAMS = {"small": ("int64[8]", {}), "large": ("int64[20000]", {}), "tapped": ("int64[8]", {"history": 5})}


class Saboteur:
    """Makes the step raise once, when it has run a given number of lines."""

    def __init__(self, monkeypatch):
        self.lines_left, self.place = -1, None
        step = queue.IngestQueue._take_turns

        def traced(its_queue):
            sys.settrace(self._trace)
            try:
                step(its_queue)
            finally:
                sys.settrace(None)

        monkeypatch.setattr(queue.IngestQueue, "_take_turns", traced)

    def _trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(FILES):
            return None
        self.lines_left -= event == "line"
        if event == "line" and self.lines_left == -1:
            self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise MemoryError
        return self._trace


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("transport", ["lane", *slow("zmq")])
def test_an_exception_at_each_line_of_the_step(cleanup, monkeypatch, transport, stream):
    saboteur, (spec, settings) = Saboteur(monkeypatch), STREAMS[stream]
    rig = Rig(cleanup, transport, "cpu", spec, capacity=8, overflow="block", **settings)
    producer, consumer = rig.producer(), rig.consumer(8, max_wait=0)
    words, lost = int(spec[6:-1]), 0
    for line in itertools.count():
        first, saboteur.place, saboteur.lines_left = 2 * line, None, line
        producer.push(np.full(words, first), stamp=first)
        try:
            producer.flush(PATIENCE)
        except rb.ResourceError:
            lost += 1
        saboteur.lines_left = -1
        rig.push(np.full(words, first + 1), stamp=first + 1)
        batch = consumer.get(PATIENCE)
        assert (batch.tensor.numpy() == batch.stamps[:, None]).all() and not batch.missed, saboteur.place
        assert batch.stamps.tolist() in ([first, first + 1], [first + 1]), saboteur.place
        status = rig.status()
        assert (status["frames"], status["gaps"]) == (first + 2 - lost, lost), saboteur.place
        if not saboteur.place:
            break
    assert line > 100 and lost


def test_a_stream_converts_when_no_thread_can_start(cleanup, monkeypatch):
    rig = Rig(cleanup, "lane", "cpu", "uint8[3,8,8]", convert={"resize": "stretch"})
    rig.producer(), (consumer := rig.consumer(3)).connect(PATIENCE)

    def refuse(_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        rig.extend(np.full((3, 16, 16, 3), 9, np.uint8))
        assert consumer.get(PATIENCE).tensor.eq(9).all()
    assert wait_until(rig.status)["gaps"] == 0
