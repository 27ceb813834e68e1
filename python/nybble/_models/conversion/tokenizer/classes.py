"""transformers' tokenizer classes, and the one that AutoTokenizer takes for a folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nybble._models.conversion.fields import Fields
from nybble._models.conversion.tokenizer.definition import Definition


@dataclass(frozen=True)
class TokenizerClass:
    name: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The settings that it assumes where tokenizer_config.json is silent."""
    rebuilds: bool = True
    """Whether it builds a pipeline of its own around tokenizer.json's vocabulary, or takes that file as it is."""
    pre_tokenizer: str | None = None
    """The name of the pre-tokenizer that it builds, if it is for byte-level BPE."""


def _end_of_text(*roles: str) -> dict[str, str | None]:
    return {f"{role}_token": "<|endoftext|>" for role in roles}


GENERIC = TokenizerClass("TokenizersBackend", rebuilds=False)
GPT2 = TokenizerClass("GPT2Tokenizer", _end_of_text("bos", "eos", "unk") | {"pad_token": None}, pre_tokenizer="gpt-2")
QWEN2 = TokenizerClass("Qwen2Tokenizer", _end_of_text("eos", "unk", "pad"), pre_tokenizer="qwen2")
QWEN35 = TokenizerClass("Qwen3_5Tokenizer", _end_of_text("eos", "unk", "pad"), pre_tokenizer="qwen35")
LLAMA = TokenizerClass(
    "LlamaTokenizer", {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "padding_side": "left"}
)
GEMMA = TokenizerClass(
    "GemmaTokenizer",
    {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")} | {"padding_side": "left"},
)
BERT = TokenizerClass(
    "BertTokenizer",
    {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
    | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]},
)
KNOWN = {known.name: known for known in (GENERIC, GPT2, QWEN2, QWEN35, LLAMA, GEMMA, BERT)}
_GENERIC_ALIASES = ("PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")

MISTRAL_TYPES = ("mistral", "mistral3", "mixtral", "ministral", "ministral3")
# The class of each model_type for which transformers does not believe the one that a checkpoint names.
_IMPOSED = {
    "qwen2": QWEN2,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), QWEN35),
    **dict.fromkeys((*MISTRAL_TYPES, "phi3", "olmo2", "glm", "glm4", "glm4_moe", "glm4_moe_lite"), GENERIC),
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"), GENERIC),
}
# The class of each other model_type, for a checkpoint that names none.
_ASSUMED = {
    "gpt2": GPT2,
    "bert": BERT,
    "qwen3_5_text": QWEN35,
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), QWEN2),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), GEMMA),
}


def class_of(settings: Fields, config: Fields, definition: Definition) -> TokenizerClass:
    naming = settings if settings.get("tokenizer_class") else config
    name = naming.text("tokenizer_class").removesuffix("Fast") if naming.get("tokenizer_class") else None
    model_type = config.text("model_type")
    if name is None or (model_type in _IMPOSED and "auto_map" not in settings):  # One that comes with code is believed.
        return (_IMPOSED | _ASSUMED).get(model_type, GENERIC)
    steps = (*definition.pre_tokenizers, *definition.post_processors, *definition.decoders)
    if name in _GENERIC_ALIASES or (name == LLAMA.name and any(step.get("type") == "ByteLevel" for step in steps)):
        return GENERIC
    return KNOWN.get(name, TokenizerClass(name, rebuilds=False))
