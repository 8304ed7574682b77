"""msgpack from outside, within limits. Left alone, it allocates whatever a message claims to hold."""

from itertools import chain
from typing import Any

import msgpack

MAX_NESTING = 32
# More than the largest `meta` can hold.
MAX_CONTAINERS = 70_000
# No lie in this many bytes costs a megabyte.
_HARMLESS_BYTES = 512


def unpack(packed: Any, **limits: Any) -> Any:
    """Raises ValueError for anything but one whole value. `limits` are options of msgpack's."""
    try:
        if len(packed) <= _HARMLESS_BYTES:
            return msgpack.unpackb(packed, strict_map_key=False, **limits)
        walker = msgpack.Unpacker(max_buffer_size=len(packed))
        walker.feed(packed)
        walker.skip()
        allowance = iter(range(MAX_CONTAINERS))

        def counted(container: Any) -> Any:
            if next(allowance, None) is None:
                raise ValueError(f"it has over {MAX_CONTAINERS} lists and maps")
            return container

        return msgpack.unpackb(packed, strict_map_key=False, list_hook=counted, object_hook=counted, **limits)
    except (TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ValueError(str(error) or type(error).__name__) from error


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = chain.from_iterable(item.values() if type(item) is dict else item for item in level)
        if not (level := [item for item in inner if type(item) in (dict, list)]):
            return False
    return True
