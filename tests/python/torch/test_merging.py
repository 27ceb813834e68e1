"""Writes that quantize again: merging an adapter, arithmetic in place, and assigning to rows."""

import copy

import pytest

import nybble as nb
from nybble._formats import formats
from tiny_models import nybble_torch, relative_rms, torch
from torch_models import normal, quantized, quantized_keys, randomized, small_model, with_decoded_twin


def share_kept(actual, wanted):
    """How much of a wanted change is in the actual one. Noise adds nothing to this."""
    return float((actual * wanted).sum() / wanted.square().sum())


def weight_of(type="q4_k", rows=64):
    return quantized(randomized(torch.nn.Linear(1024, rows)), type).weight


def adapter(seed, size):
    """A change of rank 8 for `weight_of`, whose RMS is `size` times the weights'."""
    return normal(64, 8, seed=2 + 2 * seed) @ normal(8, 1024, seed=1 + 2 * seed) * (0.07 * size / 8**0.5)


@pytest.mark.parametrize("type", ["q4_0", "q4_k", "q6_k", "q8_0", "q2_k", "iq4_xs", "int4", "nvfp4", "f8_e4m3", "f16"])
def test_a_change_of_any_size_survives(type):
    layer = randomized(torch.nn.Linear(1024, 64))
    original = layer.weight.detach()
    nybble_torch.quantize_(layer, type)  # After the search, a second one finds the same grid, which is the hard case.
    for size in (0.003, 0.03, 0.1, 1):  # The weights' own RMS is 1 here.
        weight, change = layer.weight.clone(), adapter(0, size)
        before = weight.dequantize()
        weight.data += change
        actual = weight.dequantize() - before
        assert weight.format == type
        assert (0.7 if type == "q2_k" else 0.85) < share_kept(actual, change) < 1.1, size
        assert (actual - change).norm() < 1.5 * (before - original).norm(), size


@pytest.mark.parametrize("seeds", [range(16), [0] * 16], ids=["different", "the same"])
def test_many_merges_make_no_outliers(seeds):
    weight, changes = weight_of("q4_0"), [adapter(seed, 0.01) for seed in seeds]
    before = weight.dequantize()
    for change in changes:
        weight.data += change
    actual = weight.dequantize() - before
    assert (actual - sum(changes)).abs().max() < 2.5 * before.std()  # That is about 8 levels.
    assert share_kept(actual, sum(changes)) > 0.8


def test_a_merge_is_repeatable_and_its_opposite_moves_the_same_weights_back():
    weight, change = weight_of("q4_0"), adapter(0, 0.02)
    before, again, state = weight.dequantize(), weight.clone(), torch.get_rng_state()
    for each in (weight, again):
        each.add_(change).add_(adapter(1, 0.02)).add_(change)
    assert torch.equal(weight, again)
    merged = weight.dequantize()
    weight.sub_(change.bfloat16()).sub_(adapter(1, 0.02)).sub_(change)
    assert (weight.dequantize() - before).norm() < 0.5 * (merged - before).norm()
    assert torch.equal(torch.get_rng_state(), state)


def test_numbers_are_not_rounded_to_the_default_dtype():
    weights = [weight_of("f32"), weight_of("f32").dequantize()]
    torch.set_default_dtype(torch.bfloat16)
    try:
        for weight in weights:
            weight *= 0.999
            weight[3] = 1.001
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(weights[0].dequantize(), weights[1])


def test_rounding_alone_would_lose_a_small_change():
    def rounding(values):
        return torch.from_numpy(nb.dequantize(nb.quantize(values, "q4_k", "best")))

    values, change = rounding(normal(64, 1024)), 0.03 * normal(64, 1024, seed=1)
    rounded = rounding(values + change)
    assert share_kept(rounded - values, change) < 0.2


