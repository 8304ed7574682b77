"""Sensor frames into a preallocated ring, contiguous batch views out to PyTorch models."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ringbatch.errors import (
    ClosedError,
    ConfigError,
    EndOfStream,
    Error,
    FrameError,
    ReadOnlyError,
    ResourceError,
    Timeout,
)
from ringbatch.files.reading import read
from ringbatch.files.ros import from_ros
from ringbatch.frames.at import At
from ringbatch.producer.producer import Producer
from ringbatch.protocol.dialer import status
from ringbatch.version import __version__

if TYPE_CHECKING:
    from ringbatch.cluster.cluster import Cluster
    from ringbatch.consumer.batch.batch import Batch
    from ringbatch.consumer.batch.ragged import Ragged
    from ringbatch.consumer.consumer import Consumer, peek
    from ringbatch.consumer.dataset import Dataset
    from ringbatch.consumer.observing.observer import Observer
    from ringbatch.consumer.sync import Sync
    from ringbatch.daemon.server import Server
    from ringbatch.embedded.ring import Ring
    from ringbatch.files.recording.dataset import Recording
    from ringbatch.files.recording.episode import record
    from ringbatch.files.recording.incident import record_last
    from ringbatch.files.recording.observations import Observations
    from ringbatch.transform.model_recipes import stream_for

# These load torch or the daemon, which a sensor's process has no use for.
_ON_FIRST_USE = {
    "Batch": "consumer.batch.batch",
    "Cluster": "cluster.cluster",
    "Consumer": "consumer.consumer",
    "Dataset": "consumer.dataset",
    "Observations": "files.recording.observations",
    "Observer": "consumer.observing.observer",
    "Ragged": "consumer.batch.ragged",
    "Recording": "files.recording.dataset",
    "Ring": "embedded.ring",
    "Server": "daemon.server",
    "Sync": "consumer.sync",
    "peek": "consumer.consumer",
    "record": "files.recording.episode",
    "record_last": "files.recording.incident",
    "stream_for": "transform.model_recipes",
}

__all__ = [
    "At",
    "Batch",
    "ClosedError",
    "Cluster",
    "ConfigError",
    "Consumer",
    "Dataset",
    "EndOfStream",
    "Error",
    "FrameError",
    "Observations",
    "Observer",
    "Producer",
    "Ragged",
    "ReadOnlyError",
    "Recording",
    "ResourceError",
    "Ring",
    "Server",
    "Sync",
    "Timeout",
    "__version__",
    "from_ros",
    "get_include",
    "peek",
    "read",
    "record",
    "record_last",
    "status",
    "stream_for",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'ringbatch' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"ringbatch.{_ON_FIRST_USE[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)


def get_include() -> str:
    """The folder that has ringbatch.h, for a C compiler's -I."""
    return str(Path(__file__).with_name("include"))
