"""What published checkpoints and files have that test_families.py's tiny models do not: MXFP4, FP8, draft layers."""

import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors.numpy

import nybble as nb
from families import FAMILIES
from nybble._text import printable
from their_converter import convert_all
from tiny_models import (
    PROSE,
    content_of,
    decoded_by_gguf,
    edit_json,
    edit_weights,
    logits,
    logits_of_each_step,
    nybble_torch,
    original_model,
    original_tokenizer,
    relative_rms,
    save_model,
    torch,
    with_metadata,
)

IDS = np.random.default_rng(0).integers(600, size=80).tolist()
STACK = "model.layers.1.mlp.experts.gate_up_proj"
DRAFTING = ("qwen35", "glm4moe", "deepseek2", "qwen3next")


@pytest.fixture(scope="module")
def gpt_oss(tiny_models, tmp_path_factory):
    """A checkpoint with the published rope and random MXFP4 experts, and what transformers decodes of it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = save_model(tmp_path_factory.mktemp("gpt-oss"), "gpt-oss", head_dim=64, rope_parameters=None)
    model, generator = original_model(folder), np.random.default_rng(0)

    def pack(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            experts, depth, outputs = weights.pop(name).shape
            blocks = weights[f"{name}_blocks"] = generator.integers(
                256, size=(experts, outputs, depth // 32, 16), dtype="u1"
            )
            scales = weights[f"{name}_scales"] = generator.integers(119, 124, blocks.shape[:-1], dtype="u1")
            decoded = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
            model.get_parameter(name).data = decoded

    def as_transformers_4_wrote_it(config):
        config["rope_scaling"] = config.pop("rope_parameters")
        config.update(
            rope_theta=config["rope_scaling"].pop("rope_theta"), quantization_config={"quant_method": "mxfp4"}
        )

    edit_weights(folder, pack)
    edit_json(folder / "config.json", as_transformers_4_wrote_it)
    return folder, model


@pytest.fixture(scope="module")
def drafting(checkpoint, tmp_path_factory):
    """Each family's checkpoint with a draft layer, which is a copy of its last one."""
    folders = {name: shutil.copytree(checkpoint(name), tmp_path_factory.mktemp(name) / "model") for name in DRAFTING}
    for name, folder in folders.items():
        if is_qwen := name.startswith("qwen"):
            layer, own, parts = "mtp.layers.0.", "mtp.", ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        else:
            layer, own, parts = *["model.layers.2."] * 2, ("eh_proj", "enorm", "hnorm", "shared_head.norm")
        weights = safetensors.numpy.load_file(folder / "model.safetensors")
        weights |= {key.replace("model.layers.1.", layer): value for key, value in weights.items()}
        weights |= {f"{own}{part}.weight": np.ones((256, 512) if part == parts[0] else 256, "f4") for part in parts}
        safetensors.numpy.save_file(weights, folder / "model.safetensors")
        edit_json(folder / "config.json", {"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1})
    return folders


@pytest.fixture(scope="module")
def fp8(checkpoint, tmp_path_factory):
    """DeepSeek-V3's form: each projection is FP8, with a scale for each block of 128 x 128."""
    import safetensors.torch

    folder = shutil.copytree(checkpoint("deepseek2"), tmp_path_factory.mktemp("fp8") / "model")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if "_proj" in name]:
        weights[f"{name}_scale_inv"] = torch.full([-(-size // 128) for size in weights[name].shape], 1 / 256)
        weights[name] = (weights[name] * 256).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", {"quantization_config": method})
    return folder


@pytest.fixture(scope="module")
def theirs(llama_source, gpt_oss, drafting, fp8, tmp_path_factory):
    """The files that llama.cpp's converter makes of these."""
    root = tmp_path_factory.mktemp("theirs")
    sources = {
        "gpt-oss": (gpt_oss[0], "f32"),
        "fp8": (fp8, "bf16"),
        **{name: (drafting[name], "f32") for name in DRAFTING},
    }
    jobs = [(folder, "--outfile", root / f"{name}.gguf", "--outtype", type) for name, (folder, type) in sources.items()]
    jobs[-1] += ("--fuse-gate-up-exps",)
    convert_all(llama_source, jobs)
    return lambda name: root / f"{name}.gguf"


@pytest.mark.parametrize("type", ["f32", "q4_k_m", "mxfp4_moe"])
def test_mxfp4_experts_keep_their_values_under_any_type(gpt_oss, tmp_path, type):
    folder, model = gpt_oss
    report = nb.convert(folder, tmp_path / "out.gguf", type)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(report.path).tensors}
    both, down = model.get_parameter(STACK).detach().mT, model.model.layers[1].mlp.experts.down_proj.detach().mT
    for part, expected in (("gate", both[:, ::2]), ("up", both[:, 1::2]), ("down", down)):
        tensor = tensors[f"blk.1.ffn_{part}_exps.weight"]
        assert tensor.tensor_type.name == "MXFP4"
        np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), expected)
    assert any("truncate" in note for note in report.notes)


@pytest.mark.parametrize("map_experts", [False, True])
def test_mxfp4_experts_load_onto_the_kernels(gpt_oss, tmp_path, map_experts):
    folder, original = gpt_oss
    path = nb.convert(folder, tmp_path / "out.gguf", "f32").path
    model = nybble_torch.from_pretrained(path, activations="float", map_experts=map_experts)
    stacks = [weight for weight in model.model.layers[1].mlp.experts.parameters() if weight.ndim == 3]
    assert [stack.format for stack in stacks] == ["mxfp4"] * (3 if map_experts else 2)
    assert relative_rms(logits(model, IDS), logits(original, IDS)) < 1e-5
    truncated = nybble_torch.from_pretrained(
        with_metadata(path, tmp_path, {"gpt-oss.rope.scaling.yarn_truncate": True}), activations="float"
    )
    assert relative_rms(logits(truncated, IDS), logits(original, IDS)) > 1e-3


def test_mxfp4_experts_have_the_bytes_that_llama_cpps_converter_gives(gpt_oss, theirs, tmp_path):
    ours, expected = nb.load(nb.convert(gpt_oss[0], tmp_path / "out.gguf", "f32").path), nb.load(theirs("gpt-oss"))
    assert {name: ours[name].tobytes() for name in ours} == {name: expected[name].tobytes() for name in expected}
    model = nybble_torch.from_pretrained(theirs("gpt-oss"), activations="float")
    assert relative_rms(logits(model, IDS), logits(gpt_oss[1], IDS)) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop(f"{STACK}_scales"), "gate_up_proj_scales is missing"),
        (lambda weights: weights[f"{STACK}_scales"][2, 5].fill(255), r"_scales has 255 at index \[2, 5, 0\]"),
        (
            lambda weights: weights.update({f"{STACK}_blocks": np.zeros(4, "i1")}),
            r"is I8 .*U8 of shape \[6, 192, 8, 16\]",
        ),
        (lambda weights: weights.update({STACK: np.zeros(4, "f4")}), "gate_up_proj is unexpected"),
    ],
)
def test_damaged_mxfp4_experts_are_refused(gpt_oss, tmp_path, change, message):
    edit_weights(folder := shutil.copytree(gpt_oss[0], tmp_path / "model"), change)
    with pytest.raises(ValueError, match=message):
        nb.convert(folder, tmp_path / "out.gguf", "q8_0")
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize("name", DRAFTING)
def test_draft_layers_are_left_out_with_a_note(drafting, converted, tmp_path, name):
    report = nb.convert(drafting[name], tmp_path / "out.gguf", "f32")
    assert content_of(report.path) == content_of(converted(name, "f32"))
    assert sum("MTP" in note for note in report.notes) == 1


