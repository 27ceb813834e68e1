"""A loaded model computes what the original does, and its weights stay quantized."""

import copy
import json
import sys
from itertools import product

import numpy as np
import pytest

import nybble as nb
from marks import slow_except
from reference import run_python
from tiny_models import (
    MODELS,
    VOCABULARY,
    decoded_by_gguf,
    logits,
    nybble_torch,
    original_model,
    relative_rms,
    save_model,
    torch,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=100).tolist()
CONFIG_KEYS = (
    *("vocab_size", "max_position_embeddings", "tie_word_embeddings", "rms_norm_eps", "layer_norm_epsilon"),
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size", "n_inner"),
    *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
)


@pytest.mark.parametrize("name", MODELS)
def test_a_float_file_gives_the_original_model(checkpoint, converted, name):
    original, loaded = original_model(checkpoint(name)), nybble_torch.from_pretrained(converted(name, "f32"))
    for key in CONFIG_KEYS:
        assert getattr(loaded.config, key, None) == getattr(original.config, key, None), key
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert relative_rms(logits(loaded, IDS), logits(original, IDS)) < 2e-5
    assert not loaded.training
    assert not any(tensor.is_meta for tensor in (*loaded.parameters(), *loaded.buffers()))


COMMON_TYPES = ["q4_k_m", "q5_k_s", "q4_0", "q5_1", "q8_0", "f16", "bf16"]


@pytest.mark.parametrize(
    ("name", "type"),
    [
        *slow_except("q4_k_m", product(["qwen2", "qwen3", "gpt2"], COMMON_TYPES)),
        *product(["llama-biases"], [*COMMON_TYPES, "q2_k", "q3_k_m", "iq4_xs", "iq4_nl", "mxfp4"]),
    ],
)
def test_a_quantized_file_computes_with_its_decoded_weights(converted, tmp_path, name, type):
    path = converted(name, type)
    expected = logits(decoded_by_gguf(path, tmp_path), IDS)
    for activations, tolerance in (("float", 2e-5), ("int16", 1e-3), ("auto", 0.05)):
        actual = logits(nybble_torch.from_pretrained(path, activations=activations), IDS)
        assert relative_rms(actual, expected) < tolerance, activations


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "gpt2"])
def test_generation_with_a_cache_and_a_padded_batch(converted, tmp_path, name):
    path = converted(name, "q8_0")
    ids, mask = torch.tensor([IDS[:6], IDS[6:12]]), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    options = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    actual = nybble_torch.from_pretrained(path, activations="float").generate(ids, **options)
    assert actual.tolist() == decoded_by_gguf(path, tmp_path).generate(ids, **options).tolist()


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "gpt2"])
@pytest.mark.parametrize("type", ["q4_k_m", "f16"])
def test_modules_keep_their_class_and_weights_their_shape(checkpoint, converted, name, type):
    original, loaded = original_model(checkpoint(name)), nybble_torch.from_pretrained(converted(name, type))
    assert [module.__class__ for module in loaded.modules()] == [module.__class__ for module in original.modules()]
    assert loaded.num_parameters() == original.num_parameters()
    for (key, weight), expected in zip(loaded.named_parameters(), original.parameters(), strict=True):
        assert (weight.shape, weight.dtype, weight.device) == (expected.shape, expected.dtype, expected.device)
        exact = weight.ndim == 1 or key.endswith(("wpe.weight", "mlp.gate.weight"))
        assert isinstance(weight, nybble_torch.QuantizedWeight) != exact, key
        if isinstance(weight, nybble_torch.QuantizedWeight):
            assert relative_rms(weight.dequantize(), expected.detach()) < 0.1, key


def test_a_tied_pair_is_one_buffer_and_a_gathered_table_stays_unpacked(converted):
    tied, untied = (nybble_torch.from_pretrained(converted(name, "q4_k_m")) for name in ("qwen2", "llama"))
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    assert tied.lm_head.weight.quantized.layout == untied.lm_head.weight.quantized.layout == "packed"
    assert untied.model.embed_tokens.weight.quantized.layout == "rows"


def test_nothing_expands_to_float_unasked(converted, needs, tmp_path):
    model = nybble_torch.from_pretrained(converted("llama", "q4_k_m"))
    weight, x = model.lm_head.weight, torch.ones(1, 256)
    for operation in (
        weight.sum,
        weight.zero_,
        lambda: weight[:, :32],
        lambda: torch.cat([weight, x]),
        lambda: weight * 2,
    ):
        with pytest.raises(TypeError):
            operation()
    for export in (x.add, np.asarray, np.from_dlpack, torch.Tensor.tolist):
        with pytest.raises(TypeError, match="dequantize"):
            export(weight)
    with pytest.raises(TypeError, match="float64"):
        weight.double()
    with pytest.raises(TypeError, match="dequantize"):
        needs("safetensors.torch").save_file({"weight": weight}, tmp_path / "model.safetensors")
    assert "q6_k" in repr(weight)
    assert torch.equal(x @ weight.T, model.lm_head(x))


def test_ordinary_handling_keeps_the_model_quantized(converted):
    model = nybble_torch.from_pretrained(converted("qwen2", "q8_0"))
    expected = logits(model, IDS)
    duplicate = copy.deepcopy(model).to("cpu").float()
    np.testing.assert_array_equal(logits(duplicate, IDS), expected)
    narrow = duplicate.to(torch.bfloat16)
    assert isinstance(narrow.state_dict()["lm_head.weight"], nybble_torch.QuantizedWeight)
    actual = narrow(torch.tensor([IDS])).logits[0]
    assert actual.dtype == torch.bfloat16
    assert relative_rms(actual.float(), expected) < 0.1
    np.testing.assert_array_equal(logits(model, IDS), expected)


