"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from ringbatch.errors import ConfigError
from ringbatch.protocol import address

SOURCES = "A video, camera or URL, an image, a point cloud, a folder of either, or a ROS bag."

Rate = Annotated[str, typer.Option(help='"recorded", "max" or frames a second.')]
Topic = Annotated[str | None, typer.Option(help="The topic to read, if a bag has several.")]
Fields = Annotated[str | None, typer.Option(help="A cloud's columns: x,y,z,intensity or 'points=x,y,z;labels=label'.")]
Daemon = Annotated[str, typer.Argument(help="The daemon's name.")]
Target = Annotated[str, typer.Argument(help="The daemon's name, or its --listen endpoint.")]
Key = Annotated[Path | None, typer.Option(help="This sender's .key_secret file, for a daemon that has a key.")]
ServerKey = Annotated[Path | None, typer.Option(help="That daemon's .key file.")]
End = Annotated[bool, typer.Option("--end", help="Then end the stream, so that consumers' loops finish.")]
Patience = Annotated[float, typer.Option(min=0, help="Seconds to wait for the daemon to appear.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]


def is_file(name: str) -> bool:
    """A daemon that is running comes before a file or a folder of its name."""
    if "/" in name:
        return True
    try:
        return not address.socket_path(name).exists() and (Path(name).exists() or name.lower().endswith(".mcap"))
    except ConfigError:  # No daemon can have that name.
        return True
