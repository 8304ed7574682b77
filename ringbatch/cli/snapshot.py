"""`ringbatch snapshot`."""

from pathlib import Path
from typing import Annotated

import typer

import ringbatch as rb
from ringbatch.cli.options import Daemon, Force
from ringbatch.cli.terminal import console, plain
from ringbatch.errors import import_extra
from ringbatch.frames.spec import Spec
from ringbatch.ingest.queue import find
from ringbatch.transform.conversion import converting


def snapshot(
    name: Daemon,
    stream: str,
    file: Annotated[Path, typer.Argument(help="The PNG file to write.")] = Path("snapshot.png"),
    frames: Annotated[int, typer.Option(min=1, max=256, help="How many of the newest.")] = 16,
    field: Annotated[str | None, typer.Option(help="Which field, if not the first that can be drawn.")] = None,
    force: Force = False,
) -> None:
    """Draw a stream's newest frames as a contact sheet: images as the camera saw them, clouds from above."""
    about = find(rb.status(name)["streams"], stream)
    if not about["stored"]:
        raise rb.ResourceError(f"stream {stream} has had no frame yet.")
    import_extra("PIL.Image", "sensors")
    from ringbatch.cli.contact_sheet import contact_sheet  # Loads torch, which the other commands shouldn't wait for.

    batch = rb.peek(name, stream, frames)
    sheet = contact_sheet(batch, converting(Spec.parse(about["spec"]), about["convert"]), field)
    try:
        with file.open("wb" if force else "xb") as output:
            sheet.save(output, "PNG")
    except OSError as error:
        advice = " Choose another name, or replace it with --force." * isinstance(error, FileExistsError)
        raise rb.ResourceError(f"can't write {file}: {error.strerror}.{advice}") from error
    console.print(f"drew {len(batch)} frames of {stream} in {plain(file)}")
