"""FFmpeg's log, which alone tells of a lost RTP packet, a bad certificate, or the login that a camera asks for."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from ringbatch.errors import import_extra

_TRACE = 56
_tracing: list[None] = []  # An entry for each thread that wants every line.
_is_ours = False


def take_over_ffmpeg_log() -> None:
    """That log belongs to the whole process, so this is for processes of ringbatch's own. It stays unprinted."""
    global _is_ours
    av, _is_ours = import_extra("av", "video"), True
    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    logging.getLogger("libav").propagate = False
    logging.getLogger("libav").addHandler(logging.NullHandler())


@contextlib.contextmanager
def captured(every_line: bool = False) -> Iterator[list[tuple[int, str, str]]]:
    """What this thread logs meanwhile. The text is the last of each entry."""
    log: Any = import_extra("av", "video").logging
    traces = every_line and _is_ours
    with log.Capture() as lines:
        try:
            if traces:
                _tracing.append(None)
                log.set_level(_TRACE)
            yield lines
        finally:
            if traces:
                _tracing.pop()
                log.set_level(_TRACE if _tracing else log.WARNING)
