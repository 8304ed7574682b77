"""How far a sender may run ahead of its ring. Bounds are in bytes, so that memory stays flat for any frame size."""

# With half of this, senders woke the daemon more often, and were a tenth slower. Twice as much gained nothing.
_QUEUE_BYTES = 24 << 20
MAX_QUEUED_FRAMES = 4096
_MAX_QUEUED_MESSAGES = 256


def frames_in_flight(frame_bytes: int, capacity: int) -> int:
    """For a `Producer`. No more than the capacity, so that it soon feels a full "block" ring."""
    return max(2, min(max(4, _QUEUE_BYTES // frame_bytes), capacity, MAX_QUEUED_FRAMES))


def messages_in_flight(frame_bytes: int) -> int:
    """For a plain sender. libzmq counts messages, so this takes each for one frame."""
    return max(2, min(_QUEUE_BYTES // frame_bytes, _MAX_QUEUED_MESSAGES))
