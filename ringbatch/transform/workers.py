"""The threads on which a daemon's streams convert frames on the host, and download batches."""

import os
from concurrent.futures import ThreadPoolExecutor

# For one stream at a time. More would only take turns on the cores.
PARALLEL_FILLS = max(2, len(os.sched_getaffinity(0)))


def worker_pool() -> ThreadPoolExecutor:
    """Threads start as they are needed. There is room for many streams, so one that is stuck holds up no other."""
    return ThreadPoolExecutor(32 * PARALLEL_FILLS, "ringbatch worker")
