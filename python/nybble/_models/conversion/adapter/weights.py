"""Matches the tensors of adapter_model.safetensors with the model's tensors that they change."""

from collections.abc import Callable
from functools import partial

from nybble._models.conversion import shards
from nybble._models.conversion.adapter.settings import CONFIG_FILE, WEIGHTS_FILE, AdapterSettings
from nybble._models.conversion.adapter.update import Floats, Update
from nybble._models.conversion.architectures.base import EMBEDDING, POSITIONS, ROUTER, TensorSpec
from nybble._models.conversion.shards import StoredTensor

Change = Callable[[Floats, range], None]
"""A function that changes in place a whole matrix, or the experts of a stack that the range names.

They have their GGUF shape, and their rows in the checkpoint's order.
"""

_WRAPPERS = "base_model.model."


class AdapterWeights:
    """An adapter's tensors. Each is claimed for the parameter that it changes, and one that is left over is refused."""

    def __init__(self, settings: AdapterSettings, full_name: Callable[[str], str]) -> None:
        self._settings = settings
        self.path = settings.folder / WEIGHTS_FILE
        if not self.path.exists():
            raise FileNotFoundError(
                f"{settings.folder} has {CONFIG_FILE} and no {WEIGHTS_FILE}; an adapter's weights must be safetensors "
                "(adapter_model.bin is not read, because a pickle can run code)"
            )
        listed = list(shards.tensors_of(self.path))
        self._tensors = {full_name(tensor.name.removeprefix(_WRAPPERS)): tensor for tensor in listed}
        if not listed or len(self._tensors) < len(listed):
            raise ValueError(f"{self.path} holds no tensors, or one under two names; expected an adapter's weights")
        self._unused = dict(self._tensors)

    def touches(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._tensors)

    def replacement(self, parameter: str) -> StoredTensor | None:
        """A parameter that was trained whole, such as a bias or one of `modules_to_save`, or was saved unchanged."""
        module, _, attribute = parameter.rpartition(".")
        for name in (f"{module}.base_layer.{attribute}", parameter):
            if name in self._tensors:
                self._unused.pop(name, None)
                return self._tensors[name]
        return None

    def changes(self, spec: TensorSpec) -> list[Change]:
        if spec.per_expert:
            return [*self._stack_changes(spec), *self._expert_changes(spec.per_expert, spec.shape)]
        if len(spec.shape) != 2:
            return []
        module, is_table = spec.parameter.removesuffix(".weight"), spec.name in (EMBEDDING, POSITIONS)
        # transformers' router is no linear layer, so PEFT adapts its parameter and names it by that.
        name = spec.parameter if f".{ROUTER}." in spec.name else module
        update = self._update(module, name, spec.shape, is_table=is_table)
        if update is None:
            return []
        self._check_targeted(update, [module], name)
        return [lambda matrix, _: update.apply(matrix)]

    def refuse_unused(self) -> None:
        for tensor in self._unused.values():
            raise ValueError(
                f"{self.path}: tensor {tensor.name} is unexpected; it changes no weight of the model in a way that "
                f"{CONFIG_FILE} describes"
            )

    def _stack_changes(self, spec: TensorSpec) -> list[Change]:
        """Finds an adapter of the whole stack. If a module has two, one is inside the other, as `base_layer`."""
        module = spec.parameter.rpartition(".")[0]
        experts, rows, depth = spec.parameter_shape
        own_modules = [f"{module}.{part}_proj" for part in (("down",) if spec.half is None else ("gate", "up"))]
        is_named = "target_modules" in self._settings.fields and all(map(self._settings.targets_module, own_modules))
        for prefix in (module, f"{module}.base_layer"):
            a, b = (self._tensors.get(f"{prefix}.lora_{matrix}.weight") for matrix in "AB")
            if a and b and (b.shape[:1], a.shape[1:]) == ((rows,), (depth,)):
                parts = len(own_modules) if is_named else 1
                update = self._update(prefix, spec.parameter, (rows, depth), experts=experts, parts=parts)
                assert update is not None
                self._check_targeted(update, own_modules, spec.parameter)
                return [partial(update.apply_to_stack, experts=experts, first_row=(spec.half or 0) * spec.shape[1])]
        return []

    def _expert_changes(self, parameters: str, shape: tuple[int, ...]) -> list[Change]:
        """Finds the adapters of single experts, which is how they were trained before transformers 5."""
        changes: list[Change] = []
        for expert in range(shape[0]):
            module = parameters.replace("*", str(expert)).removesuffix(".weight")
            if update := self._update(module, module, shape[1:]):
                for key in ("use_rslora", "rank_pattern", "alpha_pattern"):
                    self._settings.fields.absent(key, "transformers 4 and 5 scale an expert's adapter differently")
                self._check_targeted(update, [module], module)
                changes.append(partial(update.apply_to_expert, expert=expert))
        return changes

    def _update(
        self,
        prefix: str,
        name: str,
        shape: tuple[int, ...],
        *,
        is_table: bool = False,
        experts: int = 1,
        parts: int = 1,
    ) -> Update | None:
        """Claims one update's tensors, whose names start with `prefix`. `name` is what the config's patterns match."""
        a, b = (f"{prefix}.lora_embedding_{each}" if is_table else f"{prefix}.lora_{each}.weight" for each in "AB")
        if a not in self._tensors and b not in self._tensors:
            return None
        outputs, inputs = shape[::-1] if is_table else shape
        rank = experts * self._settings.rank(name, parts)
        magnitudes = None
        if self._settings.has_magnitudes:
            vector = f"{prefix}.lora_magnitude_vector"
            magnitudes = self._claim(f"{vector}.weight" if f"{vector}.weight" in self._tensors else vector, (outputs,))
        scale = self._settings.scale(name, parts)
        return Update(self._claim(a, (rank, inputs)), self._claim(b, (outputs, rank)), scale, magnitudes, is_table)

    def _claim(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self._tensors:
            raise ValueError(f"{self.path}: tensor {name} is missing; {CONFIG_FILE} and its other tensors call for it")
        self._tensors[name].check(shape, f"the model, with r and rank_pattern in {CONFIG_FILE},")
        self._unused.pop(name, None)
        return self._tensors[name]

    def _check_targeted(self, update: Update, modules: list[str], parameter: str) -> None:
        # An adapter that was trained without the output layer knows the modules by names that lack their first part.
        is_bare = not update.a.name.removeprefix(_WRAPPERS).startswith(modules[0].partition(".")[0])
        names = [module.partition(".")[2] if is_bare else module for module in modules]
        if not all(map(self._settings.targets_module, names)) and not self._settings.targets_parameter(parameter):
            raise ValueError(
                f"{self.path}: tensor {update.a.name} is unexpected; {CONFIG_FILE} leaves its module out, by "
                "target_modules, exclude_modules, layers_to_transform or target_parameters"
            )
