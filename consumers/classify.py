"""Prints a pretrained classifier's label for each frame of a stream, until the stream ends.

ringbatch init --model microsoft/resnet-50 > robot.toml
ringbatch serve robot.toml
python consumers/classify.py robot cam
"""

import torch
import typer
from transformers import AutoModelForImageClassification

import ringbatch as rb


def main(name: str, stream: str, model: str = "microsoft/resnet-50", batch_size: int = 32, max_wait: float = 2) -> None:
    """MODEL is a name on huggingface.co, or a folder."""
    spec, found = rb.stream_for(model)["spec"], rb.status(name)["streams"].get(stream)
    if found and found["spec"] != spec:
        raise SystemExit(f"{model} needs {spec}, not {found['spec']}. Get its config from: ringbatch init --model")
    network = AutoModelForImageClassification.from_pretrained(model).eval()
    with rb.Consumer(name, stream, batch_size, max_wait=max_wait) as consumer, torch.inference_mode():
        network.to(consumer.device)
        for batch in consumer:
            scores, classes = network(batch.tensor).logits.softmax(1).max(1)
            print(f"# {list(batch.tensor.shape)}, view: {batch.is_view}, missed: {batch.missed}")
            for seq, score, index in zip(batch.seqs, scores.tolist(), classes.tolist(), strict=True):
                print(f"{seq}\t{score:.2f}\t{network.config.id2label[index]}", flush=True)


if __name__ == "__main__":
    typer.run(main)
