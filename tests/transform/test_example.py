"""The detector and classifier in consumers/, with its config and real models, on one photo."""

import json
import sys

import pytest

from tests.support.helpers import ROOT, run, sensor_file


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_a_squirrel_is_found_in_the_frame_and_classified_from_its_original(serve, launch):
    photo, example = sensor_file("images/squirrel_cls.jpg"), ROOT / "consumers/detect_and_classify"
    pytest.importorskip("transformers")
    serve(example.with_suffix(".toml"))
    assert run("publish", "robot", "cam", photo, "--end").returncode == 0
    arguments = example.with_suffix(".py"), "robot", "cam", "--threshold", "0.7"
    program = launch("env", "OMP_NUM_THREADS=1", sys.executable, *arguments)
    output, errors = program.communicate()
    assert program.returncode == 0, errors
    # The detector has no class for squirrels, but the classifier has.
    ((seq, box, _, label),) = [line.split("\t") for line in output.splitlines()]
    assert seq == "0" and "squirrel" in label
    assert json.loads(box) == pytest.approx([130, 107, 378, 363], abs=20)
