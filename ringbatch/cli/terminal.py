"""The consoles that commands print to. Names and messages from outside are never read as markup."""

from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def plain(text: object) -> str:
    """With control characters spelled out, so that it can't drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
