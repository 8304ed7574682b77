"""`ringbatch view`."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import ringbatch as rb
from ringbatch.cli.options import Force, is_file
from ringbatch.cli.terminal import Complaints, console, interrupt_on_signals, plain
from ringbatch.cli.viewing import viewer as viewers
from ringbatch.daemon.config import DEFAULT_NAME
from ringbatch.ingest.queue import find


def view(
    name: Annotated[str, typer.Argument(help="The daemon's name, or a recording.")] = DEFAULT_NAME,
    streams: Annotated[list[str] | None, typer.Argument(help="By default all, and those that come later.")] = None,
    web: Annotated[bool, typer.Option("--web", help="Serve a page on loopback, in the place of a window.")] = False,
    save: Annotated[Path | None, typer.Option(help="Write an .rrd file. Without --web, nothing is shown.")] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after this long, or this much of a file.")] = None,
    force: Force = False,
) -> None:
    """Watch what the model sees in Rerun: pictures, depth, clouds and plots, with rates, delays and losses."""
    # These load torch, which the other commands shouldn't wait for.
    from ringbatch.cli.viewing import recorded
    from ringbatch.cli.viewing.drawing import Drawing
    from ringbatch.cli.viewing.live import Live
    from ringbatch.files.recording.reader import RecordingFile, about_recording

    if any(word.lower().endswith(".mcap") for word in streams or ()):
        raise rb.ConfigError("view takes one recording at a time, followed by the names of streams.")
    if is_file(name) and Path(name).is_file() and about_recording(Path(name)) is None:
        raise rb.ConfigError(f"{name} is no recording of ringbatch's. Try: ringbatch demo FILE --view")
    file = RecordingFile(Path(name)) if is_file(name) else None
    known = file.streams if file else rb.status(name)["streams"]
    for stream in streams or ():
        find(known, stream)
    if save and save.suffix.lower() != ".rrd":
        raise rb.ConfigError(f"--save writes Rerun's own format, so its file must end in .rrd, not {save.name}.")
    if save and save.exists() and not force:
        raise rb.ResourceError(f"{save} exists. Choose another name, or replace it with --force.")
    limit, complaints = math.inf if seconds is None else seconds, Complaints()
    interrupt_on_signals()
    with viewers.opened(name, web, save, not file) as viewer:
        _say_where(viewer)
        drawing, stop = Drawing(viewer.recording), time.monotonic() + limit
        with contextlib.suppress(KeyboardInterrupt):
            if file:
                recorded.show(file, streams or list(known), limit, viewer, drawing, complaints)
                viewer.wait()
            else:
                Live(name, streams or (), viewer, drawing).run(lambda: time.monotonic() < stop)
    if save:
        console.print(f"saved {drawing.frames} frames in {plain(save)}")
    if complaints.any:
        raise typer.Exit(1)


@contextlib.contextmanager
def viewing(daemon: str, sockets: str) -> Iterator[None]:
    """For the demo, whose daemon has a folder of its own. In a terminal, the viewer then stays until it is closed."""
    from ringbatch.cli.viewing.drawing import Drawing
    from ringbatch.cli.viewing.live import Live

    os.environ["RINGBATCH_DIR"], done = sockets, threading.Event()
    with viewers.opened(daemon, not viewers.has_screen(), None) as viewer:
        _say_where(viewer)
        live = Live(daemon, (), viewer, Drawing(viewer.recording))
        (thread := threading.Thread(target=live.run, args=(lambda: not done.is_set(),))).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        if sys.stdout.isatty() and viewer.is_open:
            console.print("close the viewer, or press Ctrl-C, to go on")
            with contextlib.suppress(KeyboardInterrupt):
                viewer.wait()


def _say_where(viewer: viewers.Viewer) -> None:
    if viewer.url:
        console.print(f"open {viewer.url}")
