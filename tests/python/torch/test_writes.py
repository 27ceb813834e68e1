"""A write through any view of a quantized weight takes effect or raises."""

import copy
import pickle
import warnings
from contextlib import nullcontext
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import nybble as nb
from marks import slow_except
from tiny_models import torch
from torch_models import normal, quantized, randomized, saved

safetensors = pytest.importorskip("safetensors.torch", reason="the models extra is not installed")

VIEWS = (
    "w",
    "w.data",
    "w.detach()",
    "w.T",
    "w.data.mT.detach()",
    "w.float()",
    "w.contiguous()",
    "torch.nn.Parameter(w.data, requires_grad=False)",
    "torch.as_tensor(w)",
    "copy.copy(w)",
    "w.view(-1)",
    "w.select(0, 5)",
    "w.narrow(0, 2, 3)",
    "w.chunk(2)[1]",
    "w.split(16)[1]",
    "w.T[:, 16:32].data",
    "w[:]",
    "w.view(2, -1, 64)",
    "w.view(2, -1, 64)[1]",
    "next(iter(w))",
    "w.T[5]",
    "w[:, 3]",
    "w[...]",
    "w[5]",
    "w[-1]",
    "w[None]",
    "w[np.int64(5)]",
    "w[torch.tensor(5)]",
    "w[5, 3]",
    "w[5, 2:9]",
    "w[5, torch.tensor(3)]",
    "w[2:9]",
    "w[:1000]",
    "w[::2, :8]",
    "w.data[5]",
    "w.detach()[2:9]",
    "w.T.T[5]",
    "w[5].data",
    "w[5].detach()",
    "w[5][3:]",
    "w[5][None]",
    "w[5].view(2, -1).T",
    "w[5].view(torch.int32)",
    "w[5].reshape(2, -1)",
    "w[5].to('cpu').float().contiguous()",
    "w[5].real",
    "w[5].as_strided((2,), (3,))",
    "w[2:9].unbind()[1]",
    "w[2:9].split(2)[1]",
    "w[2:9].unsafe_split(2)[1]",
    "w[2:9].diagonal()",
    "copy.copy(w[5])",
    "w[5].as_subclass(torch.Tensor)",
    "torch.nn.Parameter(w[5], requires_grad=False)",
    "w[5].unsqueeze_(0)",
    "w[2:9].t_()",
    "w[5].share_memory_()",
    "torch.nn.Embedding.from_pretrained(w[2:9]).float().weight",
    "torch.from_dlpack(w)",
)
WRITES = (
    "v.zero_()",
    "v.fill_(1)",
    "v.copy_(ones)",
    "v.data.copy_(ones)",
    "v += 1",
    "v *= 2",
    "v.data -= ones",
    "v.div_(ones * 4)",
    "v **= 2",
    "v[...] = 1",
    "v[0] = 1",
    "v[0] += 1",
    "v[ones > 0] = 1",
    "v.index_fill_(0, torch.tensor([0]), 1)",
    "torch.nn.init.normal_(v)",
    "torch.nn.init.zeros_(v)",
    "torch.nn.init.trunc_normal_(v)",
    "torch.nn.init.orthogonal_(v)",
    "torch.nn.functional.relu(v, inplace=True)",
    "torch.nn.functional.embedding(torch.tensor([0]), v, max_norm=0.01)",
    "torch.nn.functional.batch_norm(ones + torch.arange(2)[:, None], v, ones, training=True)",
    "torch.add(ones, 1, out=v)",
    "torch.matmul(ones, torch.eye(v.shape[-1]), out=v)",
    "torch.sort(ones, out=(v, ones.long()))",
    "torch._foreach_zero_([v])",
    "torch._foreach_copy_([v], [ones])",
    "v.apply_(lambda value: 1)",
    "v.map_(ones, lambda value, one: one)",
    "v.numpy()[...] = 1",
    "np.asarray(v)[...] = 1",
    "np.from_dlpack(v)[...] = 1",
    "torch.empty(0).set_(v).zero_()",
    "nb.matmul(ones, nb.quantize(torch.ones(v.shape[-1], v.shape[-1]), 'f16'), out=v)",
)
# Decoded rows cannot see these, which go around the tensor to its memory.
WRITES_TO_MEMORY = (
    "v.untyped_storage().fill_(0)",
    "v.untyped_storage()[v.storage_offset() * 4 + 3] = 1",
    "v.untyped_storage().copy_(torch.ones(v.untyped_storage().nbytes() // 4).untyped_storage())",
    "v.storage().fill_(0)",
    "ones.data = v; ones.zero_()",
    "torch.from_dlpack(v).zero_()",
)