def test_assigning_data_takes_effect_or_is_refused(converted):
    model = nybble_torch.from_pretrained(converted("llama", "q4_k_m")).share_memory()
    up, gate = model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.gate_proj
    x = torch.ones(1, up.in_features)
    with pytest.raises(TypeError, match="replace the parameter"):
        up.weight.data = torch.zeros(up.weight.shape)
    assert not torch.equal(up(x), gate(x))
    up.weight.data = gate.weight.data
    assert torch.equal(up(x), gate(x))
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(up.weight)


def test_views_and_casts_work_in_inference_mode(converted):
    model = nybble_torch.from_pretrained(converted("llama", "q8_0"))
    expected = model.lm_head.weight.dequantize()
    with torch.inference_mode():
        weight = model.state_dict()["lm_head.weight"]
        for view in (weight.T, weight.mT, weight.t(), weight.transpose(0, -1), weight.permute(1, 0)):
            assert torch.equal(view.dequantize(), expected.T)
        assert torch.equal(weight.transpose(1, 1).half().dequantize(), expected.half())


def test_a_file_s_table_can_be_overwritten(converted):
    """The file's own mapping is read-only."""
    model, other = (nybble_torch.from_pretrained(converted("llama", "q8_0")) for _ in range(2))
    other.model.embed_tokens.weight.copy_(torch.ones(VOCABULARY, 256))
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model.model.embed_tokens(torch.tensor(3)), torch.ones(256), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, _: tensors.pop("blk.1.ffn_up.weight"), "blk.1.ffn_up.weight is missing"),
        (lambda tensors, _: tensors.pop("token_embd.weight"), "token_embd.weight is missing"),
        (lambda tensors, _: tensors.update(extra=np.ones(2, np.float32)), "extra is unexpected"),
        (lambda _, keys: keys.update({"llama.feed_forward_length": 64}), r"\[512, 256\].*\[64, 256\]"),
        (lambda _, keys: keys.update({"general.architecture": "mamba"}), "'mamba'"),
        (lambda _, keys: keys.update({"llama.rope.dimension_count": 16}), "dimension_count is 16; expected 32"),
        (lambda _, keys: keys.update({"llama.rope.scaling.type": "longrope"}), "'longrope'"),
        (lambda _, keys: keys.pop("llama.block_count"), "block_count is missing"),
    ],
)
def test_a_file_that_does_not_hold_the_model_it_describes(converted, tmp_path, change, cause):
    file = nb.load(converted("llama", "q8_0"))
    tensors, metadata = dict(file), dict(file.metadata)
    change(tensors, metadata)
    nb.save(tmp_path / "other.gguf", tensors, metadata)
    with pytest.raises(ValueError, match=f"other.gguf.*{cause}"):
        nybble_torch.from_pretrained(tmp_path / "other.gguf")


def test_unknown_activations(converted):
    with pytest.raises(ValueError, match=r"'int4'.*int16"):
        nybble_torch.from_pretrained(converted("llama", "q8_0"), activations="int4")


_MEASURE = """
import json, sys
import torch
import nybble.torch
from resident import status

def run(path):
    model = nybble.torch.from_pretrained(path)
    model(torch.tensor([[1, 2]]))
    return model

run(sys.argv[1])  # A small model loads the code that both need.
before = status("VmRSS")
model = run(sys.argv[2])
print(json.dumps([status("VmRSS") - before, status("VmHWM") - before]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "width"), [("llama", {"intermediate_size": 8192}), ("qwen3moe", {"moe_intermediate_size": 1024})]
)
def test_a_loaded_model_takes_about_the_size_of_its_file(converted, require, tmp_path, name, width):
    require(sys.platform == "linux", "resident memory is read from /proc")
    sizes = {**width, "num_hidden_layers": 8, "vocab_size": 16384, "tie_word_embeddings": True}
    report = nb.convert(save_model(tmp_path / "model", name, **sizes), tmp_path / "large.gguf", type="q8_0")
    resident, peak = json.loads(run_python(_MEASURE, converted(name, "q8_0"), report.path))
    assert resident < 1.15 * report.output_bytes
    assert peak < 1.3 * report.output_bytes


def test_a_quantized_bias_is_put_in_the_order_of_its_rows(converted, tmp_path):
    file = nb.load(converted("llama-biases", "f32"))
    bias = nb.quantize(file["blk.0.attn_q.bias"], "q8_0")
    nb.save(path := tmp_path / "bias.gguf", {**file, "blk.0.attn_q.bias": bias}, file.metadata)
    loaded, decoded = nybble_torch.from_pretrained(path), decoded_by_gguf(path, tmp_path)
    torch.testing.assert_close(loaded.state_dict(), decoded.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "divisor", "cause"),
    [("llama", 0, "a positive float"), ("llama-dynamic", 2, "dynamic_factor"), ("qwen2-yarn", 2, "yarn")],
)
def test_rope_divisors_must_be_positive_and_the_only_scaling(converted, tmp_path, name, divisor, cause):
    file, divisors = nb.load(converted(name, "f32")), np.full(16, divisor, np.float32)
    nb.save(path := tmp_path / "rope.gguf", {**file, "rope_freqs.weight": divisors}, file.metadata)
    with pytest.raises(ValueError, match=f"rope_freqs.weight .*{cause}"):
        nybble_torch.from_pretrained(path)
