"""A ROS 2 node with a ring inside: images in, and for each a coarse map of classes out. See docs/ros.md.

python consumers/ros2_node.py --ros-args -r image:=/front/image_raw
"""

import array
import signal
import threading
from collections.abc import Callable
from typing import Any

import rclpy
import torch
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image

import ringbatch as rb

# From normalised images [n,3,224,224] to the class of each cell, [n,rows,columns].
Model = Callable[[torch.Tensor], torch.Tensor]
IMAGENET = {"resize": "stretch", "scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def resnet(name: str, device: torch.device) -> Model:
    """A classifier's last layer, applied to each cell instead of to their mean."""
    from transformers import ResNetForImageClassification

    network = ResNetForImageClassification.from_pretrained(name).eval().to(device)
    return lambda images: network.classifier[-1](network.resnet(images).last_hidden_state.movedim(1, 3)).argmax(3)


class Labeller(Node):
    """The callback only converts an image into the ring. The model has a thread, so the executor never waits for it."""

    def __init__(self, model: Model | None = None, **options: Any) -> None:
        super().__init__("ringbatch_labeller", **options)
        batch_size = self.declare_parameter("batch_size", 4).value
        # A small ring, so that a slow model skips old frames instead of falling behind.
        self.ring = rb.Ring("float32[3,224,224]", 2 * batch_size, convert=IMAGENET)
        self._batches = self.ring.consumer(batch_size, max_wait=self.declare_parameter("max_wait", 0.02).value)
        self._model = model or resnet(self.declare_parameter("model", "microsoft/resnet-50").value, self.ring.device)
        self._labels = self.create_publisher(Image, "labels", 10)
        self.create_subscription(Image, "image", self._take, qos_profile_sensor_data)
        self.inference = threading.Thread(target=self._infer)
        self.inference.start()

    def destroy_node(self) -> None:
        self._batches.close()
        self.inference.join()
        super().destroy_node()

    def _take(self, message: Image) -> None:
        try:
            frame, stamp = rb.from_ros(message, self.ring.spec)
            self.ring.push(frame, stamp=stamp or 0, meta={"frame_id": message.header.frame_id})
        except rb.FrameError as error:
            self.get_logger().warning(str(error), throttle_duration_sec=5)

    @torch.inference_mode()
    def _infer(self) -> None:
        for batch in self._batches:
            maps = self._model(batch.tensor).cpu().numpy().astype("<u2")
            if batch.missed:
                self.get_logger().warning(f"the model was too slow for {batch.missed} images", throttle_duration_sec=5)
            for classes, stamp, meta in zip(maps, batch.stamps.tolist(), batch.meta, strict=True):
                self._labels.publish(as_image(classes, stamp, meta["frame_id"]))


def as_image(classes: Any, stamp: int, frame_id: str) -> Image:
    height, width = classes.shape
    message = Image(
        height=height, width=width, encoding="mono16", step=2 * width, data=array.array("B", classes.tobytes())
    )
    message.header.stamp.sec, message.header.stamp.nanosec = divmod(stamp, 10**9)
    message.header.frame_id = frame_id
    return message


def main() -> None:
    # A signal is only noted. rclpy's own handlers would raise, or shut ROS down, in the middle of a call.
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node, executor = Labeller(), SingleThreadedExecutor()
    stops: list[int] = []
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, lambda number, _: stops.append(number))
    executor.add_node(node)
    try:
        while not stops:
            executor.spin_once(timeout_sec=0.2)
            if not node.inference.is_alive():
                raise SystemExit("error: the model failed")
    finally:
        node.destroy_node()
        rclpy.shutdown()


if __name__ == "__main__":
    main()