def table(kind="Embedding"):
    layer = torch.nn.Embedding(40, 64) if kind == "Embedding" else torch.nn.Linear(64, 40)
    return quantized(randomized(layer), "q8_0").weight


def outcome(weight, view, write):
    """Whether the write raised, and if not, whether the weight changed."""
    names = {"w": weight, "copy": copy, "nb": nb, "np": np, "torch": torch}
    try:
        exec(f"before = w.clone(); v = {view}; ones = torch.ones(v.shape); {write}", names)
    except (TypeError, ValueError, IndexError, RuntimeError, BufferError):
        return "raised"
    return "lost" if torch.equal(weight, names["before"]) else "written"


@pytest.mark.parametrize("mode", ["plain", "inference_mode"])
@pytest.mark.parametrize("kind", slow_except("Linear", ["Embedding", "Linear"]))
def test_a_write_that_changes_a_float_weight_is_never_lost(kind, mode):
    weight = table(kind)
    with warnings.catch_warnings(), getattr(torch, mode, nullcontext)():
        warnings.simplefilter("ignore")
        cases = [(view, write) for view in VIEWS for write in WRITES]
        cases = [case for case in cases if outcome(weight.dequantize(), *case) == "written"]
        lost = [case for case in cases if outcome(weight.clone(), *case) == "lost"]
    assert {view for view, _ in cases} == set(VIEWS)
    assert {write for _, write in cases} == set(WRITES)
    assert lost == []


@pytest.mark.parametrize("mode", ["plain", "inference_mode"])
@pytest.mark.parametrize("view", ["w.T", "w.data.t().detach()", "w.transpose(0, 1)[:]", "w.T.T", "w.T.contiguous().T"])
def test_a_write_to_a_contiguous_transpose_reaches_the_weight_only_if_it_would_with_floats(view, mode):
    weight = table("Linear")
    with getattr(torch, mode, nullcontext)():
        actual, expected = (outcome(w, f"{view}.contiguous()", "v += 1") for w in (weight, weight.dequantize()))
    assert actual == expected


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("write", WRITES_TO_MEMORY)
def test_a_write_to_the_memory_of_a_whole_weight_raises(write):
    assert [outcome(table(), view, write) for view in ("w", "w.data", "w.T")] == ["raised"] * 3


@pytest.mark.parametrize(
    "key", [True, False, (True, 3), (5, True), torch.tensor(True), (torch.tensor(True), 3), [slice(2, 9)], [...]]
)
def test_an_index_that_only_resembles_ids_is_refused(key):
    with pytest.raises(TypeError, match="this kind of indexing"):
        table()[key]


@pytest.mark.parametrize("view", ["w", "w.data", "w.T", "w.detach().T.T"])
def test_a_copy_into_the_whole_weight_takes_effect(view):
    weight = table()
    with pytest.warns(UserWarning, match="floats"):
        assert outcome(weight, view, "v.copy_(ones)") == "written"
    torch.testing.assert_close(weight.dequantize(), torch.ones(40, 64), rtol=1e-3, atol=0)


@pytest.mark.parametrize("mode", ["plain", "inference_mode"])
def test_rows_are_read_as_floats_are(mode):
    weight = table()
    rows, floats = weight[2:6], weight.dequantize()[2:6]
    for read in (
        lambda rows: rows + 1,
        lambda rows: rows[:0] + 1,
        lambda rows: rows.clone().zero_(),
        lambda rows: rows.half().mul_(2),
        lambda rows: rows.T.reshape(-1).neg_(),
        lambda rows: rows[[0, 2]].neg_(),
        lambda rows: copy.deepcopy(rows).neg_(),
        lambda rows: torch.zeros(4, 64).add_(rows),
        lambda rows: torch.cat([rows, rows[:1]]),
        lambda rows: torch.tensor(rows.tolist()),
        lambda rows: torch.tensor(np.asarray(rows)),
        lambda rows: torch.tensor(float(f"{rows[1, 2]:.3f}") + rows[0, 0].item()),
        lambda rows: torch.load(saved(rows), weights_only=True),
        lambda rows: pickle.loads(pickle.dumps(rows)).neg_(),
        lambda rows: pickle.loads(ForkingPickler.dumps(rows)),
        lambda rows: safetensors.load(safetensors.save({"rows": rows.contiguous()}))["rows"],
        lambda rows: torch.tensor(rows[1].numpy()),
        lambda rows: torch.tensor(np.from_dlpack(rows[1:])),
        lambda rows: torch.from_dlpack(rows[1:]),
        lambda rows: torch.from_dlpack(torch.utils.dlpack.to_dlpack(rows.T)),
        lambda rows: rows.detach().t_().unsqueeze_(0) + 1,
        lambda rows: rows.share_memory_() + rows.is_shared(),
        lambda rows: torch.nn.functional.linear(rows, weight),
        lambda rows: nb.matmul(rows, weight.quantized),
    ):
        with getattr(torch, mode, nullcontext)():
            actual, expected = read(rows), read(floats)
        assert (type(actual), actual.tolist()) == (torch.Tensor, expected.tolist())
    assert repr(floats) in repr(rows)


