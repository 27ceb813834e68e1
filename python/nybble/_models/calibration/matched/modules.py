"""Calls any of transformers' text models in the one way that calibration does."""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch

from nybble._models.calibration.matched.original import Original, Parameters
from nybble._models.calibration.network import Network
from nybble._models.calibration.text import WINDOW
from nybble._models.conversion.outline import first_count
from nybble._models.conversion.source import Source


class Modules(Network):
    """The original's modules, with no blocks or parts yet."""

    parameters: Parameters

    def __init__(self, source: Source, original: Original) -> None:
        super().__init__(source)
        self.model = model = original.empty_model()
        if hasattr(model, "pooler"):  # It follows an encoder's vectors, and many checkpoints lack it.
            model.register_module("pooler", None)
        self.blocks, self.parts, self.unhooked, self.output = [], [], [], None
        own = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        stated = first_count(source.metadata, f"{source.architecture}.context_length", 0)
        self.context = min((count for count in (own, stated) if count > 0), default=WINDOW)
        self._start: int | None = None
        """The token with which a decoder starts, if there is an encoder before it."""
        if "dec" in {name.partition(".")[0] for name in self.tensors}:
            self._start = getattr(model.config, "decoder_start_token_id", None) or 0
        self.width = model.get_input_embeddings().get_parameter("weight").shape[-1]
        head = model.get_output_embeddings()  # type: ignore[no-untyped-call]
        self.head = next((name for name, module in model.named_modules() if module is head), None)
        """The name of the output layer's module."""
        self._positions: torch.Tensor | None = None
        if head is not None:
            head.register_forward_pre_hook(self._at_positions)

    def floats(self, parameter: str) -> torch.Tensor:
        values = self.parameters.read(parameter)
        return values.to(torch.float32 if values.is_floating_point() else values.dtype, copy=True)

    def call(self, ids: torch.Tensor, **options: Any) -> torch.Tensor:
        """A decoder is to repeat the text that its encoder has read."""
        self._positions = options.pop("logits_to_keep", None)
        if self._start is not None:
            options["decoder_input_ids"] = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=self._start)
        return super().call(ids, return_dict=True, **options)

    def drop_head(self) -> None:
        """Has the model give its last vectors, as an encoder does."""
        if self.head is not None:
            self.model.set_submodule(self.head, torch.nn.Identity())
            self.head = None

    def set_blocks(self, blocks: list[list[str]]) -> None:
        """Blocks may share keys and values through a mapping that each is given, as Gemma 3n's do.

        Its contents become a part of each block's result, so that they are kept and brought back with it.
        """
        self.blocks = blocks
        for block in map(self.model.get_submodule, self.block_names()):
            block.forward = partial(_with_shared, block.forward)
            block.register_forward_hook(_without_shared, with_kwargs=True)

    def _at_positions(self, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        """Not every model takes `logits_to_keep`."""
        return inputs if self._positions is None else (inputs[0][:, self._positions],)


def _mappings(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[MutableMapping[Any, Any]]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, MutableMapping)]


def _with_shared(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, list[dict[Any, Any]]]:
    return forward(*args, **kwargs), [dict(mapping) for mapping in _mappings(args, kwargs)]


def _without_shared(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    own, shared = result
    for mapping, contents in zip(_mappings(args, kwargs), shared, strict=False):
        mapping.update(contents)
    return own
