"""A torch whose private parts have changed still gives batches. So does an install without the C module."""

import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

# torch is imported once, and each change is made in a fork, before ringbatch is imported.
PROGRAM = """
import os, sys, types, warnings
import numpy, torch

def check(change):
    exec(change)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import ringbatch as rb
        ring = rb.Ring("float32[2]", 4, device="cpu")
    ring.push(numpy.array([1, 2], "float32"))
    batch = ring.consumer(1).get()
    assert batch.is_view and (batch.tensor[0] * 2).tolist() == [2, 4]
    if any("can't guard views" in str(warning.message) for warning in caught):
        assert type(batch.tensor) is torch.Tensor
        return "plain"
    try:
        batch.tensor[0].zero_()
    except rb.ReadOnlyError:
        return "guarded"

frames = torch._C._dynamo.eval_frame
for change in sys.argv[1:]:
    if not (child := os.fork()):
        print(check(change), flush=True)
        os._exit(0)
    assert not os.waitpid(child, 0)[1], change
"""

CHANGES = {
    "pass": "guarded",
    "del torch._C._dynamo": "plain",
    "del frames._FrameAction": "plain",
    "del frames._FrameExecStrategy": "plain",
    "del frames.set_code_exec_strategy": "plain",
    "frames.set_code_exec_strategy = lambda code: None": "plain",
    "del torch._C.DisableTorchFunctionSubclass": "plain",
    "torch.Tensor._make_subclass = None": "plain",
    "del torch._ops.OpOverload": "plain",
    "sys.modules['torch._functorch.vmap'].__dict__.pop('_add_batch_dim')": "guarded",
    "del sys.modules['torch._functorch.eager_transforms']": "guarded",
    "sys.modules['torch._functorch._aot_autograd.runtime_wrappers'] = types.ModuleType('empty')": "guarded",
    "torch.__version__ = '2.7.0'; sys.modules['torch._dynamo'] = None": "guarded",
    "del torch.autograd.Variable": "guarded",
    "sys.modules['ringbatch.consumer._native'] = None": "guarded",
}


@pytest.mark.slow
def test_batches_come_whichever_hook_has_changed():
    result = subprocess.run([sys.executable, "-c", PROGRAM, *CHANGES], cwd=ROOT, capture_output=True, text=True)
    assert dict(zip(CHANGES, result.stdout.split(), strict=False)) == CHANGES, result.stderr
