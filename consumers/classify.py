"""Prints a pretrained classifier's label for each frame of a stream of uint8[3,H,W], until the stream ends.

python consumers/classify.py robot cam
"""

import torch
import typer
from transformers import AutoModelForImageClassification

import ringbatch as rb

IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_STD = 0.229, 0.224, 0.225


def main(name: str, stream: str, model: str = "microsoft/resnet-50", batch_size: int = 32, max_wait: float = 2) -> None:
    """MODEL is a name on huggingface.co, or a folder."""
    network = AutoModelForImageClassification.from_pretrained(model).eval()
    with rb.Consumer(name, stream, batch_size, max_wait=max_wait) as consumer, torch.inference_mode():
        network.to(consumer.device)
        mean, std = 255 * torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=consumer.device).view(2, 3, 1, 1)
        for batch in consumer:
            scores, classes = network((batch.tensor - mean) / std).logits.softmax(1).max(1)
            print(f"# {list(batch.tensor.shape)}, view: {batch.is_view}, missed: {batch.missed}")
            for seq, score, index in zip(batch.seqs, scores.tolist(), classes.tolist(), strict=True):
                print(f"{seq}\t{score:.2f}\t{network.config.id2label[index]}", flush=True)


if __name__ == "__main__":
    typer.run(main)
