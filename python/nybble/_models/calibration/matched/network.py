"""Puts the original's modules, its survey and the matching together, and refuses a model that is not the original."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch

from nybble._gguf import PathLike
from nybble._models.calibration.matched.matching import Candidate, DifferentValuesError, Matcher
from nybble._models.calibration.matched.modules import Modules
from nybble._models.calibration.matched.names import Names
from nybble._models.calibration.matched.original import Original, Parameters
from nybble._models.calibration.matched.survey import surveyed
from nybble._models.calibration.matched.vocabulary import OriginalVocabulary
from nybble._models.calibration.network import Matrix, Part, block_of
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.conversion.floats import weight_matrices
from nybble._models.conversion.locate import original_files
from nybble._models.conversion.outline import EMBEDDINGS
from nybble._models.conversion.source import Source
from nybble.torch._model import assign

_LISTS = ("enc.blk", "dec.blk", "blk")
"""What llama.cpp calls the lists of blocks, in the order in which they run."""


class MatchedNetwork(Modules):
    """Matched matrices take their values from the file, and all other parameters from the original."""

    def __init__(self, source: Source, model: PathLike) -> None:
        shapes = {tensor.name: tensor.shape for tensor in source.tensors}
        self._matrices = [name for name in weight_matrices(source.architecture, shapes) if len(shapes[name]) <= 3]
        _check_file(source, self._matrices)
        self._source, self.original = source, (original := Original(model, source))
        super().__init__(source, original)
        self._wrong = f"{original.name} is not the model that {source.metadata.origin} was converted from"
        self.vocabulary = OriginalVocabulary(original)
        if self.width != (own := shapes[EMBEDDING][-1]):  # This should not wait for a download.
            raise ValueError(f"{self._wrong}: its embedding is {self.width} wide, and {EMBEDDING} {own}")

    def prepare(self) -> None:
        """Fetches the weights, and reads each matrix of both sides to compare them."""
        source, original, matrices = self._source, self.original, self._matrices
        probe = Modules(source, original)
        self.parameters = probe.parameters = Parameters(original, original.empty_model())
        self.files = [path for path in original_files(original.folder) if path.is_file()]
        self._survey = surveyed(probe, original.name)
        self.set_blocks(self._survey.blocks)
        self._places = {name: index for index, name in enumerate(self.block_names())}
        self._names = Names(source.architecture, len(self._places))
        matcher = Matcher(self, self.parameters)
        try:
            self.parts = [*self._table_parts(matcher), *self._block_parts(matcher, matrices)]
            self.parts += self._output_parts(matcher)
        except DifferentValuesError as error:
            raise ValueError(f"{self._wrong}: {error}, as in another fine-tune") from None
        found = {part.matrix.name for part in self.parts if part.fed_by or not part.swapped}
        self.unmatched = [name for name in matrices if name not in found]
        self._check_share(found)
        hooked = {part.parameter for part in self.parts}
        self.unhooked = [name for name in self._needed() if name not in hooked]

    def floats(self, parameter: str) -> torch.Tensor:
        values = super().floats(parameter)
        if self.output and parameter == f"{self.head}.bias":  # It loses the rows that the file's output layer lacks.
            return values[: self.tensors[self.output].shape[0]]
        return values

    def _table_parts(self, matcher: Matcher) -> Iterator[Part]:
        """An encoder and a decoder each have the embedding, and some models have a second table."""
        tables = sorted(name for name in self._survey.tables if block_of(name, self._places) is None)
        for name in (name for name in EMBEDDINGS if name in self.tensors):
            parts = [part for table in tables if (part := matcher.table(name, self._candidate(table)))]
            if name == EMBEDDING and not parts:
                raise ValueError(f"{self._wrong}: it has no table with the values of {name}")
            if name == EMBEDDING:
                self.tokens = min(self.tensors[name].shape[0], self._candidate(parts[0].parameter).shape[0])
            yield from parts

    def _block_parts(self, matcher: Matcher, matrices: list[str]) -> Iterator[Part]:
        by_block = defaultdict(list)
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if parameter.ndim in (2, 3) and name in self.parameters and self._is_multiplied(name):
                by_block[block_of(name, self._places)].append(self._candidate(name))
        lists = [each for each in _LISTS if any(name.startswith(f"{each}.") for name in matrices)]
        if len(lists) != len(self.blocks):
            raise ValueError(
                f"{self._wrong}: its blocks are in {len(self.blocks)} lists, and the file's in {len(lists)}"
            )
        for prefix, blocks in zip(lists, self.blocks, strict=True):
            for number, block in enumerate(blocks):
                names = [name for name in matrices if name.startswith(f"{prefix}.{number}.")]
                parts = matcher.in_block(names, candidates := by_block[self._places[block]])
                if candidates and not parts:
                    raise ValueError(f"{self._wrong}: no matrix of its {block} is among the file's {prefix}.{number}")
                yield from (self._with_feeder(part, {each.matrix.name for each in parts}) for part in parts)

    def _is_multiplied(self, parameter: str) -> bool:
        """The survey's few tokens do not reach every expert that is a layer of its own."""
        if parameter in self._survey.users:
            return parameter in self._survey.multiplied
        return type(self.model.get_submodule(parameter.rpartition(".")[0])) is torch.nn.Linear

    def _with_feeder(self, part: Part, names: Collection[str]) -> Part:
        """In latent attention, llama.cpp multiplies each head's attn_k_b by the first of that head's queries."""
        name, head = part.matrix
        queries = [each for kind in ("attn_q_b", "attn_q") if (each := name.replace("attn_k_b", kind)) in names]
        if not (part.swapped and ".attn_k_b." in name and queries and head is not None):
            return part
        heads, _, depth = self.tensors[name].shape
        first = head * (self.tensors[queries[0]].shape[0] // heads)
        return replace(part, fed_by=(Matrix(queries[0]), np.arange(first, first + depth)))

    def _output_parts(self, matcher: Matcher) -> list[Part]:
        """Without a match, the model is judged by its last vectors. A file may lack rows that no token has."""
        name, parameter = OUTPUT if OUTPUT in self.tensors else EMBEDDING, f"{self.head}.weight"
        is_there = parameter in self._survey.multiplied and parameter in self.parameters
        if not (part := matcher.table(name, self._candidate(parameter)) if is_there else None):
            self.drop_head()
            return []
        self.output, (rows, depth) = name, self.tensors[name].shape
        if part.own_rows is None and not part.transposed:
            assign(self.model, parameter, torch.empty(rows, depth, device="meta"))
        return [part]

    def _candidate(self, parameter: str) -> Candidate:
        *stack, rows, columns = self.model.get_parameter(parameter).shape
        if parameter not in self.parameters:
            raise ValueError(f"{self._wrong}: it lacks the tensor {parameter}")
        transposed = self._survey.multiplied.get(parameter, False)
        shape = (*stack, columns, rows) if transposed else (*stack, rows, columns)
        return Candidate(parameter, shape, transposed, self._names.of(self.parameters.names(parameter)))

    def _check_share(self, found: Collection[str]) -> None:
        lost, kept = (sum(math.prod(self.tensors[name].shape) for name in names) for names in (self.unmatched, found))
        if lost > kept:
            raise ValueError(
                f"most weights of {self._source.metadata.origin}, such as {self.unmatched[0]}, are not among the "
                f"matrices that {self.original.name} multiplies by; it is another model, or one that keeps them "
                "in a form that nybble cannot follow"
            )

    def _needed(self) -> Iterator[str]:
        """Outside the blocks, what text does not use stays unread, such as a vision tower."""
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        for name, tensor in (*parameters.items(), *self.model.named_buffers(remove_duplicate=False)):
            is_used = name in self._survey.users
            if is_used and name not in self.parameters:
                raise ValueError(f"{self._wrong}: it lacks the tensor {name}")
            may_be_used = name not in parameters or block_of(name, self._places) is not None
            if tensor.is_meta and name in self.parameters and (is_used or may_be_used):
                yield name


def _check_file(source: Source, matrices: Collection[str]) -> None:
    if EMBEDDING not in matrices:
        raise ValueError(f"{source.metadata.origin} has no {EMBEDDING}; only a model that reads text can be run on it")
    for tensor in source.tensors:
        if tensor.name in matrices and tensor.quantized_as:
            raise ValueError(
                f"{tensor.origin} is {tensor.quantized_as}, so its values cannot be found in the original; "
                "expected a file in f32, f16 or bf16"
            )
