"""Weights whose columns are reordered, or that have a grid of scales, against the floats that they stand for."""

import copy

import pytest

import nybble as nb
from tiny_models import nybble_torch, torch
from torch_models import normal, saved

pytestmark = pytest.mark.usefixtures("tiny_models")
N, K = 96, 64


def weight_and_floats(kind, *stack):
    from nybble.torch import _memory, _weight

    q = nb.pack(nb.quantize(normal(*stack, N, K), "int4" if kind == "order" else "f8_e4m3"))
    values = nb.dequantize(q, torch.float32)
    if kind == "order":
        tail = normal(*stack, K, seed=1).argsort(-1).int()
        floats = values.gather(-1, tail.argsort(-1).unsqueeze(-2).expand_as(values))
    else:
        tail = normal(*stack, 3, 4, seed=1)
        floats = values * tail.repeat_interleave(N // 3, -2).repeat_interleave(K // 4, -1)
    return _weight.wrap(_memory.adopt(q, tail), False, "float", torch.float32), floats


@pytest.mark.parametrize("kind", ["order", "grid"])
def test_a_matrix_computes_and_travels_as_its_floats_do(kind, monkeypatch):
    monkeypatch.setattr("nybble.torch._kernels._SCALED_INPUTS", 4 * 3 * K)
    weight, floats = weight_and_floats(kind)
    x, bias, ids = normal(2, 5, K).requires_grad_(), normal(N), torch.tensor([[95, 0], [33, 31]])
    results = [torch.nn.functional.linear(x, each, bias) for each in (weight, floats)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results), atol=1e-4, rtol=1e-5)
    assert torch.equal(torch.nn.functional.embedding(ids, weight), floats[ids])
    blank = copy.deepcopy(weight)
    blank._memory.zero_()
    for each in (weight, weight.clone(), torch.load(saved(weight)), blank.copy_(weight)):
        assert torch.equal(each.dequantize(), floats)
    with pytest.raises(TypeError, match="has no scales; load it with assign=True"):
        nybble_torch.QuantizedWeight(weight.quantized).copy_(weight)


@pytest.mark.parametrize("kind", ["order", "grid"])
@pytest.mark.parametrize("rows", [(3,), (3, 2)])
def test_each_expert_has_its_own_tail(kind, rows):
    weight, floats = weight_and_floats(kind, 4)
    x, bias, ids = normal(*rows, K), normal(4, N), torch.tensor([[3, 0], [4, 1], [2, 3]])
    y = torch.ops.nybble.expert_linear(x, weight._memory, weight._description, bias, "float", ids)
    expected = (floats[ids % 4] @ x.view(3, -1, K, 1)).squeeze(-1) + bias[ids % 4]
    torch.testing.assert_close(y, expected * (ids < 4).unsqueeze(-1), atol=1e-4, rtol=1e-5)
    assert torch.equal(torch.load(saved(weight)).dequantize(), floats)


@pytest.mark.parametrize("keys", ['"scaled": [5, 1]', '"scaled": [0, 1]', '"reordered": 1, "scaled": true'])
def test_a_tail_that_cannot_be_is_refused(keys):
    description = f'{{"format": "f8_e4m3", "shape": [{N}, {K}], {keys}}}'
    with pytest.raises(ValueError, match="at most one of scaled"):
        torch.ops.nybble.dequantize(torch.zeros(N * K, dtype=torch.int8), description, torch.float32)


@pytest.mark.parametrize("stack", [(), (3,)])
def test_a_change_reaches_the_right_columns(stack):
    (weight, floats), change = weight_and_floats("order", *stack), normal(*stack, N, K, seed=2)
    weight.data += change
    assert (weight.dequantize() - floats - change).norm() < 0.2 * change.norm()


@pytest.mark.parametrize("kind", ["order", "grid"])
def test_what_would_drop_a_tail_is_refused(kind):
    weight, floats = weight_and_floats(kind)
    writes = ["w[3] = 1"] + ["w += 1"] * (kind == "grid")
    for code in ("w[:32]", "w[5:9]", "w.view(3, -1, K)", "torch.cat([w, w])", *writes):
        with pytest.raises(TypeError, match="taking apart a matrix with"):
            exec(code, {"w": weight, "K": K, "torch": torch})
    assert torch.equal(weight.dequantize(), floats)
