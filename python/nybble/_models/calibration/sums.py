"""The sums of each matrix's squared inputs over the user's text, in the shapes that llama-imatrix gives them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nybble._models.calibration.inputs import Inputs
from nybble._models.calibration.network import Matrix, Network
from nybble._models.conversion import floats, mixes
from nybble._models.conversion.importance_output import Sums
from nybble.torch._calibration.outer_products import squares_of


def of_block(network: Network, matrices: Sequence[Matrix], inputs: Inputs) -> dict[str, Sums]:
    """Experts have a row and a count each. The heads of latent attention share one row, as they see every token."""
    found: dict[str, Sums] = {}
    for matrix in matrices:
        user = inputs.first_user.get(matrix, matrix)
        if user not in inputs.squares:
            continue
        *stack, _, depth = network.tensors[matrix.name].shape
        if matrix.name not in found:
            count = stack[0] if stack else 1
            found[matrix.name] = np.zeros((count, depth), np.float32), np.zeros((count, 1), np.float32)
        squares, counts = found[matrix.name]
        squares[matrix.member or 0] = inputs.squares[user].cpu().numpy()
        counts[matrix.member or 0] = inputs.tokens[user, "text"]
    for name in (name for name in found if not floats.matches(name, mixes.EXPERTS)):
        found[name] = found[name][0].reshape(1, -1), found[name][1][:1]
    return found


def of_inputs(inputs: Iterable[torch.Tensor]) -> Sums:
    return _joined([(squares_of(x), len(x)) for x in inputs])


class OtherProducts(TorchFunctionMode):
    """Sees the inputs that llama.cpp's products have and no hook is given.

    Matrices that stay floats, such as routers, have no hook. And in latent attention, transformers turns each token's
    latent vector into values and then attends, where llama.cpp attends to the latent vectors and then multiplies.
    """

    def __init__(self, network: Network, matrices: Sequence[Matrix]) -> None:
        super().__init__()
        own, get = {matrix.name for matrix in matrices}, network.model.get_parameter
        self._floats = {id(get(parameter)): name for parameter, name in network.float_matrices.items()}
        late = (part for part in network.parts if part.matrix.name in own and "attn_v_b" in part.matrix.name)
        self._late = {id(get(part.parameter)): part.matrix.name for part in late}
        self._latents: dict[str, torch.Tensor] = {}
        self._seen: dict[str, list[tuple[torch.Tensor, int]]] = defaultdict(list)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and (name := self._floats.get(id(args[1]))):
            self._note(name, args[0].reshape(-1, args[0].shape[-1]))
        elif func is functional.linear and (name := self._late.get(id(args[1]))):
            self._latents[name] = args[0]
        elif func is functional.scaled_dot_product_attention and self._latents:
            (name, latents), (windows, heads, tokens, _) = self._latents.popitem(), args[0].shape
            values = latents.reshape(windows, 1, tokens, -1).expand(-1, heads, -1, -1)
            attended = func(*args[:2], values, *args[3:], **(kwargs or {}))
            self._note(name, attended.transpose(1, 2).reshape(windows * tokens, -1))
        return func(*args, **(kwargs or {}))

    def _note(self, name: str, x: torch.Tensor) -> None:
        self._seen[name].append((squares_of(x), len(x)))

    def sums(self) -> dict[str, Sums]:
        return {name: _joined(parts) for name, parts in self._seen.items()}


def _joined(parts: Sequence[tuple[torch.Tensor, int]]) -> Sums:
    squares, counts = zip(*parts, strict=True)
    return torch.stack(squares).sum(0, keepdim=True).cpu().numpy(), np.full((1, 1), sum(counts), np.float32)
