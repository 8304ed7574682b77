"""Runs a small, untrained PointNet on clouds of any size, with no padding, and prints each cloud's feature.

ringbatch serve --stream 'lidar:float32[<=250000,3]' --capacity 16 &
python consumers/point_net.py robot lidar
"""

import torch
import typer
from torch import nn

import ringbatch as rb

WIDTH = 32


class PointNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.per_point = nn.Sequential(nn.Linear(3, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
        self.per_cloud = nn.Linear(WIDTH, 4)

    def forward(self, clouds: rb.Ragged) -> torch.Tensor:
        features = self.per_point(clouds.values)
        index = clouds.batch_index()[:, None].expand_as(features)
        return self.per_cloud(features.new_zeros(len(clouds), WIDTH).scatter_reduce(0, index, features, "amax"))


def main(name: str, stream: str, batch_size: int = 4) -> None:
    with rb.Consumer(name, stream, batch_size, max_wait=0.5) as consumer, torch.inference_mode():
        model = PointNet().to(consumer.device)
        for batch in consumer:
            for points, feature in zip(batch.tensor.lengths.tolist(), model(batch.tensor).tolist(), strict=True):
                print(points, *(f"{value:.3f}" for value in feature), flush=True)


if __name__ == "__main__":
    typer.run(main)
