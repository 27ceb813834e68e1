"""Bad input to `convert` gets a message that names the cause, and leaves an existing output whole."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import nybble as nb
from tiny_models import edit_json, edit_weights, save_model

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
UP = "model.layers.1.mlp.up_proj.weight"
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture
def refused(tmp_path):
    def check(model, *words, error=ValueError, **options):
        out = tmp_path / "output" / "out.gguf"
        out.parent.mkdir(exist_ok=True)
        out.write_bytes(b"old")
        with pytest.raises(error) as caught:
            nb.convert(model, out, overwrite=True, **options)
        for word in words:
            assert word in str(caught.value)
        assert "\n" not in str(caught.value)
        assert list(out.parent.iterdir()) == [out]
        assert out.read_bytes() == b"old"

    return check


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"type": "q4_z"}, ["'q4_z'", "q4_k_m", "f16"]),
        ({"type": "q2_k_l"}, ["'q2_k_l'", "q2_k,"]),
        ({"type": "INT4"}, ["'INT4'", "GGUF cannot hold", "q4_k_m"]),
        ({"overrides": {"output.weight": "qint8"}}, ["output.weight", "'qint8'", "GGUF cannot hold", "q8_0"]),
        ({"method": "slow"}, ["'slow'", "fast, best"]),
        ({"imatrix": "importance.dat", "calibrate": "text.txt"}, ["not both"]),
        ({"method": "fast", "calibrate": "text.txt"}, ["'fast'", "'best'"]),
        ({"size": "90 megs"}, ["'90 megs'", "4.5GiB"]),
        ({"overrides": {"output.weight": "q4_k_m"}}, ["output.weight", "'q4_k_m'", "q8_0"]),
        ({"overrides": {"lm_head.weight": "q8_0"}}, ["lm_head.weight", "matches no weight matrix"]),
        ({"overrides": {"output_norm.weight": "q8_0"}}, ["output_norm.weight", "matches no weight matrix"]),
    ],
)
def test_arguments(checkpoint, refused, options, words):
    refused(checkpoint("llama"), *words, **options)


@pytest.mark.parametrize("options", [{"type": None}, {"overrides": ["q8_0"]}])
def test_arguments_of_the_wrong_type(checkpoint, refused, options):
    refused(checkpoint("llama"), *options, error=TypeError, **options)


def test_a_missing_model(refused, tmp_path):
    refused(tmp_path / "absent", "absent", "does not exist", error=FileNotFoundError)
    refused("absent.gguf", "absent.gguf", "does not exist", error=FileNotFoundError)
    refused("", "empty")


def test_an_id_that_cannot_be_fetched(tmp_path):
    command = [sys.executable, "-m", "nybble", "quantize", "someone/absent", tmp_path / "out.gguf"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "someone/absent is not a local path and could not be fetched" in line


@pytest.mark.parametrize(
    ("name", "word"),
    [("config.json", "config.json"), ("tokenizer.json", "save_pretrained"), ("model.safetensors", "pickle")],
)
def test_a_missing_file(editable, refused, name, word):
    folder = editable()
    (folder / name).unlink()
    refused(folder, str(folder), name, word, error=FileNotFoundError)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer(editable, refused, name):
    folder = editable()
    (folder / name).write_text(LFS_POINTER)
    refused(folder, name, "git lfs pull")


@pytest.mark.parametrize("length", [0, 5, 100, -1])
@pytest.mark.parametrize(("name", "cause"), [("model.safetensors", "cut off"), ("tokenizer.json", "not valid JSON")])
def test_a_cut_off_file(editable, refused, name, cause, length):
    path = editable() / name
    path.write_bytes(path.read_bytes()[:length])
    refused(path.parent, name, cause)


_FAINT_YARN = {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.2e-38}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 9}, "qk_rope_head_dim is 9; expected an even number"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.001}, "partial_rotary_factor is 0.001; expected a value"),
        ({"model_type": "llama", "rope_theta": 1 + 1e-9}, "rope_theta is 1.000000001; expected a number above 1"),
        ({"model_type": "llama", "rope_scaling": _FAINT_YARN}, "attn_factor follows put it outside f32's range"),
    ],
)
def test_a_config_whose_file_could_not_be_loaded(refused, tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    refused(tmp_path, "config.json", cause)


def test_a_missing_shard(refused, tmp_path):
    folder = save_model(tmp_path / "model", "llama", shard_size="1MB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    refused(folder, shard.name, "missing", error=FileNotFoundError)


def test_weights_without_their_folder(checkpoint, refused):
    refused(checkpoint("llama") / "model.safetensors", "give its folder")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"model_type": "mamba"}, ["'mamba'", "qwen2", "convert_hf_to_gguf.py", "bf16", "nybble quantize"]),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, ["already quantized", "gptq"]),
        ("llama", {"hidden_size": "256"}, ["hidden_size", "'256'", "integer"]),
        ("llama", {"num_attention_heads": 0}, ["num_attention_heads", "positive"]),
        ("llama", {"vocab_size": None}, ["vocab_size", "missing"]),
        ("llama", {"num_key_value_heads": 3}, ["num_key_value_heads", "divisor"]),
        ("llama", {"hidden_act": "gelu"}, ["hidden_act", "'gelu'", "silu"]),
        ("llama", {"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear"}}, ["partial_rotary_factor", "0.5"]),
        ("llama", {"rope_scaling": {"type": "longrope"}}, ["'longrope'", "yarn"]),
        ("llama", {"rope_scaling": {"type": "linear"}}, ["factor", "missing"]),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, ["beta_fast", "8", "32"]),
        ("qwen2", {"rope_scaling": {"rope_type": "llama3"}}, ["'llama3'"]),
        ("qwen2", {"head_dim": 64}, ["head_dim", "64"]),
        ("qwen3", {"attention_bias": True}, ["attention_bias"]),
        ("qwen3moe", {"mlp_only_layers": [0]}, ["mlp_only_layers", "[0]", "every layer"]),
        ("qwen3moe", {"decoder_sparse_step": 2}, ["decoder_sparse_step", "2", "every layer"]),
        ("qwen3moe", {"norm_topk_prob": False}, ["norm_topk_prob", "False", "normalizes"]),
        ("qwen3moe", {"norm_topk_prob": None}, ["norm_topk_prob", "missing", "normalizes"]),
        ("qwen3moe", {"num_experts_per_tok": 7}, ["num_experts_per_tok", "7", "at most", "6"]),
        ("qwen3moe", {"num_local_experts": 0}, ["num_local_experts", "positive"]),
        ("qwen3moe", {"attention_bias": True}, ["attention_bias"]),
        ("gpt2", {"activation_function": "relu"}, ["'relu'", "gelu_new"]),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, ["scale_attn_by_inverse_layer_idx"]),
    ],
)
def test_a_config_that_a_gguf_file_cannot_carry(editable, refused, name, changes, words):
    folder = editable(name)
    edit_json(folder / "config.json", changes)
    refused(folder, "config.json", *words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda weights: weights.pop(UP), [UP, "missing"]),
        (lambda weights: weights.pop("lm_head.weight"), ["lm_head.weight", "missing"]),
        (lambda weights: weights.update({UP: weights[UP][:500]}), [UP, "[500, 256]", "[512, 256]"]),
        (lambda weights: weights.update({UP: weights[UP].astype(np.int8)}), [UP, "I8", "BF16"]),
        (
            lambda weights: weights.update({"score.weight": np.ones((2, 256), np.float32)}),
            ["score.weight", "unexpected"],
        ),
    ],
)
def test_tensors_that_do_not_match_the_config(editable, refused, change, words):
    folder = editable()
    edit_weights(folder, change)
    refused(folder, str(folder), *words)


@pytest.mark.parametrize(
    ("name", "index", "value", "type"),
    [
        (UP, (417, 203), np.nan, "q4_k_m"),
        (UP, (417, 203), np.inf, "f32"),
        (UP, (417, 203), 1e6, "f16"),
        ("model.norm.weight", (203,), np.nan, "q8_0"),
        ("model.norm.weight", (203,), np.inf, "q8_0"),
    ],
)
def test_a_weight_that_cannot_be_stored(editable, refused, name, index, value, type):
    folder = editable()
    edit_weights(folder, lambda weights: weights[name].__setitem__(index, value))
    refused(folder, "model.safetensors", name, *map(str, index), type=type)


@pytest.mark.parametrize(
    ("stacked", "name", "replace", "words"),
    [
        (False, "3.up_proj.weight", None, ["3.up_proj.weight is missing"]),
        (False, "3.up_proj.weight", np.transpose, ["3.up_proj.weight", "[256, 96]", "[96, 256]"]),
        (False, "3.up_proj.weight", np.int8, ["3.up_proj.weight", "I8"]),
        (False, "6.up_proj.weight", lambda _: np.ones((96, 256), np.float32), ["6.up_proj.weight is unexpected"]),
        (True, "down_proj", None, ["down_proj is missing"]),
        (True, "gate_up_proj", lambda stack: stack[:5], ["gate_up_proj", "[5, 192, 256]", "[6, 192, 256]"]),
        (True, "gate_up_proj", lambda stack: stack.swapaxes(1, 2), ["gate_up_proj", "[6, 256, 192]"]),
        (True, "0.up_proj.weight", lambda _: np.ones((96, 256), np.float32), ["0.up_proj.weight is unexpected"]),
    ],
)
def test_experts_that_do_not_match_the_config(refused, tmp_path, stacked, name, replace, words):
    def change(weights):
        old = weights.pop(f"{EXPERTS}.{name}", None)
        if replace:
            weights[f"{EXPERTS}.{name}"] = np.ascontiguousarray(replace(old))

    folder = save_model(tmp_path / "model", "qwen3moe", stacked=stacked)
    edit_weights(folder, change)
    refused(folder, str(folder), EXPERTS, *words)


@pytest.mark.parametrize(
    ("stacked", "name", "index", "words"),
    [
        (False, "4.up_proj.weight", (71, 203), [f"{EXPERTS}.*.up_proj.weight", "stacked"]),
        (True, "gate_up_proj", (4, 96 + 71, 203), [f"{EXPERTS}.gate_up_proj", "as blk.1.ffn_up_exps.weight"]),
    ],
)
def test_an_expert_that_cannot_be_stored(refused, tmp_path, stacked, name, index, words):
    folder = save_model(tmp_path / "model", "qwen3moe", stacked=stacked)
    edit_weights(folder, lambda weights: weights[f"{EXPERTS}.{name}"].__setitem__(index, np.nan))
    refused(folder, *words, "4, 71, 203")


def test_a_gguf_file_that_is_already_quantized(converted, refused):
    refused(converted("llama", "q8_0"), "token_embd.weight", "already quantized (q8_0)", "f16")


def test_a_cut_off_gguf_file(converted, refused, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(converted("llama", "f32").read_bytes()[:-1000])
    refused(tmp_path / "cut.gguf", "cut.gguf")


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "float.gguf"])
def test_an_output_that_is_an_input(editable, tmp_path, name, link):
    model = editable()
    out = target = model / name
    if name == "float.gguf":
        model = nb.convert(model, target, type="f16").path
    if link:
        link(target, out := tmp_path / "link.gguf")
    before = target.read_bytes()
    with pytest.raises(ValueError, match=f"same file as the input .*{name}"):
        nb.convert(model, out)
    assert target.read_bytes() == out.read_bytes() == before


def test_an_output_that_cannot_be_a_file(checkpoint, tmp_path):
    for folder in (tmp_path, f"{tmp_path}/new/"):
        with pytest.raises(IsADirectoryError, match="is a folder"):
            nb.convert(checkpoint("llama"), folder)
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        nb.convert(checkpoint("llama"), tmp_path / "absent" / "out.gguf")
