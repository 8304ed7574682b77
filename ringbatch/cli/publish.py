"""`ringbatch publish`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import ringbatch as rb
from ringbatch.cli.terminal import console, errors, plain
from ringbatch.sources.pace import paced, parse_rate
from ringbatch.sources.video import Picture, Video


def publish(
    name: Annotated[str, typer.Argument(help="The daemon's name, or its --listen endpoint.")],
    stream: str,
    files: Annotated[list[Path], typer.Argument(help="Video files, sent one after the other.")],
    rate: Annotated[str, typer.Option(help='"recorded", "max" or frames a second.')] = "recorded",
    source: Annotated[str | None, typer.Option(help="Who sends.", show_default="the first file's name")] = None,
    loop: Annotated[bool, typer.Option("--loop", help="Start again after the last file.")] = False,
    end: Annotated[bool, typer.Option("--end", help="Then end the stream, so that consumers' loops finish.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the daemon to appear.")] = 30.0,
) -> None:
    """Send video files to a stream, as RGB at the stream's own size and layout."""
    pace, videos = parse_rate(rate), [Video(file) for file in files]
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    sent = 0
    with rb.Producer(name, stream, source=plain(files[0].name)[:256] if source is None else source) as producer:
        with errors.status("waiting for the daemon"):
            picture = Picture(producer.connect(timeout))
        with Progress(*columns, console=errors) as progress:
            bar = progress.add_task("")
            for video in itertools.cycle(videos) if loop else videos:
                progress.reset(bar, total=video.frames, description=plain(video.path.name))
                for frame in paced(video.read(picture), pace):
                    producer.push(frame)
                    progress.advance(bar)
                    sent += 1
            if end:
                producer.end()
            producer.flush()
    console.print(f"published {sent} frames to {stream}")
