"""Experts can stay in the mapped file, so that a model runs in less memory than its size."""

import copy
import json
import shutil

import numpy as np
import pytest

import nybble as nb
from reference import run_python
from tiny_models import VOCABULARY, logits, nybble_torch, torch
from torch_models import normal, saved

IDS = np.random.default_rng(0).integers(VOCABULARY, size=20).tolist()


def stacks_of(model):
    return dict(model.model.layers[1].mlp.experts.named_parameters())


def file_behind(weight):
    """The file that /proc names for the weight's first byte, or ""."""
    with open("/proc/self/maps") as mappings:
        for line in mappings:
            first, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if first <= weight._memory.data_ptr() < end:
                return "".join(line.split()[5:6])


@pytest.fixture
def path(converted):
    return converted("qwen3moe", "q4_k_m")


@pytest.mark.parametrize("type", ["q4_k_m", "f16"])
@pytest.mark.filterwarnings("error")
def test_mapped_experts_lie_in_the_file_and_give_the_bits_of_packed_ones(converted, type):
    path = converted("qwen3moe", type)
    mapped, packed = (nybble_torch.from_pretrained(path, map_experts=choice) for choice in (True, False))
    assert {name: file_behind(stack) for name, stack in stacks_of(mapped).items()} == dict.fromkeys(
        ("gate_proj", "up_proj", "down_proj"), str(path)
    )
    assert str(path) not in map(file_behind, stacks_of(packed).values())
    for ids in (IDS, IDS[:1]):
        np.testing.assert_array_equal(logits(mapped, ids), logits(packed, ids))


@pytest.mark.parametrize(("spare", "layout"), [(1.5, "packed"), (1.1, "rows"), (-1, "rows")])
def test_with_auto_they_are_mapped_only_if_the_model_would_not_fit(nybble, path, monkeypatch, spare, layout):
    monkeypatch.setattr(nybble_torch._model, "spare_bytes", lambda: spare * path.stat().st_size)
    assert stacks_of(nybble_torch.from_pretrained(path, map_experts="auto"))["down_proj"].quantized.layout == layout
    assert "gate_up_proj" in stacks_of(nybble_torch.from_pretrained(path))  # Adapters depend on the default's names.
    status, _, errors = nybble("run", path, "the", "--max-tokens", 2)
    assert (status, "experts stay in the file" in errors) == (0, layout == "rows")


def test_a_choice_that_is_no_bool_is_refused(path):
    with pytest.raises(TypeError, match="map_experts is 'no'"):
        nybble_torch.from_pretrained(path, map_experts="no")


def test_copies_and_casts_share_the_file_and_outlive_it(path, tmp_path):
    own = shutil.copy(path, tmp_path / "own.gguf")
    model = nybble_torch.from_pretrained(own, map_experts=True)
    expected, other = logits(model, IDS), copy.deepcopy(model)
    assert file_behind(stacks_of(model.bfloat16())["up_proj"]) == file_behind(stacks_of(other)["up_proj"]) == str(own)
    del model
    own.unlink()
    np.testing.assert_array_equal(logits(other, IDS), expected)
    np.testing.assert_array_equal(logits(torch.load(saved(other), weights_only=False), IDS), expected)
    np.testing.assert_array_equal(logits(other.share_memory(), IDS), expected)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_write_takes_effect_in_a_copy_or_is_refused(path, mode):
    model, before = nybble_torch.from_pretrained(path, map_experts=True), path.read_bytes()
    other = copy.deepcopy(model)
    gate, up = (stacks_of(model)[name] for name in ("gate_proj", "up_proj"))
    with pytest.raises(ValueError, match="read-only"):
        gate.quantized.copy_from(up.quantized)
    original = gate.dequantize()
    with getattr(torch, mode)():
        gate.data.copy_(up)
    assert torch.equal(gate.dequantize(), up.dequantize())
    assert torch.equal(stacks_of(other)["gate_proj"].dequantize(), original)
    assert path.read_bytes() == before
    model.load_state_dict(other.state_dict())
    np.testing.assert_array_equal(logits(model, IDS), logits(other, IDS))


def test_gradients_pass_through_mapped_experts(path):
    gradients = []
    for choice in (True, False):
        x = normal(1, 5, 256).requires_grad_()
        nybble_torch.from_pretrained(path, map_experts=choice)(inputs_embeds=x).logits.square().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-2)


def test_experts_with_scales_are_copied_with_a_warning(path, tmp_path):
    file, scales = nb.load(path), {"blk.1.ffn_up_exps.scale": np.linspace(0.5, 2, 6, dtype=np.float32)}
    nb.save(scaled := tmp_path / "scaled.gguf", {**file, **scales}, file.metadata)
    with pytest.warns(UserWarning, match="1 stack such as blk.1.ffn_up_exps.weight will be copied"):
        model = nybble_torch.from_pretrained(scaled, activations="float", map_experts=True)
    assert [name for name, stack in stacks_of(model).items() if file_behind(stack) != str(scaled)] == ["up_proj"]
    expected = logits(nybble_torch.from_pretrained(scaled, activations="float", map_experts=False), IDS)
    np.testing.assert_allclose(logits(model, IDS), expected, atol=1e-4)


_UNDER_A_LIMIT = """
import json, os, resource, sys
import torch
import nybble.torch
from resident import status

def last_logits(path, **options):
    with torch.no_grad():
        return nybble.torch.from_pretrained(path, **options)(torch.arange(64)[None]).logits[0, -1].tolist()

last_logits(sys.argv[1])  # A small model loads the code and starts the threads that both need.
resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + os.path.getsize(sys.argv[2]) // 2, -1))
found = last_logits(sys.argv[2], map_experts="auto")
try:
    last_logits(sys.argv[2], map_experts=False)
except MemoryError:
    print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_model_runs_with_room_for_half_of_it(converted, tmp_path):
    small, count = converted("qwen3moe", "q8_0"), 1000
    file, picks = nb.load(small), np.random.default_rng(0).integers(6, size=count)
    tensors = {name: tensor.take(picks) if "_exps" in name else tensor for name, tensor in file.items()}
    tensors |= {name: normal(count, 256).numpy() for name in file if "ffn_gate_inp" in name}
    nb.save(large := tmp_path / "large.gguf", tensors, file.metadata | {"qwen3moe.expert_count": count})
    expected = logits(nybble_torch.from_pretrained(large, map_experts=False), range(64))[-1]
    np.testing.assert_allclose(json.loads(run_python(_UNDER_A_LIMIT, small, large)), expected, atol=1e-5)
