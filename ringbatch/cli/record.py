"""`ringbatch record` and `ringbatch replay`."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import ringbatch as rb
from ringbatch.cli.options import Daemon, End, Force, Key, Patience, Rate, ServerKey, Target
from ringbatch.cli.terminal import Complaints, console, errors, plain
from ringbatch.errors import checks, quoted
from ringbatch.files.pace import Pace
from ringbatch.files.recording.incident import Incident
from ringbatch.files.recording.output import Output
from ringbatch.files.recording.player import Player, entries_for, to_send
from ringbatch.files.recording.playlist import Playlist
from ringbatch.files.recording.recorder import Recorder
from ringbatch.files.recording.series import Limits
from ringbatch.files.recording.span import Span
from ringbatch.files.recording.writer import FORMATS
from ringbatch.protocol import dialer
from ringbatch.runtime import deadline

Words = Annotated[
    list[str], typer.Argument(metavar="[STREAM]... FILE", help="Which streams, if not all, and the .mcap or .mp4 file.")
]
Files = Annotated[
    list[str], typer.Argument(metavar="[STREAM]... FILE...", help="Which streams, if not all, and the MCAP files.")
]
# The most that a start-up is taken to wait, as for the disk.
_START_UP_WAITS = 10**9


def record(
    context: typer.Context,
    name: Daemon,
    words: Words,
    last: Annotated[bool, typer.Option("--last", help="Save each stream's history, or else its ring.")] = False,
    from_now: Annotated[bool, typer.Option("--from-now", help="Leave out what the rings have already.")] = False,
    source: Annotated[list[str] | None, typer.Option(help="Only this source. Repeatable.")] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Stop after this long. With --last, go back this far.")
    ] = None,
    after: Annotated[float, typer.Option(min=0, help="With --last, go on for this many seconds.")] = 0.0,
    format: Annotated[
        str, typer.Option(help="ringbatch: frames as the model got them. ros2: what the sensors sent, for ROS tools.")
    ] = "ringbatch",
    split_size: Annotated[str | None, typer.Option(help="Start a new file at a size such as 500MB.")] = None,
    split_seconds: Annotated[float | None, typer.Option(help="Start a new file after this long.")] = None,
    keep: Annotated[str | None, typer.Option(help="Delete its oldest files to stay under a size such as 20GB.")] = None,
    force: Force = False,
    timeout: Patience = 30.0,
) -> None:
    """Save streams to an MCAP file, or a camera to an MP4, until they end or Ctrl-C."""
    is_the_program = context.find_root().info_name == "ringbatch"
    trigger = _process_start() if last and is_the_program else time.monotonic_ns()
    format = checks.choice("--format", format, FORMATS)
    seconds, after = None if seconds is None else checks.seconds("--seconds", seconds), checks.seconds("--after", after)
    if after and not last:
        raise rb.ConfigError("--after goes with --last. To stop a recording after some time, use --seconds.")
    if from_now and last:
        raise rb.ConfigError("--last saves the past, and --from-now leaves it out. Choose one.")
    limits = Limits.checked(_size("--split-size", split_size), split_seconds, _size("--keep", keep))
    *wanted, path = words
    status = dialer.status_when_up(name, 0 if last else timeout)
    if path in status["streams"]:
        raise rb.ConfigError(
            f"the last argument is the file, but {quoted(path)} is a stream. Add one such as run.mcap."
        )
    hurried = not last or after > 0
    output = Output(
        status, path, wanted, source or None, format, force, _note, last=last, hurried=hurried, limits=limits
    )
    stopped = threading.Event()
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: stopped.set())
    if last:
        with Incident(name, output, trigger, seconds, after) as incident, output:
            incident.save(stopped.is_set)
        missed = incident.missed
    else:
        missed = _record_live(name, output, Span() if from_now else None, seconds, stopped)
    console.print(
        f"recorded {output.frames} frames to {plain(output)}" + f", and was too slow for {missed}" * bool(missed)
    )


def _record_live(name: str, output: Output, span: Span | None, seconds: float | None, stopped: threading.Event) -> int:
    def is_over() -> bool:
        if span and stopped.is_set():  # It still takes what came before.
            span.end = min(span.end, time.monotonic_ns())
        return not span and (stopped.is_set() or deadline.passed(until))

    with contextlib.closing(Recorder(name, output, span)) as recorder, output:
        until = deadline.after(seconds)
        if span:
            span.begin()
            span.end = until * 1e9
        errors.print(f"recording {', '.join(output.running)} to {plain(output)}")
        return recorder.run(is_over)


def replay(
    name: Target,
    words: Files,
    rate: Rate = "recorded",
    end: End = False,
    timeout: Patience = 30.0,
    key: Key = None,
    server_key: ServerKey = None,
) -> None:
    """Send a recording to a daemon, with its sources, stamps and meta. What can't be read is reported and left out."""
    pace, report, files = Pace(rate), Complaints(), Playlist(words)
    wanted = files.wanted
    target = None if ":" in name or len(files.streams) < 2 else dialer.status_when_up(name, timeout)["streams"]
    chosen, seen, sent, refused = to_send(files.streams, wanted, target), set[str](), 0, Counter[str]()
    with Player(name, files.streams, timeout, report, files.keeps_input, key=key, server_key=server_key) as player:
        for entry in entries_for(files.streams, chosen, files.entries(report, _note), report):
            if wanted and entry.stream not in wanted:
                continue
            seen.add(entry.stream)
            if entry.shown:
                pace.wait(max(entry.arrival, pace.stamp or 0))
            try:
                player.play(entry)
                sent += entry.shown
            except rb.FrameError as error:
                if entry.stream not in refused:  # The rest of its frames will most likely say the same.
                    report(error)
                refused[entry.stream] += entry.shown
        player.finish(end)
    if absent := [one for one in wanted if one not in seen and (one in chosen or one not in files.streams)]:
        others = sorted(files.streams.keys() - absent)
        report(rb.ConfigError(f"{files} has no frame of {quoted(absent)}, only of {quoted(others)}."))
    lost = refused.total() + player.failed
    console.print(f"replayed {sent - player.failed} frames" + f", and {lost} were refused" * bool(lost))
    raise typer.Exit(int(report.any))


def _process_start() -> int:
    """On the monotonic clock. A shell that waits and then runs `exec` passes on its own start, so waits are capped."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    age = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    busy = time.thread_time_ns()
    with contextlib.suppress(OSError):  # Not every kernel counts the time spent in line for a core.
        busy += int(Path("/proc/self/schedstat").read_bytes().split()[1])
    return time.monotonic_ns() - max(0, min(age, busy + _START_UP_WAITS))


@functools.lru_cache(256)
def _note(text: object) -> None:
    """Each only once."""
    errors.print(f"note: {plain(text)}")


def _size(flag: str, text: str | None) -> int | None:
    return None if text is None else checks.size(flag, text, 1 << 62)
