"""Records a simulated arm that reaches for a light, trains a small policy on that, and lets the policy drive the arm.

Run it with no arguments. It takes about a minute, and needs the `record` extra. docs/policies.md explains it.
"""

import itertools
import multiprocessing
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import ringbatch as rb

STREAMS = {
    "cam": {"spec": "float32[3,24,32]", "convert": {"resize": "stretch", "scale": 1 / 255}},
    "joints": {"spec": "float32[2]", "capacity": 512},
    "action": "float32[2]",
}
INPUTS = {
    "top": rb.At([-0.1, 0], stream="cam", source="top"),
    "side": rb.At([-0.1, 0], stream="cam", source="side"),
    "joints": rb.At([-0.1, 0], interpolate=True),
}
CHUNK = 4  # How many actions the policy predicts.
PERIOD, EPISODES, SECONDS = 0.05, 5, 5
# Each sensor's stream, its frames a second, and the seconds that they take to arrive.
SENSORS = {"top": ("cam", 30, 0.03), "side": ("cam", 20, 0.06), "joints": ("joints", 200, 0.002)}


def simulate(name: str, state: Any) -> None:
    """`state` has the hand's x and y, the light's, and the hand's speeds. Each camera sees one axis of the light."""
    hand, light, speed = np.frombuffer(state).reshape(3, 2)
    producers = {source: rb.Producer(name, stream, source=source) for source, (stream, *_) in SENSORS.items()}
    for producer in producers.values():
        producer.connect()
    on_the_way: dict[str, deque[tuple[int, Any]]] = {source: deque() for source in SENSORS}
    began = time.monotonic()
    for tick in itertools.count():
        time.sleep(max(0.0, began + tick / 600 - time.monotonic()))
        hand[:] = np.clip(hand + speed / 600, -1, 1)
        for axis, (source, (stream, rate, delay)) in enumerate(SENSORS.items()):
            if tick % (600 // rate) == 0:
                frame = picture_of(light[axis]) if stream == "cam" else hand.astype(np.float32)
                on_the_way[source].append((time.time_ns(), frame))
            while on_the_way[source] and on_the_way[source][0][0] + delay * 1e9 < time.time_ns():
                stamp, frame = on_the_way[source].popleft()
                producers[source].push(frame, stamp=stamp)


def picture_of(place: float) -> Any:
    glow = 255 * np.exp(-((np.linspace(-1, 1, 64) - place) ** 2) / 0.1)
    return np.broadcast_to(glow.astype(np.uint8)[:, None], (48, 64, 3))


class Policy(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.eye = torch.nn.Linear(32, 1)
        self.head = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, CHUNK * 2))

    def forward(self, seen: Any) -> torch.Tensor:
        """It takes one observation, or a batch of them."""
        sights = [self.eye(seen[camera].mean((-3, -2)))[..., 0] for camera in ("top", "side")]
        return self.head(torch.cat([*sights, seen["joints"].flatten(-2)], -1)).unflatten(-1, (CHUNK, 2))


def drive(name: str, state: Any, control: Callable[[Any], Any], seconds: int, seed: int) -> float:
    """Moves the light once a second, to places that the seed picks. Returns the hand's mean distance from it."""
    (hand, light, speed), distances = np.frombuffer(state).reshape(3, 2), []
    places = np.random.default_rng(seed).uniform(-0.8, 0.8, (seconds, 2)).repeat(round(1 / PERIOD), axis=0)
    with rb.Observer(name, INPUTS) as observer, rb.Producer(name, "action", source="arm") as actions:
        for place, seen in zip(places, observer.every(PERIOD), strict=False):
            speed[:] = action = np.asarray(control(seen), np.float32)
            actions.push(action, stamp=seen.stamp)
            distances.append(np.linalg.norm(light - hand))
            light[:] = place
    speed[:] = 0
    return float(np.mean(distances))


def train(files: list[Path]) -> Policy:
    data = rb.Observations(files, INPUTS | {"action": rb.At(steps=range(CHUNK))}, on="action")
    # This dataset is small enough to be read once. Give a larger one to the loader itself, with workers.
    loader, policy = DataLoader(list(data), batch_size=50, shuffle=True), Policy()
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    for batch in itertools.chain.from_iterable(itertools.repeat(loader, 60)):
        errors = (policy(batch) - batch["action"]).abs()
        optimizer.zero_grad()
        errors[batch.present["action"]].mean().backward()  # An episode's last chunks reach past its end.
        optimizer.step()
    return policy.requires_grad_(False)


def main() -> None:
    torch.manual_seed(0), torch.set_num_threads(1)
    context, name = multiprocessing.get_context("spawn"), "reach"
    hand, light, _ = np.frombuffer(state := context.RawArray("d", 6)).reshape(3, 2)

    def script(seen: Any) -> Any:
        """It may know where the light is. The policy has only the cameras."""
        return np.clip(6 * (light - hand), -4, 4)

    with rb.Server({"name": name, "streams": STREAMS, "device": "cpu"}), tempfile.TemporaryDirectory() as folder:
        (rig := context.Process(target=simulate, args=(name, state), daemon=True)).start()
        drive(name, state, script, 1, seed=0)
        files = [Path(folder, f"episode_{number}.mcap") for number in range(EPISODES)]
        for number, file in enumerate(files):
            with rb.record(name, file):
                distance = drive(name, state, script, SECONDS, seed=number)
            print(f"recorded {file.name}, with a mean distance of {distance:.2f}", flush=True)
        policy, random = train(files), np.random.default_rng(0)
        trials = {"chance": lambda seen: random.uniform(-4, 4, 2), "policy": lambda seen: policy(seen)[0]}
        for label, control in trials.items():  # Both begin at the same place, and get the same new lights.
            drive(name, state, script, 1, seed=EPISODES)
            print(f"{label}: {drive(name, state, control, SECONDS, seed=EPISODES + 1):.2f}")
        rig.terminate()


if __name__ == "__main__":
    main()
