"""Trains a small network on a live stream of labelled digits, with replay, and prints its loss.

python consumers/train_digits.py
"""

import threading

import numpy as np
import torch
import typer
from sklearn.datasets import load_digits
from torch import nn

import ringbatch as rb


def sensor(ring: rb.Ring, laps: int) -> None:
    """Stands in for a labelled source, which sends chunks of whatever size it has."""
    images, labels = load_digits(return_X_y=True)
    random = np.random.default_rng(0)
    with ring:
        for _ in range(laps):
            for chunk in np.array_split(random.permutation(len(labels)), 40):
                ring.extend({"image": images[chunk].astype("float32") / 16, "label": labels[chunk]})


def main(laps: int = 4) -> None:
    ring = rb.Ring({"image": "float32[64]", "label": "int64[]"}, capacity=512, overflow="block")
    consumer = ring.consumer(batch_size=32)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(consumer.device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    threading.Thread(target=sensor, args=(ring, laps), daemon=True).start()
    for step, fresh in enumerate(consumer):
        batches = fresh, consumer.sample(32)
        losses = torch.stack([nn.functional.cross_entropy(model(batch["image"]), batch["label"]) for batch in batches])
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step} loss {losses[0].item():.3f}")


if __name__ == "__main__":
    typer.run(main)
