"""What each weight of a torch model is for, which decides its format in a mix."""

import re
from collections.abc import Sequence

from torch import nn

from nybble._models.conversion.architectures import ARCHITECTURES
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.conversion.outline import Outline
from nybble.torch._layers import Use

# Patterns for the end of a module's name, for each of the roles that some mix gives a format of its own. diffusers'
# to_q, to_k and to_v are not among them, since `fuse_qkv_projections` needs the three in one format.
_ROLES = {
    "attn_v": r"v_proj|value|v|v_lin|wv|c_attn|qkv|qkv_proj|Wqkv|query_key_value",
    "attn_k": r"k_proj|key|k|k_lin|wk",
    "attn_q": r"q_proj|query|q|q_lin|wq",
    "attn_output": r"o_proj|out_proj|out_lin|o|(attn|attention)\.(c_proj|proj|dense|output\.dense|wo)",
    "ffn_down": r"down_proj|fc2|w2|wo|lin2|linear2|c_proj|output\.dense|dense_4h_to_h",
    "ffn_up": r"(gate|up|gate_up)_proj|fc1|w1|w3|wi|wi_[01]|lin1|linear1|c_fc|intermediate\.dense|dense_h_to_4h",
}
_PATTERNS = {role: re.compile(rf"(^|\.)({pattern})$") for role, pattern in _ROLES.items()}
_OUTPUT = re.compile(r"(^|\.)(lm_head|proj_out|embed_out|classifier)$|^(head|output)$")


class Roles:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        heads = (getattr(module, "get_output_embeddings", lambda: None)() for module in model.modules())
        self._outputs = {id(head) for head in heads if head is not None}
        self._config = next((module.config for module in model.modules() if hasattr(module, "config")), None)

    def is_output(self, uses: Sequence[Use]) -> bool:
        """Whether a weight is the output layer, or a table that is tied to a linear layer."""
        tied = len({use.is_table for use in uses}) == 2
        return tied or any(id(use.module) in self._outputs or _OUTPUT.search(_path(use)) for use in uses)

    def of(self, uses: Sequence[Use]) -> tuple[str, Outline]:
        """The name that a weight would have in a GGUF file, and the outline of the layers that it is among."""
        use = uses[0]
        layer, layers = self._place(use.path)
        outline = _outline(self._config, layers)
        if self.is_output(uses):
            return OUTPUT, outline
        if use.is_table:
            return EMBEDDING, outline
        return f"blk.{layer}.{_role(use)}.weight" if layers else "other", outline

    def _place(self, path: str) -> tuple[int, int]:
        """A module's index in the outermost list that holds it, and that list's length, or 0 if there is none."""
        module = self._model
        for part in path.split(".") if path else ():
            if isinstance(module, nn.ModuleList) and part.isdecimal():
                return int(part), len(module)
            module = module.get_submodule(part)
        return 0, 0


def _outline(config: object, layers: int) -> Outline:
    """Reads from a transformers config what a GGUF file would say, so that both get the same formats."""

    def count(attribute: str, default: int) -> int:
        return value if type(value := getattr(config, attribute, None)) is int and value > 0 else default

    kind = getattr(config, "model_type", None)
    name = next((architecture.name for architecture in ARCHITECTURES if kind == architecture.model_type), "other")
    heads, experts = count("num_attention_heads", 1), count("num_local_experts", count("num_experts", 0))
    return Outline(name, layers, False, heads, count("num_key_value_heads", heads), experts)


def _role(use: Use) -> str:
    if use.is_stack:
        is_down = use.attribute == "down_proj" or use.path.endswith("mlp.output_linear")  # The second is JetMoE's.
        return "ffn_down_exps" if is_down else "ffn_up_exps"
    return next((role for role, pattern in _PATTERNS.items() if pattern.search(_path(use))), "other")


def _path(use: Use) -> str:
    """The layer's path as it was before PEFT moved the layer into an adapter.

    torch's attention has its projections as parameters, such as `v_proj_weight`, which count as layers of that name.
    """
    path = use.path.removesuffix(".base_layer")
    if isinstance(use.module, nn.MultiheadAttention):
        return f"{path}.{use.attribute.removesuffix('_weight').replace('in_proj', 'qkv')}"
    return path
