"""The C modules. Each is None if ringbatch was installed without a compiler, and NumPy or torch then does its work."""

import importlib
from typing import Any


def _loaded(package: str) -> Any:
    try:
        return importlib.import_module(f"ringbatch.{package}._native")
    except ImportError:
        return None


frames, transform, consumer = _modules = [_loaded(package) for package in ("frames", "transform", "consumer")]
MISSING = not all(_modules)
COST = "large frames are copied more slowly, and converting an image on the host takes several times as long"
REMEDY = "Install a C compiler and Python's headers, such as gcc and python3-dev, and then install ringbatch again."
