"""Names the cause when an access that the guard can't see ends the process. This needs the C module."""

import weakref

from ringbatch.ring.memory.host import HostMirror
from ringbatch.runtime.compiled import consumer as _native

_WRITE = (
    "ringbatch: this process wrote to a batch that is a read-only view of the ring, and has to end. "
    "clone() the batch first, or make the consumer with copy=True."
)


def explain_writes(mirror: HostMirror) -> None:
    if _native:
        _native.watch(mirror.address, 2 * mirror.size, _WRITE)
        # Finalizers run newest first, so this comes before the addresses can be used for something else.
        weakref.finalize(mirror.owner, _native.forget, mirror.address).atexit = False


def explain_instead(addresses: range, line: str) -> None:
    """Changes the line for a mirror that `explain_writes` was given."""
    if _native:
        _native.forget(addresses.start)
        _native.watch(addresses.start, len(addresses), line)
