"""Matches the tensors of adapter_model.safetensors with the model's tensors that they change."""

from collections.abc import Sequence

from nybble._models.conversion import shards
from nybble._models.conversion.adapter.settings import CONFIG_FILE, WEIGHTS_FILE, AdapterSettings
from nybble._models.conversion.adapter.update import Update
from nybble._models.conversion.architectures.base import ROUTER, TABLES, Architecture
from nybble._models.conversion.architectures.tensors import TensorSpec
from nybble._models.conversion.shards import StoredTensor

_WRAPPERS = "base_model.model."


class AdapterWeights:
    """An adapter's tensors. Each is claimed for the parameter that it changes, and one that is left over is refused."""

    def __init__(self, settings: AdapterSettings, architecture: Architecture) -> None:
        self._settings = settings
        self.path = settings.folder / WEIGHTS_FILE
        if not self.path.exists():
            raise FileNotFoundError(
                f"{settings.folder} has {CONFIG_FILE} and no {WEIGHTS_FILE}; an adapter's weights must be safetensors "
                "(adapter_model.bin is not read, because a pickle can run code)"
            )
        listed = list(shards.tensors_of(self.path))
        own_names = {tensor: tensor.name.removeprefix(_WRAPPERS) for tensor in listed}
        tensors = {architecture.parameter_name(name): tensor for tensor, name in own_names.items()}
        if not listed or len(tensors) < len(listed):
            raise ValueError(f"{self.path} holds no tensors, or one under two names; expected an adapter's weights")
        self._tensors = {name: tensor for name, tensor in tensors.items() if architecture.why_dropped(name) is None}
        if not all(name.endswith(own_names[tensor]) for name, tensor in self._tensors.items()):
            for key in ("rank_pattern", "alpha_pattern"):
                settings.fields.absent(key, "transformers has renamed the modules that the patterns would match")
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

    def update(self, spec: TensorSpec) -> Update | None:
        """The update of a parameter that is no stack."""
        if len(spec.parameter_shape) != 2:
            return None
        module = spec.parameter.removesuffix(".weight")
        # transformers' router is no linear layer, so PEFT adapts its parameter and names it by that.
        name = spec.parameter if f".{ROUTER}." in spec.name else module
        update = self._update(module, name, spec.oriented_shape, is_table=spec.name in TABLES)
        if update:
            self._check_targeted(update, [module], name)
        return update

    def refuse_unused(self) -> None:
        for tensor in self._unused.values():
            raise ValueError(
                f"{self.path}: tensor {tensor.name} is unexpected; it changes no weight of the model in a way that "
                f"{CONFIG_FILE} describes"
            )

    def stack_update(self, specs: Sequence[TensorSpec]) -> Update | None:
        """Finds an adapter of the whole stack from which these tensors are made.

        If a module has two, one is inside the other, as `base_layer`.
        """
        if (spec := specs[0]).per_expert is None:
            return None
        module = spec.parameter.rpartition(".")[0]
        experts, rows, depth = spec.parameter_shape
        own_modules = [str(each.per_expert).replace(".*", "").removesuffix(".weight") for each in specs]
        is_named = "target_modules" in self._settings.fields and all(map(self._settings.targets_module, own_modules))
        for prefix in (module, f"{module}.base_layer"):
            a, b = (self._tensors.get(f"{prefix}.lora_{matrix}.weight") for matrix in "AB")
            if a and b and (b.shape[:1], a.shape[1:]) == ((rows,), (depth,)):
                parts = len(own_modules) if is_named else 1
                update = self._update(prefix, spec.parameter, (rows, depth), experts=experts, parts=parts)
                assert update is not None
                self._check_targeted(update, own_modules, spec.parameter)
                return update
        return None

    def expert_updates(self, spec: TensorSpec) -> dict[int, Update]:
        """Finds the adapters of single experts, which is how they were trained before transformers 5."""
        updates = {}
        for expert in range(spec.shape[0] if spec.per_expert else 0):
            module = str(spec.per_expert).replace("*", str(expert)).removesuffix(".weight")
            if update := self._update(module, module, spec.shape[1:]):
                for key in ("use_rslora", "rank_pattern", "alpha_pattern"):
                    self._settings.fields.absent(key, "transformers 4 and 5 scale an expert's adapter differently")
                self._check_targeted(update, [module], module)
                updates[expert] = update
        return updates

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
