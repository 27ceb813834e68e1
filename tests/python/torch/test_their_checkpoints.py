"""Checkpoints that other quantizers' libraries wrote, loaded and converted, against what those libraries decode."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nybble as nb
from paths import ROOT
from tiny_models import (
    logits,
    nybble_torch,
    original_model,
    relative_rms,
    save_model,
    torch,
)
from torch_models import assert_same_model, is_quantized, saved

pytestmark = pytest.mark.filterwarnings("error:.*decoded to floats")
IDS = [5, 17, 300, 41, 8, 639, 2, 77, 130]
# recipe: the format on the kernels, and the GGUF type that holds the codes
LLAMA = {
    "gptq": ("int4", "q4_0"),
    "gptq-zeros": ("int4", "q5_0"),
    "gptq-v2": ("int4", "q5_0"),
    "gptq-8": ("int8", "q8_0"),
    "gptq-8-zeros": ("int8", None),
    "gptq-order": ("int4", None),
    "awq": ("int4", "q5_0"),
    "nf4": ("int8", None),
    "nf4-plain": ("int8", None),
    "fp4": ("int8", None),
    "int4": ("int4", "q4_0"),
    "int4-zeros": ("int4", "q5_0"),
    "int8": ("int8", "q8_0"),
    "int8-plain": ("int8", None),
    "fp8-tensor": ("f8_e4m3", "f8_e4m3"),
    "fp8-row": ("f8_e4m3", None),
    "fp8-block": ("f8_e4m3", None),
    "nvfp4": ("nvfp4", "nvfp4"),
    "deepseek": ("f8_e4m3", None),
    "tool-gptq": ("int4", "q4_0"),
    "tool-awq": ("int4", "q5_0"),
    "tool-round": ("int4", "q4_0"),
    "tool-round-zeros": ("int4", "q5_0"),
    "tool-nf4": ("int8", None),
}
CASES = {("llama", recipe): formats for recipe, formats in LLAMA.items()} | {
    **{("qwen3moe", each): LLAMA[each] for each in ("gptq", "gptq-order", "awq", "nf4", "fp8-tensor", "deepseek")},
    ("qwen3moe", "nvfp4"): ("nvfp4", "nvfp4"),
    ("mixtral", "int4-zeros"): ("int4", "q5_0"),
    ("mixtral", "fp8-tensor"): ("f8_e4m3", None),  # llama.cpp would ignore the scales of its experts.
    ("deepseek2", "deepseek"): ("f8_e4m3", None),
    ("phi3", "gptq"): ("int4", "q4_0"),
    ("gpt2", "gptq"): ("int4", "q4_0"),
    ("gpt2", "nf4"): ("int8", None),
}
EACH = pytest.mark.parametrize(("family", "recipe"), CASES)


def tolerance(recipe, on_kernels=True):
    """As a share of a matrix's largest weight. Some libraries give bf16, and the kernels round a table's levels."""
    if "nf4" in recipe or recipe == "fp4":
        return 0.003 if on_kernels else 1e-6
    return 2**-7 if recipe == "nvfp4" else 2**-8 if recipe.startswith("tool") else 2e-7


@pytest.fixture(scope="module")
def their_checkpoints(require, tiny_models, tmp_path_factory):
    """For each case, the checkpoint, and one of floats with the weights that its library decodes from it."""
    import safetensors.torch

    python = Path(os.environ.get("CACHE", Path.home() / ".cache/nybble")) / "quantizers/bin/python"
    require(python.exists(), "`make quantizers` has not installed the other quantizers")
    root = tmp_path_factory.mktemp("theirs")
    for family in {family for family, _ in CASES}:
        changes = {"llama": {"num_hidden_layers": 1}, "qwen3moe": {"moe_intermediate_size": 192}}.get(family, {})
        save_model(root / family, family, **changes)
    jobs = [each for family, recipe in CASES for each in (root / family, recipe, root / f"{family}-{recipe}")]
    command = [python, ROOT / "tests/python/support/their_quantizers.py", *jobs]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr[-3000:]
    found = {}
    for family, recipe in CASES:
        folder = root / f"{family}-{recipe}"
        floats = shutil.copytree(root / family, root / f"{folder.name}-floats")
        weights = [
            safetensors.torch.load_file(each) for each in (floats / "model.safetensors", folder / "decoded.safetensors")
        ]
        safetensors.torch.save_file(
            {name: each.clone() for name, each in (weights[0] | weights[1]).items()}, floats / "model.safetensors"
        )
        for path in (root / family).glob("tokenizer*"):
            shutil.copy(path, folder)
        found[family, recipe] = folder, floats
    return found


def floats_of(model):
    """The state, with the experts' gate and up as transformers joins them."""
    state = {name: each.dequantize() if is_quantized(each) else each for name, each in model.state_dict().items()}
    for layer in [name.removesuffix("gate_proj") for name in state if name.endswith("experts.gate_proj")]:
        state[f"{layer}gate_up_proj"] = torch.cat([state.pop(f"{layer}{each}_proj") for each in ("gate", "up")], 1)
    return state