def test_rows_serve_as_the_data_of_a_float_parameter():
    weight, layer, x = table(), torch.nn.Linear(64, 8, bias=False), normal(3, 64)
    layer.weight.data = weight[2:10]
    floats = weight.dequantize()[2:10]
    assert torch.equal(layer(x), x @ floats.T)
    assert torch.equal(torch.load(saved(layer.state_dict()))["weight"], floats)


@pytest.mark.parametrize("freeze", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        "layer.share_memory()",
        "layer.float()",
        "layer.half()",
        "layer.double(); layer.weight.data.mul_(2)",
        "layer.weight.data = torch.ones(8, 64); layer.weight.data += 1",
        "layer.weight.data = w[20:28]",
        "layer = copy.deepcopy(layer); layer.weight.data.mul_(2)",
        "layer = pickle.loads(pickle.dumps(layer))",
        "layer.compile(fullgraph=True, backend='aot_eager')",
        "layer = torch.export.export(layer, (ids,)).module()",
    ],
)
def test_a_layer_made_of_rows_behaves_as_one_of_floats(change, freeze):
    def observed(weight):
        layer, ids = torch.nn.Embedding.from_pretrained(weight[2:10], freeze), torch.tensor([1, 7])
        if not freeze:
            layer(ids).sum().backward()
        names = {"layer": layer, "w": weight, "ids": ids, "copy": copy, "pickle": pickle, "torch": torch}
        exec(change, names)
        output, held = names["layer"](ids), names["layer"].weight
        facts = isinstance(held, torch.nn.Parameter), held.requires_grad, held.is_shared(), held.dtype, output.dtype
        return output.tolist(), facts, None if freeze else layer.weight.grad.tolist()

    assert observed(table()) == observed(table().dequantize())


def test_a_layer_made_of_rows_is_quantized_as_one_of_floats():
    weights = table(), table().dequantize()
    actual, expected = (quantized(torch.nn.Embedding.from_pretrained(weight[2:10]), "q4_0") for weight in weights)
    assert torch.equal(actual.weight, expected.weight)


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_that_reads_rows_is_exported(strict):
    class Positions(torch.nn.Embedding):
        def forward(self, x):
            return x + self.weight[:4] * self.weight[7]

    model, x = quantized(randomized(Positions(40, 64)), "q8_0"), normal(4, 64)
    floats = model.weight.dequantize()
    assert torch.equal(torch.export.export(model, (x,), strict=strict).module()(x), x + floats[:4] * floats[7])


def test_rows_picked_by_a_list_or_a_tensor_are_a_copy_as_those_of_floats_are():
    weight = table()
    for key in ([1, 2], torch.tensor([3]), torch.arange(40) < 4):
        assert not weight[key].zero_().any()
    assert torch.equal(weight, table())
    assert torch.equal(weight[[[1, 2]], 3], weight.dequantize()[[[1, 2]], 3])


def test_compiled_code_reads_rows_and_cannot_write_them():
    weight, x = table(), normal(4, 64).requires_grad_()
    read = torch.compile(lambda x: (x * weight[2:6].T.T + weight[7], weight[1]), fullgraph=True, backend="aot_eager")
    total, row = read(x)
    floats = weight.dequantize()
    assert torch.equal(total, x * floats[2:6] + floats[7])
    assert torch.equal(torch.autograd.grad(total.sum(), x)[0], floats[2:6])
    assert torch.equal(row, floats[1])
    double = torch.compile(lambda rows: rows * 2, fullgraph=True, backend="aot_eager")
    assert torch.equal(double(weight[2:6][1:]), floats[3:6] * 2)
    for write in (row.zero_, torch.compile(lambda: weight[5].zero_(), backend="aot_eager")):
        with pytest.raises((TypeError, RuntimeError), match="read-only"):
            write()
