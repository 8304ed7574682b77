"""`ringbatch demo`."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.live import Live
from rich.table import Table

from ringbatch.children import Children
from ringbatch.cli.terminal import console
from ringbatch.demo import roles
from ringbatch.errors import Error
from ringbatch.sources.pace import parse_rate
from ringbatch.sources.video import Video


def demo(
    file: Annotated[Path | None, typer.Argument(help="A video. Without one, a test pattern is sent.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Stop after this long, or at the end of the file.")] = 5.0,
    rate: Annotated[str, typer.Option(help='"recorded", "max" or frames a second.')] = "recorded",
    batch_size: Annotated[int, typer.Option(min=1, max=1024)] = 8,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Run a daemon, a ZeroMQ publisher and a model, and check every frame that the model gets."""
    pace = parse_rate(rate)
    if file:
        Video(file)
    seen: list[roles.Seen] = []
    with tempfile.TemporaryDirectory(prefix="ringbatch-") as folder, Children({"RINGBATCH_DIR": folder}) as children:
        with console.status("starting the daemon and the model"):
            endpoint = children.receive(children.start("daemon", roles.serve, device, 4 * batch_size))
            model = children.start("model", roles.run_model, batch_size)
            device = children.receive(model)
        console.print(
            f"{file.name if file else 'test pattern'} -> {endpoint} -> ring of {roles.SPEC} on {device} -> model"
        )
        publisher = children.start("publisher", roles.publish, endpoint, file, pace, seconds)
        times: list[float] = []
        with Live(console=console, get_renderable=lambda: _table(list(seen), list(times))):
            while (report := children.receive(model, seconds + 120)) != "end":
                times.append(time.monotonic())
                seen.append(report)
        sent = children.receive(publisher)
    got, wrong = sum(batch.frames for batch in seen), sum(batch.wrong for batch in seen)
    if wrong or got != sent:
        raise Error(f"the model got {got} of {sent} frames, and {wrong} of them were damaged or out of order.")
    console.print(f"\nok: all {sent} frames arrived in order, each with the checksum that it was sent with.")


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
