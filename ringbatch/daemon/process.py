"""Settings for a process that does nothing but serve. A `Server` inside a user's program leaves them alone."""

import ctypes
import gc
import resource
import sys

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def dedicate() -> None:
    # libzmq allocates each message. Left alone, glibc returns large ones to the kernel, and the next faults in anew.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    # A full collection over all that has been imported would pause every stream.
    gc.freeze()
    # Frames convert on the daemon's own workers, and the other cores have producers and models to run.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    # Peers and fields take a few descriptors each, and the usual soft limit is 1024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
