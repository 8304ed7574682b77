"""`device="auto"` uses the GPU only where that works, and `"cuda"` never falls back."""

import sys
import warnings

import pytest

import ringbatch as rb
from tests.rehearsal.knobs import Knobs
from tests.support.helpers import numbered, numbers

SPEC = "int32[3,5,7]"


def try_each_device(pipe, fault):
    if fault == "no cuda-bindings":
        sys.modules["cuda.bindings.driver"] = None
    else:
        setattr(Knobs(), fault, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        embedded = str(rb.Ring(SPEC).device)
        with rb.Server({"streams": {"a": SPEC, "b": SPEC}}), rb.Producer("robot", "a") as producer:
            producer.push(numbered(5, 6))
            assert numbers(rb.Consumer("robot", "a").get().tensor) == [5]
            served = [stream["device"] for stream in rb.status("robot")["streams"].values()]
    with pytest.raises(rb.ResourceError) as refusal:
        rb.Server({"streams": {"a": SPEC}, "device": "cuda"})
    pipe.send((embedded, served, [str(warning.message) for warning in caught], str(refusal.value)))


@pytest.mark.parametrize(
    ("fault", "embedded", "cause"),
    [
        ("no cuda-bindings", "cpu", '"cuda" extra'),
        ("export_refused", "cuda:0", "cuMemCreate failed"),
        ("import_refused", "cuda:0", "cuMemImportFromShareableHandle failed"),
    ],
)
def test_auto_warns_once_and_uses_the_host_where_the_gpu_cannot_be_used(driver, spawn, fault, embedded, cause):
    *devices, (warning,), refusal = spawn(try_each_device, fault).hear()
    assert devices == [embedded, ["cpu", "cpu"]]
    assert cause in warning and "host memory" in warning and cause in refusal


def test_an_integrated_gpu_can_use_the_memory_of_the_page_cache(driver):
    driver.free_megabytes = 16
    with pytest.raises(MemoryError, match="Lower capacity or hold"):
        rb.Ring("uint8[1000000]", 32, device="cuda")
    driver.integrated = 1
    assert rb.Ring("uint8[1000000]", 32, device="cuda").device.type == "cuda"
    with pytest.raises(MemoryError, match="Lower capacity or hold"):
        rb.Ring("uint8[1000000]", 10_000_000, device="cuda")
