"""`ringbatch status`."""

import json
from typing import Annotated, Any

import typer
from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

import ringbatch as rb
from ringbatch.cli.options import Daemon
from ringbatch.cli.terminal import console, plain, table
from ringbatch.daemon.config import DEFAULT_NAME


def status(
    name: Daemon = DEFAULT_NAME,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show a daemon's streams, sources, producers and consumers."""
    report = rb.status(name)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)


def blockers(stream: dict[str, Any]) -> list[str]:
    return [
        f"full, and waiting for consumer {plain(consumer['program'])}, pid {consumer['pid']}, "
        f"whose last batch was {consumer['idle']:.1f} s ago"
        for consumer in stream["consumers"]
        if consumer["blocking"]
    ] + [
        f"{'full, and waiting for' if place['blocking'] else 'lacks'} consumer {plain(place['program'])}"
        f"{' of group ' + plain(place['group']) if place['group'] else ''}, pid {place['pid']}, "
        f"which left {place['idle']:.1f} s ago"
        for place in stream["empty_places"]
    ]


def daemons(report: dict[str, Any]) -> list[RenderableType]:
    """The table of a cluster's daemons."""
    rows = [{**row, "daemon": row["name"], "cpu": f"{row['cpu']:.1f}"} for row in report["daemons"]]
    lines = [f"{row['name']}: {plain(row[key])}" for row in rows for key in ("error", "last_refusal") if row[key]]
    grid = table(rows, "daemon", "host", "state", "listen", "cameras", "cpu", "cores", "sources", "unread", "refused")
    return [grid, *map(Text, [f"{report['moves']} cameras and sources have moved", *lines])]


def cameras(report: dict[str, Any]) -> list[RenderableType]:
    """Those that are not live come first."""
    listed = sorted(report.get("cameras", {}).items(), key=lambda item: (item[1]["state"] == "live", item[0]))
    rows = [
        {**row, "camera": name, "frames/s": f"{row['rate']:.1f}", "cpu": f"{row['cpu']:.0%}", "video": _video(row)}
        for name, row in listed
    ]
    lines = [
        Text(f"camera {plain(row['camera'])}, last error: {plain(row['last_error'])}", "yellow")
        for row in rows
        if row["last_error"]
    ]
    columns = "camera", *["daemon"] * ("daemons" in report), "state", "frames/s", "lost", "reconnects", "cpu", "video"
    return [Text(), table(rows, *columns), *lines] if rows else []


def _video(camera: dict[str, Any]) -> str | None:
    keys = f", key/{camera['key_interval']:.2g} s" if camera["key_interval"] and camera["codec"] != "jpeg" else ""
    return camera["codec"] and f"{camera['codec']} {camera['size'] or ''} {camera['bit_rate'] / 1e6:.2g} Mbit/s{keys}"


def _show(report: dict[str, Any]) -> None:
    console.print(f"daemon {plain(report['name'])}, pid {report['pid']}")
    for kind in ("listen", "pull", "inputs"):
        for endpoint in report[kind]:
            console.print(kind, plain(endpoint))
    if report["metrics"]:
        console.print("metrics", plain(report["metrics"]))
    if "daemons" in report:
        console.print("", *daemons(report), sep="\n", soft_wrap=False)
    for part in cameras(report):
        console.print(part, soft_wrap=False)
    for title, stream in report["streams"].items():
        console.print(f"\nstream {plain(title)}: {plain(stream['spec'])}", style="bold")
        sizes = {**stream, "memory": decimal(stream["memory_bytes"])}
        _table([sizes], "device", "overflow", "capacity", "hold", "memory", "frames", "held", "refused")
        _table(stream["sources"], "source", "frames", "gaps", "duplicates")
        producers = [{**row, "producer": row["source"], "clock": _clock(row)} for row in stream["producers"]]
        _table(producers, "producer", "transport", "pid", "frames", *["clock"] * any(row["clock"] for row in producers))
        if stream["replies"] or stream["replies_dropped"]:
            _table([stream], "replies", "replies_dropped")
        consumers = [{**row, "consumer": row["program"]} for row in stream["consumers"]]
        _table(consumers, "consumer", "pid", "batch_size", "group", "received", "missed", "behind")
        for line in blockers(stream):
            console.print(line, style="bold red")
        if stream["last_refusal"]:
            console.print("last refusal:", plain(stream["last_refusal"]))
    if report["refused"]:
        console.print(f"\n{report['refused']} refusals concern no stream, last:", plain(report["last_refusal"]))


def _clock(producer: dict[str, Any]) -> str | None:
    if producer["clock_offset"] is None:
        return None
    offset = f"{producer['clock_offset'] * 1e3:+.1f} ± {producer['clock_uncertainty'] * 1e3:.1f} ms"
    return f"{offset}, corrected" if producer["clock"] == "daemon" else offset


def _table(rows: list[dict[str, Any]], *keys: str) -> None:
    if rows:
        console.print(table(rows, *keys), "", soft_wrap=False)
