"""Below 2.5 bits a conversion needs importance or calibration, unless the weights are ternary or binary already."""

import re

import numpy as np
import pytest

import nybble as nb
from nybble._models.convert import Conversion
from tiny_models import divergence, edit_weights, nybble_torch, original_model, save_text, torch

NEEDS = "below 2.5 bits a conversion needs an importance file"
EXACT_TYPES = {"tq1_0": (-1, 0, 1), "tq2_0": (-1, 0, 1), "q2_0": (-1, 0, 1), "q1_0": (-1, 1)}


def with_levels(folder, levels, but=()):
    """Gives the layers' matrices those levels, times a scale that f16 holds."""

    def change(weights):
        random = np.random.default_rng(0)
        for name in (name for name in weights if name.endswith("proj.weight") and name not in but):
            weights[name][:] = random.choice(levels, weights[name].shape) * np.float16(random.uniform(0.03, 0.1))

    edit_weights(folder, change)
    return folder


@pytest.fixture
def importance(converted, tmp_path):
    shapes = {name: info.shape for name, info in nb.load(converted("llama", "f32")).infos.items() if "blk" in name}
    sums = {f"{name}.in_sum2": np.ones(shape[-1], np.float32) for name, shape in shapes.items()}
    nb.save(tmp_path / "importance.gguf", sums | {f"{name}.counts": np.ones(1, np.float32) for name in shapes})
    return tmp_path / "importance.gguf"