@pytest.mark.parametrize("name", DRAFTING)
def test_their_file_with_draft_layers_or_joined_matrices_loads_and_compares(
    nybble, theirs, drafting, checkpoint, converted, text, tmp_path, name
):
    assert ("blk.2.nextn.enorm.weight" in nb.load(theirs(name))) == (name != "deepseek2")
    assert ("blk.1.ffn_gate_up_exps.weight" in nb.load(theirs(name))) == (name == "qwen3next")
    vocabulary = {key: value for key, value in nb.load(converted(name, "f32")).metadata.items() if "tokenizer" in key}
    path, expected = with_metadata(theirs(name), tmp_path, vocabulary), logits(original_model(checkpoint(name)), IDS)
    for map_experts in (False, True):
        assert relative_rms(logits(nybble_torch.from_pretrained(path, map_experts=map_experts), IDS), expected) < 1e-5
    for original in (drafting[name], path):
        status, output, errors = nybble("compare", original, path, "--text", text, "--tokens", 256, "--json")
        assert status == 0, errors
        assert abs(json.loads(output)["text"]["kl_divergence"]["value"]) < 1e-5
        assert max(tensor["error"] for tensor in json.loads(output)["tensors"]) < 1e-6


def test_an_importance_file_serves_matrices_whether_joined_or_apart(theirs, checkpoint, tmp_path):
    generator, ours = (
        np.random.default_rng(0),
        nb.load(nb.convert(checkpoint("qwen35"), tmp_path / "f.gguf", "f32").path),
    )
    sums = {
        name: generator.exponential(size=info.shape[-1]) for name, info in ours.infos.items() if len(info.shape) == 2
    }
    del sums["blk.0.ssm_conv1d.weight"]
    joined = dict(sums)
    for whole, (first, second) in FAMILIES["qwen35"].joined.items():
        del joined[f"blk.0.{second}.weight"]
        joined[f"blk.0.{whole}.weight"] = sums[f"blk.0.{second}.weight"] = joined.pop(f"blk.0.{first}.weight")
    for source in (checkpoint("qwen35"), theirs("qwen35")):
        results = []
        for entries in (sums, joined):
            tensors = {f"{name}.in_sum2": values.astype("f4") for name, values in entries.items()}
            nb.save(tmp_path / "imatrix.gguf", tensors | {f"{name}.counts": np.ones(1, "f4") for name in entries}, {})
            report = nb.convert(
                source, tmp_path / "out.gguf", "q4_0", imatrix=tmp_path / "imatrix.gguf", overwrite=True
            )
            results.append(content_of(report.path)[1])
        assert results[0] == results[1]


