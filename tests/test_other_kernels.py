"""Local producers on the kernels of robots: a Raspberry Pi 5's and a Grace's pages, and JetPack 5's Linux 5.10."""

import os
import shutil
import subprocess
import sys

import pytest

import ringbatch as rb
from tests.support.helpers import ROOT
from tests.support.isolation import need

USE = """
import subprocess, sys
import numpy as np
import ringbatch as rb

frames = np.random.default_rng(0).integers(0, 256, (30, 200_001), np.uint8)
streams = {"cam": {"spec": "uint8[200001]", "capacity": 10, "hold": 3, "device": "cpu"}}
with rb.Server({"streams": streams}), rb.Producer("robot", "cam") as producer:
    consumer = rb.Consumer("robot", "cam")
    for pushed, lent, from_c in frames.reshape(10, 3, -1):
        producer.push(pushed)
        with producer.loan() as slot:
            slot[:] = lent
        producer.flush()
        subprocess.run([sys.argv[1], "robot", "cam", "200001"], input=from_c.tobytes(), check=True)
        for sent in pushed, lent, from_c:
            assert np.array_equal(consumer.get(30).tensor[0], sent)
        consumer.close()
        consumer = rb.Consumer("robot", "cam", start="now")
"""


@pytest.mark.parametrize(("page", "old"), [(16384, 0), (65536, 1)])
def test_frames_arrive_whole_from_python_loans_and_c(tmp_path, page, old):
    need(shutil.which("cc"), "a C compiler")
    kernel, client = tmp_path / "kernel.so", tmp_path / "raw_pipe"
    rules = "-shared", "-fPIC", f"-DPAGE={page}", f"-DOLD={old}"
    subprocess.run(["cc", *rules, ROOT / "tests/other_kernel.c", "-o", kernel], check=True)
    subprocess.run(["cc", f"-I{rb.get_include()}", ROOT / "producers/raw_pipe.c", "-o", client], check=True)
    subprocess.run([sys.executable, "-c", USE, client], env=os.environ | {"LD_PRELOAD": str(kernel)}, check=True)
