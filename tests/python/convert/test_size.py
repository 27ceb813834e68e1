"""Converting to a size."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nybble as nb
from marks import slow_except
from nybble._models.conversion.budget import cheapest, parse_size
from nybble._models.conversion.floats import is_weight_matrix
from nybble._models.conversion.locate import open_source
from nybble._models.conversion.mixes import mixes
from nybble._models.conversion.plan import plan
from tiny_models import divergence, edit_weights, save_text


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (1234, 1234),
        ("1234", 1234),
        ("90MB", 90_000_000),
        ("4.5GiB", 9 << 29),
        (" 1.5 kb", 1500),
        ("0.29g", 290_000_000),
    ],
)
def test_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize("size", ["", "MB", "-5MB", "4,5GB", "1.5", "9 parsecs", "1e9", -1, 4.5, True])
def test_what_is_not_a_size(size):
    with pytest.raises((ValueError, TypeError), match="expected"):
        parse_size(size)


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 50), st.integers(0, 99)), min_size=1, max_size=4), min_size=1, max_size=5
    ),
    st.integers(0, 120),
)
def test_the_choice_equals_trying_every_one(options, spare):
    budget = sum(min(choices)[0] for choices in options) + spare
    totals = [tuple(map(sum, zip(*picks, strict=True))) for picks in itertools.product(*options)]
    picks = [choices[pick] for choices, pick in zip(options, cheapest(options, budget), strict=True)]
    assert sum(size for size, _ in picks) <= budget
    assert sum(harm for _, harm in picks) == min(harm for size, harm in totals if size <= budget)


@pytest.mark.parametrize("name", slow_except("llama", ["llama", "llama-3", "qwen3moe", "gpt2"]))
@pytest.mark.parametrize("calibrates", [False, True])
def test_it_beats_a_mix_of_the_same_size(checkpoint, text, tmp_path, name, calibrates):
    options = {"calibrate": text, "calibration_tokens": 2048} if calibrates else {}
    mix = nb.convert(checkpoint(name), tmp_path / "mix.gguf", "q4_0", **options)
    fitted = nb.convert(checkpoint(name), tmp_path / "fitted.gguf", size=mix.output_bytes, **options)
    assert 0.98 * mix.output_bytes < fitted.path.stat().st_size <= mix.output_bytes
    other = save_text(tmp_path / "other.txt", seed=1)
    assert divergence(checkpoint(name), fitted.path, other) < divergence(checkpoint(name), mix.path, other)


@pytest.mark.slow
def test_a_matrix_with_no_effect_gets_the_fewest_bits(editable, converted, tmp_path):
    edit_weights(folder := editable(), lambda weights: weights["model.layers.0.mlp.down_proj.weight"].fill(0))
    report = nb.convert(folder, tmp_path / "out.gguf", size=converted("llama", "q5_0").stat().st_size)
    formats = {tensor.name: tensor.format for tensor in report.tensors}
    assert formats["blk.0.ffn_up.weight"] == "q2_k" != formats["blk.1.ffn_up.weight"]


@pytest.mark.slow
def test_the_smallest_size_that_is_named_can_be_met(nybble, checkpoint, tmp_path):
    command = ("quantize", checkpoint("qwen3moe"), out := tmp_path / "out.gguf", "--size")
    status, _, errors = nybble(*command, "1kB")
    assert (status, out.exists()) == (1, False)
    least = int(re.search(r"smallest file of this model is (\d+) bytes", errors)[1])
    assert nybble(*command, least - 1)[0] == 1
    assert nybble(*command, least)[0] == 0
    assert out.stat().st_size == least


def test_overrides_hold_and_llama_cpp_runs_the_mixture(checkpoint, converted, llama_cpp, tmp_path):
    size = converted("llama", "q6_k").stat().st_size
    report = nb.convert(
        checkpoint("llama"), tmp_path / "out.gguf", overrides={"*attn_k*": "f32", "token*": "q8_0"}, size=size
    )
    assert report.output_bytes <= size
    assert {tensor.format for tensor in report.tensors if "attn_k" in tensor.name} == {"f32"}
    assert llama_cpp.last_logits(report.path, "The ferry")[1].std() > 0.1


def test_a_format_that_cannot_hold_a_matrix_is_passed_over(editable, tmp_path):
    edit_weights(folder := editable(), lambda weights: weights["model.layers.1.mlp.down_proj.weight"].put(7, 1e5))
    report = nb.convert(folder, tmp_path / "out.gguf", size="5TB")
    assert {tensor.name: tensor.format for tensor in report.tensors}["blk.1.ffn_down.weight"] != "f16"


@pytest.mark.slow
def test_the_effect_of_each_matrix_is_foreseen(checkpoint, text, tmp_path):
    from nybble._models.calibration.study import Study

    source = open_source(checkpoint("gpt2"))
    formats = {tensor.name: ["q4_0"] for tensor in source.tensors if is_weight_matrix(tensor.name, tensor.shape)}
    study = Study(source, None, 2048)
    study.estimate(plan(source, mixes()["q4_0"], {}, False), formats)
    harms = dict(each for each in study.measure(formats, {}, "fast") if isinstance(each, tuple))
    assert len(harms) == 9
    for name, harm in harms.items():
        path = nb.convert(checkpoint("gpt2"), tmp_path / "out.gguf", "f32", "fast", {name: "q4_0"}).path
        assert 0.5 < harm["q4_0"] / divergence(checkpoint("gpt2"), path, text) < 2, name


@pytest.mark.slow
def test_more_room_than_floats_need(checkpoint, converted, tmp_path):
    report = nb.convert(checkpoint("gpt2"), tmp_path / "out.gguf", size="5TB")
    assert nb.load(report.path).infos == nb.load(converted("gpt2", "f16")).infos
    assert report.type == "mixed"
    assert "general.file_type" not in nb.load(report.path).metadata
