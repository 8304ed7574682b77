"""How far a sender may run ahead of its ring. Bounds are in bytes, so that memory stays flat for any frame size."""

from typing import NamedTuple

from ringbatch.frames.spec import Spec
from ringbatch.ring.settings import RingSettings

# A lane of twice this size no longer stayed in the cache, and was a third slower.
_LANE_BYTES = 12 << 20
_QUEUE_BYTES = 24 << 20
MAX_QUEUED_FRAMES = 4096
_MAX_QUEUED_MESSAGES = 256


class Progress(NamedTuple):
    """An acknowledgement. These are positions, not steps, so the next makes up for one that is lost."""

    received: int  # The daemon has, or has given up on, every seq below this.
    published: int  # The ring has had those below this.
    ended: int  # The seq at which the producer last ended, or -1.


def frames_in_flight(settings: RingSettings) -> int:
    """For a `Producer`. No more than the capacity, so that it soon feels a full "block" ring."""
    return max(2, min(max(4, _LANE_BYTES // settings.spec.sent_bytes), settings.capacity, MAX_QUEUED_FRAMES))


def messages_in_flight(spec: Spec) -> int:
    """For a plain sender. libzmq counts messages, so this takes each for one frame."""
    return max(2, min(_QUEUE_BYTES // spec.sent_bytes, _MAX_QUEUED_MESSAGES))
