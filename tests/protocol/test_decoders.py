"""Whatever a message holds, it gives a chunk or a FrameError."""

import contextlib
import json

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ringbatch as rb
from ringbatch.frames import labels
from ringbatch.frames.spec import Spec
from ringbatch.ingest.formats import FORMATS, Wanted
from ringbatch.protocol import header
from ringbatch.transform.conversion import converting
from ringbatch.transform.image_check import check_for

SPECS = [
    *map(Spec.parse, ["uint8[2]", "uint8[<=2]", "a=uint8[n<=2,1];b=uint8[]"]),
    converting(Spec.parse("uint8[1,1,2]"), {}),
]
SIZES = st.sampled_from([0, 1, 2, 3, -1, 2**31, 2**64 - 1])
ANYTHING = st.recursive(st.none() | st.booleans() | SIZES | st.floats() | st.text(max_size=3), st.lists, max_leaves=4)
FIELD = {
    "shape": st.lists(SIZES, max_size=4) | ANYTHING,
    "dtype": st.sampled_from(["uint8", "O", "(2,)u1", "f16", "i4,("]) | ANYTHING,
}
NAMED = st.fixed_dictionaries({**FIELD, "name": st.sampled_from(["a", "b", "", None])})
LABELS = dict.fromkeys(["source", "seq", "stamp", "stamps", "lengths", "meta", "v", "msg"], ANYTHING)
HEADERS = st.fixed_dictionaries(FIELD, optional={**LABELS, "fields": st.lists(NAMED, max_size=2) | ANYTHING})
PAYLOADS = st.lists(st.binary(max_size=6), min_size=1, max_size=2)


@given(st.sampled_from(SPECS), HEADERS, PAYLOADS)
def test_ringbatchs_own_header(spec, fields, payloads):
    with contextlib.suppress(rb.FrameError):
        chunk = header.decode(check_for("s", spec), header.unpack(msgpack.packb(fields)), payloads)
        assert sum(array.nbytes for array in chunk.arrays) <= sum(map(len, payloads))


@given(st.sampled_from(["imagezmq", "send_array"]), HEADERS, st.binary(max_size=6))
def test_json_headers(kind, fields, payload):
    with contextlib.suppress(rb.FrameError):
        decoded = FORMATS[kind].decode([memoryview(json.dumps(fields).encode()), memoryview(payload)], Wanted(None, []))
        assert decoded.array.tobytes() == payload


def test_what_only_json_can_say_is_refused():
    endless = json.dumps({"dtype": "uint8", "shape": [10**4000] * 3}).encode()
    with pytest.raises(rb.FrameError, match="needs a dtype of numbers and a shape"):
        FORMATS["send_array"].decode([memoryview(endless), memoryview(b"")], Wanted(None, []))
    with pytest.raises(rb.FrameError, match="valid Unicode"):
        labels.source(json.loads(r'"\ud800"'))
