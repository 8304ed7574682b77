"""`convert.decoder = "nvdec"`. The rehearsal has no NVDEC, so there these check the way back to the CPU."""

import psutil
import pytest
import torch

import ringbatch as rb
from ringbatch.video.bitstream import AccessUnits
from tests.rehearsal.knobs import REHEARSING
from tests.support.helpers import PATIENCE, wait_until
from tests.support.rig import Rig
from tests.support.video import clip, number_of

# NVDEC has a least size.
SIZE = 192, 320
NVDEC = {"resize": "stretch", "decoder": "nvdec"}


def decoded(cleanup, transport, decoder, packets):
    convert = NVDEC | {"decoder": decoder, "originals": True, "max_bytes": 6 * SIZE[0] * SIZE[1]}
    rig = Rig(cleanup, transport, "cuda", "float32[3,64,64]", convert=convert)
    consumer = rig.consumer(len(packets))
    push = rig.ring.push_encoded if rig.embedded else rig.producer().push_encoded
    for encoding, data in packets:
        try:
            push(data, encoding, timeout=PATIENCE)
        except rb.FrameError as error:
            assert "a frame is lost" in str(error)
    rig.end()
    batch = consumer.get(PATIENCE)
    return batch.tensor.cpu(), batch.original(-1).cpu()


@pytest.mark.cuda
@pytest.mark.parametrize("transport", ["embedded", "lane"])
def test_nvdec_gives_the_frames_that_the_cpu_gives(cleanup, transport, caplog):
    kinds = [(encoding, pixels) for encoding in ("h264", "h265") for pixels in ("yuv420p", "yuv444p", "yuv420p")]
    kinds += [("h265", "yuv420p10le")]
    packets = [(encoding, data) for encoding, pixels in kinds for _, data in clip(encoding, 10, 2, SIZE, "", pixels)]
    frames = decoded(cleanup, transport, "nvdec", packets)
    assert len(frames[0]) == 70
    torch.testing.assert_close(frames, decoded(cleanup, transport, "cpu", packets), rtol=0, atol=1)
    wait_until(lambda: "only for 4:2:0 of 8 or 10 bits, so the CPU decodes this h265" in caplog.text)
    assert ("NVDEC can't be opened on cuda:0, so the CPU decodes h264" in caplog.text) == REHEARSING
    assert "NVDEC doesn't take" not in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize("encoding", ["h264", "h265"])
def test_no_frame_is_built_on_a_missing_picture(cleanup, encoding):
    packets = [(encoding, data) for number, data in clip(encoding, 30, 0, SIZE) if number != 14]
    frames, _ = decoded(cleanup, "embedded", "nvdec", packets)
    assert list(map(number_of, frames)) == [*range(14), *range(20, 30)]


@pytest.mark.cuda
def test_all_sources_of_a_gpu_share_one_process(cleanup):
    rig = Rig(cleanup, "lane", "cuda", "uint8[3,64,64]", convert=NVDEC)
    for source in "abc":
        rig.producer(source).push_encoded(clip("h264", 1, 0, SIZE)[0][1], "h264")
    assert sorted(rig.consumer(3).get(PATIENCE).sources) == ["a", "b", "c"]
    assert sum("video.process" in " ".join(child.cmdline()) for child in psutil.Process().children()) == 1


@pytest.mark.parametrize(("encoding", "more"), [("h264", ""), ("h265", ""), ("h265", ":temporal-layers=3")])
@pytest.mark.parametrize(
    ("pixels", "sampling"), [("gray", (0, 8)), ("yuv420p", (1, 8)), ("yuv422p10le", (2, 10)), ("yuv444p", (3, 8))]
)
def test_a_key_frame_tells_its_sampling(encoding, more, pixels, sampling):
    assert AccessUnits(encoding, clip(encoding, 4, 3, (70, 90), more, pixels)[0][1]).sampling == sampling
