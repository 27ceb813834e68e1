"""A loaded model's experts stay quantized, and compute what transformers' own loop does with their decoded weights."""

import copy

import numpy as np
import pytest

import nybble as nb
from tiny_models import VOCABULARY, decoded_by_gguf, logits, nybble_torch, relative_rms, torch

IDS = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()
NONE = 6  # One past the last expert.


def experts_of(model):
    return model.model.layers[1].mlp.experts


def reference(path, tmp_path):
    model = decoded_by_gguf(path, tmp_path)
    model.set_experts_implementation("eager")
    return model


def routed(ids):
    """The arguments of a layer of experts, for tokens that go to these."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.as_tensor(ids)
    return torch.randn(len(ids), 256, generator=generator), ids, torch.rand(ids.shape, generator=generator)


@pytest.mark.parametrize("type", ["q2_k", "q3_k_m", "iq4_xs", "q4_k_m", "mxfp4_moe", "q8_0", "f16", "bf16"])
def test_experts_compute_with_their_decoded_weights(converted, tmp_path, type):
    path = converted("qwen3moe", type)
    decoded = reference(path, tmp_path)
    assert (
        relative_rms(logits(nybble_torch.from_pretrained(path, activations="float"), IDS), logits(decoded, IDS)) < 2e-5
    )
    # Rounded activations can change a close choice of expert, so these are compared with the choices fixed.
    arguments = routed(np.random.default_rng(0).integers(NONE, size=(40, 2)))
    errors = {
        mode: relative_rms(
            experts_of(nybble_torch.from_pretrained(path, activations=mode))(*arguments),
            experts_of(decoded)(*arguments),
        )
        for mode in ("int16", "auto")
    }
    assert errors["int16"] < 1e-3
    assert errors["auto"] < 1e-5 if type in ("f16", "bf16") else errors["auto"] < 0.03


@pytest.mark.parametrize("format", ["q8_0", "f32"])
def test_gate_and_up_may_have_different_formats(checkpoint, tmp_path, format):
    overrides = {"blk.1.ffn_up_exps.weight": format, "blk.0.ffn_down_exps.weight": format}
    path = nb.convert(checkpoint("qwen3moe"), tmp_path / "out.gguf", type="q4_k", overrides=overrides).path
    model = nybble_torch.from_pretrained(path, activations="float")
    formats = {name: weight.quantized.format for name, weight in experts_of(model).named_parameters()}
    assert formats == {"gate_proj": "q4_k", "up_proj": format, "down_proj": "q5_0"}
    assert relative_rms(logits(model, IDS), logits(reference(path, tmp_path), IDS)) < 2e-5


def test_an_id_one_past_the_last_is_no_expert(converted, tmp_path):
    path = converted("qwen3moe", "q4_k_m")
    experts = experts_of(nybble_torch.from_pretrained(path, activations="float"))
    x, ids, weights = routed([[0, NONE], [NONE, 5], [NONE, NONE], [3, 2]])
    actual = experts(x, ids, weights)
    assert relative_rms(actual, experts_of(reference(path, tmp_path))(x, ids % NONE, weights * (ids != NONE))) < 1e-5
    assert not actual[2].any()
    assert experts(x[:0], ids[:0], weights[:0]).shape == (0, 256)
    for bad in (-1, NONE + 1):
        with pytest.raises(IndexError, match=f"id is {bad}; expected 0 to 5, or 6 for none"):
            experts(*routed([[0, bad]]))


def test_copies_and_casts_keep_the_experts_quantized(converted):
    model = nybble_torch.from_pretrained(converted("qwen3moe", "q8_0"))
    duplicate = copy.deepcopy(model)
    np.testing.assert_array_equal(logits(duplicate, IDS), logits(model, IDS))
    narrow = experts_of(duplicate.to(torch.bfloat16))
    assert narrow.gate_up_proj.quantized.format == "q8_0"
    x, ids, weights = routed([[0, 1], [5, 2]])
    actual = narrow(x.bfloat16(), ids, weights.bfloat16())
    assert actual.dtype == torch.bfloat16
    assert relative_rms(actual.float(), experts_of(model)(x, ids, weights)) < 0.03


def test_what_the_experts_cannot_do_is_refused(converted):
    model = nybble_torch.from_pretrained(converted("qwen3moe", "q8_0"))
    experts, (x, ids, weights) = experts_of(model), routed([[0, 1]])
    for view in (lambda w: w.transpose(0, 2), lambda w: w.permute(1, 0, 2), lambda w: w[:, 0], lambda w: x @ w):
        with pytest.raises(TypeError, match="dequantize"):
            view(experts.down_proj)
    experts.down_proj = torch.nn.Parameter(experts.down_proj.dequantize())
    with pytest.raises(TypeError, match="down_proj is an ordinary tensor"):
        experts(x, ids, weights)


def saved_with(path, tmp_path, changes):
    file = nb.load(path)
    metadata = file.metadata | {f"qwen3moe.{key}": value for key, value in changes.items()}
    nb.save(tmp_path / "other.gguf", dict(file), {key: value for key, value in metadata.items() if value is not None})
    return tmp_path / "other.gguf"


def test_a_file_without_the_experts_width_is_read_as_llama_cpp_reads_it(converted, llama_cpp, tmp_path):
    changes = {"expert_feed_forward_length": None, "feed_forward_length": 2 * 96}
    path = saved_with(converted("qwen3moe", "f32"), tmp_path, changes)
    ids, expected = llama_cpp.last_logits(path, "the ferry")
    assert relative_rms(logits(nybble_torch.from_pretrained(path), ids)[-1], expected) < 1e-4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"expert_count": None}, "expert_count is missing"),
        ({"expert_count": 5}, r"ffn_gate_inp.*\[6, 256\].*\[5, 256\]"),
        ({"expert_used_count": 7}, "expert_used_count is 7; expected at most"),
        ({"expert_feed_forward_length": 64}, r"ffn_gate_exps.*\[6, 96, 256\].*\[6, 64, 256\]"),
    ],
)
def test_a_file_that_does_not_hold_the_experts_it_describes(converted, tmp_path, changes, cause):
    with pytest.raises(ValueError, match=f"other.gguf.*{cause}"):
        nybble_torch.from_pretrained(saved_with(converted("qwen3moe", "q8_0"), tmp_path, changes))
