"""Runs DETR on the newest frame of every camera that is alive, and says whenever what a camera sees has changed.

DOOR_URL=rtsp://... YARD_URL=video.mp4 ringbatch serve consumers/watch_cameras.toml
python consumers/watch_cameras.py site cam
"""

import time
from collections import Counter

import torch
import typer
from detect_and_classify import detect, load_detector

import ringbatch as rb


def main(name: str, stream: str, cameras: int = 16, threshold: float = 0.9, batches: int = 0) -> None:
    """Prints the camera, the age of its frame, and its objects. It stops after `batches`, if that is given."""
    detector, seen = load_detector(), dict[str, Counter[str]]()
    with rb.Consumer(name, stream, cameras, one_per_source=True, max_wait=0.1) as consumer, torch.inference_mode():
        detector.eval().to(consumer.device)
        for count, batch in enumerate(consumer, 1):
            boxes, kinds = detect(detector, batch.tensor, threshold)
            rows = boxes[:, 0].int().tolist()
            for row, camera in enumerate(batch.sources):
                objects = Counter(
                    detector.config.id2label[kind] for at, kind in zip(rows, kinds, strict=True) if at == row
                )
                if objects != seen.get(camera):
                    seen[camera], age = objects, (time.time_ns() - batch.stamps[row]) / 1e9
                    listed = ", ".join(f"{number} {label}" for label, number in objects.most_common())
                    print(camera, f"{age:.2f} s", listed or "nothing", sep="\t", flush=True)
            if count == batches:
                break


if __name__ == "__main__":
    typer.run(main)
