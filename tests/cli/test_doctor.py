import os
import resource

import pytest
import torch

from ringbatch.cli.diagnosis import sharing
from tests.support.helpers import run


def test_a_sound_machine_passes_a_real_round_trip():
    result = run("doctor")
    assert (
        result.returncode == 0 and "ok   sharing on cpu: a second process read 70 of 70 frames right" in result.stdout
    )


@pytest.mark.slow
def test_each_fault_is_named_with_its_remedy(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    (config := tmp_path / "huge.toml").write_text('streams.s = "float64[100000,100000]"')
    result = run("doctor", config, preexec_fn=limit, env=os.environ | {"RINGBATCH_DIR": str(config / "sockets")})
    lines = result.stdout.splitlines()
    verdicts = {
        line[5:].partition(":")[0]: (line[:4], after) for line, after in zip(lines, [*lines[1:], ""], strict=True)
    }
    assert result.returncode == 1
    for subject, verdict, remedy in [
        ("socket folder", "fail", "RINGBATCH_DIR"),
        ("open files", "warn", "LimitNOFILE"),
        ("file size", "warn", "ulimit -f"),
        ("memory", "fail", "Lower capacity"),
        ("sharing on cpu", "fail", "Check the limits"),
    ]:
        assert verdicts[subject][0] == verdict and remedy in verdicts[subject][1]
    assert not result.stderr


@pytest.mark.cuda
def test_each_gpu_passes_its_round_trip():
    findings = {finding.subject: finding.verdict for finding in sharing.check_sharing()}
    assert {findings[f"sharing on cuda:{index}"] for index in range(torch.cuda.device_count())} == {"ok"}
