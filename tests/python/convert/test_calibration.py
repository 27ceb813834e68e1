"""Converting with a text."""

import numpy as np
import pytest

import nybble as nb
from marks import slow_except
from nybble._models.convert import Conversion
from tiny_models import (
    divergence,
    edit_weights,
    logits,
    original_model,
    original_tokenizer,
    relative_rms,
    save_model,
    save_small_model,
    save_text,
    torch,
)

TOKENS = 2048


def calibrated(source, out, text, type="q4_0", tokens=TOKENS, **options):
    return nb.convert(source, out, type, calibrate=text, calibration_tokens=tokens, **options)


@pytest.mark.parametrize(
    ("name", "type"),
    slow_except("qwen2", [("llama-biases", "q4_k_m"), ("qwen2", "q4_0"), ("qwen3moe", "iq4_nl"), ("gpt2", "q3_k_m")]),
)
def test_it_loses_less_on_other_text_in_the_same_bytes(checkpoint, converted, text, tmp_path, name, type):
    path, plain = calibrated(checkpoint(name), tmp_path / "out.gguf", text, type).path, converted(name, type)
    assert path.stat().st_size == plain.stat().st_size
    other = save_text(tmp_path / "other.txt", seed=1)
    assert divergence(checkpoint(name), path, other) < 0.7 * divergence(checkpoint(name), plain, other)


def test_llama_cpp_runs_the_file(checkpoint, llama_cpp, text, tmp_path):
    path = calibrated(checkpoint("llama"), tmp_path / "out.gguf", text, "q8_0").path
    ids, actual = llama_cpp.last_logits(path, "The ferry left the harbour")
    assert relative_rms(actual, logits(original_model(checkpoint("llama")), ids)[-1]) < 0.05


@pytest.mark.parametrize("format", ["f32", "f16"])
def test_a_matrix_that_stays_float_keeps_its_values(checkpoint, converted, text, tmp_path, format):
    overrides = {"blk.1.*": format}
    result = nb.load(calibrated(checkpoint("llama"), tmp_path / "out.gguf", text, overrides=overrides).path)
    expected = nb.load(converted("llama", format))
    for name in ("blk.1.attn_q.weight", "blk.1.attn_output.weight", "blk.1.ffn_down.weight"):
        assert np.array_equal(result[name], expected[name])


def test_experts_that_saw_few_tokens_share_the_moments_of_all(text, tmp_path):
    folder = save_model(tmp_path / "model", "qwen3moe", num_experts=64, num_hidden_layers=1, moe_intermediate_size=32)
    report = calibrated(folder, tmp_path / "out.gguf", text, tokens=512)
    model, inputs = original_model(folder), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].numpy()))
    logits(model, original_tokenizer(folder).encode(save_text(tmp_path / "other.txt", seed=1).read_text()).ids[:256])
    name, exact = "blk.0.ffn_up_exps.weight", nb.load(nb.convert(folder, tmp_path / "f32.gguf", "f32").path)
    by_fitted, by_plain = (
        np.square((nb.dequantize(stack) - exact[name]) @ inputs[0].T).sum((1, 2))
        for stack in (nb.load(report.path)[name], nb.quantize(exact[name], "q4_0", "best"))
    )
    (note,) = (note for note in report.notes if "saw fewer than 32 tokens" in note)
    assert 3 * 16 < int(note.split()[0]) < 3 * 64
    assert (by_fitted < 0.95 * by_plain).sum() >= 60


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content"), [("llama-biases", "0" * 600), ("qwen3moe", "0" * 600), ("llama", "the " * 300)], ids=len
)
def test_a_text_that_repeats_itself_is_no_worse_than_none(checkpoint, converted, text, tmp_path, name, content):
    """With every step kept, the first of these has 1.26 times the divergence."""
    (tmp_path / "same.txt").write_text(content)
    path, plain = (
        calibrated(checkpoint(name), tmp_path / "out.gguf", tmp_path / "same.txt").path,
        converted(name, "q4_0"),
    )
    assert divergence(checkpoint(name), path, text) < 1.15 * divergence(checkpoint(name), plain, text)


