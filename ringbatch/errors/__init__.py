"""Every error that ringbatch raises, and how outside text enters their messages."""

import contextlib
import errno
import importlib
import reprlib
import shlex
import sys
from collections.abc import Iterator
from types import ModuleType

from ringbatch.errors.url_secrets import HIDDEN, is_url, without_secrets

_LONGEST_URL = 2048


class Error(Exception):
    """The base of every ringbatch error."""


class ConfigError(Error, ValueError):
    """A spec, setting, option or file that can't be used."""


class FrameError(Error, ValueError):
    """A frame or message that doesn't fit its stream. Nothing of it was written."""


class Timeout(Error, TimeoutError):
    """A wait ran out."""


class EndOfStream(Error, EOFError):
    """The stream has ended, and this consumer has had all of it."""


class ClosedError(Error, ValueError):
    """The ring, producer or consumer is closed, or belongs to the parent of this forked process."""


class ReadOnlyError(Error, RuntimeError):
    """An attempt to write to a batch that is a view of the ring."""


class ResourceError(Error, RuntimeError):
    """The machine lacks something: a device, memory, an address, a package or the daemon."""


class OutOfMemory(ResourceError, MemoryError):
    """A ring that doesn't fit."""


class _Brief(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        if is_url(x) and not x.startswith("ipc://"):
            x = without_secrets(x) if len(x) <= _LONGEST_URL else HIDDEN
        return super().repr_str(x, level)


_brief = _Brief()
_brief.maxstring = _brief.maxother = 80
_brief.maxlist = _brief.maxtuple = 10
_brief.maxlevel = 2


def quoted(value: object) -> str:
    """Outside text or data, cut short, with its control characters escaped and any URL's password hidden."""
    text = _brief.repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) else text


@contextlib.contextmanager
def needing_descriptors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pyzmq's errors have an errno too.
        if getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE):
            raise
        raise ResourceError("this process has too many open files. Close some, or raise `ulimit -n`.") from error


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # With ringbatch installed, from a wheel or a checkout, pip fetches only what the extra adds.
        way_out = f'{shlex.quote(sys.executable)} -m pip install "ringbatch[{extra}]"'
        raise ResourceError(f'this needs the "{extra}" extra ({error}). Run: {way_out}') from error
