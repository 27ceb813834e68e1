"""The chart of `nybble compare --plot`."""

import heapq
import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from nybble._conversion.report import TensorReport
from nybble._models.conversion.floats import weight_matrices
from nybble._models.conversion.outputs import check_output, refuse_overwriting, writing

if find_spec("matplotlib") is None:
    raise ModuleNotFoundError("drawing needs matplotlib: pip install 'nybble[plots]'", name="matplotlib")

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_KINDS = {"png": "Software", "svg": "Creator", "pdf": "Creator"}
"""Each kind of file, with the metadata field that names the program that made it. All store that uncompressed."""
_MARK = "nybble compare --plot"
_LARGEST_PLOT_BYTES = 16 << 20
_MOST_LINES = 20
_LONGEST_LABEL = 32
_IN_LAYER = re.compile(r"(.+?)\.([0-9]{1,9})\.(.+\.weight)")


class Plot:
    """The chart's file. Its path is checked before the long work, and only a plot that nybble drew is replaced."""

    def __init__(self, path: str, inputs: Iterable[Path]) -> None:
        self._path = check_output(path)
        refuse_overwriting(inputs, self._path)
        self._kind = self._path.suffix[1:].lower()
        if self._kind not in _KINDS:
            raise ValueError(f"the plot is to be {path}; its name must end in one of {', '.join(_KINDS)}")
        self._check_replaceable()

    def save(self, tensors: Sequence[TensorReport]) -> None:
        """Draws a line through the layers for each kind of matrix, and a level line for each matrix outside them."""
        figure = Figure(figsize=(9, 5), layout="constrained")
        axes = figure.subplots()
        roles: dict[str, list[tuple[int, float]]] = {}
        matrices = set(weight_matrices("", {tensor.name: tensor.shape for tensor in tensors}))
        for tensor in (tensor for tensor in tensors if tensor.name in matrices):
            match = _IN_LAYER.fullmatch(tensor.name)
            role, layer = (f"{match[1]}.{match[3]}".removeprefix("blk."), int(match[2])) if match else (tensor.name, -1)
            roles.setdefault(role, []).append((layer, tensor.error))
        worst = heapq.nlargest(_MOST_LINES, roles, key=lambda role: max(error for _, error in roles[role]))
        roles = {role: points for role, points in roles.items() if role in worst}
        lines = []
        for number, points in enumerate(map(sorted, roles.values())):
            layers, errors = [layer for layer, _ in points], [100 * error for _, error in points]
            if layers == [-1]:
                lines.append(axes.axhline(errors[0], linestyle="--", color=f"C{number}"))
            else:
                lines += axes.plot(layers, errors, marker=".", color=f"C{number}")
        axes.set(xlabel="Layer", ylabel="RMS error, % of the weights' RMS", ylim=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for label in figure.legend(lines, list(map(_label, roles)), loc="outside right upper").get_texts():
            label.set_parse_math(False)
        figure.savefig(picture := io.BytesIO(), format=self._kind, dpi=120, metadata={_KINDS[self._kind]: _MARK})
        self._check_replaceable()
        target = self._path.resolve()  # The old plot stays until the new one is whole.
        with writing(self._path), tempfile.TemporaryDirectory(".partial", "nybble-", target.parent) as folder:
            (new := Path(folder, "new")).write_bytes(picture.getvalue())
            if target.exists():
                shutil.copymode(target, new)
            new.replace(target)

    def _check_replaceable(self) -> None:
        if not self._path.exists():
            return
        if self._path.stat().st_size > _LARGEST_PLOT_BYTES or _MARK.encode() not in self._path.read_bytes():
            raise FileExistsError(
                f"{self._path} exists, and is not a plot that nybble drew; choose another name, or remove it"
            )


def _label(role: str) -> str:
    """A line's label is in ASCII, which every font has."""
    return ascii(role.removesuffix(".weight"))[1:-1][:_LONGEST_LABEL]