@pytest.mark.slow
def test_nor_is_it_worse_when_fitting_a_size(checkpoint, converted, text, tmp_path):
    (zeros := tmp_path / "zeros.txt").write_text("0" * 600)
    folder, size = checkpoint("llama-biases"), converted("llama-biases", "q4_1").stat().st_size
    path, plain = (
        nb.convert(folder, tmp_path / name, size=size, calibrate=calibrate).path
        for name, calibrate in (("out.gguf", zeros), ("plain.gguf", None))
    )
    assert divergence(folder, path, text) < 1.15 * divergence(folder, plain, text)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_every_harmful_step_is_left_out(checkpoint, converted, text, tmp_path, monkeypatch, name):
    """Each move and each fitted rounding is spoiled, so the file must be the one that no calibration gives."""
    monkeypatch.setattr("nybble.torch._calibration.moments.Moments.solve_", lambda _, crossed, __: crossed.fill_(1))
    monkeypatch.setattr(
        "nybble.torch._calibration.moments.Moments.quantize",
        lambda _, weights, format: nb.quantize(np.asarray(weights) * 1.5, format),
    )
    report = calibrated(checkpoint(name), tmp_path / "out.gguf", text, tokens=512)
    result, plain = nb.load(report.path), nb.load(converted(name, "q4_0"))
    assert {key: result[key].tobytes() for key in result} == {key: plain[key].tobytes() for key in plain}
    steps = {"llama": 2 * 8 + 1, "gpt2": 2 * 5 + 1}[name]
    assert any(note.startswith(f"{steps} of {steps} steps of calibration did harm") for note in report.notes)


def test_calling_an_expert_with_no_tokens_changes_nothing(text, tmp_path, monkeypatch):
    """Some models call every expert. Here each is first called with no tokens, and then as usual."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    def forward(experts, x, *arguments, usual=Qwen3MoeExperts.forward):
        idle = sum(torch.nn.functional.linear(x[:0], weight).sum() for weight in experts.gate_up_proj)
        return usual(experts, x, *arguments) + idle

    folder = save_small_model(tmp_path / "model", "qwen3moe", 64, num_hidden_layers=1)
    size = nb.convert(folder, tmp_path / "plain.gguf", "q4_1", dry_run=True).output_bytes
    expected = calibrated(folder, tmp_path / "usual.gguf", text, tokens=256, size=size).path.read_bytes()
    monkeypatch.setattr(Qwen3MoeExperts, "forward", forward)
    assert calibrated(folder, tmp_path / "out.gguf", text, tokens=256, size=size).path.read_bytes() == expected


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_torchs_default_float_type_changes_nothing(text, tmp_path, name):
    folder = save_small_model(tmp_path / "model", name, 64, num_hidden_layers=1)
    size, files = nb.convert(folder, tmp_path / "plain.gguf", "q4_1", dry_run=True).output_bytes, set()
    try:
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            torch.set_default_dtype(dtype)
            files.add(calibrated(folder, tmp_path / "out.gguf", text, tokens=256, size=size).path.read_bytes())
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(files) == 1


def test_inputs_that_are_always_zero(editable, text, tmp_path):
    def silence(weights):
        weights["model.layers.0.input_layernorm.weight"][:] = 0
        weights["model.layers.1.input_layernorm.weight"][::3] = 0

    edit_weights(folder := editable(), silence)
    report = calibrated(folder, tmp_path / "out.gguf", text, "q8_0")
    assert max(tensor.error for tensor in report.tensors) < 0.05


def test_wrong_arguments(nybble, checkpoint, text, tmp_path):
    with (huge := tmp_path / "huge.txt").open("wb") as file:
        file.truncate(1 << 32)
    out = tmp_path / "out.gguf"
    for arguments, cause in (
        ([out, "--calibrate", tmp_path / "absent.txt"], "absent.txt: No such file"),
        ([out, "--calibrate", huge], "larger than 256 MiB"),
        ([out, "--calibrate", text, "--imatrix", text], "not both"),
        ([out, "--calibrate", text, "--method", "fast"], "needs 'best'"),
        ([out, "--calibrate", text, "--tokens", 10], "at least 256"),
        ([text, "--calibrate", text], "same file as the input"),
    ):
        status, _, errors = nybble("quantize", checkpoint("llama"), *arguments)
        assert status == 1
        assert cause in errors
    assert list(tmp_path.iterdir()) == [huge]


def test_a_weight_that_is_not_finite_is_named(editable, text, tmp_path):
    edit_weights(folder := editable(), lambda weights: weights["model.layers.1.mlp.up_proj.weight"].put(258, np.nan))
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj.*\[1, 2\] is nan"):
        calibrated(folder, tmp_path / "out.gguf", text)


def test_an_interrupted_run_leaves_the_old_file(checkpoint, text, tmp_path):
    def interrupt(done, _):
        if done > 0.5:
            raise KeyboardInterrupt

    (out := tmp_path / "out.gguf").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        Conversion(checkpoint("llama"), out, "q4_0", "best", calibrate=text, overwrite=True).run(interrupt)
    assert (list(tmp_path.glob("*.gguf")), out.read_bytes()) == ([out], b"old")


def test_a_log_gets_progress_and_a_time_estimate(nybble, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble._cli.progress._SECONDS_BETWEEN_LINES", 0)
    short = save_text(tmp_path / "short.txt", seed=0, lines=20)
    status, _, errors = nybble("quantize", checkpoint("gpt2"), tmp_path / "out.gguf", "--calibrate", short)
    assert status == 0
    assert "100% done, about 0:00:00 left" in errors
    assert "would calibrate better" in errors
