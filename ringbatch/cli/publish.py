"""`ringbatch publish`."""

import math
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import ringbatch as rb
from ringbatch.cli.options import SOURCES, End, Fields, Key, Patience, Rate, ServerKey, Target, Topic
from ringbatch.cli.terminal import Complaints, console, errors, plain
from ringbatch.files.pace import Pace
from ringbatch.files.reading import open_source
from ringbatch.files.source import Reading, Source
from ringbatch.files.video.packets import Decoded, wants_packets
from ringbatch.files.video.source import LiveVideo, VideoFile
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import Spec
from ringbatch.video.camera.ffmpeg_log import take_over_ffmpeg_log

_SEVERAL = "Files are sent one after the other. Several cameras or URLs are read at once, each as a source of its own."


def publish(
    name: Target,
    stream: str,
    files: Annotated[list[str], typer.Argument(help=f"{SOURCES} {_SEVERAL}")],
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
    """Send files or cameras to a stream, fitted to its spec. What can't be read is reported and left out."""
    pace, report = Pace(rate), Complaints()
    sources: list[Source] = []
    for file in files:
        try:
            sources.append(open_source(file, topic, fields))
        except rb.FrameError as error:
            report(error)
    if not sources:
        raise typer.Exit(1)
    if any(opened.live for opened in sources):
        take_over_ffmpeg_log()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=errors)

    def send(sender: str, listed: list[Source]) -> int:
        with rb.Producer(name, stream, source=sender, key=key, server_key=server_key) as producer:
            bar, before, sent = progress.add_task("waiting for the daemon", total=None), -1, 0
            spec = producer.connect(timeout)
            while before < 0 or (loop and sent > before):
                before = sent
                for opened in listed:
                    progress.reset(bar, total=opened.frames, description=plain(opened.name))
                    for reading in _readings(opened, spec, report, producer._link.daemon_decodes):
                        if not opened.live:
                            pace.wait(reading.stamp)
                        sent += _push(producer, reading, None if opened.live else math.inf, report)
                        progress.advance(bar)
            if end:
                producer.end()
            producer.flush()
        return sent

    with progress:
        sent = _all_at_once(send, _by_sender(sources, source))
    console.print(f"published {sent} frames to {stream}")
    raise typer.Exit(int(report.any))


def _by_sender(sources: list[Source], name: str | None) -> dict[str, list[Source]]:
    groups = [[opened] for opened in sources if opened.live]
    if len(groups) < 2:
        groups = [sources]
    elif files := [opened for opened in sources if not opened.live]:
        groups.append(files)
    names = [plain(group[0].name)[:256] if name is None else name for group in groups]
    return {
        sender if names.count(sender) == 1 else f"{sender[:250]}-{number}": group
        for number, (sender, group) in enumerate(zip(names, groups, strict=True), 1)
    }


def _all_at_once(send: Callable[[str, list[Source]], int], senders: dict[str, list[Source]]) -> int:
    """The first error ends the command, so the threads must not keep the process alive."""
    if len(senders) == 1:
        return send(*senders.popitem())
    results = queue.SimpleQueue[int | Exception]()

    def run(sender: str) -> None:
        try:
            results.put(send(sender, senders[sender]))
        except Exception as error:
            results.put(error)

    for sender in senders:
        threading.Thread(target=run, args=(sender,), daemon=True).start()
    sent = 0
    for _ in senders:
        if isinstance(result := results.get(), Exception):
            raise result
        sent += result
    return sent


def _readings(opened: Source, spec: Spec, report: Complaints, daemon_decodes: bool) -> Iterator[Reading]:
    if isinstance(opened, LiveVideo | VideoFile):
        return opened.read(spec, report, as_packets=daemon_decodes and wants_packets(spec))
    return opened.read(spec, report)


def _push(producer: rb.Producer, reading: Reading, timeout: float | None, report: Complaints) -> bool:
    """Whether a frame was sent."""
    try:
        if isinstance(reading.frame, Packet):
            producer._push_packet(reading.frame, timeout)
            return reading.frame.shown
        frame, meta = reading.frame if isinstance(reading.frame, Decoded) else (reading.frame, None)
        producer.push(frame, stamp=reading.stamp, meta=meta, timeout=timeout)
    except rb.FrameError as error:
        report(error)
        return False
    return True