@pytest.mark.parametrize("type", ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", *EXACT_TYPES])
def test_it_is_refused_before_any_work_and_goes_with_an_importance(checkpoint, importance, tmp_path, type):
    with pytest.raises(ValueError, match=rf"blk\.0\.attn_q\.weight would be \w+, .*{NEEDS}"):
        Conversion(checkpoint("llama"), tmp_path / "out.gguf", type)
    report = nb.convert(checkpoint("llama"), tmp_path / "out.gguf", type, imatrix=importance)
    assert 0.1 < max(tensor.error for tensor in report.tensors) < 0.65


@pytest.mark.parametrize("size", [None, "5MB"])
def test_an_override_is_held_to_the_same_rule(checkpoint, tmp_path, size):
    with pytest.raises(ValueError, match=rf"blk\.1\.ffn_up\.weight would be iq2_xs, which has 2\.31 bits.*{NEEDS}"):
        nb.convert(checkpoint("llama"), tmp_path / "out.gguf", overrides={"blk.1.ffn_up.*": "iq2_xs"}, size=size)


def test_what_has_more_bits_needs_none(checkpoint, tmp_path):
    overrides = {"blk.*.attn_q.*": "iq2_s", "blk.*": "q4_0", "token_embd.weight": "q1_0"}
    report = nb.convert(checkpoint("llama"), tmp_path / "out.gguf", "iq1_s", overrides=overrides)
    assert {tensor.format for tensor in report.tensors} == {"iq2_s", "q4_0", "q1_0", "q5_k", "f32"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type", EXACT_TYPES)
@pytest.mark.parametrize("method", ["fast", "best"])
def test_ternary_and_binary_weights_come_back_exactly(editable, tmp_path, type, method):
    folder = with_levels(editable(), EXACT_TYPES[type])
    path = nb.convert(folder, tmp_path / "out.gguf", type, method).path
    original, in_place = original_model(folder), original_model(folder)
    nybble_torch.quantize_(in_place, type, lambda _, name: name.endswith("proj"), method=method)
    for model in (nybble_torch.from_pretrained(path), in_place):
        for name, weight in model.model.layers.named_parameters():
            if weight.ndim == 2:
                assert weight.format == type
                assert torch.equal(weight.dequantize(), original.model.layers.get_parameter(name))


def test_ternary_rows_that_fall_back_keep_their_levels_with_the_fast_method(editable, tmp_path):
    folder = with_levels(editable("qwen3moe"), (-1, 0, 1))
    converted = nb.convert(folder, tmp_path / "out.gguf", "tq2_0", "fast").tensors
    in_place = nybble_torch.quantize_(original_model(folder), "tq2_0", method="fast").quantized
    for reports in (converted, in_place):
        assert max(each.error for each in reports if each.fallback_from == "tq2_0") < 2**-11  # as f16 rounds a scale


@pytest.mark.slow
def test_calibration_leaves_ternary_weights_as_they_are(editable, text, tmp_path):
    folder = with_levels(editable(), (-1, 0, 1))
    report = nb.convert(folder, tmp_path / "out.gguf", "tq2_0", calibrate=text, calibration_tokens=1024)
    assert {tensor.error for tensor in report.tensors if tensor.format == "tq2_0"} == {0}


def test_a_note_says_which_llama_cpp_opens_q2_0(editable, tmp_path):
    folder = with_levels(editable(), (-1, 0, 1))
    assert any("q2_0 tensors" in note for note in nb.convert(folder, tmp_path / "out.gguf", "q2_0").notes)
    assert not any("llama.cpp" in note for note in nb.convert(folder, tmp_path / "out.gguf", "tq2_0").notes)


def test_one_matrix_that_is_not_ternary_is_named(editable, tmp_path):
    folder = with_levels(editable(), (-1, 0, 1), but=["model.layers.1.mlp.down_proj.weight"])
    with pytest.raises(ValueError, match=r"blk\.1\.ffn_down\.weight would be tq2_0, which does not hold its values"):
        nb.convert(folder, tmp_path / "out.gguf", "tq2_0")
    with pytest.raises(ValueError, match=r"blk\.0\.attn_q\.weight would be q1_0"):
        nb.convert(folder, tmp_path / "out.gguf", "q1_0")


def test_quantizing_in_place_warns_before_it_changes_the_model(torch):
    layer = torch.nn.Linear(256, 16)
    with pytest.warns(match=r"1 weight to fewer than 2\.5 bits.*as iq2_xs"):
        nybble_torch.quantize_(layer, "iq2_s")
    assert layer.weight.format == "iq2_xs"


@pytest.mark.slow
def test_a_size_takes_low_formats_only_with_an_importance(checkpoint, importance, tmp_path):
    with pytest.raises(ValueError, match="smallest") as refusal:
        nb.convert(checkpoint("llama"), tmp_path / "out.gguf", size=1)
    without, about = map(
        int, re.search(r"is (\d+) bytes \(.*calibration it is about (\d+)", str(refusal.value)).groups()
    )
    with pytest.raises(ValueError, match="smallest") as refusal:
        nb.convert(checkpoint("llama"), tmp_path / "out.gguf", size=1, imatrix=importance)
    least = int(re.search(r"model is (\d+) bytes", str(refusal.value))[1])
    assert about <= least <= about + 256  # The keys that name the importance file take the rest.
    for size, format, options in ((without, "iq2_s", {}), (least, "q1_0", {"imatrix": importance})):
        report = nb.convert(checkpoint("llama"), tmp_path / "out.gguf", size=size, **options)
        assert ({tensor.format for tensor in report.tensors}, report.output_bytes) == ({format, "f32"}, size)


@pytest.mark.slow
def test_a_size_finds_that_a_model_is_ternary(editable, converted, tmp_path):
    folder = with_levels(editable(), (-1, 0, 1))
    report = nb.convert(folder, tmp_path / "out.gguf", size=converted("llama", "q2_k").stat().st_size)
    # Spare bytes may buy q4_0, whose products round the activations more finely, and whose scale f16 rounds.
    assert max(tensor.error for tensor in report.tensors if tensor.name.startswith("blk")) < 2**-11
    assert {tensor.format for tensor in report.tensors} & {"tq1_0", "q2_0"} == {"tq1_0"}


@pytest.mark.parametrize(("type", "tried"), [("q6_k", set()), ("q4_0", {"iq2_s", "iq3_xxs", "iq3_s"})])
def test_formats_far_below_a_size_are_not_tried(checkpoint, converted, importance, tmp_path, type, tried):
    size = converted("llama", type).stat().st_size
    conversion = Conversion(checkpoint("llama"), tmp_path / "out.gguf", imatrix=importance, size=size)
    formats = conversion._budget.formats()["blk.0.ffn_up.weight"]
    assert {format for format in formats if format.startswith(("iq1", "iq2", "iq3", "tq", "q1", "q2_0"))} == tried


@pytest.mark.slow
@pytest.mark.parametrize("type", ["iq1_m", "iq2_xs", "iq3_xxs", "tq1_0"])
def test_calibration_beats_a_flat_importance(checkpoint, importance, text, tmp_path, type):
    folder, other = checkpoint("llama"), save_text(tmp_path / "other.txt", seed=1)
    flat = nb.convert(folder, tmp_path / "flat.gguf", type, imatrix=importance)
    calibrated = nb.convert(folder, tmp_path / "calibrated.gguf", type, calibrate=text, calibration_tokens=2048)
    assert {(t.name, t.nbytes) for t in calibrated.tensors} == {(t.name, t.nbytes) for t in flat.tensors}
    assert divergence(folder, calibrated.path, other) < divergence(folder, flat.path, other)
