"""A dozen simulated robots, which have no torch, share one policy over ZeroMQ. Run it with no arguments.

Each robot sends a picture of a light, and turns towards it by the policy's answer. docs/network.md explains it.
"""

import multiprocessing
import statistics
import sys
import time
from typing import Any

import numpy as np

import ringbatch as rb

ROBOTS, STEPS = 12, 100
CAMERA = {
    "spec": "float32[1,24,32]",
    "convert": {"resize": "stretch", "scale": 1 / 255, "max_bytes": "1MB"},
}


def robot(endpoint: str, number: int, results: Any) -> None:
    bearing, waits = np.linspace(-0.8, 0.8, ROBOTS)[number], []
    with rb.Producer(endpoint, "cam", source=f"robot {number}", clock="daemon") as producer:
        producer.connect(timeout=60)
        for _ in range(STEPS):
            glow = 255 * np.exp(-((np.linspace(-1, 1, 160) - bearing) ** 2) / 0.02)
            began = time.monotonic()
            producer.push(np.broadcast_to(glow.astype(np.uint8)[:, None], (120, 160, 3)), timeout=10)
            bearing -= producer.receive(timeout=10).value["turn"]
            waits.append(time.monotonic() - began)
    results.put((number, bearing, statistics.median(waits), "torch" in sys.modules))


def serve_policy(results: Any) -> None:
    import torch  # The robots run this file too.

    columns, sizes = torch.linspace(-1, 1, 32), []
    with rb.Consumer("fleet", "cam", batch_size=ROBOTS, max_wait=0.005) as consumer:
        while results.qsize() < ROBOTS:
            try:
                batch = consumer.get(timeout=0.1)
            except rb.Timeout:
                continue
            light = batch.tensor.sum((1, 2))
            batch.reply({"turn": 0.2 * (light @ columns.to(light.device)) / light.sum(1)})
            sizes.append(len(batch))
    print(f"the policy gave {sum(sizes)} answers in {len(sizes)} calls")


def main() -> None:
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    with rb.Server({"name": "fleet", "listen": "*", "streams": {"cam": CAMERA}}) as server:
        for number in range(ROBOTS):
            context.Process(target=robot, args=(server.listen[0], number, results), daemon=True).start()
        serve_policy(results)
        for number, bearing, wait, has_torch in sorted(results.get() for _ in range(ROBOTS)):
            print(f"robot {number}: {abs(bearing):.3f} off, {wait * 1e3:.1f} ms for an answer, torch: {has_torch}")


if __name__ == "__main__":
    main()
