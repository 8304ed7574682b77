"""`ringbatch snapshot`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import ringbatch as rb
from ringbatch.cli.options import Force, is_file
from ringbatch.cli.terminal import console, plain
from ringbatch.errors import import_extra
from ringbatch.frames.spec import Spec
from ringbatch.ingest.queue import find
from ringbatch.transform.conversion import converting


def snapshot(
    name: Annotated[str, typer.Argument(help="The daemon's name, or a recording or a bag.")],
    stream: str,
    file: Annotated[Path, typer.Argument(help="The PNG file to write.")] = Path("snapshot.png"),
    frames: Annotated[int, typer.Option(min=1, max=256, help="How many of the newest.")] = 16,
    field: Annotated[str | None, typer.Option(help="Which field, if not the first that can be drawn.")] = None,
    force: Force = False,
) -> None:
    """Draw a stream's newest frames as a contact sheet: images as the camera saw them, clouds from above."""
    import_extra("PIL.Image", "sensors")
    sheet, drawn = (_of_recording if is_file(name) else _of_daemon)(name, stream, frames, field)
    try:
        with file.open("wb" if force else "xb") as output:
            sheet.save(output, "PNG")
    except OSError as error:
        advice = " Choose another name, or replace it with --force." * isinstance(error, FileExistsError)
        raise rb.ResourceError(f"can't write {file}: {error.strerror}.{advice}") from error
    console.print(f"drew {drawn} frames of {stream} in {plain(file)}")


def _of_daemon(name: str, stream: str, frames: int, field: str | None) -> tuple[Any, int]:
    about = find(rb.status(name)["streams"], stream)
    if not about["stored"]:
        raise rb.ResourceError(f"stream {stream} has had no frame yet.")
    # It loads torch, which the other commands shouldn't wait for.
    from ringbatch.cli.viewing.contact_sheet import contact_sheet

    batch = rb.peek(name, stream, frames)
    return contact_sheet(batch, converting(Spec.parse(about["spec"]), about["convert"]), field), len(batch)


def _of_recording(path: str, stream: str, frames: int, field: str | None) -> tuple[Any, int]:
    """Ages count back from the newest stamp."""
    from ringbatch.cli.viewing.contact_sheet import caption, sheet_of

    data = rb.Recording(path, stream)
    if not (items := [data[at] for at in range(len(data))[-frames:]]):
        raise rb.ResourceError(f"{path} has no frame of {stream}.")
    newest = max(item.stamp for item in items)
    captions = [caption(item.seq, (newest - item.stamp) / 1e9, item.source) for item in items]

    def frames_of(name: str) -> list[Any]:
        return [item.frame[name] if isinstance(item.frame, dict) else item.frame for item in items]

    return sheet_of(frames_of, captions, data.spec, field), len(items)
