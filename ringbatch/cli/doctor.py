"""`ringbatch doctor`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from ringbatch.cli.diagnosis.machine import check_machine
from ringbatch.cli.terminal import console, plain

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}


def doctor(config: Annotated[Path | None, typer.Argument(help="A config file to check as well.")] = None) -> None:
    """Check this machine's limits, permissions, GPU and memory sharing, and say how to mend each."""
    from ringbatch.cli.diagnosis.sharing import (
        check_sharing,  # Loads torch, which the other commands shouldn't wait for.
    )

    failed = False
    for verdict, subject, detail, remedy in itertools.chain(check_machine(config), check_sharing()):
        console.print(f"{verdict:5}", end="", style=_STYLES[verdict])
        console.print(f"{subject}: {plain(detail)}")
        if verdict != "ok":
            console.print(f"     to mend: {plain(remedy)}")
        failed |= verdict == "fail"
    raise typer.Exit(int(failed))
