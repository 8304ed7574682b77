import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

import ringbatch as rb
from tests.rehearsal.knobs import REHEARSING
from tests.support.helpers import slow

FRAMES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0)) - 0.5


def view_on(device):
    ring = rb.Ring("float32[3,8,8]", 64, device=device)
    ring.extend(FRAMES)
    return ring.consumer(4).get().tensor


@pytest.fixture
def x(device):
    return view_on(device)


WRITES = """
x.add_(1); x += 1; x //= 2; x **= 2; x[0] = 1; x[x > 0] = 0; x.zero_(); x.copy_(x * 2); x.uniform_(); x.resize_(9999)
x[1:].mul_(2); x.view(-1)[3] = 1; x.permute(0, 2, 3, 1).clamp_(0); x.detach().neg_(); x.data.fill_(1); x.mT.abs_()
x.unbind()[0].zero_(); x.split(2)[1].zero_(); next(iter(x)).zero_(); x.contiguous().zero_(); x.float().zero_()
x.to(x.device).zero_(); x.view(torch.int32).zero_(); torch.as_tensor(x).zero_(); torch.flatten(input=x).zero_()
torch.add(x, 1, out=x); torch.add(x.clone(), 1, out=x); torch.relu_(x); torch._foreach_add_([x * 1, x], 1)
torch.sort(x, out=(x, torch.empty(0).long())); functional.relu(x, True); torch.nn.SiLU(inplace=True)(x)
torch.nn.init.normal_(x); torch.nn.init.zeros_(x); torch.nn.Parameter(x).data.zero_(); x.real = 0
torch.ops.aten.add_(x, 1); torch.ops.aten.add_.Scalar(x, 1); torch.ops.aten.neg.out(x, out=x)
torch.broadcast_tensors(x * 1, x)[1].zero_(); torch.einsum("abcd->badc", x).zero_()
"""


@pytest.mark.parametrize("write", [write.strip() for line in WRITES.strip().splitlines() for write in line.split(";")])
def test_torch_writes_raise_and_name_the_way_out(x, write):
    with pytest.raises(rb.ReadOnlyError, match="copy=True"):
        exec(write, {"x": x, "torch": torch, "functional": functional})
    assert torch.equal(x.cpu(), FRAMES)


@pytest.mark.parametrize("export", [lambda x: x.numpy(), np.asarray, np.from_dlpack, lambda x: x[1].detach().numpy().T])
def test_numpy_writes_raise(export):
    array = export(view_on("cpu"))
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


def test_results_with_memory_of_their_own_are_plain_and_writable(x):
    gathered = x.permute(0, 2, 3, 1).reshape(4, -1)
    for result in (x + 1, x.clone(), x.double(), x[[0, 2]], gathered, torch.cat([x, x]), x.max(0)[0], copy.deepcopy(x)):
        assert type(result) is torch.Tensor
        result.zero_()
    np.array(x.cpu())[0] = 1
    assert torch.zeros_like(x).add_(x).copy_(x).equal(x) and torch.equal(x.cpu(), FRAMES)
    assert x.unsqueeze_(0).shape == (1, 4, 3, 8, 8) and repr(x).startswith("tensor(")


def test_autograd_reaches_a_batch(x):
    x.requires_grad_()
    (x[1:] ** 2).sum().backward()
    assert torch.equal(x.grad[1:].cpu(), 2 * FRAMES[1:]) and not x.grad[0].any()
    x.grad.zero_()


def test_saving_writes_the_batch_alone_as_a_plain_tensor(x):
    file = io.BytesIO()
    torch.save(x, file)
    assert file.tell() < 2 * x.nbytes and b"ringbatch" not in file.getvalue() + pickle.dumps(x)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True), x)


def test_dlpack_shares_the_memory(x):
    assert torch.from_dlpack(x).data_ptr() == x.data_ptr()


@pytest.mark.parametrize("backend", ["aot_eager", *slow("inductor")])
def test_compiled_models_take_a_batch_in_one_graph(x, backend):
    if REHEARSING and backend == "inductor":
        pytest.skip("the rehearsal can't run generated kernels")
    torch.compiler.reset()
    layer = torch.nn.Linear(192, 3).to(x.device)

    def model(x):
        return layer(x.flatten(1)).relu_() + x[:, 0].permute(0, 2, 1).reshape(4, -1).add_(1).mean()

    output = torch.compile(model, backend=backend, fullgraph=True)(x)
    output.sum().backward()
    assert torch.allclose(output, model(x.clone()), atol=1e-4) and layer.weight.grad is not None


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x[0].view(-1).mul_(2), lambda x: x.detach().zero_()])
def test_writes_in_compiled_code_raise_too(write):
    torch.compiler.reset()
    with pytest.raises(rb.ReadOnlyError):
        torch.compile(write, backend="aot_eager")(view_on("cpu"))


def test_code_that_the_compiler_gives_up_on_still_computes_the_right_thing():
    def statistics(x):
        for _ in range(1):
            torch._dynamo.graph_break()  # Inside a loop, this sends the whole function back to the interpreter.
        return torch.stack([x.sum(), x.mean(), x.max(), x.min()])

    torch.compiler.reset()
    assert torch.equal(torch.compile(statistics, backend="aot_eager")(view_on("cpu")), statistics(FRAMES))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: f"{x[0, 0, 0, 0]:.2f}",
        lambda x: x.to_sparse().to_dense().tolist(),
        lambda x: torch.vmap(lambda row: row * x[0])(x).tolist(),
        lambda x: torch.func.grad(lambda w: (w * x).sum())(torch.ones(())).item(),
        lambda x: x.to("meta").shape,
        lambda x: torch.utils.data.default_collate([x[0], x[1]]).tolist(),
        lambda x: np.sin(x).tolist(),
        lambda x: torch.nn.utils.rnn.pad_sequence([x[0], x[1, :2]]).tolist(),
        lambda x: torch.export.export(torch.nn.Tanh(), (x,)).module()(x).tolist(),
    ],
)
def test_a_view_reads_like_any_other_tensor(use):
    assert use(view_on("cpu")) == use(FRAMES)
