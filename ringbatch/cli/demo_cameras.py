"""`ringbatch demo` with several cameras: the daemon reads them, and a model gets the newest frame of each."""

import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from rich.live import Live
from rich.table import Table

import ringbatch as rb
from ringbatch.cli.children import Children
from ringbatch.cli.demo_roles import HEIGHT, NAME, STREAM, WIDTH
from ringbatch.cli.terminal import console, plain, table
from ringbatch.cli.view import viewing
from ringbatch.daemon.config import Config
from ringbatch.errors.url_secrets import is_url
from ringbatch.video.camera.urls import source_name

SPEC = f"float32[3,{HEIGHT},{WIDTH}]"
_MAX_WAIT = 0.1
# Seconds for the first frame of a camera that has not failed: a decoder process must start, and a key frame come.
_START = 20.0


class Row(NamedTuple):
    """A frame, as the model got it. `age` is seconds from its stamp."""

    camera: str
    seq: int
    age: float


def demo_cameras(urls: list[str], seconds: float, device: str, view: bool) -> None:
    labels = {f"camera{n}": source_name(url) if is_url(url) else Path(url).name for n, url in enumerate(urls, 1)}
    stream = {"spec": SPEC, "convert": {"resize": "letterbox", "scale": 1 / 255}, "capacity": 4 * len(urls)}
    cameras = dict(zip(labels, urls, strict=True))
    config = Config.load({"name": NAME, "device": device, "streams": {STREAM: stream}, "cameras": cameras})
    rows: dict[str, list[Row]] = {name: [] for name in labels}
    batches = 0
    with tempfile.TemporaryDirectory(prefix="ringbatch-") as folder, Children({"RINGBATCH_DIR": folder}) as children:
        with console.status("starting the daemon and the model, and opening the cameras"):
            children.receive(children.start("daemon", _serve, config))
            model = children.start("model", _run_model, len(urls), seconds)
            device = children.receive(model)
        console.print(f"{len(urls)} cameras -> {SPEC} on {device} -> model")
        with (
            viewing(NAME, folder) if view else nullcontext(),
            Live(console=console, get_renderable=lambda: _table(labels, rows)),
        ):
            while isinstance(report := children.receive(model, seconds + 120), list):
                batches += 1
                for row in report:
                    rows[row.camera].append(row)
    console.print()
    for name, got in rows.items():
        seqs, cause = [row.seq for row in got], report[name]["last_error"] or "it sent nothing in time"
        if not got or seqs != sorted(set(seqs)):
            problem = "gave frames out of order" if got else f"gave no frame: {cause.rstrip('.')}"
            raise rb.Error(f"{labels[name]} {problem}.")
    frames = sum(map(len, rows.values()))
    console.print(f"ok: the model got {frames} frames from {len(urls)} cameras in {batches} batches, each in order.")


def _table(labels: dict[str, str], rows: dict[str, list[Row]]) -> Table:
    lines: list[dict[str, Any]] = []
    for name, label in labels.items():
        line = defaultdict[str, Any](str, camera=plain(label), frames=len(got := list(rows[name])))
        if got:
            line["passed over"] = got[-1].seq - got[0].seq + 1 - len(got)
            line["age p50"] = f"{statistics.median(row.age for row in got) * 1000:.1f} ms"
        lines.append(line)
    return table(lines, "camera", "frames", "passed over", "age p50")


def _serve(pipe: Connection, config: Config) -> None:
    with rb.Server(config) as server:
        pipe.send("ready")
        server.wait()


def _run_model(pipe: Connection, cameras: int, seconds: float) -> None:
    """Reports its device, then each batch's rows, and at last the cameras' status."""
    import torch

    torch.set_num_threads(1)
    limit = time.monotonic() + _START
    while time.monotonic() < limit and any(row["state"] == "connecting" for row in rb.status(NAME)["cameras"].values()):
        time.sleep(0.05)
    with rb.Consumer(NAME, STREAM, cameras, one_per_source=True, max_wait=_MAX_WAIT) as consumer, torch.no_grad():
        consumer.connect()
        # Untrained, so that nothing has to be downloaded. consumers/watch_cameras.py runs real weights.
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU()).to(consumer.device)
        pipe.send(str(consumer.device))
        stop = time.monotonic() + seconds
        while True:
            try:
                batch = consumer.get(max(stop - time.monotonic(), 2 * _MAX_WAIT))
            except rb.Timeout:
                break
            now, labelled = time.time_ns(), zip(batch.sources, batch.seqs, batch.stamps, strict=True)
            model(batch.tensor)
            pipe.send([Row(source, int(seq), (now - int(stamp)) / 1e9) for source, seq, stamp in labelled])
            if time.monotonic() >= stop:
                break
    pipe.send(rb.status(NAME)["cameras"])
