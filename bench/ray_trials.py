"""1080p frames from a camera actor to a model actor on a local Ray cluster. Prints each way's trials as JSON.

test_ray.py runs it in a network of its own: python -m bench.ray_trials ROUNDS
"""

import itertools
import json
import os
import sys
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import psutil
import ray
import torch
from ray.cluster_utils import Cluster as LocalNodes
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import ringbatch as rb
from ringbatch.cli.benchmark.case import Case, Frames

CASE = Case((3, 1080, 1920), "uint8", capacity=64)
WARM_UP, SECONDS = 2.0, 4.0
IN_FLIGHT = 8


class Counting:
    """Checks the first and last byte of each frame."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self.frames, self.progress = Frames(CASE), (0, 0.0)

    def count(self, batch: torch.Tensor) -> None:
        self.frames.check(batch.numpy().reshape(len(batch), -1)[:, self.frames.end_columns], whole=False)
        self.progress = self.progress[0] + len(batch), time.monotonic()

    def tell(self) -> tuple[int, float]:
        return self.progress


@ray.remote(max_concurrency=2)
class Viewer(Counting):
    def __init__(self, daemon: str) -> None:
        super().__init__()
        self.consumer = rb.Consumer(daemon, "cam", CASE.batch_size)

    def run(self) -> None:
        for batch in self.consumer:
            self.count(batch.tensor)


@ray.remote(num_cpus=0)
class Stacker(Counting):
    """Frames are views of the object store until they are stacked."""

    def __init__(self, reuse: bool) -> None:
        super().__init__()
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self.waiting: list[torch.Tensor] = []
        self.out = torch.zeros(CASE.batch_size, *CASE.shape, dtype=torch.uint8) if reuse else None

    def add(self, frame: Any) -> None:
        self.waiting.append(torch.from_numpy(frame))
        if len(self.waiting) == CASE.batch_size:
            self.count(torch.stack(self.waiting, out=self.out))
            self.waiting.clear()


@ray.remote(num_cpus=0)
class Camera:
    def to_ringbatch(self, address: str) -> None:
        with rb.Producer(address, "cam", source="camera") as producer:
            for frame in itertools.cycle(Frames(CASE).pool):
                producer.push(frame)

    def to_actor(self, model: Any) -> None:
        calls: deque[Any] = deque()
        for frame in itertools.cycle(Frames(CASE).pool):
            calls.append(model.add.remote(frame))  # Ray puts an argument of this size in the object store.
            if len(calls) >= IN_FLIGHT:
                ray.get(calls.popleft())


def on(node: Any) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.node_id, soft=False)}


def measure(model: Any, sending: Any, cpu_seconds: Callable[[], float]) -> tuple[float, float]:
    """Frames a second, and CPU seconds for each."""
    while ray.get(model.tell.remote())[0] < 2 * CASE.capacity:
        ray.get(ray.wait([sending], timeout=0.2)[0])  # Raises if the camera has failed.
    time.sleep(WARM_UP)
    (frames, since), cpu, began = ray.get(model.tell.remote()), cpu_seconds(), time.monotonic()
    time.sleep(SECONDS)
    busy = (cpu_seconds() - cpu) / (time.monotonic() - began)
    more_frames, until = ray.get(model.tell.remote())
    rate = (more_frames - frames) / (until - since)
    return rate, busy / rate


def through_ringbatch(camera: Any, beside: bool) -> tuple[float, float]:
    """Its CPU time is the daemon's."""
    stream = {"spec": CASE.spec, "capacity": CASE.capacity, "overflow": "block", "device": "cpu"}
    with rb.Cluster({"streams": {"cam": stream}, "listen": "*"}, Viewer) as cluster:
        name = cluster.where("camera")["name"]
        daemon = psutil.Process(rb.status(name)["pid"])
        sending = camera.to_ringbatch.remote(name if beside else cluster.listen[0])
        return measure(cluster.models[name][0], sending, lambda: sum(daemon.cpu_times()[:2]))


def through_ray(camera: Any, node: Any, reuse: bool) -> tuple[float, float]:
    model = Stacker.options(**on(node)).remote(reuse)
    try:
        return measure(model, camera.to_actor.remote(model), lambda: 0.0)
    finally:
        ray.kill(model)


def main(rounds: int) -> None:
    store = {"object_store_memory": 1 << 30}
    nodes = LocalNodes(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **store})
    worker = nodes.add_node(num_cpus=1, **store)
    ray.init(nodes.address, log_to_driver=False)
    trials: dict[str, list[tuple[float, float]]] = {}
    for _, beside, way in itertools.product(range(rounds), (False, True), ("ringbatch", "stack", "stack out")):
        camera = Camera.options(**on(worker if beside else nodes.head_node)).remote()
        ours = way == "ringbatch"
        trial = through_ringbatch(camera, beside) if ours else through_ray(camera, worker, way == "stack out")
        ray.kill(camera)
        trials.setdefault(f"{'same' if beside else 'other'} {way}", []).append(trial)
    ray.shutdown()
    nodes.shutdown()
    print(json.dumps(trials))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["RINGBATCH_DIR"]:
        main(int(sys.argv[1]))
