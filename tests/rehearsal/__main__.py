"""Runs a command on two simulated GPUs: `python -m tests.rehearsal [COMMAND ...]`. By default, the CUDA tests."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rehearsal.knobs import VARIABLE

HERE = Path(__file__).absolute().parent
TESTS = [sys.executable, "-m", "pytest", "-m", "cuda", "-n", "2"]


def cuda_headers():
    try:
        files = importlib.metadata.files("nvidia-cuda-runtime")
    except importlib.metadata.PackageNotFoundError:
        sys.exit(
            "The rehearsal needs a build of torch for CUDA 13, such as PyPI's torch 2.11 or later. See docs/gpu.md."
        )
    return next(file.locate().parent for file in files if file.name == "cuda.h")


def main(command):
    with tempfile.TemporaryDirectory(prefix="rehearsal-") as folder:
        library = Path(folder, "libcuda.so.1")
        flags = "-O2 -Wall -Werror -shared -fPIC -Wl,-soname,libcuda.so.1"
        headers = "-I", HERE, "-isystem", cuda_headers()
        subprocess.run(["cc", *flags.split(), *headers, *HERE.glob("*.c"), "-o", library], check=True)
        paths = [HERE / "startup", HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {
            VARIABLE: "1",
            "LD_PRELOAD": str(library),
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        }
        return subprocess.run(command, env=os.environ | environment).returncode


sys.exit(main(sys.argv[1:] or TESTS))
