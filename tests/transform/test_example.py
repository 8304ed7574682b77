"""The detector and classifier in consumers/, with its config and real models, on one photo."""

import json
import sys

import pytest

from tests.support.helpers import ROOT, run, sensor_file


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_an_orange_is_found_in_the_frame_and_classified_from_its_original(serve, launch):
    photo, example = sensor_file("images/orange.jpg"), ROOT / "consumers/detect_and_classify"
    pytest.importorskip("transformers")
    serve(example.with_suffix(".toml"))
    assert run("publish", "robot", "cam", photo, "--end").returncode == 0
    program = launch("env", "OMP_NUM_THREADS=1", sys.executable, example.with_suffix(".py"), "robot", "cam")
    output, errors = program.communicate()
    assert program.returncode == 0, errors
    print(output, errors)
    ((seq, box, kind, label),) = [line.split("\t") for line in output.splitlines()]
    assert (seq, kind, label) == ("0", "orange", "orange")
    assert json.loads(box) == pytest.approx([0, 0, 0, 0], abs=30)
