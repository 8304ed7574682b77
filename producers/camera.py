"""Publishes a V4L2 camera, or a video file, to a stream of uint8[3,H,W].

python producers/camera.py robot cam /dev/video0
"""

import time
from pathlib import Path

import av
import typer

import ringbatch as rb


def main(name: str, stream: str, camera: Path) -> None:
    live = camera.is_char_device()
    with rb.Producer(name, stream, source=camera.name) as producer:
        _, height, width = producer.connect().fields[0].shape
        with av.open(str(camera), format="v4l2" if live else None) as container:
            for frame in container.decode(video=0):
                stamp = time.time_ns()
                pixels = frame.to_ndarray(width=width, height=height, format="rgb24", threads=1)
                producer.push(pixels.transpose(2, 0, 1), stamp=stamp)
        producer.end()


if __name__ == "__main__":
    typer.run(main)
