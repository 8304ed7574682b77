"""`ringbatch keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from ringbatch.cli.terminal import console, plain
from ringbatch.errors import ConfigError
from ringbatch.protocol import keys


def keygen(name: Annotated[Path, typer.Argument(help="Whose key it is, such as robot or keys/camera.")]) -> None:
    """Make a CURVE key: NAME.key to hand out, and NAME.key_secret to keep."""
    if name.name in ("", ".."):
        raise ConfigError("give the key a name, such as robot.")
    public, secret = keys.generate(name.with_suffix("") if name.suffix in (".key", ".key_secret") else name)
    console.print(f"{plain(public)}: public. Copy it to the other side.")
    console.print(f"{plain(secret)}: secret. Keep it where it is used.")
