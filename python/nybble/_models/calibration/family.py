"""The network of a model whose family has a table, which says where each tensor lies in transformers' modules."""

from collections.abc import Iterator

import numpy as np
import torch

from nybble._gguf import tensor_info
from nybble._models.calibration.network import Matrix, Network, Part, read_finite
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT, OUTPUT_PARAMETER
from nybble._models.conversion.architectures.tensors import Floats, TensorSpec, by_parameter
from nybble._models.conversion.floats import is_weight_matrix
from nybble._models.conversion.scales import Scaled
from nybble._models.conversion.source import Source
from nybble._tensor import as_tensor
from nybble.torch._model import float_parameter
from nybble.torch._skeleton import empty_model
from nybble.torch._vocabulary import Vocabulary


class FamilyNetwork(Network):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        infos = {name: tensor_info(name, tensor.format, tensor.shape) for name, tensor in self.tensors.items()}
        model, architecture, self._sizes, specs, self._places = empty_model(
            source.metadata, infos, lambda name: self.tensors[name].floats()
        )
        model.set_experts_implementation("eager")  # The others hand a whole stack to one operator.
        self.model, self.context = model, self._sizes.context
        self.vocabulary, self.tokens = Vocabulary(source.metadata), self._sizes.vocabulary
        self.blocks = [[f"{architecture.layers_module}.{index}" for index in range(self._sizes.layers)]]
        self.parts, self._unhooked = [], {}
        for parameter, own in by_parameter(specs).items():
            if all(self._is_hooked(spec) for spec in own):
                self.parts += [part for spec in own for part in self._parts_of(spec)]
            else:
                self._unhooked[parameter] = own
        self.unhooked = list(self._unhooked)
        for parameter, (spec, *others) in self._unhooked.items():
            if len(spec.parameter_shape) == 2 and spec.columns is None and not others:
                self.float_matrices[parameter] = spec.name
        self.output = None if architecture.output is None else EMBEDDING if self._sizes.tied else OUTPUT
        if self.output == EMBEDDING:
            self.parts.append(Part(Matrix(EMBEDDING), OUTPUT_PARAMETER))

    def floats(self, parameter: str) -> torch.Tensor:
        specs = self._unhooked[parameter]
        return float_parameter(specs, (self._floats_of(spec.name) for spec in specs))

    def _floats_of(self, name: str) -> Floats:
        place = self._places.get(name)
        tensor = self.tensors[place.name if place else name]
        values = Scaled(as_tensor(read_finite(tensor, range(tensor.shape[0]))), tensor.scale).floats()
        return values[..., place.rows, :] if place else values

    def _is_hooked(self, spec: TensorSpec) -> bool:
        has_its_shape = spec.name in self._places or self.tensors[spec.name].shape == spec.shape
        is_matrix = is_weight_matrix(spec.name, spec.shape) and len(spec.parameter_shape) == 2 + spec.row.stack
        return is_matrix and has_its_shape and not spec.row.values

    def _parts_of(self, spec: TensorSpec) -> Iterator[Part]:
        place, row = self._places.get(spec.name), spec.row
        for member in range(spec.shape[0]) if len(spec.shape) == 3 else [None]:
            rows, fed_by = spec.rows, None
            if member is not None and not row.stack:  # The file has a matrix for each head's rows.
                rows = np.reshape(np.arange(spec.oriented_shape[0]) if rows is None else rows, (spec.shape[0], -1))
                rows = rows[member]
            if row.fed_by:
                name, outputs = row.fed_by(self._sizes)
                fed_by = Matrix(spec.name.replace(row.name, name)), outputs[member]
            yield Part(
                Matrix(place.name if place else spec.name, member),
                spec.parameter,
                member if row.stack else None,
                row.transposed,
                rows,
                spec.columns,
                place.rows if place else None,
                row.swapped,
                fed_by,
            )
