"""`ringbatch status`."""

import json
from typing import Annotated, Any

import typer
from rich import box
from rich.filesize import decimal
from rich.table import Column, Table

import ringbatch as rb
from ringbatch.cli.terminal import console, plain
from ringbatch.daemon.config import DEFAULT_NAME


def status(
    name: Annotated[str, typer.Argument(help="The daemon's name.")] = DEFAULT_NAME,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show a daemon's streams, producers and consumers."""
    report = rb.status(name)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    streams = report["streams"]
    console.print(f"daemon {report['name']}, pid {report['pid']}")
    for kind in ("listen", "pull", "inputs"):
        for endpoint in report[kind]:
            console.print(kind, plain(endpoint))
    for title, stream in streams.items():
        console.print(f"\nstream {title}: {stream['spec']}", style="bold")
        sizes = {**stream, "memory": decimal(stream["memory_bytes"])}
        _table([sizes], "device", "overflow", "capacity", "hold", "memory", "frames", "held", "refused")
        _table(stream["producers"], "source", "transport", "pid", "frames")
        consumers = [{**consumer, "consumer pid": consumer["pid"]} for consumer in stream["consumers"]]
        _table(consumers, "consumer pid", "batch_size", "group", "received", "missed", "behind")
        if stream["last_refusal"]:
            console.print("last refusal:", plain(stream["last_refusal"]))
    if report["refused"]:
        console.print(
            f"\n{report['refused']} messages for no stream were refused, last:", plain(report["last_refusal"])
        )


def _table(rows: list[dict[str, Any]], *keys: str) -> None:
    if rows:
        table = Table(*(Column(key, overflow="fold") for key in keys), box=box.ROUNDED)
        for row in rows:
            table.add_row(*("" if row[key] is None else plain(row[key]) for key in keys))
        console.print(table, soft_wrap=False)
