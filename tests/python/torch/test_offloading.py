"""A quantized model computes the same wherever accelerate keeps its weights. The cases with "cuda" need a GPU."""

import copy
import os

import pytest

from tiny_models import nybble_torch, relative_rms, torch
from torch_models import assert_same_model, is_quantized, load, quantized, small_model, some_ids


@pytest.fixture(autouse=True)
def accelerate(needs):
    return needs("accelerate")


@pytest.fixture(params=["cpu", "cuda"])
def main(request):
    """Where the model computes."""
    if request.param == "cpu":
        return "cpu"
    if os.environ.get("NYBBLE_TESTED_CUDA") != "gpu" and not torch.cuda.is_available():
        pytest.skip("torch's CUDA tensors need a GPU")
    request.getfixturevalue("cuda")
    return 0


def places(ends, first, second):
    fixed = dict.fromkeys(["model.embed_tokens", "lm_head"], ends)
    return (
        fixed | dict.fromkeys(["model.rotary_emb", "model.norm", "model.layers.0"], first) | {"model.layers.1": second}
    )


def assert_same_logits(model, expected, main):
    """Under a hook an MLP runs as its parts, which round differently."""
    with torch.no_grad():
        actual = [model(some_ids().to(main)).logits for _ in range(2)]
        for layer in (expected := copy.deepcopy(expected).to(main)).model.layers:
            layer.mlp.register_forward_hook(lambda *_: None)
        wanted = expected(some_ids().to(main)).logits
    assert torch.equal(*actual)
    assert relative_rms(actual[0].float().cpu(), wanted.float().cpu()) < (1e-5 if main == "cpu" else 1e-4)


@pytest.mark.parametrize(("name", "type"), [("llama", "q4_k_m"), ("qwen3_moe", "nvfp4")])
@pytest.mark.parametrize("source", ["floats", "saved"])
@pytest.mark.parametrize(("ends", "second"), [("disk", "cpu"), ("cpu", "disk")])
def test_a_device_map(main, name, type, source, ends, second, tmp_path):
    (expected := small_model(name)).save_pretrained(tmp_path / "floats")
    quantized(expected, type, activations="float").save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    config = nybble_torch.NybbleConfig(type, activations="float", method="fast") if source == "floats" else None
    options = {"offload_folder": tmp_path / "offload"} if config else {}
    model = load(tmp_path / source, config, device_map=places(ends, main, second), **options)
    assert_same_logits(model, expected, main)
    offloaded = model.lm_head.weight if ends == "disk" else model.model.layers[1].self_attn.q_proj.weight
    assert is_quantized(offloaded)
    assert offloaded.is_meta
    model.save_pretrained(tmp_path / "again")
    assert_same_model(load(tmp_path / "again"), expected)


@pytest.mark.parametrize("source", ["floats", "saved"])
def test_an_automatic_map_counts_quantized_bytes(main, source, tmp_path):
    (expected := small_model("llama", num_hidden_layers=4)).save_pretrained(tmp_path / "floats")
    report = nybble_torch.quantize_(expected, "q4_0", activations="float", method="fast")
    expected.save_pretrained(tmp_path / "saved")
    config = nybble_torch.NybbleConfig("q4_0", activations="float", method="fast") if source == "floats" else None
    for share, is_on_disk in ((2, False), (0.7, True)):
        limits = {"cpu": 0} | {main: int(share * report.nbytes)}
        model = load(tmp_path / source, config, device_map="auto", max_memory=limits, offload_folder=tmp_path / "disk")
        assert any(weight.is_meta for weight in model.parameters()) == is_on_disk
        assert_same_logits(model, expected, main)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
@pytest.mark.parametrize("way", ["cpu_offload", "disk_offload", "force_hooks", "dispatch"])
def test_accelerates_own_functions(accelerate, main, name, way, tmp_path):
    expected = quantized(small_model(name), activations="float")
    model = copy.deepcopy(expected)
    if way == "cpu_offload":
        accelerate.cpu_offload(model, torch.device(main))
    elif way == "disk_offload":
        accelerate.disk_offload(model, tmp_path / "disk", torch.device(main))
    elif way == "force_hooks":
        accelerate.dispatch_model(model, {"": main}, force_hooks=True)
    else:
        accelerate.dispatch_model(model, places("disk", main, "disk"), offload_dir=tmp_path / "disk")
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta == (way != "force_hooks")
    assert_same_logits(model, expected, main)
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(load(tmp_path / "saved"), expected)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_same_logits(model.to(main), expected, main)


def test_a_model_on_disk_may_be_saved_over_its_own_files(tmp_path):
    (expected := quantized(small_model("llama"), activations="float")).save_pretrained(tmp_path)
    model = load(tmp_path, device_map=places("disk", "cpu", "disk"))
    model.save_pretrained(tmp_path)
    assert_same_logits(model, expected, "cpu")
    assert_same_model(load(tmp_path), expected)


def test_no_kernel_can_take_the_bytes_for_floats():
    model = quantized(small_model("llama"))
    first, second = model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight
    assert first.detach().data_ptr() == first.data_ptr() != second.data_ptr()
    assert max(first.data_ptr(), second.data_ptr()) < 0
