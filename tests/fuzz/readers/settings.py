"""A checkpoint's config, generation config, pooling and model card, and the GGUF keys that they become.

Each is refused by name. What is accepted can be saved, and is read back from the keys as the same model.
"""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import yaml

import nybble as nb
from families import FAMILIES
from nybble._models.conversion.architectures import architecture_of_metadata, read_config
from nybble._models.conversion.architectures.base import EMBEDDING, OUTPUT
from nybble._models.conversion.architectures.settings import Header
from nybble._models.conversion.description import describe
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.generation import Generation, stored_settings
from nybble._models.conversion.pooling import read_pooling
from nybble._models.conversion.source import SourceTensor
from nybble.torch._skeleton import _config
from nybble.torch._tokenizer import generation_config_of
from readers import cases
from readers.harness import Skipped, as_json, as_metadata, building, damaged, refusals_name, write_json

_TOKENS = 640
_SIZES = {
    **{"vocab_size": _TOKENS, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 256},
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_VARIANTS = (
    {"model_type": "llama", "rope_scaling": _LLAMA3, "rope_theta": 500.0, "attention_bias": True},
    {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    {"model_type": "mistral", "sliding_window": 64},
    {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1},
)
_GENERATION = {
    **{"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1},
    **{"eos_token_id": [2, 5], "pad_token_id": 0, "suppress_tokens": [7], "stop_strings": ["END"], "max_length": 99},
    **{"bad_words_ids": [[3, 4]], "sequence_bias": [[[9], -1.5]], "exponential_decay_length_penalty": [8, 1.1]},
    **{"sequence": "top_k;temperature", "mirostat": 0, "penalty_last_n": -1},
}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_POOLING = {
    "modules.json": [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in _MODULES.items()],
    "1_Pooling/config.json": {"pooling_mode_cls_token": True, "include_prompt": True},
    "sentence_bert_config.json": {"max_seq_length": 64, "model_args": {"dtype": "float32"}},
    "config_sentence_transformers.json": {"prompts": {"query": "Q: "}, "default_prompt_name": None},
}
_CARD = {
    **{"license": "mit", "license_link": "LICENSE", "model_name": "Tiny-1B-Instruct-v0.1", "tags": ["chat"]},
    **{"language": ["en", "no"], "base_model": ["org/Tiny-1B", "https://huggingface.co/org/Other"]},
    **{"datasets": [{"name": "Set", "organization": "Org"}, "org/set-v2"], "model_creator": "Org"},
}


def seeds():
    configs = [_SIZES | each for each in _VARIANTS]
    for family in FAMILIES.values():
        text = {"model_type": family.model_type, **_SIZES, **family.config}
        text = {key: value for key, value in text.items() if key not in family.lacks}
        configs.append({**family.tower, "text_config": text} if family.tower else text)
    found = [cases.encoded("config", {"config.json": config}) for config in configs]
    for config in configs:
        _, _, metadata, shapes, _ = _converted(Fields(config, ""))
        kept = {name: shapes[name] for name in (EMBEDDING, OUTPUT) if name in shapes}
        found.append(cases.encoded("config keys", {"keys": as_json(metadata), "shapes": kept}))
    with tempfile.TemporaryDirectory() as folder:
        keys = as_json(Generation(Path(folder), Fields(_GENERATION, ""), _TOKENS).keys())
    return [
        *found,
        *(cases.encoded("generation", {name: _GENERATION}) for name in ("generation_config.json", "config.json")),
        cases.encoded("generation keys", {"keys": keys}),
        cases.encoded("pooling", _POOLING),
        cases.encoded("pooling", _POOLING | {"1_Pooling/config.json": {"pooling_mode": ["mean"]}}),
        cases.encoded("card", {"header": _CARD, "damage": [], "config": {"_name_or_path": "org/Tiny-1B"}}),
    ]


mutate = cases.Mutator(
    seeds,
    *(f"_models/conversion/{name}.py" for name in ("architectures/*", "description", "generation", "pooling")),
)


def check(data, folder):
    kind, parts = cases.decoded(data)
    if kind is None:
        raise Skipped
    _CHECKS[kind](parts, folder)


def _converted(config):
    architecture, model = read_config(config, [])
    vectors = architecture.setting_tensors(model)
    shapes = {spec.name: spec.shape for spec in architecture.tensors(model)}
    metadata = {"general.architecture": architecture.name} | architecture.to_metadata(model)
    return architecture, model, metadata, shapes, {name: np.array(each, np.float32) for name, each in vectors.items()}


def _saved(metadata, folder):
    """The keys as they come back from a file."""
    nb.save(path := folder / "model.gguf", {}, metadata)
    return Fields(nb.load(path).metadata, path)


def _loaded(metadata, shapes, vectors):
    architecture = architecture_of_metadata(metadata)
    shapes = shapes | {name: values.shape for name, values in vectors.items()}
    return architecture, architecture.from_metadata(Header(metadata, shapes, vectors.get))


def _check_config(parts, folder):
    write_json(folder, parts)
    with refusals_name(folder):
        _, _, metadata, shapes, vectors = _converted(Fields.read(folder / "config.json"))
    for key, values in (metadata | vectors).items():
        assert np.asarray(values).dtype.kind != "f" or np.isfinite(values).all(), key
    architecture, model = _loaded(saved := _saved(metadata, folder), shapes, vectors)
    assert {spec.name: spec.shape for spec in architecture.tensors(model)} == shapes
    is_idle = 1 in (value for key, value in metadata.items() if key.endswith("scaling.factor"))
    again = {key: value for key, value in metadata.items() if is_idle and ".rope.scaling." in key}
    again |= architecture.to_metadata(model)
    for key, value in metadata.items():
        if isinstance(value, np.floating):
            assert math.isclose(again[key], value, rel_tol=1e-6), key
        else:
            assert key == "general.architecture" or np.array_equal(again[key], value), key
    with refusals_name(folder):
        _config(architecture, model, saved)


def _check_config_keys(parts, folder):
    with building():
        metadata = _saved(as_metadata(parts["keys"]), folder)
        shapes = {name: nb.zeros(shape, "f32").shape for name, shape in parts["shapes"].items()}
    with refusals_name(folder):
        architecture, model = _loaded(metadata, shapes, {})
        config = _config(architecture, model, metadata)
    assert all(min(spec.shape) > 0 for spec in architecture.tensors(model))
    assert (config.vocab_size, config.hidden_size) == (shapes[EMBEDDING][0], model.width)


def _check_generation(parts, folder):
    write_json(folder, parts)
    with refusals_name(folder):
        generation = Generation(folder, Fields.read(folder / "config.json", optional=True), _TOKENS)
        keys, _ = generation.keys(), generation.notes()
    settings, (original,) = stored_settings(saved := _saved(keys, folder), _TOKENS), parts.values()
    for name in ("temperature", "top_p", "min_p", "repetition_penalty"):
        assert original.get(name) is None or np.float32(settings[name]) == np.float32(original[name]), name
    for name in ("do_sample", "stop_strings", "bad_words_ids", "sequence_bias", "max_length", "num_beams"):
        assert json.dumps(settings.get(name)) == json.dumps(original.get(name)), name
    with refusals_name(folder):
        generation_config_of(saved, _TOKENS)


def _check_generation_keys(parts, folder):
    with building():
        metadata = _saved(as_metadata(parts["keys"]), folder)
    with refusals_name(folder):
        config = generation_config_of(metadata, _TOKENS)
    assert all(0 <= index < _TOKENS for index in (*(config.eos_token_id or ()), *(config.suppress_tokens or ())))


def _check_pooling(parts, folder):
    write_json(folder, parts)
    with refusals_name(folder):
        pooling = read_pooling(folder, 256, 256, False)
    if pooling.type is not None:
        config = parts["1_Pooling/config.json"]
        switched = [key.removeprefix("pooling_mode_") for key, value in config.items() if value is True]
        modes = str(config.get("pooling_mode") or [key for key in switched if key in ("cls_token", "lasttoken")])
        assert pooling.type.name == ("CLS" if "cls" in modes else "LAST" if "last" in modes else "MEAN")


def _check_card(parts, folder):
    """A card is never refused, since it changes no result."""
    with building():
        text = f"---\n{yaml.safe_dump(parts['header'])}---\n# A model\n".encode()
        (folder / "README.md").write_bytes(content := damaged(text, parts["damage"]))
        config, licence = Fields(dict(parts["config"]), ""), dict(parts["header"]).get("license")
    keys, notes = describe(folder, None, config, [SourceTensor(EMBEDDING, (1000, 1000), "f32", "", list)])
    saved = _saved(keys, folder)
    if content == text and not notes and isinstance(licence, str) and licence.isalpha() and licence.lower() != "null":
        assert saved.get("general.license") == licence


_CHECKS = {
    "config": _check_config,
    "config keys": _check_config_keys,
    "generation": _check_generation,
    "generation keys": _check_generation_keys,
    "pooling": _check_pooling,
    "card": _check_card,
}