def test_fp8_is_decoded_as_llama_cpps_converter_decodes_it(theirs, fp8, tmp_path):
    """The scales are powers of two, so bf16 holds the weights exactly."""
    ours, expected = (
        nb.load(nb.convert(fp8, tmp_path / "out.gguf", "bf16", requantize=True).path),
        nb.load(theirs("fp8")),
    )
    layers = [name for name in expected if name.startswith("blk.") and expected.infos[name].format == "bf16"]
    assert len(layers) > 10
    for name in layers:
        np.testing.assert_array_equal(np.asarray(ours[name], np.float32), np.asarray(expected[name], np.float32), name)


@pytest.mark.parametrize("name", ["qwen35", "qwen3next", "deepseek2", "gpt-oss"])
def test_a_file_of_llama_quantize_stays_quantized(llama_cpp, converted, tmp_path, name):
    """Its blocks span several heads, and matrices that transformers has as one get different formats."""
    path = llama_cpp.quantize(converted(name, "f32"), "Q4_K_M", "--tensor-type", "attn_gate=q8_0")
    model = nybble_torch.from_pretrained(path, activations="float")
    floats = {key for key, weight in model.named_parameters() if not isinstance(weight, nybble_torch.QuantizedWeight)}
    assert not [key for key in floats if "proj" in key and not key.endswith(("bias", "kv_b_proj.weight"))]
    assert any(".parts." in key for key in model.state_dict()) == (name == "qwen3next")
    assert relative_rms(logits(model, IDS), logits(decoded_by_gguf(path, tmp_path), IDS)) < 2e-5


def test_a_weight_in_another_order_takes_the_original_s_values(checkpoint, converted):
    layer = nybble_torch.from_pretrained(converted("qwen35", "q8_0")).model.layers[0].linear_attn.out_proj
    original = original_model(checkpoint("qwen35")).model.layers[0].linear_attn.out_proj.weight.detach()
    layer.weight.data += original
    assert relative_rms(layer.weight.dequantize(), 2 * original) < 0.02
    with pytest.warns(UserWarning, match="quantiz"):
        layer.load_state_dict({"weight": -original})
    assert relative_rms(layer.weight.dequantize(), -original) < 0.02


