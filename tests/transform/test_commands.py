"""What the commands say and do for streams that convert."""

import importlib.util

import numpy as np
import pytest

import ringbatch as rb
from ringbatch.cli.diagnosis import machine
from ringbatch.cli.viewing.contact_sheet import contact_sheet
from tests.support.helpers import PATIENCE, run
from tests.transform.test_converter import noise

CONFIG = """
[streams.cam]
spec = "uint8[3,8,8]"
capacity = {capacity}
convert = {{ resize = "stretch", originals = true, max_bytes = 1_000_000 }}
"""


@pytest.mark.slow
def test_serve_states_the_memory_of_originals_and_a_recording_leaves_them_out(serve, tmp_path):
    (config := tmp_path / "robot.toml").write_text(CONFIG.format(capacity=4))
    banner = serve(config).banner
    assert banner[0].startswith("stream cam: uint8[3,8,8], capacity 4 + hold 4, 8.0 MB")
    assert banner[1].startswith("8.0 MB of that is for originals, at 1.0 MB a frame") and "max_bytes" in banner[1]
    with rb.Producer("robot", "cam") as producer:
        producer.push(noise(500, 500, 3))
        producer.flush(PATIENCE)
    assert run("record", "robot", file := tmp_path / "cam.mcap", "--last").returncode == 0
    assert file.stat().st_size < 10_000


def test_doctor_counts_originals(tmp_path):
    (config := tmp_path / "robot.toml").write_text(CONFIG.format(capacity=1_000_000))
    *_, memory = machine.check_machine(config)
    assert memory.verdict == "fail" and "2.0 TB" in memory.detail and "convert.max_bytes" in memory.remedy


def test_doctor_and_serve_say_whether_the_c_modules_are_missing(serve):
    daemon, finding = serve("--stream", "a:int8[]"), machine.check_c_modules()
    daemon.terminate()
    missing = not importlib.util.find_spec("ringbatch.frames._native")
    assert ("Install a C compiler" in daemon.stderr.read()) == missing == (finding.verdict == "warn")


def test_a_snapshot_undoes_the_recipe_of_the_field_that_it_draws():
    image, convert = noise(20, 30, 3), {"left": {"mean": 9}, "right": {"to": "bgr", "mean": 100}}
    ring = rb.Ring("left=float32[3,20,30];right=float32[3,20,30]", 2, device="cpu", convert=convert)
    ring.push({"left": image // 2, "right": image})
    assert np.array_equal(np.asarray(contact_sheet(ring.consumer().get(), ring.spec, "right"))[:20, :30], image)
