"""The order of files that are named by counters or by times."""

import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

# One dot between digits. More of them make a date or a version.
_DECIMAL = r"(?<!\d)(?<!\d\.)\d+\.\d+(?!\.?\d)"


def in_order(paths: Iterable[Path]) -> list[Path]:
    """2 comes before 10, and 100.15 before 100.2."""
    paths = sorted(paths)
    fractions = [number.partition(".")[2] for path in paths for number in re.findall(_DECIMAL, path.name, re.ASCII)]
    # In 1.9, 1.10 and 1.11, the second number is a counter: decimals of varying length don't end in 0.
    longer = [digits for digits in fractions if len(digits) > 1]
    counters = any(digits[-1] == "0" for digits in longer) and not any(digits[0] == "0" for digits in longer)
    number = re.compile(r"(\d+)" if counters else rf"({_DECIMAL}|\d+)", re.ASCII)

    def key(path: Path) -> list[Decimal | str]:
        return [Decimal(part) if at % 2 else part for at, part in enumerate(number.split(path.name.casefold()))]

    return sorted(paths, key=key)
