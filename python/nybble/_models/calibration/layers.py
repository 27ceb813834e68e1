"""A float model of which only the part at work is in memory.

A model is an embedding, branches that each add to the residual stream, and an output layer. transformers computes what
lies between a branch's products. The products themselves go to a function of the caller's, which can watch them or use
other weights.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import groupby

import numpy as np
import torch
from torch.nn import functional

from nybble._gguf import tensor_info
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT, POSITIONS
from nybble._models.conversion.architectures.tensors import TensorSpec
from nybble._models.conversion.floats import is_weight_matrix
from nybble._models.conversion.source import Source, SourceTensor
from nybble.torch._model import assign
from nybble.torch._skeleton import Skeleton, empty_model

Product = Callable[[str, int | None, torch.Tensor], torch.Tensor]
"""A function of a matrix's GGUF name, an expert or None, and x [M, K]. It gives x @ W.T, with W in the file's order."""

BATCH_TOKENS = 2048


def batches(windows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(windows, max(BATCH_TOKENS // windows.shape[1], 1))


def product_with(weights: dict[str, torch.Tensor]) -> Product:
    return lambda name, expert, x: functional.linear(x, weights[name] if expert is None else weights[name][expert])


def skeleton_of(source: Source) -> Skeleton:
    tensors = {tensor.name: tensor for tensor in source.tensors}
    infos = {name: tensor_info(name, tensor.format, tensor.shape) for name, tensor in tensors.items()}
    return empty_model(source.metadata, infos, lambda name: tensors[name].floats())


def read_finite(tensor: SourceTensor) -> torch.Tensor:
    values = torch.from_numpy(tensor.floats())
    if not values.sum().isfinite():
        for index in (~values.isfinite()).nonzero()[:1].tolist():
            raise ValueError(f"{tensor.origin}: the value at index {index} is {values[tuple(index)]}")
    return values


class Layers:
    """The model must have passed `check_calibration`."""

    def __init__(self, source: Source) -> None:
        self.tensors = {tensor.name: tensor for tensor in source.tensors}
        self.model, _, self.sizes, specs, _ = skeleton_of(source)
        self.output = EMBEDDING if self.sizes.tied else OUTPUT
        self._final_norm = [spec for spec in specs if spec.name.startswith("output_norm.")]
        # Each layer has attention and then a feed-forward part, and each of those starts with its norm.
        inner = [spec for spec in specs if spec.name.startswith("blk.")]
        self.branches = [list(part) for _, part in groupby(inner, lambda spec: spec.name.split("_")[0])]

    def read(self, name: str) -> torch.Tensor:
        return read_finite(self.tensors[name])

    def embed(self, windows: torch.Tensor) -> torch.Tensor:
        states = self.read(EMBEDDING)[windows]
        return states + self.read(POSITIONS)[: windows.shape[1]] if POSITIONS in self.tensors else states

    def filled(self, specs: list[TensorSpec]) -> torch.nn.Module:
        """Copies the module that has these parameters, and reads their values into the copy."""
        module = deepcopy(self.model.get_submodule(specs[0].parameter.rpartition(".")[0]))
        for spec in specs:
            assign(module, spec.parameter.rpartition(".")[2], self.read(spec.name))
        return module

    def final_norm(self) -> torch.nn.Module:
        return self.filled(self._final_norm)

    def run(self, windows: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yields the residual stream before each branch and after the last. It is one tensor, updated in place."""
        yield (states := self.embed(windows))
        for specs in self.branches:
            branch = Branch(self, specs)
            for batch in batches(states):
                batch += branch.run(batch)
            del branch
            yield states


def matrices_of(specs: list[TensorSpec]) -> list[str]:
    """The names of a branch's matrices. The last one's output is the branch's, and the others all take its input."""
    return [spec.name for spec in specs if is_weight_matrix(spec.name, spec.shape)]


class Branch:
    """One layer's attention or feed-forward part, with its norm. `entries` and `exit` name its matrices."""

    def __init__(self, layers: Layers, specs: list[TensorSpec]) -> None:
        self.weights = {name: layers.read(name) for name in matrices_of(specs)}
        *self.entries, self.exit = self.weights
        self._product = _Current()
        norm = [spec for spec in specs if spec.name.rpartition(".")[0] == specs[0].name.rpartition(".")[0]]
        self._norm = layers.filled(norm)
        rest = {spec.name: spec for spec in specs[len(norm) :]}
        body = specs[len(norm)].parameter.rsplit(".", 2)[0]
        self._body = deepcopy(layers.model.get_submodule(body))
        self._attends = ".attn_" in self.exit
        self._causal = layers.sizes.attention.causal
        self._rotary = getattr(layers.model.base_model, "rotary_emb", None)

        for name in self.weights:
            spec, bias = rest.pop(name), rest.pop(name.removesuffix("weight") + "bias", None)
            child = spec.parameter.split(".")[-2]
            if not spec.per_expert:
                setattr(self._body, child, _Linear(self._product, spec, layers.read(bias.name) if bias else None))
            elif name == self.exit:
                setattr(self._body, child, _Experts(self._product, list(self.weights)))
        for spec in rest.values():
            assign(self._body, spec.parameter.removeprefix(f"{body}."), layers.read(spec.name))

    def run(self, states: torch.Tensor, product: Product | None = None) -> torch.Tensor:
        """What the branch adds to the residual stream, as [windows, tokens, width]. By default it uses its floats."""
        self._product.function = product or product_with(self.weights)
        x = self._norm(states)
        if not self._attends:
            return self._body(x)  # type: ignore[no-any-return]
        positions = torch.arange(states.shape[1]).unsqueeze(0)
        rotation = {"position_embeddings": self._rotary(x, positions)} if self._rotary else {}
        # A window of text is never longer than the context, nor that than a sliding window, so no mask is needed.
        return self._body(x, attention_mask=None, is_causal=self._causal, **rotation)[0]  # type: ignore[no-any-return]


class _Current:
    """Holds the product in use. Modules that pointed at their branch would keep it until a garbage collection."""

    function: Product


class _Linear(torch.nn.Module):
    def __init__(self, product: _Current, spec: TensorSpec, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._product, self._name, self._bias = product, spec.name, bias
        self._order = None if spec.rows is None else torch.from_numpy(np.argsort(spec.rows))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self._product.function(self._name, None, x.flatten(0, -2))
        y = y if self._bias is None else y + self._bias
        return (y if self._order is None else y.index_select(1, self._order)).view(*x.shape[:-1], -1)


class _Experts(torch.nn.Module):
    def __init__(self, product: _Current, names: list[str]) -> None:
        super().__init__()
        self._product, self._names = product, names

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """An expert's share is applied before its last product, so that those inputs show how much a token counts."""
        (gate, up, down), product = self._names, self._product.function
        result = torch.zeros_like(x)
        for expert in sorted(set(chosen.flatten().tolist())):
            tokens, slots = torch.where(chosen == expert)
            own = x[tokens]
            inner = functional.silu(product(gate, expert, own)) * product(up, expert, own)
            result.index_add_(0, tokens, product(down, expert, inner * shares[tokens, slots, None]))
        return result
