"""`ringbatch bench`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.filesize import decimal
from rich.progress import Progress
from rich.table import Column, Table

from ringbatch.cli.terminal import console, errors
from ringbatch.errors import ConfigError, checks
from ringbatch.frames.spec import Spec, notation
from ringbatch.ring.settings import DEFAULT_CAPACITY, device_name


def bench(
    shape: Annotated[str, typer.Option(help="Of one frame.")] = "3,256,224",
    dtype: str = "float32",
    batch_size: Annotated[int, typer.Option(min=1)] = 32,
    capacity: Annotated[int | None, typer.Option(min=1, help="By default 128, or 4 batches if that is more.")] = None,
    chunk: Annotated[int, typer.Option(min=1, help="Frames that ringbatch is given in one extend.")] = 1,
    producers: Annotated[int, typer.Option(min=1, max=64)] = 1,
    consumers: Annotated[int, typer.Option(min=1, max=64, help="Each gets every frame.")] = 1,
    transport: Annotated[list[str] | None, typer.Option(help="lane, zmq, pull or embedded. Repeatable.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    rate: Annotated[float, typer.Option(min=1, help="Frames a second while latency is measured.")] = 60.0,
    seconds: Annotated[float, typer.Option(min=0.01, help="The length of each trial.")] = 0.35,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw the rates in this PNG file.")] = None,
) -> None:
    """Measure ringbatch on this machine, beside its ceilings and the ways to batch frames by hand."""
    field = Spec.parse(notation(dtype, re.findall(r"[^\s,xX*()\[\]]+", shape))).fields[0]
    if field.ragged or field.dtype == "bfloat16":
        raise ConfigError(f"the hand-written ways need NumPy frames of one size, which {field} is not.")
    if plot and not plot.parent.is_dir():
        raise ConfigError(f"can't write the plot: there is no folder {plot.parent}.")
    # These load torch, which the other commands shouldn't wait for.
    from ringbatch.cli.benchmark import plot as plotting
    from ringbatch.cli.benchmark.case import Case
    from ringbatch.cli.benchmark.report import TRANSPORTS, measure
    from ringbatch.ring.memory.choice import ring_device

    transports = [checks.choice("transport", name, TRANSPORTS) for name in transport or TRANSPORTS]
    capacity = checks.whole("capacity", capacity or max(DEFAULT_CAPACITY, 4 * batch_size), batch_size, 1 << 24)
    device = str(ring_device(device_name(device), shared=True))
    case = Case(field.shape, field.dtype, batch_size, capacity, producers, consumers, chunk, device, None, seconds)
    figure = plot and plotting.new_figure()
    with Progress(console=errors, transient=True) as progress:
        bar = progress.add_task("measuring", total=None)
        report = measure(case, transports, rate, rounds, lambda total: progress.update(bar, total=total, advance=1))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        console.print(f"{field} on {device}, batches of {batch_size}, {producers} producers, {consumers} consumers")
        console.print(_figures(report), _ratios(report), soft_wrap=False)
        console.print(f"Medians of {rounds} rounds. Latency is of single frames, sent at {rate:g} a second.")
    if plot:
        plotting.draw(figure, report, plot)


def _figures(report: dict[str, Any]) -> Table:
    headings = "frames/s", "GB/s", "p50 ms", "p99 ms", "CPU µs", "memory"
    table = Table("", *(Column(heading, justify="right") for heading in headings), box=box.SIMPLE_HEAD)
    for name, way in report["ways"].items():
        table.add_row(
            name,
            f"{way['frames_per_second']['median']:,.0f}",
            f"{way['gigabytes_per_second']:.2f}",
            *("" if way[key] is None else f"{way[key]:.2f}" for key in ("latency_p50_ms", "latency_p99_ms")),
            f"{way['cpu_us_per_frame']:,.1f}",
            decimal(way["peak_memory_bytes"], precision=0),
        )
    return table


def _ratios(report: dict[str, Any]) -> Table:
    table = Table("frames/s of", "over", Column("ratio", justify="right"), "range", box=box.SIMPLE_HEAD)
    for name, peers in report["ratios"].items():
        for row, (peer, ratio) in enumerate(peers.items()):
            table.add_row(
                "" if row else name, peer, f"{ratio['median']:.2f}", f"{ratio['low']:.2f} to {ratio['high']:.2f}"
            )
    return table
