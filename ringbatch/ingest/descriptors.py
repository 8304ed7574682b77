"""Keeps the daemon's last few file descriptors free, so that it can still answer peers and say what is wrong."""

import resource

OUT_OF_DESCRIPTORS = "the daemon has too many open files to take another peer. Raise its `ulimit -n`."
_KEPT_FREE = 12


def is_one_of_the_last(fd: int) -> bool:
    """A new descriptor gets the lowest free number, so that tells how many are left."""
    return fd >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _KEPT_FREE
