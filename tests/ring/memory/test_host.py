import mmap
import os

import numpy as np
import pytest

from ringbatch.ring.memory.host import HostBlock


def test_a_write_across_the_seam_reads_back_from_both_halves():
    block, byte = HostBlock(5000, populate=True), np.dtype("uint8")
    block.mirror.array(block.size - 2, (4,), byte)[:] = 1, 2, 3, 4
    assert block.read_only().array(0, (2,), byte).tolist() == [3, 4]
    assert block.read_only().array(block.size - 2, (4,), byte).tolist() == [1, 2, 3, 4]


def test_a_descriptor_gives_no_way_to_write_or_resize():
    block = HostBlock(5000, populate=True)
    for attempt in (
        lambda: mmap.mmap(block.fd, 1),
        lambda: os.write(block.fd, b"x"),
        lambda: os.ftruncate(block.fd, 0),
    ):
        with pytest.raises(PermissionError):
            attempt()
