"""`ringbatch top`."""

import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

import ringbatch as rb
from ringbatch.cli.options import Daemon
from ringbatch.cli.status import blockers, cameras, daemons
from ringbatch.cli.terminal import console, interrupt_on_signals, plain, table
from ringbatch.daemon.config import DEFAULT_NAME

# For each stream, of sources and of consumers. Those that have lost most come first.
_MAX_ROWS = 12
Report = dict[str, Any]


def top(
    name: Daemon = DEFAULT_NAME,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between updates.")] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one update, and stop.")] = False,
) -> None:
    """Watch rates, fill, lag, frame age and drops, until Ctrl-C."""
    screens = _screens(name, interval, once)
    interrupt_on_signals()
    try:
        if console.is_terminal and not once:
            first = next(screens)
            with Live(first, console=console, screen=True, auto_refresh=False) as live:
                live.refresh()
                for screen in screens:
                    live.update(screen, refresh=True)
        else:
            for screen in screens:
                console.print(screen, soft_wrap=False)
    except KeyboardInterrupt:
        pass


def _screens(name: str, interval: float, once: bool) -> Iterator[RenderableType]:
    before = rb.status(name)
    while True:
        time.sleep(interval)
        try:
            now = rb.status(name)
        except rb.Error as error:
            if once:
                raise
            yield Text(plain(error), "bold red")
            continue
        restarted = now["pid"] != before["pid"] or now["uptime"] < before["uptime"]
        yield Group(*_lines(now, {"uptime": 0.0, "streams": {}} if restarted else before))
        if once:
            return
        before = now


def _lines(now: Report, before: Report) -> Iterator[RenderableType]:
    seconds = now["uptime"] - before["uptime"]

    def rate(row: Report, earlier: Report, key: str) -> str:
        return f"{max(0, row[key] - earlier.get(key, 0)) / seconds:,.1f}"

    def rated(rows: list[Report], earlier: list[Report], identity: str, key: str) -> list[Report]:
        known = {row[identity]: row for row in earlier}
        return [{**row, "frames/s": rate(row, known.get(row[identity], {}), key)} for row in rows[:_MAX_ROWS]]

    yield Text(f"daemon {plain(now['name'])}, pid {now['pid']}, up {_duration(now['uptime'])}")
    if "daemons" in now:
        yield from daemons(now)
    yield from cameras(now)
    for name, stream in now["streams"].items():
        old = before["streams"].get(name, {})
        yield Text(f"\n{plain(name)}: {plain(stream['spec'])} on {stream['device']}, {stream['overflow']}", "bold")
        summary = {"frames/s": rate(stream, old, "frames"), "fill": f"{stream['unread']}/{stream['capacity']}"}
        keys = "frames/s", "fill", "held", "age", "gaps", "missed", "refused", "duplicates"
        yield table([_timed(stream | summary, "age")], *keys)
        sources = sorted(stream["sources"], key=lambda row: (-row["gaps"], row["source"]))
        # A delay of days says only that the stamps are not wall time.
        sources = [row | {"delay": None} if abs(row["delay"] or 0) > 86400 else row for row in sources]
        if rows := [_timed(row, "age", "delay") for row in rated(sources, old.get("sources", []), "source", "frames")]:
            yield from (Text(), table(rows, "source", "frames/s", "age", "delay", "gaps", "duplicates"))
        consumers = sorted(stream["consumers"], key=lambda row: (not row["blocking"], -row["missed"], row["id"]))
        if rows := rated(consumers, old.get("consumers", []), "id", "received"):
            rows = [_timed(row, "lag", "idle") | {"consumer": row["program"]} for row in rows]
            yield from (
                Text(),
                table(rows, "consumer", "pid", "frames/s", "behind", "lag", "idle", "missed", "timeouts"),
            )
        if hidden := sum(max(0, len(listed) - _MAX_ROWS) for listed in (sources, consumers)):
            yield Text(f"and {hidden} more, which `ringbatch status` lists")
        yield from (Text(line, "bold red") for line in blockers(stream))
        if stream["last_refusal"]:
            yield Text(f"last refusal: {plain(stream['last_refusal'])}", "yellow")
    if now["refused"]:
        yield Text(f"\n{now['refused']} refusals concern no stream, last: {plain(now['last_refusal'])}", "yellow")


def _timed(row: Report, *keys: str) -> Report:
    return row | {key: _duration(row[key]) for key in keys if row[key] is not None}


def _duration(seconds: float) -> str:
    units = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))
    size, unit = next(((size, unit) for size, unit in units if abs(seconds) >= size), (1e-3, "ms"))
    return f"{seconds / size:.1f} {unit}"