@EACH
def test_a_checkpoint_loads_with_the_weights_that_its_library_decodes(their_checkpoints, family, recipe):
    folder, floats = their_checkpoints[family, recipe]
    model, expected = nybble_torch.from_pretrained(folder, activations="float", dtype="float32"), original_model(floats)
    layers = {name: each for name, each in model.named_parameters() if "proj" in name and each.ndim > 1}
    assert {getattr(each, "format", None) for each in layers.values()} == {CASES[family, recipe][0]}
    state = floats_of(model)
    assert state.keys() == expected.state_dict().keys()
    for name, weight in expected.state_dict().items():
        assert (state[name] - weight).abs().max() <= tolerance(recipe) * weight.abs().max(), name
    expected.load_state_dict(state)
    assert relative_rms(logits(model, IDS), logits(expected, IDS)) < 1e-4


@EACH
def test_a_conversion_keeps_the_codes_or_asks_to_round_them_again(their_checkpoints, tmp_path, family, recipe):

    (folder, floats), exact = their_checkpoints[family, recipe], CASES[family, recipe][1]
    expected = nb.load(nb.convert(floats, tmp_path / "floats.gguf", "f32").path)
    if exact is None:
        with pytest.raises(ValueError, match=r"already quantized .*--requantize"):
            nb.convert(folder, tmp_path / "out.gguf")
        report = nb.convert(folder, tmp_path / "again.gguf", "q8_0", "fast", requantize=True)
        assert any("come on top of what they had lost" in note for note in report.notes)
    report = nb.convert(folder, tmp_path / "out.gguf", "q8_0" if exact else "f32", "fast")
    layers = [each for each in report.tensors if each.name.endswith(".weight") and len(each.shape) > 1]
    layers = [each for each in layers if each.name.startswith("blk.") and "gate_inp" not in each.name]
    assert {each.format for each in layers} == {exact or "f32"}
    assert any("without loss" in note for note in report.notes) == bool(exact)
    file = nb.load(report.path)
    for name in (each.name for each in layers):
        values = file[name] if exact is None else nb.dequantize(file[name])
        if (scale := name.replace(".weight", ".scale")) in file:
            values = values * file[scale].reshape(*values.shape[:-2], 1, 1)
        assert np.abs(values - expected[name]).max() <= tolerance(recipe, False) * np.abs(expected[name]).max(), name


@pytest.mark.parametrize("recipe", ["gptq", "awq", "gptq-8"])
def test_llama_cpp_runs_the_moved_codes(their_checkpoints, llama_cpp, tmp_path, recipe):
    folder, floats = their_checkpoints["llama", recipe]
    ours, plain = nb.convert(folder, tmp_path / "ours.gguf", "f16"), nb.convert(floats, tmp_path / "plain.gguf", "f32")
    assert relative_rms(*(llama_cpp.last_logits(each.path, "The ferry left")[1] for each in (ours, plain))) < 0.05


@pytest.mark.parametrize("recipe", ["gptq-order", "deepseek", "nvfp4"])
def test_a_loaded_model_is_saved_and_loaded_with_the_same_bits(their_checkpoints, tmp_path, recipe):
    model = nybble_torch.from_pretrained(their_checkpoints["qwen3moe", recipe][0])
    model.save_pretrained(tmp_path)
    assert_same_model(nybble_torch.from_pretrained(tmp_path), model)
    assert_same_model(torch.load(saved(model), weights_only=False), model)
