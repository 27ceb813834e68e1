"""Reads a Hugging Face model folder as the source of a conversion."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from nybble._models.conversion import quantized, shards
from nybble._models.conversion.adapter import settings as adapter_files
from nybble._models.conversion.adapter.settings import AdapterSettings
from nybble._models.conversion.architectures import read_config
from nybble._models.conversion.architectures.base import OUTPUT_PARAMETER
from nybble._models.conversion.description import CARD_FILE, describe
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.parameters import Parameters
from nybble._models.conversion.pooling import POOLING_FILES, read_pooling
from nybble._models.conversion.source import Shapes, Source
from nybble._models.conversion.tokenizer import TOKENIZER_FILES, read_tokenizer
from nybble._models.conversion.tokenizer.wordpiece import LOWERCASE_KEY

_ROTATIONS_FILE = "hadamard_packing.json"
SETTINGS_FILES = (
    *("config.json", shards.INDEX_FILE, adapter_files.CONFIG_FILE, _ROTATIONS_FILE, quantized.GPTQ_FILE),
    *TOKENIZER_FILES,
    *POOLING_FILES,
)
"""Glob patterns for the files that are read, apart from the weights and the model card."""


def check_readable(folder: Path, quantization: Fields | None) -> None:
    """Refuses weights that are stored in a way that nybble does not read, from the small files alone."""
    if (folder / _ROTATIONS_FILE).exists():
        raise ValueError(f"{folder / _ROTATIONS_FILE} says that the weights are rotated; convert the original")
    if quantization:
        quantized.kind_of(quantization)


def open_checkpoint(
    folder: Path, adapter: AdapterSettings | None, hub_id: str | None, fetch: Callable[[list[str], Shapes], None]
) -> Source:
    """Checks the config and tokenizer before it calls `fetch` with the shards' names, so a refusal needs no download.

    `fetch` also gets the shapes that the config calls for.
    `folder` has the config, the generation config and the weights. An adapter may be in another, which is then the
    model that the user named: its card and its pooling count, and its tokenizer if it has one.
    """
    named_folder = adapter.folder if adapter else folder
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{folder} has no config.json; expected a model as transformers saves it")
    config = Fields.read(folder / "config.json")
    architecture, model = read_config(config, ["--remote", hub_id] if hub_id else [str(folder)])
    quantization = quantized.settings_of(folder, config)
    if quantization and architecture.has_mxfp4 and quantization.get("quant_method") == "mxfp4":
        quantization = None  # Those are the family's original weights, which its table reads.
    check_readable(folder, quantization)
    has_tokenizer = any((named_folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json"))
    # A model with a vision tower may name its special tokens in either config.
    text_config = config.section("text_config").values if config.get("model_type") in architecture.with_tower else {}
    outer = {key: value for key, value in config.values.items() if key in config}
    tokens = Fields({**text_config, **outer}, config.origin)
    tokenizer, notes = read_tokenizer(named_folder if has_tokenizer else folder, folder, tokens, model.vocabulary)
    pooling = read_pooling(named_folder, model.width, model.context, tokenizer.get(LOWERCASE_KEY, False))
    notes += model.notes + pooling.notes

    fetch(shards.shard_names(folder, config), ((spec.name, spec.shape) for spec in architecture.tensors(model)))
    stored = shards.list_tensors(folder, config)
    parameters = Parameters(architecture, model, folder, quantized.read_layers(quantization, stored).values(), adapter)
    if architecture.output:
        if pooling.type is not None and not model.tied and OUTPUT_PARAMETER not in parameters:
            model.tied = True  # A file without an output layer says so, whether or not it is used.
            notes.append("the model has no output layer, so its embeddings mean something and its logits do not")
        parameters.settle_tying()
    tensors = list(parameters.tensors())
    notes += parameters.notes

    description, card_notes = describe(named_folder, hub_id, config, tensors)
    metadata = {"general.architecture": architecture.name} | description | architecture.to_metadata(model) | tokenizer
    if pooling.type is not None:
        metadata[f"{architecture.name}.pooling_type"] = np.uint32(pooling.type)

    weight_files = sorted({tensor.path for tensor in stored.values()})
    weight_files += [adapter.folder / adapter_files.WEIGHTS_FILE] if adapter else []
    found = [path for each in (folder, named_folder) for glob in SETTINGS_FILES for path in sorted(each.glob(glob))]
    settings_files = [path for path in dict.fromkeys([*found, *pooling.files]) if path.is_file()]
    card = named_folder / CARD_FILE if (named_folder / CARD_FILE).is_file() else None
    return Source(Fields(metadata, folder), tensors, weight_files, settings_files, notes + card_notes, card)
