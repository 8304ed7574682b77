"""Builds programs on ringbatch.h, and drives them."""

import shutil
import subprocess
from typing import NamedTuple

import numpy as np

import ringbatch as rb
from tests.support.helpers import PATIENCE
from tests.support.isolation import need

OK, TIMEOUT, BAD_FRAME, REFUSED, DROPPED, MISUSE, SYSTEM = range(7)
NOW = -(1 << 63)
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


class Toolchain(NamedTuple):
    compiler: list[str]
    emulator: tuple[str, ...] = ()


TOOLCHAINS = {
    "sanitizers": Toolchain(["cc", "-std=c11", *SANITIZERS]),
    "c": Toolchain(["cc", "-std=c11", "-O2"]),
    "c++": Toolchain(["c++", "-x", "c++", "-std=c++17", "-O2"]),
    "arm64": Toolchain(["aarch64-linux-gnu-gcc", "-std=c11", "-O2", "-static"], ("qemu-aarch64",)),
}


def compiled(source, toolchain, folder):
    """The command that runs the program."""
    compiler, emulator = TOOLCHAINS[toolchain]
    for tool in compiler[0], *emulator:
        need(shutil.which(tool), tool)
    program = folder / source.stem
    subprocess.run([*compiler, *STRICT, f"-I{rb.get_include()}", source, "-o", program], check=True)
    return [*emulator, program]


def pattern(number, size):
    """The bytes of a frame of scripted.c."""
    return ((number + np.arange(size)) % 251).astype(np.uint8)


def numbers_of(tensor):
    """The first byte of each frame, having checked the rest."""
    rows = tensor.numpy().reshape(len(tensor), -1).view(np.uint8)
    assert all(np.array_equal(row, pattern(int(row[0]), len(row))) for row in rows)
    return rows[:, 0].tolist()


class Scripted:
    """A running scripted.c."""

    def __init__(self, process):
        self.process = process

    def begin(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        result, _, text = line.rstrip("\n").partition(" ")
        return int(result), text

    def __call__(self, *words, gives=OK):
        self.begin(*words)
        result, text = self.answer()
        assert result == gives, text
        return text

    def push(self, first, *arrays, frames=1, stamp=NOW, timeout=PATIENCE, gives=OK):
        return self("push", first, frames, stamp, timeout, *arrays, gives=gives)

    def close(self, timeout=PATIENCE):
        """What rb_close returned. The sanitizers must have had nothing to say, about leaks either."""
        self.begin("close", timeout)
        result = self.process.wait(2 * PATIENCE)
        assert not self.process.stderr.read()
        return result
