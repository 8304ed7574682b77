"""A stream's settings and counters, as `status` gives them. Ages are seconds. See docs/monitoring.md."""

import time
from typing import Any

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.frames.matching import Clock
from ringbatch.ingest.feed import Feed
from ringbatch.ingest.seq_tracker import Counts
from ringbatch.ring.reader import Reader
from ringbatch.ring.window import RECORD_BYTES
from ringbatch.transform.conversion import table_of


def describe(served: ServedStream) -> dict[str, Any]:
    settings, store, ledger, now = served.stream.settings, served.stream.store, served.ledger, time.monotonic()
    window, blockers = ledger.window, ledger.blockers()
    consumers = [{**_consumer(served, reader, now), "blocking": reader in blockers} for reader in ledger.readers]
    empty_places = [{**_consumer(served, place, now), "blocking": place in blockers} for place in ledger.places.kept]
    stored = window.head - window.tail
    return {
        "spec": str(settings.spec),
        "convert": table_of(settings.spec, whole=True),
        "from": served.settings.parent,
        "device": "pinned" if store.pinned else store.device,
        "overflow": settings.overflow,
        "capacity": settings.capacity,
        "hold": settings.hold,
        "memory_bytes": sum(block.size for segment in served.stream.segments.values() for block in segment.store.ring),
        "bookkeeping_bytes": settings.capacity * RECORD_BYTES,
        "compressed": served.input.compressed,
        "input_bytes": served.input.bytes // served.input.frames if served.input.frames else None,
        "history": _history(served),
        "frames": window.head,
        "stored": stored,
        "unread": min(stored, max((consumer["behind"] for consumer in consumers + empty_places), default=stored)),
        "held": ledger.leases.held,
        "age": now - window.arrival(window.head - 1) if stored else None,
        "gaps": served.queue.tracker.gaps,
        "duplicates": served.queue.tracker.duplicates,
        "missed": ledger.missed,
        "replies": served.replies,
        "replies_dropped": served.replies_dropped,
        "refused": served.queue.refusals.count,
        "last_refusal": served.queue.refusals.last,
        "sources": [
            _source(source, counts, window.clock(source), now)
            for source, counts in served.queue.tracker.sources.items()
        ],
        "producers": [feed.describe() for feed in served.queue.producers.values() if isinstance(feed, Feed)],
        "consumers": consumers,
        "empty_places": empty_places,
    }


def _history(served: ServedStream) -> dict[str, Any] | None:
    if not (history := served.input.history):
        return None
    now = time.monotonic_ns()
    held = (now - history.whole_since(now)) / 1e9
    return {"seconds": served.settings.history, "held": held, "bytes": history.size, "max_bytes": history.cap}


def _source(source: str, counts: Counts, newest: Clock | None, now: float) -> dict[str, Any]:
    age = delay = None
    if newest and not counts.is_retired:
        age = now - newest.arrival / 1e9
        delay = (time.time_ns() - newest.stamp) / 1e9 - (time.monotonic() - newest.arrival / 1e9)
    counted = {"frames": counts.frames, "gaps": counts.gaps, "duplicates": counts.duplicates}
    return {"source": source, **counted, "age": age, "delay": delay}


def _consumer(served: ServedStream, reader: Reader, now: float) -> dict[str, Any]:
    window, rule = served.ledger.window, reader.rule
    oldest = max(rule.position, window.tail)
    return {
        "id": reader.who.id,
        "pid": reader.who.pid,
        "program": reader.who.program,
        "batch_size": rule.options.batch_size,
        "group": rule.options.group,
        "received": reader.received,
        "missed": reader.missed,
        "behind": window.head - rule.position,
        "lag": now - window.arrival(oldest) if oldest < window.head else 0.0,
        "idle": served.ledger.idle(reader, now),
        "timeouts": reader.timeouts,
    }
