"""Publishes point cloud files at a lidar's rate, to a stream such as float32[<=250000,3].

python producers/lidar.py robot lidar scans/
"""

import time
from pathlib import Path

import typer

import ringbatch as rb


def main(name: str, stream: str, scans: Path, rate: float = 10) -> None:
    with rb.Producer(name, stream, source="lidar") as producer:
        start = time.monotonic()
        for index, (cloud, stamp) in enumerate(rb.read(scans, producer.connect())):
            time.sleep(max(0, start + index / rate - time.monotonic()))
            producer.push(cloud, stamp=stamp)
        producer.end()


if __name__ == "__main__":
    typer.run(main)
