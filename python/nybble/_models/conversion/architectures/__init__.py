"""The architectures that can be converted and loaded. A new one is a file with its table, and a row here."""

import reprlib

from nybble._models.conversion.architectures import (
    bert,
    deepseek2,
    gemma2,
    gemma3,
    glm4,
    glm4moe,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    mistral3,
    mixtral,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3moe,
    qwen3next,
    qwen35,
    qwen35moe,
    smollm3,
)
from nybble._models.conversion.architectures.base import Architecture
from nybble._models.conversion.architectures.settings import Hyperparameters
from nybble._models.conversion.fields import Fields
from nybble._system.command import shell_words

ARCHITECTURES = (
    bert.BERT,
    deepseek2.DEEPSEEK2,
    gemma2.GEMMA2,
    gemma3.GEMMA3,
    glm4.GLM4,
    glm4moe.GLM4MOE,
    gpt2.GPT2,
    gpt_oss.GPT_OSS,
    granite.GRANITE,
    mixtral.MIXTRAL,
    mistral.MISTRAL,
    llama.LLAMA,  # It takes the files of its name that the rows above leave.
    mistral3.MISTRAL_SMALL,
    mistral3.MINISTRAL3,
    olmo2.OLMO2,
    phi3.PHI3,
    qwen2.QWEN2,
    qwen3.QWEN3,
    qwen3moe.QWEN3MOE,
    qwen3next.QWEN3NEXT,
    qwen35.QWEN35,
    qwen35moe.QWEN35MOE,
    smollm3.SMOLLM3,
)
_BY_TYPE = {kind: each for each in reversed(ARCHITECTURES) for kind in (each.model_type, *each.with_tower)}
"""The first table for each model type."""


def read_config(config: Fields, location: list[str]) -> tuple[Architecture, Hyperparameters]:
    """Reads a config.json. `location` holds the arguments by which llama.cpp's converter would find the model."""
    kind = config.text("model_type")
    if kind not in _BY_TYPE:
        raise _unsupported(config, location)
    config.absent("configuration_files", "the model would then depend on the version of transformers")
    architecture = _BY_TYPE[kind]
    if has_tower := kind in architecture.with_tower:
        architecture, config = _text_part(config, location)
    config.absent("per_layer_config", "the layers of a GGUF file of this architecture are all alike")
    model = architecture.from_config(config)
    if has_tower:
        model.notes.append("only the text part was converted; llama.cpp's converter makes the vision tower's --mmproj")
    return architecture, model


def _text_part(config: Fields, location: list[str]) -> tuple[Architecture, Fields]:
    """The text part's table and config. The output layer belongs to the whole model, and follows the outer config."""
    kind = config.text("model_type")
    config.choice("is_causal", True, because="only the one in text_config is followed")
    text = Fields(config.typed("text_config", dict, "an object"), f"{config.origin}: text_config")
    for each in ARCHITECTURES:
        if kind in each.with_tower and text.get("model_type", each.model_type) == each.model_type:
            tied = {**each.with_tower[kind], **config.values}.get("tie_word_embeddings")
            output = {"tie_word_embeddings": tied, "final_logit_softcapping": None}
            return each, Fields({**text.values, **output}, text.origin)
    raise _unsupported(text, location)


def _unsupported(config: Fields, location: list[str]) -> ValueError:
    return ValueError(
        f"{config.origin}: model_type is {reprlib.repr(config.get('model_type'))}, and nybble reads checkpoints of "
        f"{', '.join(sorted(_BY_TYPE))}. For any other, run {_two_commands(location)}"
    )


def _two_commands(location: list[str]) -> str:
    return (
        "llama.cpp's converter and then nybble, which needs --original to calibrate or fit a size: "
        f"python convert_hf_to_gguf.py {shell_words(location)} --outtype bf16 --outfile model-bf16.gguf && "
        "nybble quantize model-bf16.gguf model.gguf"
    )


def architecture_of_metadata(metadata: Fields) -> Architecture:
    name = metadata.choice("general.architecture", *sorted({each.name for each in ARCHITECTURES}), required=True)
    return next(each for each in ARCHITECTURES if each.name == name and each.claims(metadata))