def test_as_many_value_heads_as_key_heads_need_no_other_order(tmp_path):
    folder = save_model(tmp_path / "model", "qwen35", linear_num_value_heads=2)
    model = nybble_torch.from_pretrained(nb.convert(folder, tmp_path / "out.gguf", "f16").path)
    layer = model.model.layers[0].linear_attn.out_proj
    assert (type(layer), layer.weight.format) == (torch.nn.Linear, "f16")
    assert relative_rms(logits(model, IDS), logits(original_model(folder), IDS)) < 0.01


def test_an_epsilon_that_llama_cpp_uses_in_more_places_gets_a_note(editable, tmp_path):
    edit_json((folder := editable("deepseek2")) / "config.json", {"rms_norm_eps": 1e-5})
    assert any("latent vectors" in note for note in nb.convert(folder, tmp_path / "out.gguf", dry_run=True).notes)


def test_an_older_file_of_deepseek_has_kv_b_proj_whole(llama_cpp, checkpoint, converted, tmp_path):
    file, original = nb.load(converted("deepseek2", "f32")), original_model(checkpoint("deepseek2"))
    tensors = {name: file[name] for name in file if not name.endswith(("attn_k_b.weight", "attn_v_b.weight"))}
    for index, layer in enumerate(original.model.layers):
        tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()
    sizes = {"head_count_kv": 8, "key_length": 40, "value_length": 16}
    keys = {key: value for key, value in file.metadata.items() if not key.endswith("_mla")}
    keys |= {f"deepseek2.attention.{key}": np.uint32(size) for key, size in sizes.items()}
    nb.save(path := tmp_path / "older.gguf", tensors, keys)
    ids, expected = llama_cpp.last_logits(path, PROSE)
    assert relative_rms(expected, logits(original, ids)[-1]) < 1e-4
    assert relative_rms(logits(nybble_torch.from_pretrained(path), ids), logits(original, ids)) < 1e-5


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek2", "expert_gating_func", 1),  # DeepSeek-V2
        ("deepseek2", "attention.temperature_scale", np.float32(0.1)),  # Mistral Large 3
        ("deepseek2", "rope.scaling.yarn_log_multiplier", np.float32("nan")),
        ("deepseek2", "rope.scaling.factor", np.float32(0.5)),
        ("deepseek2", "attention.key_length_mla", 8),
        ("deepseek2", "expert_group_used_count", 4),
        ("glm4", "rope.dimension_sections", np.array([2, 3, 3, 0], np.int32)),  # GLM-4V
        ("glm4moe", "nextn_predict_layers", 2),
        ("qwen35", "rope.dimension_sections", np.array([1, 1, 6, 0], np.int32)),
        ("qwen35", "attention.recurrent_layers", np.array([True])),
        ("gpt-oss", "rope.freq_base_swa", np.float32(50)),
    ],
)
def test_a_key_that_transformers_cannot_follow_is_refused_by_name(converted, tmp_path, name, key, value):
    with pytest.raises(ValueError, match=f"{name}.{key} is"):
        nybble_torch.from_pretrained(with_metadata(converted(name, "f32"), tmp_path, {f"{name}.{key}": value}))


@pytest.mark.parametrize("name", ["qwen35moe-vision", "qwen3next", "deepseek2", "glm4", "glm4moe", "gpt-oss"])
def test_run_prints_what_transformers_generates(nybble, checkpoint, converted, name):
    tokenizer = original_tokenizer(checkpoint(name))
    steps = logits_of_each_step(original_model(checkpoint(name)), tokenizer.encode("The ferry").ids, eos_token_id=None)
    status, output, _ = nybble("run", converted(name, "f32"), "The ferry", "--max-tokens", len(steps))
    assert (status, output) == (0, printable(tokenizer.decode(steps.argmax(1).tolist()), keep="\n\t") + "\n")
