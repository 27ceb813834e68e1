"""An architecture as one table, which serves both converting and loading."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np

from nybble._models.conversion.architectures.settings import Derived, Header, Hyperparameters, Row, Setting, evaluated
from nybble._models.conversion.architectures.tensors import Tensor, TensorSpec, sizes_of
from nybble._models.conversion.fields import Fields

EMBEDDING = "token_embd.weight"
POSITIONS = "position_embd.weight"
OUTPUT = "output.weight"
TABLES = (EMBEDDING, POSITIONS, "token_types.weight")
"""The tensors whose rows are looked up."""
ROUTER = "ffn_gate_inp"
"""The role, within a layer, of the matrix that chooses each token's experts."""
OUTPUT_PARAMETER = "lm_head.weight"

_OUTPUT_ROW = Tensor(OUTPUT, OUTPUT_PARAMETER, ("vocabulary", "width"), when=(lambda model, _: not model.tied,))
# A model with a vision tower keeps its text part under one of these names, depending on the version of transformers.
_TEXT_PART = {r"^language_model\.(?=model\.|lm_head\.)": "", r"^(model\.)?language_model\.": "model."}
_TOWER = r"(model\.)?(vision_tower|multi_modal_projector|visual)\."


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    name: str
    """GGUF's `general.architecture`, which also starts its keys."""
    model_type: str
    defaults: Mapping[str, Any]
    """What transformers takes for the fields that a config lacks."""
    settings: tuple[Row, ...]
    """These must set at least `vocabulary`, `width`, `layers` and `context`, and `tied` if there is an output layer."""
    before: tuple[Tensor, ...]
    layer: tuple[Tensor, ...]
    after: tuple[Tensor, ...]
    """The tensors that follow the layers, apart from the output layer."""

    output: Literal["optional", "required", "tied"] | None = "optional"
    """Whether llama.cpp may take the embedding as the output layer, never does or always does. An encoder has none."""
    claims: Callable[[Fields], bool] = lambda metadata: True
    """Whether a file of this `name` is this table's, where several share the name. The first that claims it has it."""
    with_tower: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The model types that have this one as their `text_config` beside a vision tower, each with its own defaults."""
    layers_module: str = "model.layers"
    base_prefix: str = "model."
    """The prefix that a checkpoint leaves off its tensors' names if it was saved without its output layer."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Regular expressions for the names that checkpoints have and transformers' modules do not, with replacements."""
    dropped: Mapping[str, str] = field(default_factory=lambda: {r".*\.rotary_emb\.inv_freq$": ""})
    """Regular expressions for the stored tensors that are left out, each with a note if the user should know."""
    has_mxfp4: bool = False
    """Whether a checkpoint may have its experts in MXFP4."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """What transformers' class takes beside its config."""

    def from_config(self, config: Fields) -> Hyperparameters:
        """Reads a config.json. A field that is missing gets transformers' default, and one that is null stays null."""
        config, model = Fields({**self.defaults, **config.values}, config.origin), Hyperparameters(self.name)
        with np.errstate(over="ignore"):
            for row in self.settings:
                row.from_config(config, model)
            tensors = {name: np.array(values, np.float32) for name, values in self.setting_tensors(model).items()}
            _check_ranges(self.to_metadata(model) | tensors, config.origin)
        return model

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {model.key(key): value for row in self.settings for key, value in row.to_metadata(model).items()}

    def setting_tensors(self, model: Hyperparameters) -> dict[str, tuple[float, ...]]:
        return {name: values for row in self.settings for name, values in row.to_tensors(model).items()}

    def from_metadata(self, header: Header) -> Hyperparameters:
        model = Hyperparameters(self.name)
        for row in self.settings:
            row.from_metadata(header, model)
        return model

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        """The arguments of transformers' config, with its `model_type`."""
        fields = {name: value for row in self.settings for name, value in row.to_config(model).items()}
        return {"model_type": self.model_type, **fields}

    def tensors(self, model: Hyperparameters) -> Iterator[TensorSpec]:
        """Every tensor that holds weights, in the order of the file."""

        def exists(row: Tensor, layer: int = 0) -> bool:
            return all(condition(model, layer) for condition in row.when)

        yield from (row.spec(model) for row in self.before if exists(row))
        shared: dict[Tensor, TensorSpec] = {}  # All the layers use one copy of a row's indices.
        for layer in range(model.layers):
            for row in (row for row in self.layer if exists(row, layer)):
                if row not in shared:
                    shared[row] = row.spec(model)
                yield shared[row].within(layer, self.layers_module)
        yield from (row.spec(model) for row in self._last_rows() if exists(row))

    def parameter_name(self, stored: str) -> str:
        """The name that transformers' model for text has for a checkpoint's tensor."""
        for pattern, replacement in {**(_TEXT_PART if self.with_tower else {}), **self.renames}.items():
            stored = re.sub(pattern, replacement, stored)
        return stored if stored.startswith((self.base_prefix, "lm_head.")) else self.base_prefix + stored

    def why_dropped(self, parameter: str) -> str | None:
        """None for a tensor that is not left out, or else the note about it, which may be empty."""
        if self.with_tower and re.match(_TOWER, parameter):
            return ""
        return next((note for pattern, note in self.dropped.items() if re.match(pattern, parameter)), None)

    def deciding_fields(self, parameter: str, model: Hyperparameters) -> list[str]:
        """The config's fields that decide whether a parameter exists, and its shape."""
        watcher = _Watcher(model)
        watched = cast(Hyperparameters, watcher)
        rows, layer = (*self.before, *self._last_rows()), 0
        if inner := re.fullmatch(rf"{re.escape(self.layers_module)}\.(\d{{1,9}})\.(.*)", parameter):
            rows, layer, parameter = self.layer, min(int(inner[1]), watcher.layers - 1), inner[2]
        for row in rows:
            if parameter == row.parameter or re.sub(r"\.\d+\.", ".*.", parameter) == row.per_expert:
                all(condition(watched, layer) for condition in row.when)
                sizes_of(row.shape, watched)
        fields: list[str] = []
        for setting in reversed(self.settings):  # A row's value or default can only come from the rows above it.
            if isinstance(setting, Derived) and setting.name in watcher.names:
                evaluated(setting.value, watched)
            elif isinstance(setting, Setting) and setting.name in watcher.names:
                evaluated(setting.default, watched)
                fields[:0] = setting.fields
        return ["model_type", *fields]

    def _last_rows(self) -> tuple[Tensor, ...]:
        return (*self.after, _OUTPUT_ROW) if self.output else self.after


def _check_ranges(settings: Mapping[str, Any], origin: str) -> None:
    """Fields that are each within f32's range can still have a product or a quotient that is not."""
    for name, values in settings.items():
        if isinstance(values, np.floating | np.ndarray) and values.dtype == np.float32:
            sizes = np.abs(values)
            if not np.all(np.isfinite(sizes) & ((sizes == 0) | (sizes >= np.finfo(np.float32).tiny))):
                raise ValueError(f"{origin}: the numbers from which {name} follows put it outside f32's range")


class _Watcher:
    """Stands in for the hyperparameters, and notes which of them are used."""

    def __init__(self, model: Hyperparameters) -> None:
        self._model = model
        self.names: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.names.add(name)
        return getattr(self._model, name)
