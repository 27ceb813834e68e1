"""GPT-2: layer norms, a table of positions, and linear layers that transformers keeps transposed."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nybble._conversion import limits
from nybble._conversion.architectures.base import Architecture, Hyperparameters, TensorSpec, layer_specs
from nybble._conversion.fields import Fields
from nybble._gguf import TensorInfo

_EPSILON_KEY = "gpt2.attention.layer_norm_epsilon"


class GPT2(Architecture):
    name = "gpt2"
    model_types = ("gpt2",)
    base_prefix = "transformer."
    buffers = (".attn.bias", ".attn.masked_bias")

    def from_config(self, config: Fields) -> Hyperparameters:
        config.choice("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")  # All the tanh form.
        config.choice("scale_attn_weights", True)
        config.choice("scale_attn_by_inverse_layer_idx", False)
        config.choice("add_cross_attention", False)
        width, heads = config.count("n_embd", most=limits.WIDTH), config.count("n_head", most=limits.HEADS)
        return Hyperparameters(
            vocabulary=config.count("vocab_size", most=limits.VOCABULARY),
            context=config.count("n_positions", 1024, most=limits.CONTEXT),
            width=width,
            layers=config.count("n_layer", most=limits.LAYERS),
            feed_forward=config.count("n_inner", 4 * width, most=limits.WIDTH),
            heads=heads,
            kv_heads=heads,
            head_size=_head_size(config, "n_head", width),
            epsilon=config.number("layer_norm_epsilon", 1e-5),
            tied=config.flag("tie_word_embeddings", True),
        )

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {
            "vocab_size": model.vocabulary,
            "n_positions": model.context,
            "n_embd": model.width,
            "n_layer": model.layers,
            "n_inner": None if model.feed_forward == 4 * model.width else model.feed_forward,
            "n_head": model.heads,
            "layer_norm_epsilon": model.epsilon,
            "tie_word_embeddings": model.tied,
        }

    def from_metadata(
        self, metadata: Fields, infos: Mapping[str, TensorInfo], rope_divisors: tuple[float, ...]
    ) -> Hyperparameters:
        sizes = self._read_sizes(metadata, infos)
        head_size = _head_size(metadata, "gpt2.attention.head_count", sizes["width"])
        return Hyperparameters(
            **sizes, kv_heads=sizes["heads"], head_size=head_size, epsilon=metadata.number(_EPSILON_KEY)
        )

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {**self._write_sizes(model), _EPSILON_KEY: np.float32(model.epsilon)}

    def tensors(self, model: Hyperparameters) -> Iterator[TensorSpec]:
        width = model.width
        yield from layer_specs("transformer.wte", "token_embd", (model.vocabulary, width), bias=False)
        yield from layer_specs("transformer.wpe", "position_embd", (model.context, width), bias=False)
        for layer in range(model.layers):
            for module, name, shape in (
                ("ln_1", "attn_norm", (width,)),
                ("attn.c_attn", "attn_qkv", (3 * width, width)),
                ("attn.c_proj", "attn_output", (width, width)),
                ("ln_2", "ffn_norm", (width,)),
                ("mlp.c_fc", "ffn_up", (model.feed_forward, width)),
                ("mlp.c_proj", "ffn_down", (width, model.feed_forward)),
            ):
                yield from layer_specs(
                    f"transformer.h.{layer}.{module}",
                    f"blk.{layer}.{name}",
                    shape,
                    bias=True,
                    transposed=len(shape) == 2,
                )
        yield from layer_specs("transformer.ln_f", "output_norm", (width,), bias=True)
        if not model.tied:
            yield from layer_specs("lm_head", "output", (model.vocabulary, width), bias=False)


def _head_size(fields: Fields, heads_key: str, width: int) -> int:
    head_size, remainder = divmod(width, fields.count(heads_key))
    if remainder:
        raise fields.invalid(heads_key, f"a divisor of the width, {width}")
    return head_size
