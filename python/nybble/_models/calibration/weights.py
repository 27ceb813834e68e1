"""The values that a network's matrices have at the moment, and the hooks that multiply by them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

import nybble as nb
from nybble._dtypes import FLOAT_FORMATS
from nybble._models.calibration.network import Matrix, Network, Part, read_finite
from nybble._models.conversion.parts import pieces_of
from nybble._models.conversion.scales import Scaled
from nybble._tensor import as_tensor
from nybble._text import blaming
from nybble.torch import QuantizedWeight, _kernels
from nybble.torch._calibration.hooked import hooked
from nybble.torch._model import assign

Watcher = Callable[[Part, torch.Tensor], torch.Tensor | None]
"""Is shown a product's input, with the matrix's order of columns. It may give the product's result itself."""
_QUICK_FORMAT = "q8_0"
_QUICK_BLOCK = 32


class Weights:
    """The constructor puts a hook in place of each parameter that has parts."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self.network, self.device = network, device
        self.held: dict[Matrix, QuantizedWeight] = {}
        self.watcher: Watcher = _unwatched
        self.gradient_watcher: Watcher = _unwatched
        """Is shown the gradient at a product's output, in a backward pass."""
        self.lookup_watcher: Callable[[torch.Tensor], torch.Tensor] = _unchanged
        self._tables: dict[Matrix, tuple[torch.Tensor, QuantizedWeight]] = {}
        parts = defaultdict(list)
        for part in network.parts:
            parts[part.parameter].append(part)
        for parameter, own in parts.items():
            shape = network.model.get_parameter(parameter).shape
            assign(network.model, parameter, hooked(_Hook(self, own), shape, own[0].transposed, device))

    def load(self, matrices: Iterable[Matrix], is_quick: Callable[[str], bool]) -> None:
        """Reads the source's values. A matrix that `is_quick` is held in 8 bits, whose kernels are much faster."""
        for matrix in matrices:
            tensor = self.network.tensors[matrix.name]
            if is_quick(matrix.name) and tensor.format in FLOAT_FORMATS and tensor.shape[-1] % _QUICK_BLOCK == 0:
                values = self.network.values(matrix)
                with blaming(tensor.origin):
                    self.held[matrix] = self.on_device(Scaled(nb.quantize(values, _QUICK_FORMAT, layout="packed")))
            else:
                self.held[matrix] = self.on_device(self.network.stored(matrix), "float")

    def on_device(self, matrix: Scaled, activations: str = "int8") -> QuantizedWeight:
        """Inputs in int8 take as little as half the time of "auto", and most of their noise averages out."""
        weight = QuantizedWeight(matrix.stored, activations=activations, scales=matrix.scale)
        return weight.to(self.device)  # type: ignore[return-value]

    @contextmanager
    def watched(self, watcher: Watcher) -> Iterator[None]:
        self.watcher = watcher
        try:
            yield
        finally:
            self.watcher = _unwatched

    def stop_watching_gradients(self) -> None:
        """The watchers would keep all that they have gathered in memory."""
        self.gradient_watcher, self.lookup_watcher = _unwatched, _unchanged

    def multiply(self, matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
        weight = self.held[matrix]
        return _kernels.linear(x, weight._memory, weight._description, None, weight.activations)

    def multiply_back(self, matrix: Matrix, gradient: torch.Tensor) -> torch.Tensor:
        weight = self.held[matrix]
        return _kernels.linear_backward(gradient, weight._memory, weight._description)

    def look_up(self, matrix: Matrix, ids: torch.Tensor) -> torch.Tensor:
        if matrix in self.held:
            return torch.nn.functional.embedding(ids, self.held[matrix])
        self.keep_rows(matrix, ids)
        known, rows = self._tables[matrix]
        return torch.nn.functional.embedding(torch.searchsorted(known, ids.contiguous()), rows)

    def keep_rows(self, matrix: Matrix, ids: torch.Tensor) -> None:
        """Reads these rows of a table, unless they are here already. A text uses few of a large vocabulary's."""
        if matrix in self._tables:
            if torch.isin(ids, known := self._tables[matrix][0]).all():
                return
            ids = torch.cat([known, ids.flatten()])
        tensor, wanted = self.network.tensors[matrix.name], np.unique(ids.cpu().numpy())
        rows = [
            as_tensor(read_finite(tensor, piece)).take(wanted[np.isin(wanted, piece)] - piece.start)
            for piece in pieces_of(tensor.read, tensor.shape)
        ]
        table = self.on_device(Scaled(nb.concatenate(rows), tensor.scale))
        self._tables[matrix] = torch.from_numpy(wanted).to(self.device), table


def _unwatched(part: Part, x: torch.Tensor) -> None:
    return None


def _unchanged(rows: torch.Tensor) -> torch.Tensor:
    return rows


class _Hook:
    """Computes with one parameter, by its parts."""

    def __init__(self, weights: Weights, parts: list[Part]) -> None:
        self._weights = weights
        self._parts: dict[int | None, list[Part]] = defaultdict(list)
        for part in parts:
            self._parts[part.member].append(part)

    def multiply(self, index: int | None, x: torch.Tensor) -> torch.Tensor:
        return self._joined(index, [self._product(part, x) for part in self._parts[index]], axis=1)

    def multiply_back(self, index: int | None, gradient: torch.Tensor) -> torch.Tensor:
        first, *others = (self._product_back(part, gradient) for part in self._parts[index])
        return sum(others, first)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        (part,) = self._parts[None]
        rows = self._weights.lookup_watcher(self._weights.look_up(part.matrix, ids))
        return rows if part.factors is None else rows * rows.new_tensor(part.factors)[ids, None]

    def floats(self) -> torch.Tensor:
        matrices = [self._joined(index, list(map(self._floats, own)), axis=0) for index, own in self._parts.items()]
        return matrices[0] if None in self._parts else torch.stack(matrices)

    def _product(self, part: Part, x: torch.Tensor) -> torch.Tensor:
        weights, x = self._weights, _taken(x, part.columns, 1)
        if (y := weights.watcher(part, x)) is None:
            y = (weights.multiply_back if part.swapped else weights.multiply)(part.matrix, x)
        return _scaled(y if part.own_rows is None else y[:, part.own_rows], part)

    def _product_back(self, part: Part, gradient: torch.Tensor) -> torch.Tensor:
        weights, gradient = self._weights, _scaled(_taken(gradient, part.rows, 1), part)
        weights.gradient_watcher(part, gradient)
        if part.own_rows is not None:
            whole = gradient.new_zeros(len(gradient), len(weights.held[part.matrix]))
            whole[:, part.own_rows], gradient = gradient, whole
        x = (weights.multiply if part.swapped else weights.multiply_back)(part.matrix, gradient)
        return _taken(x, None if part.columns is None else np.argsort(part.columns), 1)

    def _floats(self, part: Part) -> torch.Tensor:
        weights = self._weights
        if (held := weights.held.get(part.matrix)) is None:
            held = weights.on_device(weights.network.stored(part.matrix))
        values = held.dequantize().T if part.swapped else held.dequantize()[part.own_rows or slice(None)]
        return _taken(_scaled(values.T, part).T, None if part.columns is None else np.argsort(part.columns), 1)

    def _joined(self, index: int | None, results: list[torch.Tensor], axis: int) -> torch.Tensor:
        """Puts what the parts give, along that axis, in the order of the parameter's rows."""
        whole = results[0].contiguous() if len(results) == 1 else torch.cat(results, axis)
        rows = [part.rows for part in self._parts[index] if part.rows is not None]
        if not rows or np.all(np.diff(places := np.concatenate(rows)) > 0):
            return whole
        return _taken(whole, np.argsort(places), axis)


def _scaled(outputs: torch.Tensor, part: Part) -> torch.Tensor:
    return outputs if part.factors is None else outputs * outputs.new_tensor(part.factors)


def _taken(values: torch.Tensor, indices: np.typing.NDArray[np.intp] | None, axis: int) -> torch.Tensor:
    return values if indices is None else values.index_select(axis, torch.tensor(indices, device=values.device))
