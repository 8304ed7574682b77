"""`convert.decoder = "nvdec"`. The rehearsal has no NVDEC, so there it checks the way back to the CPU."""

import pytest
import torch

from tests.rehearsal.knobs import REHEARSING
from tests.support.helpers import PATIENCE, wait_until
from tests.support.rig import Rig
from tests.support.video import clip

pytestmark = pytest.mark.cuda

# NVDEC has a least size.
SIZE = 192, 320


@pytest.mark.parametrize("transport", ["embedded", "lane"])
def test_nvdec_gives_the_frames_that_the_cpu_gives(cleanup, transport, caplog):
    frames = {}
    for decoder in "cpu", "nvdec":
        convert = {"resize": "letterbox", "decoder": decoder, "originals": True, "max_bytes": 3 * SIZE[0] * SIZE[1]}
        rig = Rig(cleanup, transport, "cuda", "float32[3,64,64]", convert=convert)
        consumer = rig.consumer(40)
        push = rig.ring.push_encoded if rig.embedded else rig.producer().push_encoded
        for encoding in "h264", "h265":
            for _, data in clip(encoding, 20, 2, SIZE):
                push(data, encoding, timeout=PATIENCE)
        rig.end()
        batch = consumer.get(PATIENCE)
        frames[decoder] = batch.tensor.cpu(), batch.original(39).cpu()
    assert len(frames["nvdec"][0]) == 40
    torch.testing.assert_close(frames["nvdec"], frames["cpu"], rtol=0, atol=1)
    if REHEARSING:
        wait_until(lambda: "NVDEC can't be opened on cuda:0, so the CPU decodes hevc" in caplog.text)
    else:
        with pytest.raises(AssertionError):  # A decoder process sends its log twice a second.
            wait_until(lambda: "so the CPU decodes" in caplog.text, 1.5)