@pytest.mark.parametrize("type", ["q4_k", "nvfp4"])
def test_rows_that_are_not_written_keep_their_bits(type):
    rows = torch.tensor([3, 1023, 1024, 1040])  # These are on either side of where an update is cut.
    original, values = weight_of(type, 1050), normal(4, 1024)
    change = torch.zeros(1050, 1024).index_copy(0, rows, values)
    for write in (
        "w.add_(change, alpha=2)",
        "w.T.sub_(change.T)",
        "w[rows] = values",
        "w.data[rows.flip(0).tolist(), :] = values",
        "w[1023:1025, 32:] = 1",
        "w[-1] = values[0]",
        "w[change.any(1)] = values[1]",
    ):
        weight, expected = original.clone(), original.dequantize()
        for w in (weight, expected):
            exec(write, {"w": w, "rows": rows, "values": values, "change": change})
        changed = (expected != original.dequantize()).any(1)
        assert torch.equal(weight.dequantize()[~changed], expected[~changed]), write
        assert relative_rms(weight.dequantize()[changed], expected[changed]) < 0.1, write


@pytest.mark.parametrize("type", ["q4_k", "nvfp4"])
def test_quantized_rows_are_assigned_without_loss(type):
    weight = weight_of(type)
    expected = weight.dequantize()
    for w in (weight, expected):
        w[[40, 2, 17]] = w[5:8].clone()
    assert torch.equal(weight.dequantize(), expected)


def test_scaling_adds_no_noise():
    weight = weight_of("q4_0")
    before, factors = weight.dequantize(), 1 + 0.02 * normal(64, 1)
    weight *= factors
    assert relative_rms(weight.dequantize(), before * factors) < 0.01


@pytest.mark.parametrize("format", [info.name for info in formats() if info.computable and info.name != "qint32"])
def test_a_factor_near_one_is_not_lost_in_any_format(format):
    method = "fast" if "qint" in format or "quint" in format else "best"
    weight = nybble_torch.QuantizedWeight(nb.quantize(normal(32, 1024), format, method))
    before = weight.dequantize()
    weight *= 0.97
    assert 0.6 < share_kept(weight.dequantize() - before, -0.03 * before) < 1.4


def test_a_write_that_a_fixed_scale_would_clip_is_refused():
    weight = nybble_torch.QuantizedWeight(nb.quantize(normal(16, 64), "qint8"))
    before = weight.clone()
    with pytest.raises(TypeError, match="past the range"):
        weight *= 2
    assert torch.equal(weight, before)


def test_a_write_that_is_not_finite_changes_nothing():
    weight, change = weight_of("q4_0", 1050), torch.ones(1050, 1024)
    change[-1, -1] = torch.nan
    with pytest.raises(TypeError, match="not finite"):
        weight += change
    assert torch.equal(weight, weight_of("q4_0", 1050))


ADAPTERS = {
    "llama": {"target_modules": ["q_proj", "v_proj", "down_proj", "embed_tokens"]},
    "gpt2": {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True},
    "gpt_oss": {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
}


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.parametrize("safe", [False, True])
def test_peft_merges_an_adapter_as_into_floats(needs, name, safe):
    peft, states = needs("peft"), []
    model, twin = with_decoded_twin(small_model(name, tie_word_embeddings=False))
    before, keys = copy.deepcopy(twin.state_dict()), quantized_keys(model)
    for each in (model, twin):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(each, peft.LoraConfig(lora_alpha=1, init_lora_weights=False, **ADAPTERS[name]))
        states.append(tuned.merge_and_unload(safe_merge=safe).state_dict())
    assert quantized_keys(model) == keys
    assert not any(model.get_parameter(key).requires_grad for key in keys)
    changes = [[(states[0][key].dequantize() - before[key]), states[1][key] - before[key]] for key in keys]
    assert all(torch.equal(actual, wanted) for actual, wanted in changes if not wanted.any())
    shares = [share_kept(actual, wanted) for actual, wanted in changes if wanted.any()]
    assert len(shares) >= 4
    assert 0.85 < min(shares) <= max(shares) < 1.1
