"""Which streams can take compressed pictures."""

import functools

from ringbatch.frames.check import FrameCheck
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import converting, recipe_of

NEEDS = "Decoded pictures need a stream of one field, [3,H,W] or [1,H,W], which is uint8 or has a convert setting."


@functools.lru_cache(64)
def decoding_spec(spec: Spec) -> Spec | None:
    """With the recipe by which pictures become its frames, which a stream of plain images needn't have stated."""
    field, *others = spec.fields
    if others or recipe_of(spec):
        return None if others else spec
    if field.ragged or len(field.shape) != 3 or field.shape[0] not in (1, 3) or field.dtype != "uint8":
        return None
    return converting(spec, {"max_bytes": 1 << 30})


def check_takes_packets(check: FrameCheck, source: str, encoding: str, nbytes: int) -> None:
    if not decoding_spec(check.spec):
        raise check.refusal(source, f"a {encoding} packet. {NEEDS}")
    if nbytes > check.sent_bytes[0]:
        way_out = "Raise the stream's convert.max_bytes" if recipe_of(check.spec) else "Give the stream convert = {}"
        raise check.refusal(source, f"a packet of {nbytes} bytes, over the limit of {check.sent_bytes[0]}. {way_out}.")
