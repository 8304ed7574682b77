"""What RTSP cameras cost a daemon, and how long a dead node's cameras are away. Prints JSON.

test_ray.py runs it in a network of its own: python -m bench.fleet_trials costs|deaths ROUNDS [VIDEO]
"""

import contextlib
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import psutil
import ray

import ringbatch as rb
from tests.cluster.rig import FleetRig, eventually
from tests.cluster.rtsp import Cameras
from tests.support.cameras import PASSWORD

RATE, CAMERAS, SECONDS = 25, 3, 5.0
CLIPS = {
    "1080p_H.264": (1920, 1080, "libx264", {"b": "4M"}),
    "1080p_H.265": (1920, 1080, "libx265", {"b": "2M", "x265-params": "log-level=none:bframes=0"}),
    "720p_H.264": (1280, 720, "libx264", {"b": "2M"}),
    "360p_H.264": (640, 360, "libx264", {"b": "500k"}),
}
# Each clip with all its frames, and the first also thinned.
CASES = [*((clip, None) for clip in CLIPS), ("1080p_H.264", 5), ("1080p_H.264", 1)]
STREAM = {"spec": "float32[3,640,640]", "convert": {"resize": "letterbox", "scale": 1 / 255}, "capacity": 8}
FLEET_CAMERAS = 120


def costs(cleanup: contextlib.ExitStack, rounds: int, video: str) -> dict[str, list[dict[str, float]]]:
    """For one camera: the cores that it takes in all, those of the daemon alone, and what `status` reports."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    os.environ.update(RINGBATCH_DIR=str(folder), CAMERA_PASSWORD=PASSWORD)
    rtsp, bits = Cameras(cleanup, folder, "127.0.0.1"), {}
    for clip, (width, height, codec, options) in CLIPS.items():
        with av.open(video) as file:
            frames = itertools.islice(file.decode(video=0), RATE)
            planes = (frame.reformat(width, height, "yuv420p").to_ndarray() for frame in frames)
            pictures = (av.VideoFrame.from_ndarray(plane, "yuv420p") for plane in planes)
            bits[clip] = 8 * rtsp.play(clip, pictures, RATE, codec, preset="veryfast", **options).stat().st_size
    config = {"streams": {"cam": STREAM}, "device": "cpu"}
    server = cleanup.enter_context(rb.Server(config))
    trials: dict[str, list[dict[str, float]]] = {}
    for round_number, (clip, fps) in itertools.product(range(rounds), CASES):
        names = [f"{clip}-{fps}-{round_number}-{n}" for n in range(CAMERAS)]
        server.reload(config | {"cameras": {name: {"url": rtsp.url(clip, name), "fps": fps} for name in names}})
        # A camera is read by its key frames alone only once they have come evenly for 3 s.
        eventually(lambda: all(row["frames"] > (4 * fps if fps else RATE) for row in cameras()))  # noqa: B023
        trials.setdefault(f"{clip}, {fps or RATE} a second", []).append(measure() | {"bits": bits[clip]})
    return trials


def cameras() -> list[dict[str, Any]]:
    return list(rb.status("robot")["cameras"].values())


def measure() -> dict[str, float]:
    """The threads that publish the clips are left out. The daemon's own are named for it."""
    decoders = [psutil.Process(pid) for pid in {row["pid"] for row in cameras()}]
    own = [time.pthread_getcpuclockid(t.ident or 0) for t in threading.enumerate() if t.name.startswith("ringbatch")]

    def totals() -> tuple[float, float, float, int]:
        decoding = sum(sum(process.cpu_times()[:2]) for process in decoders)
        return time.monotonic(), decoding, sum(map(time.clock_gettime, own)), sum(row["frames"] for row in cameras())

    before = totals()
    time.sleep(SECONDS)
    seconds, decoding, daemon, frames = (after - first for first, after in zip(before, totals(), strict=True))
    each = {"rate": frames, "cores": decoding + daemon, "daemon": daemon}
    reported = sum(row["cpu"] for row in cameras())
    return {key: total / seconds / CAMERAS for key, total in each.items()} | {"reported": reported / CAMERAS}


def deaths(cleanup: contextlib.ExitStack, rounds: int) -> list[dict[str, float]]:
    """Seconds from a node's loss of power until all its cameras reach other models, and until Ray knows of it."""
    fleet = FleetRig(cleanup, nodes=2)
    fleet.write_config({f"cam{n}": "light" for n in range(FLEET_CAMERAS)})
    fleet.start_coordinator()
    trials, waiting = [], cleanup.enter_context(ThreadPoolExecutor(rounds))
    for _ in range(rounds):
        moves = rb.status("robot")["moves"]
        fleet.add_node()
        eventually(lambda: rb.status("robot")["moves"] > moves)  # noqa: B023
        placed, (victim, row) = fleet.settled(), next(iter(fleet.daemons().items()))
        lost = [camera for camera in placed if placed[camera] == victim]
        fleet.node_of(victim).power_off()
        began = time.monotonic()
        eventually(lambda: victim not in rb.status("robot")["placed"].values())  # noqa: B023
        moved = rb.status("robot")["placed"]
        fleet.await_frames({camera: moved[camera] for camera in lost})
        trials.append((len(lost), time.monotonic() - began, waiting.submit(until_ray_knows, row["node"], began)))
    return [{"cameras": count, "flowing": flowing, "ray": known.result()} for count, flowing, known in trials]


def until_ray_knows(dead: str, began: float) -> float:
    eventually(lambda: not next(node["Alive"] for node in ray.nodes() if node["NodeID"] == dead))
    return time.monotonic() - began


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        result = {"costs": costs, "deaths": deaths}[sys.argv[1]](stack, int(sys.argv[2]), *sys.argv[3:])
    print(json.dumps(result))
