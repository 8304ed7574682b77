"""Coverage-guided fuzzing, with `pip install atheris`:

python -m tests.fuzz.run TARGET SECONDS

The targets are frame_header, packets, spec, config, control, notes, imagezmq, send_array, msgpack_numpy, image and raw.
"""

import logging
import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ringbatch"]):
    import ringbatch.daemon.server
    import ringbatch.embedded.ring  # noqa: F401 (and so that torch is not loaded during the first input)
    from tests.fuzz import targets

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    target = getattr(targets, sys.argv[1])
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as os.environ["RINGBATCH_DIR"]:
        for number, seed in enumerate(targets.SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        flags = f"-max_total_time={sys.argv[2]}", "-timeout=10", "-rss_limit_mb=2048", "-max_len=2048"
        atheris.Setup([sys.argv[0], corpus, *flags], lambda data: target(data.ljust(2, b"\0")))
        atheris.Fuzz()
