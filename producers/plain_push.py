"""A whole producer with no ringbatch installed: python producers/plain_push.py tcp://127.0.0.1:5556"""

import sys

import msgpack
import numpy as np
import zmq

with zmq.Context() as context, context.socket(zmq.PUSH) as push:
    push.sndhwm = 8  # The default would queue 1000 frames.
    push.connect(sys.argv[1])
    for brightness in range(256):
        frame = np.full((3, 256, 224), brightness, np.uint8)
        push.send_multipart([b"cam", msgpack.packb({"shape": frame.shape, "dtype": "uint8"}), frame.tobytes()])
