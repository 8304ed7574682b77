"""`ringbatch publish`."""

import math
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import ringbatch as rb
from ringbatch.cli.options import SOURCES, End, Fields, Key, Patience, Rate, ServerKey, Target, Topic
from ringbatch.cli.terminal import Complaints, console, errors, plain
from ringbatch.files.pace import Pace
from ringbatch.files.reading import open_source
from ringbatch.files.source import Source


def publish(
    name: Target,
    stream: str,
    files: Annotated[list[str], typer.Argument(help=f"{SOURCES} Several are sent one after the other.")],
    rate: Rate = "recorded",
    topic: Topic = None,
    fields: Fields = None,
    source: Annotated[str | None, typer.Option(help="Who sends.", show_default="the first file's name")] = None,
    loop: Annotated[bool, typer.Option("--loop", help="Start again after the last file.")] = False,
    end: End = False,
    timeout: Patience = 30.0,
    key: Key = None,
    server_key: ServerKey = None,
) -> None:
    """Send files or a camera to a stream, fitted to its spec. What can't be read is reported and left out."""
    pace, sent, report = Pace(rate), 0, Complaints()
    sources: list[Source] = []
    for file in files:
        try:
            sources.append(open_source(file, topic, fields))
        except rb.FrameError as error:
            report(error)
    if not sources:
        raise typer.Exit(1)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    source = plain(sources[0].name)[:256] if source is None else source
    with rb.Producer(name, stream, source=source, key=key, server_key=server_key) as producer:
        with errors.status("waiting for the daemon"):
            spec = producer.connect(timeout)
        with Progress(*columns, console=errors) as progress:
            bar, before = progress.add_task(""), -1
            while before < 0 or (loop and sent > before):
                before = sent
                for opened in sources:
                    progress.reset(bar, total=opened.frames, description=plain(opened.name))
                    for frame, stamp in opened.read(spec, report):
                        if not opened.live:
                            pace.wait(stamp)
                        try:
                            producer.push(frame, stamp=stamp, timeout=None if opened.live else math.inf)
                            sent += 1
                        except rb.FrameError as error:
                            report(error)
                        progress.advance(bar)
            if end:
                producer.end()
            producer.flush()
    console.print(f"published {sent} frames to {stream}")
    raise typer.Exit(int(report.any))
