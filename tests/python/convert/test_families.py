"""Each family's table, on a tiny random model, against transformers and against llama.cpp and its converter."""

import functools
import json

import numpy as np
import pytest

import nybble as nb
from families import FAMILIES
from their_converter import convert_all
from tiny_models import (
    PROSE,
    VOCABULARY,
    decoded_by_gguf,
    logits,
    logits_of_each_step,
    nybble_torch,
    original_model,
    relative_rms,
    torch,
    with_metadata,
)

each_family = pytest.mark.parametrize("name", FAMILIES)
IDS = np.random.default_rng(0).integers(600, size=80).tolist()


@pytest.fixture(scope="module")
def original(checkpoint):
    return functools.cache(lambda name: original_model(checkpoint(name)))


@pytest.fixture(scope="module")
def theirs(llama_source, checkpoint, tmp_path_factory):
    """The f32 file that llama.cpp's converter makes of each family."""
    root = tmp_path_factory.mktemp("theirs")
    for name in FAMILIES:
        (folder := root / name).mkdir()
        for file in ("config.json", "model.safetensors"):
            (folder / file).symlink_to(checkpoint(name) / file)
        # For Gemma 3, it cuts the embedding to the number of tokens here.
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * VOCABULARY}, "added_tokens": []}))
    options = {name: ("--outtype", "f32", *family.converter_options) for name, family in FAMILIES.items()}
    convert_all(llama_source, [(root / name, "--outfile", root / f"{name}.gguf", *options[name]) for name in FAMILIES])
    return lambda name: root / f"{name}.gguf"


@each_family
def test_llama_cpp_computes_what_the_original_does(llama_cpp, converted, original, name):
    ids, actual = llama_cpp.last_logits(converted(name, "f32"), PROSE)
    assert len(ids) > 50
    assert relative_rms(actual, logits(original(name), ids)[-1]) < FAMILIES[name].tolerance


@each_family
def test_the_tensors_and_keys_are_those_of_llama_cpps_converter(converted, theirs, name):
    ours, expected, only_theirs = nb.load(converted(name, "f32")), nb.load(theirs(name)), FAMILIES[name].only_theirs
    tensors = dict(ours)
    for whole, parts in FAMILIES[name].joined.items():
        tensors[f"blk.0.{whole}.weight"] = np.concatenate([tensors.pop(f"blk.0.{part}.weight") for part in parts])
    assert sorted(tensors) == sorted(set(expected) - set(only_theirs))
    for tensor, values in tensors.items():
        np.testing.assert_allclose(values, expected[tensor], rtol=1e-6, strict=True, err_msg=tensor)
    architecture = expected.metadata["general.architecture"]
    assert ours.metadata["general.architecture"] == architecture
    # We also write keys whose defaults it relies on.
    for key in (key for key in expected.metadata if key.startswith(f"{architecture}.")):
        if key.removeprefix(f"{architecture}.") not in only_theirs:
            np.testing.assert_array_equal(ours.metadata.get(key), expected.metadata[key], strict=True, err_msg=key)


@each_family
def test_our_file_loads_as_the_original(converted, original, name):
    model = nybble_torch.from_pretrained(converted(name, "f32"))
    assert relative_rms(logits(model, IDS), logits(original(name), IDS)) < 1e-5


@each_family
def test_their_file_loads_as_the_original(converted, theirs, original, tmp_path, name):
    from nybble._models.calibration.family import FamilyNetwork
    from nybble._models.calibration.original import run_original
    from nybble._models.conversion.source import open_gguf

    vocabulary = {key: value for key, value in nb.load(converted(name, "f32")).metadata.items() if "tokenizer" in key}
    path, expected = with_metadata(theirs(name), tmp_path, vocabulary), logits(original(name), IDS)
    assert relative_rms(logits(nybble_torch.from_pretrained(path), IDS), expected) < 1e-5
    *_, by_blocks = run_original(FamilyNetwork(open_gguf(path)), torch.tensor([IDS]))
    assert relative_rms(by_blocks.numpy(), expected) < 1e-5


@each_family
def test_it_runs_quantized(converted, original, tmp_path, name):
    from nybble.torch._generating import generating

    path = converted(name, "q8_0")
    model, decoded = nybble_torch.from_pretrained(path, activations="float"), decoded_by_gguf(path, tmp_path)
    floats = sum(each.nbytes for each in model.parameters() if not isinstance(each, nybble_torch.QuantizedWeight))
    assert floats < path.stat().st_size / 2
    assert relative_rms(logits(model, IDS), logits(decoded, IDS)) < 2e-5
    # The median, because rounding can send a token to another expert.
    assert np.median([*map(relative_rms, logits(model, IDS), logits(original(name), IDS))]) < 0.1
    if model.can_generate():
        expected = logits_of_each_step(decoded, IDS[:6], eos_token_id=None)
        with generating(model):
            assert relative_rms(logits_of_each_step(model, IDS[:6], eos_token_id=None), expected) < 2e-5


@each_family
def test_the_commands_run_it_and_compare_it(nybble, checkpoint, converted, original, text, name):
    status, output, errors = nybble("run", path := converted(name, "f32"), "The ferry", "--max-tokens", 3)
    assert (
        (status, "generated" in errors) == (0, True) if original(name).can_generate() else "cannot generate" in errors
    )
    status, output, errors = nybble("compare", checkpoint(name), path, "--text", text, "--tokens", 256, "--json")
    assert status == 0, errors
    result = json.loads(output)["text"]
    assert abs(result["kl_divergence" if original(name).can_generate() else "relative_error"]["value"]) < 1e-5
