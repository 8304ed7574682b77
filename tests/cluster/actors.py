import os
from collections import Counter

import ray

import ringbatch as rb
from tests.support.helpers import numbers


@ray.remote(max_concurrency=2)
class Model:
    def __init__(self, daemon, stream="s"):
        self.consumer = rb.Consumer(daemon, stream, 2, max_wait=0.01)
        self.seen = []

    def run(self):
        for batch in self.consumer:
            if batch.meta[0].get("poison") and not os.path.exists(mark := batch.meta[0]["poison"]):
                open(mark, "w").close()
                raise RuntimeError("a poisoned frame")
            rows = zip(batch.sources, numbers(batch.tensor), strict=True)
            self.seen += [(source, number, batch.is_view) for source, number in rows]

    def tell(self):
        return self.seen


@ray.remote(max_concurrency=2)
class Tally:
    def __init__(self, daemon):
        self.consumer = rb.Consumer(daemon, "cam", 64, max_wait=0.05)
        self.frames, self.runs = Counter(), 0

    def run(self):
        self.runs += 1
        for batch in self.consumer:
            self.frames.update(batch.sources)

    def tell(self):
        return self.frames.copy()

    def life(self):
        return os.getpid(), self.runs
