"""Finds objects in small frames with DETR, and classifies each from the camera's own pixels with ResNet-50.

ringbatch serve consumers/detect_and_classify.toml
python consumers/detect_and_classify.py robot cam
ringbatch publish robot cam video.mp4 --end
"""

import re

import torch
import typer
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForImageClassification, DetrConfig, DetrForObjectDetection, ResNetConfig

import ringbatch as rb

DETECTOR = "facebook/detr-resnet-50"
CLASSIFIER = "microsoft/resnet-50"
# DETR's weights name the layers of its ResNet as timm does. With transformers' own names, it runs without timm.
LAYER_NAMES = {
    r"model\.conv1\.": "model.embedder.embedder.convolution.",
    r"model\.bn1\.": "model.embedder.embedder.normalization.",
    r"\.layer(\d)\.": lambda found: f".encoder.stages.{int(found[1]) - 1}.layers.",
    r"\.conv(\d)\.": lambda found: f".layer.{int(found[1]) - 1}.convolution.",
    r"\.bn(\d)\.": lambda found: f".layer.{int(found[1]) - 1}.normalization.",
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
}


def load_detector() -> DetrForObjectDetection:
    weights = load_file(hf_hub_download(DETECTOR, "model.safetensors"))
    for old, new in LAYER_NAMES.items():
        weights = {re.sub(old, new, name): value for name, value in weights.items() if "num_batches" not in name}
    labels = DetrConfig.get_config_dict(DETECTOR)[0]["id2label"]
    backbone = ResNetConfig(out_features=["stage4"])
    config = DetrConfig(
        backbone_config=backbone, backbone=None, use_timm_backbone=False, use_pretrained_backbone=False, id2label=labels
    )
    return DetrForObjectDetection.from_pretrained(None, config=config, state_dict=weights)


def detect(detector: DetrForObjectDetection, frames: torch.Tensor, threshold: float) -> tuple[torch.Tensor, list[int]]:
    """Boxes as `Batch.crops` takes them, and the class of each."""
    found = detector(frames)
    scores, classes = found.logits.softmax(2)[..., :-1].max(2)  # The last class is "no object".
    sure = scores > threshold
    centres, sizes = (found.pred_boxes[sure] * frames.new_tensor([frames.shape[3], frames.shape[2]] * 2)).chunk(2, 1)
    return torch.cat([sure.nonzero()[:, :1], centres - sizes / 2, centres + sizes / 2], 1), classes[sure].tolist()


def main(name: str, stream: str, batch_size: int = 4, max_wait: float = 0.5, threshold: float = 0.9) -> None:
    """Prints a line for each object: its frame's seq, its box in the camera's pixels, and each model's label."""
    detector, classifier = load_detector(), AutoModelForImageClassification.from_pretrained(CLASSIFIER)
    recipe = rb.stream_for(CLASSIFIER)["convert"]
    with rb.Consumer(name, stream, batch_size, max_wait=max_wait) as consumer, torch.inference_mode():
        for network in detector, classifier:
            network.eval().to(consumer.device)
        for batch in consumer:
            boxes, kinds = detect(detector, batch.tensor, threshold)
            if not kinds:
                continue
            labels = classifier(batch.crops(boxes, 224, convert=recipe)).logits.argmax(1).tolist()
            for (row, *box), kind, label in zip(
                batch.source_boxes(boxes).round().int().tolist(), kinds, labels, strict=True
            ):
                names = detector.config.id2label[kind], classifier.config.id2label[label]
                print(batch.seqs[row], box, *names, sep="\t", flush=True)


if __name__ == "__main__":
    typer.run(main)
