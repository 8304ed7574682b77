"""What turns a camera's data into frames: decoders, conversion recipes and their kernels."""
