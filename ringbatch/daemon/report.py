"""A stream's settings and counters, as `status` gives them. Ages are seconds. See docs/monitoring.md."""

import time
from typing import Any

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.ingest.seq_tracker import Counts
from ringbatch.ring.reader import Reader
from ringbatch.ring.window import Record


def describe(hosted: ServedStream) -> dict[str, Any]:
    settings, store, ledger, now = hosted.stream.settings, hosted.stream.store, hosted.ledger, time.monotonic()
    window, blockers = ledger.window, ledger.blockers()
    consumers = [
        {**who, **_consumer(hosted, reader, now), "blocking": reader in blockers}
        for reader, who in hosted.consumers.items()
        if not reader.rule.options.visits
    ]
    stored = window.head - window.tail
    return {
        "spec": str(settings.spec),
        "convert": hosted.welcome()["convert"],
        "device": "pinned" if store.pinned else store.device,
        "overflow": settings.overflow,
        "capacity": settings.capacity,
        "hold": settings.hold,
        "memory_bytes": sum(block.size for block in store.ring),
        "frames": window.head,
        "stored": stored,
        "unread": min(stored, max((consumer["behind"] for consumer in consumers), default=stored)),
        "held": ledger.leases.held,
        "age": now - window.arrival(window.head - 1) if stored else None,
        "gaps": hosted.tally.gaps,
        "duplicates": hosted.tally.duplicates,
        "missed": ledger.missed,
        "refused": hosted.refusals.count,
        "last_refusal": hosted.refusals.last,
        "sources": [
            _source(source, counts, window.newest.get(source), now) for source, counts in hosted.tally.sources.items()
        ],
        "producers": [feed.describe() for feed in hosted.producers.values()],
        "consumers": consumers,
    }


def _source(source: str, counts: Counts, newest: Record | None, now: float) -> dict[str, Any]:
    age = delay = None
    if newest:
        age = now - newest.arrival / 1e9
        stamp = (
            newest.stamps
            if isinstance(newest.stamps, int)
            else int.from_bytes(newest.stamps[-8:], "little", signed=True)
        )
        delay = (time.time_ns() - stamp) / 1e9 - (time.monotonic() - newest.arrival / 1e9)
    return {"source": source, **vars(counts), "age": age, "delay": delay}


def _consumer(hosted: ServedStream, reader: Reader, now: float) -> dict[str, Any]:
    window, rule = hosted.ledger.window, reader.rule
    oldest = max(rule.position, window.tail)
    return {
        "batch_size": rule.options.batch_size,
        "group": rule.options.group,
        "received": reader.received,
        "missed": reader.missed,
        "behind": window.head - rule.position,
        "lag": now - window.arrival(oldest) if oldest < window.head else 0.0,
        "idle": hosted.ledger.idle(reader, now),
        "timeouts": reader.timeouts,
    }
