"""A conversion works in pieces, on several threads, and that changes nothing in its result."""

import re
import subprocess
import sys
import threading
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

import nybble as nb
import resident
from marks import slow_except
from nybble._models.comparison import Comparison
from nybble._models.conversion import overwriting, parts, splitting, streaming
from nybble._models.conversion.scales import sum_of_squares
from nybble._models.conversion.source import SourceTensor
from tiny_models import MODELS, edit_json, edit_weights, save_model, save_small_model

STACK = "blk.0.ffn_up_exps.weight"


@pytest.fixture
def in_pieces(monkeypatch, tmp_path):
    """Converts whole and then in small pieces, demands the same bytes and errors, and gives the second report."""

    def convert(source, *arguments, **options):
        whole = nb.convert(source, tmp_path / "whole.gguf", *arguments, **options, overwrite=True)
        with monkeypatch.context() as patch:
            patch.setattr(parts, "_PIECE_VALUES", 30_000)
            cut = nb.convert(source, tmp_path / "cut.gguf", *arguments, **options, overwrite=True)
        assert cut.path.read_bytes() == whole.path.read_bytes()
        assert [each.error for each in cut.tensors] == pytest.approx([each.error for each in whole.tensors], rel=1e-9)
        return cut

    return convert


def uneven(tmp_path):
    """A file whose experts, and whose rows of the embedding, differ much in size, and its importance file."""
    random = np.random.default_rng(0)
    tensors = {
        "token_embd.weight": random.normal(size=(333, 256)) * np.geomspace(1e-3, 1, 333)[:, None],
        STACK: random.standard_t(3, (5, 64, 256)) * np.geomspace(1e-3, 1, 5)[:, None, None],
    }
    metadata = {"general.architecture": "qwen3moe", "qwen3moe.block_count": 1, "qwen3moe.expert_count": 5}
    nb.save(tmp_path / "uneven.gguf", {name: values.astype("f2") for name, values in tensors.items()}, metadata)
    entries = {f"{STACK}.in_sum2": random.lognormal(0, 2, (5, 256)), f"{STACK}.counts": np.ones((5, 1))}
    nb.save(tmp_path / "importance.gguf", {name: values.astype("f4") for name, values in entries.items()})
    return tmp_path / "uneven.gguf", tmp_path / "importance.gguf"


def test_each_expert_keeps_its_importance_and_the_errors_add_up(in_pieces, tmp_path):
    source, importance = uneven(tmp_path)
    report = in_pieces(source, "q4_k", imatrix=importance)
    for tensor, stored in zip(report.tensors, gguf.GGUFReader(report.path).tensors, strict=True):
        original = nb.load(source)[tensor.name].astype("f8")
        lost = gguf.dequantize(stored.data, stored.tensor_type) - original
        assert tensor.error == pytest.approx(np.linalg.norm(lost) / np.linalg.norm(original), rel=1e-5)


@pytest.mark.parametrize("scale", [0, 1e-25, 1, 1e30])
def test_the_sum_of_squares(scale):
    values = (scale * np.random.default_rng(0).normal(size=(3, 5, 77))).astype("f4")
    assert sum_of_squares(values) == pytest.approx(np.sum(values.astype("f8") ** 2), rel=1e-9, abs=0)


def test_scales_are_made_copied_and_applied_by_expert(in_pieces, tmp_path):
    scaled = in_pieces(uneven(tmp_path)[0], "nvfp4", "fast").path.rename(tmp_path / "scaled.gguf")
    assert len(set(nb.load(scaled)["blk.0.ffn_up_exps.scale"])) == 5
    in_pieces(scaled, "nvfp4")
    in_pieces(scaled, "q8_0", "fast", requantize=True)
    file = nb.load(scaled)
    nb.save(tmp_path / "floats.gguf", {**file, STACK: nb.dequantize(file[STACK])}, file.metadata)
    in_pieces(tmp_path / "floats.gguf", "q8_0", "fast")


@pytest.mark.parametrize("name", slow_except("qwen3moe", MODELS))
def test_a_checkpoint_in_pieces(in_pieces, checkpoint, name):
    in_pieces(checkpoint(name), "q4_0", "fast")


def test_calibrated_tensors_in_pieces(in_pieces, text, tmp_path):
    model = save_small_model(tmp_path / "model", "llama", 128, num_hidden_layers=1)
    in_pieces(model, "q4_0", calibrate=text, calibration_tokens=256)


def test_a_stack_is_ternary_only_if_its_last_expert_is(monkeypatch, tmp_path):
    stack = np.ones((5, 64, 256), "f4")
    stack[-1] *= np.linspace(0, 1, 256)
    nb.save(tmp_path / "source.gguf", {STACK: stack})
    monkeypatch.setattr(parts, "_PIECE_VALUES", 1)
    with pytest.raises(ValueError, match="does not hold its values exactly"):
        nb.convert(tmp_path / "source.gguf", tmp_path / "out.gguf", "tq2_0")


