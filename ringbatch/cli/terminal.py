"""The consoles that commands print to. Names and messages from outside are never read as markup."""

import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ringbatch.errors import quoted
from ringbatch.errors.url_secrets import HIDDEN, lacks_scheme, without_secrets

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def plain(text: object) -> str:
    """With control characters spelled out, so that it can't drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def without_typed_secrets(message: str) -> str:
    """A URL that was typed in the wrong place comes back in an error, as it was or as a path, whole or cut short."""
    typed = [word.partition("=")[2] if word.startswith("--") else word for word in sys.argv[1:]]
    for word in sorted(typed, key=len, reverse=True):
        shown = HIDDEN if lacks_scheme(word) else without_secrets(word)
        if shown != word and not word.startswith("ipc://"):
            for text in (word, str(Path(word))):
                for form in (text, repr(text)[1:-1], quoted(text)[1:-1]):
                    message = message.replace(form, shown)
    return message


def print_error(error: Exception) -> None:
    errors.print(f"error: {plain(without_typed_secrets(str(error)))}")


def interrupt_on_signals() -> None:
    """SIGTERM then tidies up as Ctrl-C does, and SIGINT works in a job that a shell started in the background."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)


class Complaints:
    """Prints errors that a command goes on after, and remembers that there were some."""

    def __init__(self) -> None:
        self.any, self._last = False, ""

    def __call__(self, error: Exception) -> None:
        if str(error) != self._last:  # Most causes hold for every frame.
            print_error(error)
        self.any, self._last = True, str(error)


def table(rows: Sequence[Mapping[str, Any]], *keys: str) -> Table:
    grid = Table(
        *(Column(key, overflow="fold") for key in keys), box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        grid.add_row(*(Text("" if row[key] is None else plain(row[key])) for key in keys))
    return grid
