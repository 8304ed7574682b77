"""`ringbatch record` and `ringbatch replay`."""

import math
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

import ringbatch as rb
from ringbatch import deadline
from ringbatch.cli.options import Daemon, End, Force, Key, Patience, Rate, ServerKey, Target
from ringbatch.cli.terminal import Complaints, console, errors, plain
from ringbatch.errors import quoted
from ringbatch.files.pace import Pace
from ringbatch.files.recording import file
from ringbatch.files.recording.player import Player
from ringbatch.frames.spec import Spec
from ringbatch.ingest.queue import find
from ringbatch.protocol import dialer

Words = Annotated[
    list[str], typer.Argument(metavar="[STREAM]... FILE", help="Which streams, if not all, and the MCAP file.")
]


def record(
    name: Daemon,
    words: Words,
    last: Annotated[bool, typer.Option("--last", help="Save what the rings hold now, and stop.")] = False,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after this long.")] = None,
    force: Force = False,
    timeout: Patience = 30.0,
) -> None:
    """Save streams to an MCAP file, until they end or Ctrl-C."""
    *wanted, path = words
    running = dialer.status_when_up(name, 0 if last else timeout)["streams"]
    if path in running:
        raise rb.ConfigError(
            f"the last argument is the file, but {quoted(path)} is a stream. Add one such as run.mcap."
        )
    streams = {stream: find(running, stream) for stream in wanted or running}
    from ringbatch.files.recording import recorder  # Loads torch, which the other commands shouldn't wait for.

    missed, stopped, until = 0, threading.Event(), math.inf
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: stopped.set())

    def begin() -> None:
        nonlocal until
        until = deadline.after(seconds)
        errors.print(f"recording {', '.join(streams)} to {plain(path)}")

    with file.Writer(
        Path(path), {stream: Spec.parse(about["spec"]) for stream, about in streams.items()}, force
    ) as writer:
        if last:
            recorder.record_last(name, streams, writer)
        else:
            missed = recorder.record(name, streams, writer, begin, lambda: stopped.is_set() or deadline.passed(until))
    console.print(
        f"recorded {writer.frames} frames to {plain(path)}" + f", and was too slow for {missed}" * bool(missed)
    )


def replay(
    name: Target,
    words: Words,
    rate: Rate = "recorded",
    end: End = False,
    timeout: Patience = 30.0,
    key: Key = None,
    server_key: ServerKey = None,
) -> None:
    """Send a recording to a daemon, with its sources, stamps and meta. What can't be read is reported and left out."""
    *wanted, path = words
    pace, report, sent, seen = Pace(rate), Complaints(), 0, set()
    refused: dict[str, int] = {}
    with Player(name, timeout, key=key, server_key=server_key) as player:
        for arrival, message in file.read(Path(path), report, lambda cut: errors.print(f"note: {plain(cut)}")):
            seen.add(stream := message["stream"])
            if wanted and stream not in wanted:
                continue
            pace.wait(max(arrival, pace.stamp or 0))
            try:
                player.play(message)
                sent += 1
            except rb.FrameError as error:
                if stream not in refused:  # The rest of its frames will most likely say the same.
                    report(error)
                refused[stream] = refused.get(stream, 0) + 1
        player.finish(end)
    if absent := [stream for stream in wanted if stream not in seen]:
        report(rb.ConfigError(f"{path} has no frame of {quoted(absent)}, only of {quoted(sorted(seen))}."))
    console.print(f"replayed {sent} frames" + f", and {sum(refused.values())} were refused" * bool(refused))
    raise typer.Exit(int(report.any))