def test_a_joined_stack_is_compared_one_expert_at_a_time(monkeypatch, tmp_path):
    gate, up = np.random.default_rng(0).normal(size=(2, 3, 8, 32)).astype("f4")
    joined = np.concatenate([gate, up], 1)
    nb.save(tmp_path / "apart.gguf", {"blk.0.ffn_gate_exps.weight": gate, STACK: up})
    nb.save(tmp_path / "joined.gguf", {"blk.0.ffn_gate_up_exps.weight": (stored := nb.quantize(joined, "q4_0"))})
    monkeypatch.setattr(SourceTensor, "floats", lambda _: pytest.fail("it reads a whole stack"))
    (report,) = Comparison(tmp_path / "apart.gguf", tmp_path / "joined.gguf").tensors()
    assert report.error == pytest.approx(np.linalg.norm(nb.dequantize(stored) - joined) / np.linalg.norm(joined))


def test_a_bad_value_is_named_by_its_index_in_the_whole_tensor(monkeypatch, tmp_path):
    file = nb.load(uneven(tmp_path)[0])
    (stack := file[STACK].copy())[3, 7, 9] = np.nan
    nb.save(tmp_path / "bad.gguf", {**file, STACK: stack}, file.metadata)
    monkeypatch.setattr(parts, "_PIECE_VALUES", 1)
    with pytest.raises(ValueError, match=re.escape(f"{STACK}: the value at index [3, 7, 9] is nan")):
        nb.convert(tmp_path / "bad.gguf", tmp_path / "out.gguf", "q8_0", "fast")


def test_reading_searching_writing_and_the_fingerprint_overlap(checkpoint, monkeypatch, tmp_path):
    """The first write, the second search, the third read and the first digest each wait for all the others."""
    together = threading.Barrier(4, timeout=60)

    def meet(owner, name, call):
        original, numbers = getattr(owner, name), iter(range(1, 10**6))

        def waiting(*arguments):
            if next(numbers) == call:
                together.wait()
            return original(*arguments)

        monkeypatch.setattr(owner, name, waiting)

    meet(splitting.OpenFiles, "write", 1)
    meet(streaming, "_quantized", 2)
    meet(streaming, "_read", 3)
    meet(overwriting, "_digest", 1)
    nb.convert(checkpoint("llama"), tmp_path / "out.gguf", "q8_0", "fast")
    assert not together.broken


def test_another_models_conversion_is_refused_before_the_work_is_done(checkpoint, converted, monkeypatch, tmp_path):
    (out := tmp_path / "out.gguf").write_bytes(converted("gpt2", "q8_0").read_bytes())
    monkeypatch.setattr(overwriting.Fingerprint, "is_ready", lambda self: bool(self.wait()))
    monkeypatch.setattr(streaming, "_quantized", lambda *_: pytest.fail("it quantizes"))
    with pytest.raises(FileExistsError, match="another model"):
        nb.convert(checkpoint("llama"), out)


_MEASURE = """
import sys
from resident import status
from nybble._models import convert
from nybble._models.conversion import parts

parts._PIECE_VALUES = 1 << 17
before = status("VmRSS")
for source, out, type in (sys.argv[1:4], sys.argv[4:]):
    convert.convert(source, out, type, "fast")
print(status("VmHWM") - before)
"""


def test_memory_holds_less_than_half_a_stack_of_256_experts(tmp_path):
    experts, inner, vocabulary = 256, 512, 1 << 14
    folder = save_model(tmp_path / "model", "qwen3moe", num_hidden_layers=1)
    counts = dict.fromkeys(("num_experts", "num_local_experts"), experts)
    edit_json(folder / "config.json", {**counts, "moe_intermediate_size": inner, "vocab_size": vocabulary})

    def enlarge(weights):
        shapes = {
            "model.layers.0.mlp.experts.gate_up_proj": (experts, 2 * inner, 256),
            "model.layers.0.mlp.experts.down_proj": (experts, 256, inner),
            "model.layers.0.mlp.gate.weight": (experts, 256),
            **{name: (vocabulary, 256) for name in weights if "embed_tokens" in name or "lm_head" in name},
        }
        for name in [name for name in weights if ".experts." in name]:
            del weights[name]
        shapes = {name: array.shape for name, array in weights.items()} | shapes  # Ones pass the check for ternary.
        weights.update({name: np.ones(shape, ml_dtypes.bfloat16) for name, shape in shapes.items()})

    edit_weights(folder, enlarge)
    steps = (folder, tmp_path / "f16.gguf", "f16", tmp_path / "f16.gguf", tmp_path / "tq2_0.gguf", "tq2_0")
    script = f"import sys; sys.path.append({str(Path(resident.__file__).parent)!r})\n{_MEASURE}"
    growth = int(subprocess.check_output([sys.executable, "-c", script, *steps]))
    assert growth < experts * inner * 256 * 2 / 2
    for path in tmp_path.glob("**/*.[gs]*"):
        path.unlink()
