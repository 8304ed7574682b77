import copy
import io
import pickle
import subprocess
import sys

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


def jagged(x):
    return torch.nested.nested_tensor_from_jagged(x.view(-1, 8), torch.tensor([0, 5, 96], device=x.device))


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
x.new(x).zero_()
"""
TRACES = hasattr(torch.jit, "trace")  # torch 2.16 lacks it.
WRITES += "torch.jit.trace(lambda a: a[0].zero_(), x)" * TRACES


@pytest.mark.parametrize("write", [write.strip() for line in WRITES.strip().splitlines() for write in line.split(";")])
def test_torch_writes_raise_and_name_the_way_out(x, write):
    with pytest.raises(rb.ReadOnlyError, match="copy=True"):
        exec(write, {"__name__": "writes", "x": x, "torch": torch, "functional": functional})
    assert torch.equal(x.cpu(), FRAMES)


EXPORTS = [lambda x: x.numpy(), np.asarray, lambda x: x[1].detach().numpy().T]
EXPORTS += [np.from_dlpack] if hasattr(np, "from_dlpack") else []  # From NumPy 1.23 on.


@pytest.mark.parametrize("export", EXPORTS)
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
        lambda x: torch.Tensor(x).mul(2).add_(1).tolist(),
        lambda x: torch.autograd.Variable(x, requires_grad=True).is_leaf,
        lambda x: torch.vmap(lambda row: row.clone().add_(1))(x).mul_(2).tolist(),
        lambda x: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x).mul_(2).tolist(),
        lambda x: torch.func.jacfwd(torch.sin)(x[0, 0, 0]).tolist(),
        lambda x: torch.func.jacrev(torch.sin)(x[0, 0, 0]).tolist(),
        lambda x: torch.func.functionalize(lambda a: a.clone().add_(1))(x).tolist(),
        lambda x: (jagged(x) * 2).add_(jagged(x).values()[0]).values().tolist(),
        lambda x: jagged(x).to_padded_tensor(0).tolist(),
        lambda x: functional.linear(jagged(x), x[0, 0]).relu_().values().tolist(),
        lambda x: pickle.loads(pickle.dumps(jagged(x))).mul_(2).values().tolist(),
        lambda x: copy.deepcopy(jagged(x)).mul_(2).values().tolist(),
        lambda x: repr(jagged(x)).partition("(")[0],
        lambda x: torch.vmap(lambda row: row * len(repr(row[0, 0, 0]).split()))(x).tolist(),
        lambda x: torch.empty(0).set_(x).sum().item(),
    ],
)
def test_a_view_reads_like_any_other_tensor(use):
    assert use(view_on("cpu")) == use(FRAMES.clone())


def test_a_tensor_that_was_set_to_a_view_can_be_set_again(x):
    own = x.new_empty(0)
    own.set_(x)
    own.set_(x * 2)
    assert torch.equal(own.div_(2), x)


def test_a_write_to_a_strided_nested_tensor_raises():
    with pytest.raises(rb.ReadOnlyError):
        torch.nested.as_nested_tensor(view_on("cpu")).mul_(2)


def test_gradients_pass_through_a_jagged_view():
    def gradient(x):
        weight = torch.ones(2, 8, requires_grad=True)
        functional.linear(jagged(x), weight).sin().values().sum().backward()
        return weight.grad

    assert torch.equal(gradient(view_on("cpu")), gradient(FRAMES))


class Bare(torch.Tensor):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: view_on("cpu"), FRAMES.clone], ids=["view", "plain"])
@pytest.mark.parametrize(
    ("prepare", "model"),
    [
        (lambda x: x, torch.vmap(lambda row: row.sin().sum())),
        (lambda x: x, lambda x: torch.func.grad(lambda w: (w * x).sum())(torch.ones(8))),
        pytest.param(
            lambda x: x * 1,
            lambda x: Bare(x) * 2,
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch can't compile it by itself"),
        ),
        (lambda x: x[1:], lambda x: x * 2),
        (jagged, lambda x: (x * 2).sin().values()),
    ],
)
def test_transforms_and_jagged_tensors_compile_in_one_graph(make, prepare, model):
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert torch.allclose(compiled(prepare(make())), model(prepare(FRAMES)))


LEAVES_TORCH_ALONE = """
import sys, torch, torch.func, torch.nested._internal.nested_tensor as nested
from torch.utils.data import DataLoader

def parts():
    owners = torch.Tensor, torch.autograd.Variable, nested.NestedTensor, DataLoader
    owners += tuple(sys.modules[f"torch._functorch.{name}"] for name in ("vmap", "eager_transforms"))
    return {(owner, name): id(value) for owner in owners for name, value in vars(owner).items()}

before = parts()
import ringbatch as rb
ring = rb.Ring("float32[4]", device="cpu")
ring.push(torch.ones(4))
view, _ = ring.consumer().get().tensor, rb.Dataset
torch.nested.nested_tensor_from_jagged(view, torch.tensor([0, 1])).values().sum()
assert parts() == before
rb.Dataset("robot", "s")
assert [key for key, value in parts().items() if before[key] != value] == [(DataLoader, "__iter__")]
"""


def test_only_making_a_dataset_changes_torch():
    subprocess.run([sys.executable, "-c", LEAVES_TORCH_ALONE], check=True)


def sliced(x):
    top, bottom = x.split(x.size(2) // 2, dim=2)
    return (1 - top.permute(0, 2, 3, 1)[..., 0] ** 2) + functional.relu(bottom).flatten(1).mean() + x.T.shape[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not TRACES, reason="this torch can't trace")
@pytest.mark.parametrize("model", [torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Identity(), sliced])
def test_a_traced_model_passes_its_check_and_has_the_graph_of_a_plain_tensor(model):
    traced, plain = (torch.jit.trace(model, x) for x in (view_on("cpu"), FRAMES))
    assert traced.code == plain.code and torch.equal(traced(FRAMES * 2), model(FRAMES * 2))
