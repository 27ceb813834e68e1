"""Which tensors of a model are weight matrices. The others stay floats, whatever the type.

A file names its tensors either as llama.cpp does, or as the PyTorch modules that they came from, which is how diffusion
models are stored. The tables hold glob patterns for a name without its ".weight".
"""

import fnmatch
import re
from collections.abc import Collection, Mapping
from functools import cache

from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT

PROJECTOR = "clip"
"""The architecture of every mmproj file, which holds an encoder of images or sound and its projector."""
DIFFUSION_PREFIX = "model.diffusion_model."
"""What a checkpoint that also holds text encoders puts before the names of the diffusion model's own tensors."""

_LLAMA_CPP = (
    # Norms, and gates that multiply element by element.
    *("*_norm", "*engram_gate"),
    # Routers, and the indexers that choose which tokens to attend to.
    *("*ffn_gate_inp", "*ffn_gate_tid2eid", "*indexer.[qk]_proj"),
    # Positions and token types.
    *("*position_embd*", "*pos_emb*", "*.rel_pos*", "*.attn.pos_[hw]", "*attn_rel_b", "*_ape", "token_types"),
    # Convolutions. Some have only two axes, such as those of state-space layers.
    *("*conv", "*conv1d*", "*conv2d*", "*conv_dw*", "*.patch_embd*", "*.patch_merger*", "*sam.neck.*", "*sam.net_*"),
    # RWKV's decays and low-rank mixers.
    *("*time_mix_first", "*time_mix_[wva][012]", "*time_mix_g[12]", "*time_mix_decay_w[12]", "*time_mix_lerp_fused"),
    # The small matrices with which Gemma 3n mixes its streams.
    *("*altup*", "*laurel*", "*per_layer_model_proj*"),
    # What a projector transposes or takes as its input, which llama.cpp cannot do with blocks.
    *("mm.input_projection", "*query", "*resample_query*", "*.img_pos"),
    # The codebooks of audio models.
    *("*.codebook*", "*mm.a.code_embd*", "a.gen.wav.quant.*"),
)
_INDEXER = ("*indexer.attn_q_b*", "*indexer.attn_k*", "*indexer.proj*")
_INKLING = ("*_clip", "*_res_query", "*attn_rel_bias", "*.loop_*")
# llama-quantize keeps these too, but only in some architectures.
_BY_ARCHITECTURE: Mapping[str, tuple[str, ...]] = {
    "glm5-next": (
        *(*_INDEXER, "*indexer_compressor_gate*", "*hc_*"),
        *("*ssm_[fg]_[ab]", "*ssm_beta", "*attn_kv_a_mqa", "*attn_[kv]_b"),
    ),
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": ("*attn_gate", "*attn_ve_gate", "*mudd_*"),
    "metis16": ("depth_mem_*", "cont_*", "*stream_embd*", "*attn_pass_lora*", "*ffn_exp_embd*", "*hc_*"),
    "vllm-decision2": ("decision.*",),
    "xing4_0": ("*hc_*",),
    "zaya1": ("*ffn_router_*", "*cca_conv_grp*"),
}
_PYTORCH = (
    # The layers that take in the image, the text and the time step.
    *("img_in.*", "img_in", "txt_in.*", "txt_in", "time_in.*", "vector_in.*", "guidance_in.*", "img_emb.*"),
    *("*_embedder", "*_embedder.*", "*_embedding", "*_embedding.*", "time_embed.*", "time_text_embed.*", "label_emb.*"),
    *("conv_in", "input_blocks.0.0", "init_x_linear", "cond_seq_linear", "patchify_proj", "caption_projection.*"),
    *("time_projection.*", "adaln_single.*", "context_refiner.*", "noise_refiner.*", "distilled_guidance_layer.*"),
    # The layers that give the result.
    *("final_layer.*", "final_linear", "modF.*", "norm_out.*", "proj_out", "conv_out", "out.2", "head.*"),
    # Norms, routers and positions.
    *("*norm", "*.ff_i.gate", "*pos_embed*", "*relative_attention_bias"),
    # The autoencoder of a whole checkpoint.
    *("first_stage_model.*", "vae.*"),
)
_LAYER = re.compile(r"(^|\.)blk\.[0-9]")
_SMALLEST_BLOCK = 32


def has_llama_cpp_names(architecture: str, names: Collection[str]) -> bool:
    return architecture == PROJECTOR or any(name in (EMBEDDING, OUTPUT) or _LAYER.search(name) for name in names)


def weight_matrices(architecture: str, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The names of the tensors of a whole model to which a mix applies."""
    if has_llama_cpp_names(architecture, shapes):
        return [name for name, shape in shapes.items() if is_weight_matrix(name, shape, architecture)]
    return [  # In PyTorch, a weight with more than two axes is a convolution's.
        name
        for name, shape in shapes.items()
        if len(shape) == 2 and _may_be_matrix(name.removeprefix(DIFFUSION_PREFIX), shape, _PYTORCH)
    ]


def is_weight_matrix(name: str, shape: tuple[int, ...], architecture: str = "") -> bool:
    """Whether a mix applies to a tensor that has llama.cpp's name. A stack of matrices counts as one."""
    is_kernel = len(shape) > 2 and ("conv" in name or (shape[-1] < _SMALLEST_BLOCK and not name.startswith("blk.")))
    return not is_kernel and _may_be_matrix(name, shape, _LLAMA_CPP + _BY_ARCHITECTURE.get(architecture, ()))


def _may_be_matrix(name: str, shape: tuple[int, ...], floats: tuple[str, ...]) -> bool:
    """A vector stays a vector when it is stored with further axes of length 1."""
    is_vector = sum(extent > 1 for extent in shape) < 2
    return name.endswith(".weight") and not is_vector and not matches(name, floats)


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether one of the glob patterns matches the name without its ".weight"."""
    return _compiled(patterns).match(name.removesuffix(".weight")) is not None


@cache
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
