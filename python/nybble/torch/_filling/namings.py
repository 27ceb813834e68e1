"""What published GGUF files call the layers of classes that have other names for them.

Such files keep the names of a model's original code, or take llama.cpp's. Where a file's layer stands for several of
the module's, it holds their rows one after another.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import nn

_Layers = Mapping[str, str]
"""Each layer of the file, with the module's layers that it holds, separated by spaces."""


@dataclass(frozen=True)
class Naming:
    layers: _Layers
    blocks: Mapping[tuple[str, str], _Layers]
    """The layers within each block, by what the file and the module call the list of blocks."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Endings of names that some files have in place of the usual ones."""

    def tensors(self, module: nn.Module) -> Iterator[tuple[str, list[str]]]:
        """Yields each name that a file may have, with the keys that it would fill. The module may lack some."""
        layers = {name: own.split() for name, own in self.layers.items()}
        for (theirs, ours), within in self.blocks.items():
            for index, _ in module.get_submodule(ours).named_children():
                for name, own in within.items():
                    layers[f"{theirs}.{index}.{name}"] = [f"{ours}.{index}.{each}" for each in own.split()]
        for name, paths in layers.items():
            for ending in ("", ".weight", ".bias"):  # A tensor may also stand by itself, in no layer.
                yield name + ending, [path + ending for path in paths]


def _embedder(name: str, first: str, second: str, own: str) -> _Layers:
    return {f"{name}.{first}": f"time_text_embed.{own}.linear_1", f"{name}.{second}": f"time_text_embed.{own}.linear_2"}


_IMAGE_QKV = "attn.to_q attn.to_k attn.to_v"
_TEXT_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_FINAL_LAYER = {"final_layer.adaLN_modulation.1": "norm_out.linear", "final_layer.linear": "proj_out"}

_FLUX = Naming(
    layers={
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        **_embedder("time_in", "in_layer", "out_layer", "timestep_embedder"),
        **_embedder("vector_in", "in_layer", "out_layer", "text_embedder"),
        **_embedder("guidance_in", "in_layer", "out_layer", "guidance_embedder"),
        **_FINAL_LAYER,
    },
    blocks={
        ("double_blocks", "transformer_blocks"): {
            "img_mod.lin": "norm1.linear",
            "img_attn.qkv": _IMAGE_QKV,
            "img_attn.norm.query_norm": "attn.norm_q",
            "img_attn.norm.key_norm": "attn.norm_k",
            "img_attn.proj": "attn.to_out.0",
            "img_mlp.0": "ff.net.0.proj",
            "img_mlp.2": "ff.net.2",
            "txt_mod.lin": "norm1_context.linear",
            "txt_attn.qkv": _TEXT_QKV,
            "txt_attn.norm.query_norm": "attn.norm_added_q",
            "txt_attn.norm.key_norm": "attn.norm_added_k",
            "txt_attn.proj": "attn.to_add_out",
            "txt_mlp.0": "ff_context.net.0.proj",
            "txt_mlp.2": "ff_context.net.2",
        },
        ("single_blocks", "single_transformer_blocks"): {
            "modulation.lin": "norm.linear",
            "linear1": f"{_IMAGE_QKV} proj_mlp",
            "norm.query_norm": "attn.norm_q",
            "norm.key_norm": "attn.norm_k",
            "linear2": "proj_out",
        },
    },
    spellings={"_norm.weight": "_norm.scale"},
)

_SD3 = Naming(
    layers={
        "pos_embed": "pos_embed.pos_embed",
        "x_embedder.proj": "pos_embed.proj",
        "context_embedder": "context_embedder",
        **_embedder("t_embedder", "mlp.0", "mlp.2", "timestep_embedder"),
        **_embedder("y_embedder", "mlp.0", "mlp.2", "text_embedder"),
        **_FINAL_LAYER,
    },
    blocks={
        ("joint_blocks", "transformer_blocks"): {
            "x_block.adaLN_modulation.1": "norm1.linear",
            "x_block.attn.qkv": _IMAGE_QKV,
            "x_block.attn.ln_q": "attn.norm_q",
            "x_block.attn.ln_k": "attn.norm_k",
            "x_block.attn.proj": "attn.to_out.0",
            "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
            "x_block.attn2.ln_q": "attn2.norm_q",
            "x_block.attn2.ln_k": "attn2.norm_k",
            "x_block.attn2.proj": "attn2.to_out.0",
            "x_block.mlp.fc1": "ff.net.0.proj",
            "x_block.mlp.fc2": "ff.net.2",
            "context_block.adaLN_modulation.1": "norm1_context.linear",
            "context_block.attn.qkv": _TEXT_QKV,
            "context_block.attn.ln_q": "attn.norm_added_q",
            "context_block.attn.ln_k": "attn.norm_added_k",
            "context_block.attn.proj": "attn.to_add_out",
            "context_block.mlp.fc1": "ff_context.net.0.proj",
            "context_block.mlp.fc2": "ff_context.net.2",
        }
    },
)

_T5_ENCODER = Naming(
    layers={"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"},
    blocks={
        ("enc.blk", "encoder.block"): {
            "attn_norm": "layer.0.layer_norm",
            **{f"attn_{letter}": f"layer.0.SelfAttention.{letter}" for letter in "qkvo"},
            "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
            "ffn_norm": "layer.1.layer_norm",
            "ffn_gate": "layer.1.DenseReluDense.wi_0",
            "ffn_up": "layer.1.DenseReluDense.wi_1 layer.1.DenseReluDense.wi",  # A model has one of the two.
            "ffn_down": "layer.1.DenseReluDense.wo",
        }
    },
)

_BY_CLASS = {
    "FluxTransformer2DModel": _FLUX,
    "SD3Transformer2DModel": _SD3,
    "T5EncoderModel": _T5_ENCODER,
    "UMT5EncoderModel": _T5_ENCODER,
}


def naming_of(module: nn.Module) -> Naming | None:
    return next((_BY_CLASS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in _BY_CLASS), None)


def swaps_halves(module: nn.Module, key: str) -> bool:
    """Whether a key is of the one norm in which diffusers has the scale's rows first, and the originals the shift's."""
    norm, found, _ = key.rpartition(".linear.")
    return bool(found) and type(module.get_submodule(norm)).__name__ == "AdaLayerNormContinuous"
