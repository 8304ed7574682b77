"""`ringbatch demo`."""

import statistics
import tempfile
import time
from contextlib import nullcontext
from typing import Annotated

import typer
from rich.live import Live
from rich.table import Table

from ringbatch.cli import demo_roles as roles
from ringbatch.cli.children import Children
from ringbatch.cli.demo_cameras import demo_cameras
from ringbatch.cli.options import SOURCES, Fields, Rate, Topic
from ringbatch.cli.terminal import console, plain
from ringbatch.cli.view import viewing
from ringbatch.errors import Error
from ringbatch.files.pace import Pace
from ringbatch.files.reading import open_source

_HOW_MANY = "Without one, a test pattern is sent. Several videos, cameras or URLs are read at once, as cameras."


def demo(
    files: Annotated[list[str] | None, typer.Argument(help=f"{SOURCES} {_HOW_MANY}")] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="The longest to run: 5 s, or 60 s with --view.")] = None,
    rate: Rate = "recorded",
    topic: Topic = None,
    fields: Fields = None,
    batch_size: Annotated[int, typer.Option(min=1, max=1024)] = 8,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    view: Annotated[bool, typer.Option("--view", help="Watch the frames, as `ringbatch view` does.")] = False,
) -> None:
    """Run a daemon, a ZeroMQ publisher and a model, and check every frame that the model gets."""
    seconds = (60 if view else 5) if seconds is None else seconds
    if files and len(files) > 1:
        return demo_cameras(files, seconds, device, view)
    file = files[0] if files else None
    job = roles.Job(file, topic, fields, Pace(rate), seconds)
    source = open_source(file, topic, fields) if file else None
    spec = roles.spec_for(source.natural_spec() if source else None)
    seen: list[roles.Seen] = []
    with tempfile.TemporaryDirectory(prefix="ringbatch-") as folder, Children({"RINGBATCH_DIR": folder}) as children:
        with console.status("starting the daemon and the model"):
            endpoint = children.receive(children.start("daemon", roles.serve, spec, device, 4 * batch_size))
            model = children.start("model", roles.run_model, batch_size)
            device = children.receive(model)
        console.print(
            f"{plain(source.name) if source else 'test pattern'} -> {endpoint} -> {spec} on {device} -> model"
        )
        times: list[float] = []
        with (
            viewing(roles.NAME, folder) if view else nullcontext(),
            Live(console=console, get_renderable=lambda: _table(list(seen), list(times))),
        ):
            publisher = children.start("publisher", roles.publish, endpoint, job)
            while (report := children.receive(model, seconds + 120)) != "end":
                times.append(time.monotonic())
                seen.append(report)
        sent, unread = children.receive(publisher)
    console.print()
    got, wrong = sum(batch.frames for batch in seen), sum(batch.wrong for batch in seen)
    if wrong or got != sent:
        raise Error(f"the model got {got} of {sent} frames, and {wrong} of them were damaged or out of order.")
    if unread:
        raise Error(f"{unread[0]} Frames that couldn't be read: {len(unread)}. The other {sent} arrived whole.")
    console.print(f"ok: all {sent} frames arrived in order, each with the checksum that it was sent with.")


def _table(seen: list[roles.Seen], times: list[float]) -> Table:
    table = Table("frames", "frames/s", "batches", "as views", "latency p50", "latency max", "wrong")
    if seen:
        latencies = [batch.latency * 1000 for batch in seen]
        table.add_row(
            str(sum(batch.frames for batch in seen)),
            f"{sum(batch.frames for batch in seen[1:]) / (times[-1] - times[0]):.1f}" if len(seen) > 1 else "",
            str(len(seen)),
            str(sum(batch.is_view for batch in seen)),
            f"{statistics.median(latencies):.2f} ms",
            f"{max(latencies):.2f} ms",
            str(sum(batch.wrong for batch in seen)),
        )
    return table
