"""Llama and its near relatives: RMS norms, rotary positions, grouped queries and a gated feed-forward layer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nybble._conversion import limits
from nybble._conversion.architectures.base import Architecture, Hyperparameters, TensorSpec, layer_specs
from nybble._conversion.fields import Fields
from nybble._conversion.rope import Rope
from nybble._gguf import TensorInfo


class _LlamaFamily(Architecture):
    base_prefix = "model."
    buffers = (".rotary_emb.inv_freq",)
    rope_types: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    default_context = 32768
    default_head_size: int | None = None
    interleaves_rotary_rows = False
    qkv_bias = False
    qk_norm = False

    def from_config(self, config: Fields) -> Hyperparameters:
        config.choice("hidden_act", "silu", "swish")
        width = config.count("hidden_size", most=limits.WIDTH)
        heads = config.count("num_attention_heads", most=limits.HEADS)
        head_size = config.count("head_dim", self.default_head_size or width // heads, most=limits.HEAD_SIZE)
        kv_heads = config.count("num_key_value_heads", heads)
        _check_heads(config, heads, "num_key_value_heads", kv_heads, "head_dim", head_size)
        context = config.count("max_position_embeddings", self.default_context, most=limits.CONTEXT)
        return Hyperparameters(
            vocabulary=config.count("vocab_size", most=limits.VOCABULARY),
            # llama.cpp attends to every earlier token, which is the same thing only within a sliding window.
            context=min(context, self._sliding_window(config) or context),
            width=width,
            layers=config.count("num_hidden_layers", most=limits.LAYERS),
            feed_forward=config.count("intermediate_size", most=limits.WIDTH),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            epsilon=config.number("rms_norm_eps", 1e-6),
            tied=config.flag("tie_word_embeddings", False),
            rope=Rope.from_config(config, head_size, context, self.rope_types),
        )

    def _sliding_window(self, config: Fields) -> int | None:
        if not config.flag("use_sliding_window", False):
            return None
        if "layer_types" in config:
            slides = "sliding_attention" in config.strings("layer_types")
        else:
            full_layers = 0 if config.get("max_window_layers") == 0 else config.count("max_window_layers", 28)
            slides = full_layers < config.count("num_hidden_layers")
        return window_size(config) if slides else None

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        assert model.rope is not None
        return {
            "vocab_size": model.vocabulary,
            "max_position_embeddings": model.context,
            "hidden_size": model.width,
            "num_hidden_layers": model.layers,
            "intermediate_size": model.feed_forward,
            "num_attention_heads": model.heads,
            "num_key_value_heads": model.kv_heads,
            "head_dim": model.head_size,
            "rms_norm_eps": model.epsilon,
            "tie_word_embeddings": model.tied,
            "rope_parameters": model.rope.to_config(model.context),
        }

    def from_metadata(
        self, metadata: Fields, infos: Mapping[str, TensorInfo], rope_divisors: tuple[float, ...]
    ) -> Hyperparameters:
        sizes = self._read_sizes(metadata, infos)
        kv_key, size_key = f"{self.name}.attention.head_count_kv", f"{self.name}.attention.key_length"
        kv_heads = metadata.count(kv_key, sizes["heads"])
        head_size = metadata.count(size_key, sizes["width"] // sizes["heads"], most=limits.HEAD_SIZE)
        _check_heads(metadata, sizes["heads"], kv_key, kv_heads, size_key, head_size)
        metadata.choice(f"{self.name}.attention.value_length", head_size)
        metadata.choice(f"{self.name}.rope.dimension_count", head_size)
        return Hyperparameters(
            **sizes,
            kv_heads=kv_heads,
            head_size=head_size,
            epsilon=metadata.number(f"{self.name}.attention.layer_norm_rms_epsilon"),
            rope=Rope.from_metadata(metadata, f"{self.name}.rope", sizes["context"], rope_divisors),
        )

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        assert model.rope is not None
        return {
            **self._write_sizes(model),
            f"{self.name}.vocab_size": np.uint32(model.vocabulary),
            f"{self.name}.attention.head_count_kv": np.uint32(model.kv_heads),
            f"{self.name}.attention.key_length": np.uint32(model.head_size),
            f"{self.name}.attention.value_length": np.uint32(model.head_size),
            f"{self.name}.attention.layer_norm_rms_epsilon": np.float32(model.epsilon),
            f"{self.name}.rope.dimension_count": np.uint32(model.head_size),
            **model.rope.to_metadata(f"{self.name}.rope"),
        }

    def tensors(self, model: Hyperparameters) -> Iterator[TensorSpec]:
        yield from layer_specs("model.embed_tokens", "token_embd", (model.vocabulary, model.width), bias=False)
        for layer in range(model.layers):
            module, block = f"model.layers.{layer}", f"blk.{layer}"
            yield from layer_specs(f"{module}.input_layernorm", f"{block}.attn_norm", (model.width,), bias=False)
            yield from self._attention(model, f"{module}.self_attn", block)
            yield from layer_specs(
                f"{module}.post_attention_layernorm", f"{block}.ffn_norm", (model.width,), bias=False
            )
            yield from self._feed_forward(model, f"{module}.mlp", block)
        yield from layer_specs("model.norm", "output_norm", (model.width,), bias=False)
        if not model.tied:
            yield from layer_specs("lm_head", "output", (model.vocabulary, model.width), bias=False)

    def _attention(self, model: Hyperparameters, module: str, block: str) -> Iterator[TensorSpec]:
        for part, heads in (("q", model.heads), ("k", model.kv_heads), ("v", model.kv_heads)):
            rotates = part != "v"
            yield from layer_specs(
                f"{module}.{part}_proj",
                f"{block}.attn_{part}",
                (heads * model.head_size, model.width),
                bias=self.qkv_bias or model.attention_bias,
                rotary_heads=heads if rotates and self.interleaves_rotary_rows else 0,
            )
            if rotates and self.qk_norm:
                yield from layer_specs(
                    f"{module}.{part}_norm", f"{block}.attn_{part}_norm", (model.head_size,), bias=False
                )
        shape = (model.width, model.heads * model.head_size)
        yield from layer_specs(f"{module}.o_proj", f"{block}.attn_output", shape, bias=model.attention_bias)

    def _feed_forward(self, model: Hyperparameters, module: str, block: str) -> Iterator[TensorSpec]:
        up = (model.feed_forward, model.width)
        for part, shape in (("gate", up), ("up", up), ("down", up[::-1])):
            yield from layer_specs(f"{module}.{part}_proj", f"{block}.ffn_{part}", shape, bias=model.mlp_bias)


class Llama(_LlamaFamily):
    name = "llama"
    model_types = ("llama", "mistral")
    rope_types = (*_LlamaFamily.rope_types, "llama3")
    default_context = 2048
    interleaves_rotary_rows = True

    def from_config(self, config: Fields) -> Hyperparameters:
        attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
        return replace(super().from_config(config), attention_bias=attention_bias, mlp_bias=mlp_bias)

    def _sliding_window(self, config: Fields) -> int | None:
        return window_size(config) if config.get("model_type") == "mistral" else None

    def to_config(self, model: Hyperparameters) -> dict[str, Any]:
        return {**super().to_config(model), "attention_bias": model.attention_bias, "mlp_bias": model.mlp_bias}

    def from_metadata(
        self, metadata: Fields, infos: Mapping[str, TensorInfo], rope_divisors: tuple[float, ...]
    ) -> Hyperparameters:
        model = super().from_metadata(metadata, infos, rope_divisors)
        return replace(model, attention_bias="blk.0.attn_q.bias" in infos, mlp_bias="blk.0.ffn_up.bias" in infos)


class Qwen2(_LlamaFamily):
    name = "qwen2"
    model_types = ("qwen2",)
    qkv_bias = True

    def from_config(self, config: Fields) -> Hyperparameters:
        model = super().from_config(config)
        if model.heads * model.head_size != model.width:
            raise config.invalid("head_dim", "hidden_size / num_attention_heads, which llama.cpp assumes for qwen2")
        return model


class Qwen3(_LlamaFamily):
    name = "qwen3"
    model_types = ("qwen3",)
    default_head_size: int | None = 128
    qk_norm = True

    def from_config(self, config: Fields) -> Hyperparameters:
        config.choice("attention_bias", False)
        return super().from_config(config)


def window_size(config: Fields) -> int | None:
    """An explicit null turns the window off; a missing key means transformers' default."""
    return None if config.values.get("sliding_window", ...) is None else config.count("sliding_window", 4096)


def _check_heads(fields: Fields, heads: int, kv_key: str, kv_heads: int, size_key: str, head_size: int) -> None:
    if heads % kv_heads:
        raise fields.invalid(kv_key, f"a divisor of the {heads} attention heads")
    if head_size % 2:
        raise fields.invalid(size_key, f"an even head size, not {head_size}")
