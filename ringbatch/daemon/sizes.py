"""Numbers of bytes, as people write them."""

import re

from ringbatch.errors import ConfigError, quoted

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]*)?)\s*(?:([kmgt])(i?))?b?")


def size_in_bytes(key: str, text: str) -> int:
    if not (found := _SIZE.fullmatch(text.strip().lower())):
        raise ConfigError(f"{key} takes a size such as 500MB, 1.5GB or 2GiB, not {quoted(text)}.")
    unit: int = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return round(float(found[1]) * unit)
