"""What a check reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "fail"]
    subject: str
    detail: str
    remedy: str = ""
