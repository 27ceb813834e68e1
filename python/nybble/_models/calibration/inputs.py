"""Records what the matrices of one block are given."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch

from nybble._models.calibration.network import Matrix, Part
from nybble._models.calibration.weights import Weights
from nybble.torch._calibration.outer_products import squares_of
from nybble.torch._calibration.spool import Spool

Kind = Literal["text", "added", "judged"]


class Batch(NamedTuple):
    ids: torch.Tensor
    kind: Kind
    """The user's text; what is added to it to stir other inputs; or the text that checks each step, and fits none."""
    weight: float = 1
    """What each of its tokens counts for in a fit."""


def start_of(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The sum of the directions of the windows' first tokens in x. It is zero for an expert, which gets only some."""
    firsts = x[:: ids.shape[1]] if len(x) == ids.numel() else x[:0]
    return torch.nn.functional.normalize(firsts, dim=1).sum(0)


class Inputs:
    """Matrices that are given the very same tensor, such as Q, K and V, share one record, and so their moments."""

    def __init__(self, weights: Weights, matrices: Collection[Matrix], spool: Spool) -> None:
        self.first_user: dict[Matrix, Matrix] = {}
        """For each matrix that was used, in the order of use, the first one that had the same input."""
        self.squares: dict[Matrix, torch.Tensor] = {}
        """For each first user, the sum of each column's squares over the user's text."""
        self.tokens: Counter[tuple[Matrix, Kind]] = Counter()
        self._weights, self._spool = weights, spool
        self.starts: dict[Matrix, torch.Tensor] = {}
        """For each first user, `start_of` its inputs in the fitted batches."""
        self._batches: dict[tuple[Matrix, bool], list[Batch]] = defaultdict(list)
        self._first_part: dict[Matrix, Part] = {}
        self._fed: dict[Matrix, list[tuple[Part, torch.Tensor]]] = defaultdict(list)
        own = set(matrices)
        for part in weights.network.parts:
            if part.fed_by and part.matrix in own:
                self._fed[part.fed_by[0]].append((part, torch.tensor(part.fed_by[1], device=weights.device)))
        spool.clear()

    @contextmanager
    def recording(self, batch: Batch, kept: Collection[Matrix]) -> Iterator[None]:
        """Watches one call of a block. Only the inputs of the `kept` first users go on the spool."""
        seen: dict[object, tuple[Matrix, torch.Tensor]] = {}  # Holding a tensor keeps its address from being reused.

        def note(part: Part, x: torch.Tensor) -> None:
            # Some models call every expert, with no tokens if need be, and all empty inputs have the same address.
            if not len(x) or self._first_part.setdefault(part.matrix, part) is not part:
                return
            user, _ = seen.setdefault((x.data_ptr(), x.shape, x.stride(), x._version), (part.matrix, x))
            if self.first_user.setdefault(part.matrix, user) != part.matrix:
                return
            self.tokens[part.matrix, batch.kind] += len(x)
            if batch.kind != "judged":
                self.starts[part.matrix] = start_of(x, batch.ids) + self.starts.get(part.matrix, 0)
            if batch.kind == "text":
                self.squares[part.matrix] = squares_of(x) + self.squares.get(part.matrix, 0)
            if part.matrix in kept:
                self.add(part.matrix, batch, x)

        def watch(part: Part, x: torch.Tensor) -> None:
            if not part.swapped:
                note(part, x)
            if part.matrix in self._fed:
                y = self._weights.multiply(part.matrix, x)
                for fed, rows in self._fed[part.matrix]:
                    note(fed, y[:, rows])

        with self._weights.watched(watch):
            yield

    def add(self, matrix: Matrix, batch: Batch, x: torch.Tensor) -> None:
        key = matrix, batch.kind == "judged"
        self._spool[key, len(self._batches[key])] = x
        self._batches[key].append(batch)

    def of(self, matrix: Matrix, judged: bool = False) -> Iterator[torch.Tensor]:
        """Yields the inputs to fit a matrix to, or those to judge it on, in the order of their products."""
        key = self.first_user.get(matrix, matrix), judged
        return (self._spool[key, number] for number in range(len(self._batches[key])))

    def weighted(self, matrix: Matrix) -> Iterator[torch.Tensor]:
        """Yields the inputs to fit a matrix to, scaled so that their squares have their batches' weights."""
        for x, batch in zip(self.of(matrix), self._batches[self.first_user.get(matrix, matrix), False], strict=True):
            yield x if batch.weight == 1 else x.mul_(batch.weight**0.5)

    def judged(self, matrix: Matrix) -> torch.Tensor:
        depth = self._weights.network.tensors[matrix.name].shape[-1]
        nothing = torch.empty(0, depth, dtype=torch.float32, device=self._weights.device)
        return torch.cat([nothing, *self.of(matrix, judged=True)])

    def fitted_tokens(self, matrix: Matrix) -> int:
        user = self.first_user.get(matrix, matrix)
        return self.tokens[user, "text"] + self.tokens[user, "added"]
