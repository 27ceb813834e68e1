"""The parts of calibration that any module uses: hooked weights, and moments that are factored in place."""

import numpy as np
import pytest

import nybble as nb
from tiny_models import relative_rms, torch


def correlated(tokens, depth, seed=0):
    """Inputs with strong correlations, whose columns' scales differ a thousandfold."""
    generator = torch.Generator().manual_seed(seed)
    fixed = torch.Generator().manual_seed(99)
    mixing, scales = torch.randn(24, depth, generator=fixed), 1000 ** torch.rand(depth, generator=fixed)
    noise = torch.randn(tokens, depth, generator=generator)
    return (torch.randn(tokens, 24, generator=generator) @ mixing + noise) * scales


def moments_of(x):
    from nybble.torch._calibration.moments import Moments
    from nybble.torch._calibration.outer_products import chunks

    moments = Moments("w", x.shape[1], x.device)
    for chunk in chunks(x.split([1, 700, len(x) - 701])):
        moments.add(chunk)
    return moments


@pytest.mark.parametrize("scale", [1e-12, 1, 1e9])
def test_each_format_gets_the_factor_of_the_damped_sums(scale):
    x = correlated(2500, 768) * scale
    moments, sums = moments_of(x), x.double().T @ x.double()
    sums.diagonal().copy_(moments._damped_squares())
    sizes = sums.diagonal().sqrt()
    for format in ("q4_k", "q4_0", "iq2_xs", "q4_k"):
        moments._factor(format)
        factor, order = moments._square.tril().double(), moments._order
        difference = factor.T @ factor * moments._unit - sums[order][:, order]
        assert (difference / sizes[order] / sizes[order, None]).abs().max() < 2e-3


def test_solving_equals_numpy():
    x, y = correlated(1500, 1312), correlated(1500, 300, seed=1)
    moments, sums = moments_of(x), (x.T @ x).double()
    sums.diagonal().copy_(moments._damped_squares())
    moments.solve_(crossed := y.T @ x, "q4_0")
    expected = np.linalg.solve(sums.numpy(), (x.T @ y).double().numpy()).T
    assert relative_rms(x @ crossed.T, x.numpy() @ expected.T) < 0.03


def test_inputs_that_are_all_one_vector_can_be_factored():
    x = correlated(1, 2048).expand(1024, -1)
    weights = torch.randn(8, 2048, generator=torch.Generator().manual_seed(0))
    by_fitted, by_plain = (
        ((nb.dequantize(each, torch.float32) - weights) @ x[0]).norm()
        for each in (moments_of(x).quantize(weights, "q4_0"), nb.quantize(weights, "q4_0", "best"))
    )
    assert by_fitted < by_plain / 4


class Floats:
    """A hook that multiplies by plain floats, and notes what it is asked for."""

    def __init__(self, values):
        self.values, self.asked = values, []

    def matrix(self, index, what):
        self.asked.append((what, index))
        return self.values if index is None else self.values[index]

    def multiply(self, index, x):
        return x @ self.matrix(index, "multiply").T

    def multiply_back(self, index, gradient):
        return gradient @ self.matrix(index, "back")

    def floats(self):
        return self.matrix(None, "floats")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("use", "members"),
    [
        (lambda x, w: torch.nn.functional.linear(x, w[1], torch.ones(6)), [1]),
        (lambda x, w: torch.nn.functional.linear(x.transpose(0, 1), w[torch.tensor(2)]), [2]),
        (lambda x, w: w[0] @ x[0].T, [0]),
        (lambda x, w: torch.bmm(x, w.mT), [0, 1, 2]),
        (lambda x, w: torch.einsum("btk,nk->btn", x, w[2]), [2]),
        (lambda x, w: x @ w[1, :4].T, None),
        (lambda x, w: x @ (2 * w[1]).T, None),
    ],
)
def test_a_hooked_weight_computes_as_its_floats_do(use, members, transposed):
    from nybble.torch._calibration.hooked import hooked

    values = torch.randn(3, 6, 6, generator=torch.Generator().manual_seed(0))
    hook, x = Floats(values), torch.randn(3, 5, 6, generator=torch.Generator().manual_seed(1), requires_grad=True)
    weight = hooked(hook, values.shape, transposed, x.device)
    actual, expected = use(x, weight.mT if transposed else weight), use(x, values)
    assert hook.asked == ([("multiply", member) for member in members] if members else [("floats", None)])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)))
