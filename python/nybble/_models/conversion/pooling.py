"""How sentence-transformers makes one vector of a text, as the pooling of a GGUF file.

llama.cpp runs the model on the text as it is given, pools, and normalizes unless it is told not to. Whatever else a
model's modules do is refused.
"""

from dataclasses import dataclass, field
from pathlib import Path

from gguf import PoolingType

from nybble._models.conversion.fields import Fields
from nybble._models.conversion.inputs import is_file_name, parse_json, read_model_file

_MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"
_EMBEDDING_FILE = "embedding_config.json"
POOLING_FILES = (_MODULES_FILE, _MODEL_FILE, _TRANSFORMER_FILE, _EMBEDDING_FILE, "[0-9]_*/config.json")
"""Glob patterns for the files that describe the pooling."""

_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
# Before sentence-transformers 5.4, a config had a switch for each mode.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# These arguments for transformers change no vector.
_HARMLESS_ARGUMENTS = ("trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "use_cache", "padding_side")
_DO_IT_YOURSELF = "a GGUF file cannot ask for that; remove the field, and {} yourself"


@dataclass(frozen=True)
class Pooling:
    type: PoolingType | None = None
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_pooling(folder: Path, width: int, context: int, lowers_case: bool) -> Pooling:
    """`lowers_case` says whether the tokenizer does so by itself."""
    if not (folder / _MODULES_FILE).exists():
        # A model that is not for sentence-transformers can name its pooling here, for llama.cpp's converter.
        named = Fields.read(folder / _EMBEDDING_FILE, optional=True).choice("pooling", None, "last_token")
        return Pooling(PoolingType.LAST if named else None)
    modules = _modules(folder / _MODULES_FILE)
    notes = _check_transformer(Fields.read(folder / _TRANSFORMER_FILE, optional=True), context, lowers_case)
    if "Pooling" not in modules:
        return Pooling(notes=notes)
    if not is_file_name(modules["Pooling"].text("path")):
        raise modules["Pooling"].invalid("path", "the name of a folder beside this file")
    config = Fields.read(path := folder / modules["Pooling"].text("path") / "config.json")
    normalizes = "Normalize" in modules
    if normalizes and is_file_name(name := modules["Normalize"].get("path")):
        normalize = Fields.read(folder / name / "config.json", optional=True)
        for key in ("module_input_name", "module_output_name"):
            normalize.choice(key, "sentence_embedding")
    type = _pooling_type(config, normalizes)

    model = Fields.read(folder / _MODEL_FILE, optional=True)
    prompts = model.section("prompts")
    if "default_prompt_name" in model and prompts.get(model.text("default_prompt_name")):
        raise model.invalid("default_prompt_name", f"none: {_DO_IT_YOURSELF.format('put the prompt before each text')}")
    if model.count("truncate_dim", width) < width:
        raise model.invalid("truncate_dim", f"none: {_DO_IT_YOURSELF.format('cut each vector')}")
    if type != PoolingType.LAST and any(prompts.values.values()) and not config.flag("include_prompt", True):
        raise config.invalid("include_prompt", "true, because llama.cpp pools a prompt's tokens with the text's")
    if not normalizes:
        notes.append("the model does not normalize its vectors; llama-server does, unless embd_normalize is -1")
    return Pooling(type, [path], notes)


def _modules(path: Path) -> dict[str, Fields]:
    """Reads the modules by their classes, which must come in the one order that llama.cpp has."""
    listed = parse_json(read_model_file(path), path)
    if not isinstance(listed, list) or not listed or not all(isinstance(module, dict) for module in listed):
        raise ValueError(f"{path} does not hold a list of modules")
    modules: dict[str, Fields] = {}
    expected = ["Transformer", "Pooling", "Normalize"]
    for module in (Fields(module, path) for module in listed):
        package, kind = module.text("type").partition(".")[0], module.text("type").rpartition(".")[2]
        if package == "sentence_transformers" and kind == "Dropout":
            continue
        if package != "sentence_transformers" or [kind] != expected[len(modules) : len(modules) + 1]:
            raise module.invalid("type", f"sentence-transformers' {', '.join(expected)}, in that order and no others")
        if kind == "Transformer":
            module.choice("path", "", ".")
        modules[kind] = module
    return modules


def _check_transformer(settings: Fields, context: int, lowers_case: bool) -> list[str]:
    """Refuses the settings of the Transformer module that llama.cpp cannot follow, and gives notes on the rest."""
    settings.choice("transformer_task", "feature-extraction")
    settings.choice("module_output_name", "token_embeddings")
    if not lowers_case:
        settings.absent("do_lower_case", _DO_IT_YOURSELF.format("lower the case of each text"))
    modalities = settings.section("modality_config")
    modalities.absent("message", _DO_IT_YOURSELF.format("put each text through the chat template"))
    modalities.section("text").choice("method", "forward")
    modalities.section("text").choice("method_output_name", "last_hidden_state")
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"):
        settings.absent(key, "llama.cpp tokenizes each text as it is")
    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"):
        arguments = settings.section(key)
        for name in (name for name in arguments.values if name not in _HARMLESS_ARGUMENTS):
            raise arguments.invalid(name, "none; set it in config.json or the tokenizer's files instead")
    if (longest := settings.count("max_seq_length", context)) < context:
        return [f"sentence-transformers cuts a text after {longest} tokens (max_seq_length), and llama.cpp does not"]
    return []


def _pooling_type(config: Fields, normalizes: bool) -> PoolingType:
    if "pooling_mode" in config:
        keys = ["pooling_mode"]
        is_list = isinstance(config.get("pooling_mode"), list)
        modes = config.strings("pooling_mode") if is_list else [config.text("pooling_mode")]
    else:
        keys = [key for key in _SWITCHES if config.flag(key, False)]
        modes = [_SWITCHES[key] for key in keys] or ["mean"]
    if normalizes and modes == ["mean_sqrt_len_tokens"]:  # It differs from the mean only in length.
        modes = ["mean"]
    if len(modes) != 1 or modes[0] not in _TYPES:
        raise ValueError(
            f"{config.origin}: the pooling is {' and '.join(modes) or 'empty'} ({', '.join(keys)}); "
            f"expected just one of {', '.join(_TYPES)}, which are all that llama.cpp has"
        )
    return _TYPES[modes[0]]
