"""Folders and Hub ids in `from_pretrained`, with checkpoints that are written here from plain definitions.

test_their_checkpoints.py has those that the formats' own libraries write.
"""

import json
import shutil

import numpy as np
import pytest

import nybble as nb
from tiny_models import edit_json, logits, nybble_torch, original_model, relative_rms, torch, transformers
from torch_models import is_quantized, normal, randomized

pytestmark = [pytest.mark.usefixtures("tiny_models"), pytest.mark.filterwarnings("error:.*decoded to floats")]
IDS = [5, 17, 30, 41, 8, 63, 2]
UP = "model.layers.0.mlp.up_proj."
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
_SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "pad_token_id": 0}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def packed(fields, bits):
    """Words along the first axis, with the first field in the lowest bits."""
    return (fields.unflatten(0, (-1, 32 // bits)) << torch.arange(0, 32, bits).view(-1, 1)).sum(1).int()


def gptq(weight, bits=4, size=32, order=False, store=lambda zeros, bits: packed((zeros - 1) % 2**bits, bits)):
    """Random codes of the weight's shape, zero points of 0 among them, and the weight that they stand for."""
    outputs, depth = weight.shape
    codes, zeros = (torch.randint(2**bits, (outputs, each)) for each in (depth, depth // size))
    scales, groups = (
        (torch.rand(zeros.shape) / 2**bits / 3).half(),
        (torch.randperm if order else torch.arange)(depth) // size,
    )
    tensors = {
        "qweight": packed(codes.T, bits),
        "qzeros": store(zeros, bits).T,
        "scales": scales.T,
        "g_idx": groups.int(),
    }
    return tensors, (codes - zeros[:, groups]) * scales[:, groups].float()


def fp8(weight, block=32, ending="weight"):
    *stack, outputs, depth = weight.shape
    scales = (torch.rand(*stack, -(-outputs // block), -(-depth // block)) + 1) / 1000
    each = scales.repeat_interleave(block, -2).repeat_interleave(block, -1)[..., :outputs, :depth]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {ending: codes, f"{ending}_scale_inv": scales}, codes.float() * each


def tensors_of(folder):
    from safetensors.torch import load_file

    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def edit_tensors(folder, change):
    from safetensors.torch import save_file

    change(tensors := tensors_of(folder))
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def quantized_copy(source, settings, encode):
    """`encode(name, weight)` gives a layer's tensors and values, or None. The source is left with those values."""
    folder, decoded = shutil.copytree(source, source.with_name("quantized")), {}

    def quantize(tensors):
        torch.manual_seed(0)
        for name in [name for name, each in tensors.items() if ".layers." in f".{name}" and each.ndim > 1]:
            if not name.endswith(("gate.weight", "router.weight")) and (result := encode(name, tensors[name])):
                del tensors[name]
                tensors |= {f"{name.rpartition('.')[0]}.{ending}": each for ending, each in result[0].items()}
                decoded[name] = result[1]

    edit_tensors(folder, quantize)
    edit_tensors(source, lambda tensors: tensors.update(decoded))
    edit_json(folder / "config.json", {"quantization_config": settings})
    return folder


@pytest.fixture
def floats(tmp_path):
    def save(model_type="llama", auto="AutoModelForCausalLM", **changes):
        config = transformers.AutoConfig.for_model(model_type, **_SIZES | changes)
        randomized(getattr(transformers, auto).from_config(config)).save_pretrained(tmp_path / "floats")
        return tmp_path / "floats"

    return save


def loaded_like(source, folder, auto="AutoModelForCausalLM"):
    """The quantized model, once it is seen to compute what transformers does with the decoded weights."""
    model, expected = (
        nybble_torch.from_pretrained(folder, activations="float"),
        getattr(transformers, auto).from_pretrained(source),
    )
    assert type(model) is type(expected)
    assert relative_rms(logits(model, IDS), logits(expected, IDS)) < 1e-5
    return model


def formats_of(model):
    return {
        name.rpartition("layers.0.")[2]: each.format for name, each in model.named_parameters() if is_quantized(each)
    }


def by_whole_words(zeros, bits):
    return packed(zeros, bits) - packed(torch.ones_like(zeros), bits)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"sym": True}, {}),
        ({"meta": {"quantizer": ["gptqmodel:2.2.0"]}}, {"store": by_whole_words}),
        ({"checkpoint_format": "gptq_v2", "desc_act": True}, {"store": packed, "order": True}),
    ],
)
def test_a_zero_point_of_0_survives_each_convention(floats, bits, settings, options):
    folder = quantized_copy(source := floats(), GPTQ | settings | {"bits": bits}, lambda _, w: gptq(w, bits, **options))
    assert list(formats_of(loaded_like(source, folder)).values()) == [f"int{bits}"] * 7


def test_the_convention_may_be_in_the_second_file_of_settings(floats):
    folder = quantized_copy(source := floats(), GPTQ, lambda _, w: gptq(w, store=packed))
    (folder / "quantize_config.json").write_text(json.dumps(GPTQ | {"checkpoint_format": "gptq_v2"}))
    loaded_like(source, folder)
    edit_json(folder / "config.json", {"quantization_config": GPTQ | {"format": "gptq"}})
    with pytest.raises(ValueError, match=r"format is 'gptq'; expected 'gptq_v2', because .*quantize_config.json"):
        nybble_torch.from_pretrained(folder)


@pytest.mark.parametrize(("format", "other", "point"), [("gptq", "gptq_v2", 7), ("gptq_v2", "gptq", 9)])
def test_symmetric_codes_under_the_wrong_convention_are_refused(floats, format, other, point):
    def encode(_, weight):
        tensors, _ = gptq(weight, store=lambda zeros, bits: packed(torch.full_like(zeros, 8 - (format == "gptq")), 4))
        return tensors, weight

    folder = quantized_copy(floats(), GPTQ | {"sym": True, "checkpoint_format": format}, encode)
    assert nybble_torch.from_pretrained(folder).get_parameter(f"{UP}weight").quantized.symmetric
    edit_json(folder / "config.json", {"quantization_config": GPTQ | {"sym": True, "checkpoint_format": other}})
    with pytest.raises(ValueError, match=f"qzeros makes every zero point {point}.*checkpoint_format"):
        nybble_torch.from_pretrained(folder)


@pytest.mark.parametrize(
    ("encode", "stacks"),
    [
        (
            lambda name, w: gptq(w, *((8, 16) if ".1.up" in name else (4, 32))),
            {"gate_up_proj": "int8", "down_proj": "int4"},
        ),
        (lambda _, w: gptq(w, order=True), {"gate_proj": "int4", "up_proj": "int4", "down_proj": "int4"}),
        (lambda name, w: None if "down" in name else gptq(w), {"gate_up_proj": "int4", "down_proj": "f32"}),
    ],
    ids=["one differs", "orders", "floats"],
)
def test_experts_that_differ_keep_their_codes_and_are_saved(floats, tmp_path, encode, stacks):
    model = loaded_like(source := floats("qwen3_moe", **_EXPERTS), quantized_copy(source, GPTQ, encode))
    assert {name.split(".")[-1]: each for name, each in formats_of(model).items() if "experts" in name} == stacks
    model.save_pretrained(tmp_path / "saved")
    np.testing.assert_array_equal(logits(nybble_torch.from_pretrained(tmp_path / "saved"), IDS), logits(model, IDS))


def test_a_stack_with_one_expert_of_floats_is_decoded_with_a_warning(floats):
    folder = quantized_copy(
        source := floats("qwen3_moe", **_EXPERTS), GPTQ, lambda name, w: None if ".1." in name else gptq(w)
    )
    with pytest.warns(UserWarning, match=r"\d+% of the quantized weights were decoded.*experts") as caught:
        loaded_like(source, folder)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("width", [96, 80, 72])
def test_blocks_may_be_cut_off_by_the_matrix(floats, tmp_path, width):
    """At 72, the rows that share their scales are no whole panels."""
    folder = quantized_copy(source := floats(intermediate_size=width), FP8, lambda _, w: fp8(w))
    model = loaded_like(source, folder)
    codes = tensors_of(folder)[f"{UP}weight"].view(torch.uint8).numpy().tobytes()
    assert model.get_parameter(f"{UP}weight").quantized.tobytes() == codes
    model.save_pretrained(tmp_path / "saved")
    np.testing.assert_array_equal(logits(nybble_torch.from_pretrained(tmp_path / "saved"), IDS), logits(model, IDS))


def test_fp8_is_what_transformers_decodes_from_it(floats):
    folder = quantized_copy(floats("qwen3_moe", **_EXPERTS), FP8, lambda _, w: fp8(w))
    assert len(formats_of(loaded_like(folder, folder))) == 6


def test_a_matrix_that_transformers_splits_keeps_its_codes(floats):
    folder = quantized_copy(source := floats("nomic_bert", "AutoModel"), GPTQ, lambda _, w: gptq(w, order=True))
    assert any("Wqkv.qweight" in name for name in tensors_of(folder))
    with torch.inference_mode():
        assert len(formats_of(loaded_like(source, folder, "AutoModel"))) == 7


def test_stacks_of_fp8_may_be_stored_with_their_inputs_first(floats):
    """gpt-oss keeps its stacks as [G, K, N]."""
    source = floats("gpt_oss", num_local_experts=3, num_experts_per_tok=2, rope_parameters=None)
    encode = lambda name, w: fp8(w, ending=name.rpartition(".")[2]) if w.ndim == 3 else None  # noqa: E731
    assert len(formats_of(loaded_like(source, quantized_copy(source, FP8, encode)))) == 2


def test_llama_4s_experts_may_be_stored_one_by_one(floats):
    source = floats("llama4_text", num_local_experts=2, intermediate_size_mlp=96, head_dim=32)
    folder = quantized_copy(source, FP8, lambda *_: None)
    layer, stacks = "model.layers.0.feed_forward.experts.", {"gate_up_proj": [], "down_proj": []}

    def take_apart(tensors):
        for name, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            for expert, matrix in enumerate(tensors.pop(layer + name)):
                coded = [fp8(each) for each in matrix.T.chunk(len(parts))]
                stacks[name].append(torch.cat([values for _, values in coded]).T)
                for part, (own, _) in zip(parts, coded, strict=True):
                    tensors |= {f"{layer}{expert}.{part}_proj.{ending}": each for ending, each in own.items()}

    edit_tensors(folder, take_apart)
    edit_tensors(
        source, lambda tensors: tensors.update({layer + name: torch.stack(each) for name, each in stacks.items()})
    )
    assert len(formats_of(loaded_like(source, folder))) == 2


def test_the_old_files_of_autogptq_load_and_convert(editable, tmp_path):
    """They have their settings in a file of their own, and a bias of zeros in every layer."""
    source = editable()
    folder = quantized_copy(source, None, lambda _, w: ((own := gptq(w))[0] | {"bias": torch.zeros(len(w))}, own[1]))
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    expected = logits(loaded_like(source, folder), IDS)
    report = nb.convert(folder, tmp_path / "out.gguf", overrides={"token_embd*": "f32", "output.*": "f32"})
    assert {each.format for each in report.tensors if "ffn_up" in each.name} == {"q5_0"}
    assert relative_rms(logits(nybble_torch.from_pretrained(report.path, activations="float"), IDS), expected) < 1e-5
    with pytest.raises(ValueError, match=r"already quantized \(GPTQ\), and converting it to q4_k .*--requantize"):
        nb.convert(folder, tmp_path / "other.gguf", overrides={"*ffn_up*": "q4_k"})
    again = nb.convert(folder, tmp_path / "other.gguf", "q4_k", "fast", requantize=True)
    assert {each.format for each in again.tensors if "ffn_up" in each.name} == {"q4_k"}


def test_run_takes_codes_that_no_gguf_type_holds(editable, nybble):
    folder = quantized_copy(editable(), GPTQ | {"desc_act": True}, lambda _, w: gptq(w, order=True))
    status, _, errors = nybble("quantize", folder, folder / "out.gguf")
    assert (status, "llama.cpp has no type for" in errors, "--requantize" in errors) == (1, True, True)
    assert nybble("run", folder, "Hello", "--max-tokens", 2)[0] == 0
    edit_tensors(folder, lambda tensors: tensors.pop(f"{UP}g_idx"))
    with pytest.raises(ValueError, match=r"desc_act is True.*up_proj.g_idx is missing"):
        nybble_torch.from_pretrained(folder)


def test_a_hub_id_is_checked_before_its_weights_are_fetched(floats, hub, tmp_path):
    hub["owner/model@v2"] = folder = quantized_copy(source := floats(), GPTQ, lambda _, w: gptq(w))
    edit_json(folder / "generation_config.json", {"max_new_tokens": 3})
    model = nybble_torch.from_pretrained("owner/model", revision="v2", dtype=torch.bfloat16)
    assert (model.name_or_path, model.generation_config.max_new_tokens) == ("owner/model", 3)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    with torch.no_grad():
        assert relative_rms(model(torch.tensor([IDS])).logits[0].float(), logits(original_model(source), IDS)) < 0.05
    hub["owner/other"] = shutil.copytree(folder, tmp_path / "other")
    edit_json(tmp_path / "other/config.json", {"quantization_config": GPTQ | {"bits": 3}})
    with pytest.raises(ValueError, match="bits is 3"):
        nybble_torch.from_pretrained("owner/other")
    assert not list((tmp_path / "cache/owner/other").rglob("*.safetensors"))


def test_a_folder_of_floats_stays_floats_and_may_have_parts_that_the_model_lacks(floats):
    spare = ("score.weight", "model.layers.1.mlp.up_proj.weight", "model.layers.0.self_attn.masked_bias")
    edit_tensors(
        source := floats(tie_word_embeddings=True), lambda each: each.update({name: normal(2) for name in spare})
    )
    assert not formats_of(loaded_like(source, source))


@pytest.mark.parametrize("name", ["llama-3", "qwen3moe"])
def test_a_gguf_file_takes_a_dtype(converted, name):
    exact, model = (nybble_torch.from_pretrained(converted(name, "q8_0"), dtype=each) for each in (None, "float16"))
    assert {each.dtype for each in model.parameters()} == {model.config.dtype} == {torch.float16}
    assert torch.equal(model.model.rotary_emb.inv_freq, exact.model.rotary_emb.inv_freq)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name == "llama-3")
    assert relative_rms(logits(model, IDS), logits(exact, IDS)) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"revision": "main"}, "needs a Hugging Face id"),
        ({"map_experts": True}, "needs a GGUF file"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        nybble_torch.from_pretrained(tmp_path, **options)


def compressed(format="pack-quantized", **weights):
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("key", "settings", "ending"),
    [
        ("quantization_config", FP8 | {"fmt": "float8_e4m3fn"}, "weight_scale_inv"),
        (
            "compression_config",
            compressed("float-quantized", num_bits=8, type="float", strategy="block", block_structure=[32, 32]),
            "weight_scale",
        ),
    ],
    ids=["MiniMax-M2", "early compressed-tensors"],
)
def test_settings_as_others_spell_them(editable, tmp_path, key, settings, ending):
    def encode(_, weight):
        tensors, values = fp8(weight)
        return {"weight": tensors["weight"], ending: tensors["weight_scale_inv"]}, values

    edit_json((folder := quantized_copy(source := editable(), None, encode)) / "config.json", {key: settings})
    model = loaded_like(source, folder)
    model.save_pretrained(tmp_path / "saved")
    assert "compression_config" not in (tmp_path / "saved/config.json").read_text()
    report = nb.convert(folder, tmp_path / "out.gguf", "f32")
    assert relative_rms(logits(nybble_torch.from_pretrained(report.path), IDS), logits(model, IDS)) < 1e-5


VARIANTS = {
    "quant_method is 'hqq'": {"quant_method": "hqq"},
    "bits is 3": GPTQ | {"bits": 3},
    "checkpoint_format is 'marlin'": GPTQ | {"checkpoint_format": "marlin"},
    "adapter is {'name': 'lora'}": GPTQ | {"adapter": {"name": "lora"}},
    "group_size is '128'": GPTQ | {"group_size": "128"},
    "version is 'gemv'": {"quant_method": "awq", "version": "gemv"},
    "data_type is 'mx_fp'": {"quant_method": "auto-round", "data_type": "mx_fp"},
    "load_in_8bit is True": {"quant_method": "bitsandbytes", "load_in_8bit": True},
    "fmt is 'e5m2'": FP8 | {"fmt": "e5m2"},
    "expert_dtype is 'fp4'": FP8 | {"expert_dtype": "fp4"},
    "format is 'marlin-24'": compressed("marlin-24"),
    "format is 'sparse-24-bitmask'": compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "transform_config is": compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    "num_bits is 2": compressed(num_bits=2),
    "group_size is 32": compressed("mixed-precision", num_bits=4, type="float", group_size=32),
}


@pytest.mark.parametrize("message", VARIANTS)
def test_a_variant_is_refused_by_name_without_its_weights(checkpoint, tmp_path, message):
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", {"quantization_config": VARIANTS[message]})
    for call in (nybble_torch.from_pretrained, lambda folder: nb.convert(folder, tmp_path / "out.gguf")):
        with pytest.raises(ValueError, match=f"config.json: quantization_config.*{message}"):
            call(tmp_path)


FAULTS = {
    "qzeros is missing": lambda tensors: tensors.pop(f"{UP}qzeros"),
    "scales has shape": lambda tensors: tensors.update({f"{UP}scales": tensors[f"{UP}scales"][:, 1:]}),
    "has 2 bits": lambda tensors: tensors.update({f"{UP}qzeros": tensors[f"{UP}qzeros"][:, ::2]}),
    "a scale of nan": lambda tensors: tensors[f"{UP}scales"].fill_(torch.nan),
    r"a scale of 3e\+38": lambda tensors: tensors.update({f"{UP}scales": tensors[f"{UP}scales"].float().fill_(3e38)}),
    "g_idx does not give each": lambda tensors: tensors[f"{UP}g_idx"].zero_(),
    "both hold one weight": lambda tensors: tensors.update({f"{UP}weight": normal(96, 64)}),
    "up_proj.bias is unexpected": lambda tensors: tensors.update({f"{UP}bias": normal(96)}),
    "act.scales is unexpected": lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": normal(96)}),
    "norm.weight is missing": lambda tensors: tensors.pop("model.norm.weight"),
    "up_proj.weight has shape": lambda tensors: tensors.update(
        {UP + name: each for name, each in gptq(normal(32, 64))[0].items()}
    ),
    "lm_head.weight has type F8_E4M3": lambda tensors: tensors.update(
        {"lm_head.weight": fp8(normal(64, 64))[0]["weight"]}
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_tensor_that_does_not_fit_is_refused_by_name(floats, message):
    edit_tensors(folder := quantized_copy(floats(), GPTQ, lambda _, w: gptq(w)), FAULTS[message])
    with pytest.raises(ValueError, match=message):
        nybble_torch.from_pretrained(folder)
