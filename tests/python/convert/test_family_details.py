"""What is special about single families, beyond the tests that each of them gets."""

import json
import shlex

import numpy as np
import pytest
from gguf import TokenType

import nybble as nb
from families import GELU
from tiny_models import (
    PROSE,
    content_of,
    edit_json,
    edit_weights,
    logits,
    logits_of_each_step,
    nybble_torch,
    original_model,
    relative_rms,
    save_small_model,
    torch,
    with_metadata,
)

IDS = range(3, 600, 29)


def as_f32(folder):
    return nb.convert(folder, folder.with_suffix(".gguf"), "f32", overwrite=True)


def renamed(weights, rename):
    for name in list(weights):
        weights[rename(name)] = weights.pop(name)


def test_another_architecture_gets_the_two_commands(hub, tmp_path):
    (folder := tmp_path / "it's a model").mkdir()
    (folder / "config.json").write_text('{"model_type": "mamba"}')
    hub["someone/mamba"] = folder
    for model, location in ((folder, [str(folder)]), ("someone/mamba", ["--remote", "someone/mamba"])):
        with pytest.raises(ValueError, match="'mamba'") as caught:
            nb.convert(model, tmp_path / "out.gguf")
        commands = str(caught.value).partition("python convert_hf_to_gguf.py ")[2]
        converter = [*location, "--outtype", "bf16", "--outfile", "model-bf16.gguf"]
        assert shlex.split(commands) == [*converter, "&&", "nybble", "quantize", "model-bf16.gguf", "model.gguf"]


def test_a_vision_tower_is_left_out_under_either_naming(tmp_path):
    """The model with the tower does not cap its logits, whatever its text config says."""
    folder = save_small_model(tmp_path / "model", "gemma3-vision", 64, final_logit_softcapping=0.1)
    report = as_f32(folder)
    assert any("only the text part" in note for note in report.notes)
    expected = logits(original_model(folder), IDS)
    assert relative_rms(logits(nybble_torch.from_pretrained(report.path), IDS), expected) < 1e-5
    published = content_of(report.path)
    edit_weights(
        folder, lambda weights: renamed(weights, lambda name: "model." + name.replace("_model.model", "_model"))
    )
    assert content_of(as_f32(folder).path) == published


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_scales_attention_by_the_width(llama_cpp, tmp_path, name, layers):
    folder = save_small_model(tmp_path / "model", name, 64, num_hidden_layers=layers, head_dim=32)
    ids, actual = llama_cpp.last_logits(as_f32(folder).path, PROSE[:40])
    assert relative_rms(actual, logits(original_model(folder), ids)[-1]) < 5 * GELU
    edit_json(folder / "config.json", {"query_pre_attn_scalar": 32})
    with pytest.raises(ValueError, match="query_pre_attn_scalar is 32; expected 8"):
        as_f32(folder)


@pytest.mark.parametrize("name", ["gemma3", "qwen35moe", "qwen3next", "deepseek2", "gpt-oss"])
def test_a_bf16_checkpoint_is_rearranged_without_rounding(tmp_path, name):
    """These add 1 to their norms, take exponentials or transpose. In bf16, the first two would lose most digits."""
    folder = save_small_model(tmp_path / "model", name, 64, dtype=torch.bfloat16)
    expected = logits(original_model(folder), IDS)
    for type in ("f32", "bf16"):
        model = nybble_torch.from_pretrained(
            nb.convert(folder, tmp_path / f"{type}.gguf", type).path, activations="float"
        )
        assert relative_rms(logits(model, IDS), expected) < 1e-5


def test_ministral_keeps_its_own_ramp(llama_cpp, tmp_path):
    """Devstral 2 has these ends, and neither growing queries nor damping."""
    rope = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 64.0, "original_max_position_embeddings": 256}
    rope |= {"mscale": 1.0, "mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0}
    folder = save_small_model(tmp_path / "model", "ministral3", 16384, head_dim=32, rope_parameters=rope)
    usual = original_model(folder)
    edit_json(folder / "config.json", {"rope_parameters": rope | {"beta_fast": 4.0, "beta_slow": 1.0}})
    ids, actual = llama_cpp.last_logits(path := as_f32(folder).path, PROSE)
    expected = logits(original_model(folder), ids)
    assert relative_rms(logits(usual, ids)[-1], expected[-1]) > 0.01
    assert relative_rms(actual, expected[-1]) < 1e-4
    assert relative_rms(logits(nybble_torch.from_pretrained(path), ids), expected) < 1e-5


def test_compare_takes_a_gemma_3_whose_spare_rows_were_cut_off(nybble, text, tmp_path):
    """llama.cpp's converter keeps only the rows of tokenizer.model, so the added token for images goes too."""
    folder = save_small_model(tmp_path / "model", "gemma3", 64)
    whole = nb.load(as_f32(folder).path)
    types = whole.metadata["tokenizer.ggml.token_type"]
    ordinary = int(np.flatnonzero(types == TokenType.NORMAL)[-1]) + 1
    assert TokenType.UNUSED in types[ordinary:]

    def cut(rows):
        keys = {key: value for key, value in whole.metadata.items() if not key.startswith("nybble.")}
        keys |= {
            key: keys[key][:rows] for key in (f"tokenizer.ggml.{each}" for each in ("tokens", "scores", "token_type"))
        }
        tensors = dict(whole) | {"token_embd.weight": whole["token_embd.weight"][:rows]}
        nb.save(path := tmp_path / f"{rows}.gguf", tensors, keys)
        return path

    for pair in ((folder, path := cut(ordinary)), (path, folder.with_suffix(".gguf"))):
        status, output, errors = nybble("compare", *pair, "--text", text, "--tokens", 128, "--json")
        assert status == 0, errors
        result = json.loads(output)
        assert [tensor["error"] for tensor in result["tensors"]] == [0] * len(whole)
        assert abs(result["text"]["kl_divergence"]["value"]) < 1e-6
    assert "was not made from" in nybble("compare", folder, cut(ordinary - 1))[2]


def test_gemma_loads_with_the_activation_that_it_is_published_with(converted):
    """gelu_new computes the same, in eight operators."""
    assert nybble_torch.from_pretrained(converted("gemma3", "f32")).config.hidden_activation == "gelu_pytorch_tanh"


def test_phi_generates_past_the_switch_of_its_rope(checkpoint, converted):
    from nybble.torch._generating import generating

    prompt, model = list(range(3, 45)), nybble_torch.from_pretrained(converted("phi4-mini", "f32"))
    expected = logits_of_each_step(original_model(checkpoint("phi4-mini")), prompt, eos_token_id=None)
    with generating(model):
        assert relative_rms(logits_of_each_step(model, prompt, eos_token_id=None), expected) < 2e-5


def test_mixtral_gives_one_file_from_single_or_stacked_experts(tmp_path):
    folders = (save_small_model(tmp_path / f"{way}/model", "mixtral", 64, stacked=way) for way in (False, True))
    single, stacked = (content_of(as_f32(folder).path) for folder in folders)
    assert single == stacked


def test_bert_from_pretraining_with_its_old_names(tmp_path):
    folder = save_small_model(tmp_path / "model", "bert", 64)
    expected = content_of(as_f32(folder).path)

    def as_published(weights):
        renamed(weights, lambda name: "bert." + name.replace("Norm.weight", "Norm.gamma").replace("m.bias", "m.beta"))
        weights |= {"cls.predictions.bias": np.ones(640, np.float32), "bert.embeddings.position_ids": np.arange(64)}

    edit_weights(folder, as_published)
    report = as_f32(folder)
    assert content_of(report.path) == expected
    assert any("pretraining" in note for note in report.notes)
    edit_weights(folder, lambda weights: weights.update({"classifier.bias": np.ones(1, np.float32)}))
    with pytest.raises(ValueError, match=r"classifier\.bias is unexpected"):
        as_f32(folder)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("bert", "bert.attention.causal", True),
        ("gemma2", "gemma2.rope.freq_base_swa", np.float32(50)),
        ("gemma3", "gemma3.rope.dimension_count_swa", 8),
        ("gemma3", "gemma3.rope.scaling.type", "yarn"),
        ("granite", "granite.rope.scaling.finetuned", False),
        ("granite", "granite.expert_count", 4),
        ("mistral3-vision", "mistral3.rope.scaling.yarn_beta_fast", np.float32(8)),
        ("olmo2", "olmo2.attention.sliding_window", 16),
        ("phi3", "phi3.rope.scaling.factor", np.float32(2)),
    ],
)
def test_a_key_that_only_llama_cpp_can_follow_is_refused(converted, tmp_path, name, key, value):
    with pytest.raises(ValueError, match=key):
        nybble_torch.from_pretrained(with_metadata(converted(name, "f32"), tmp_path, {key: value}))


def test_a_published_bert_gives_its_vectors(from_hub, needs, llama_cpp, tmp_path):
    name, texts = from_hub("sentence-transformers/all-MiniLM-L6-v2"), [PROSE, "Hello, naïve world!"]
    expected = needs("sentence_transformers").SentenceTransformer(name, device="cpu").encode(texts)
    for type, tolerance in (("f32", 3e-3), ("q8_0", 0.05)):
        path = nb.convert(name, tmp_path / f"{type}.gguf", type).path
        model, tokenizer = nybble_torch.from_pretrained(path), nybble_torch.load_tokenizer(path)
        means = np.stack([logits(model, tokenizer.encode(text)).mean(0) for text in texts])
        ours = torch.nn.functional.normalize(torch.from_numpy(means)).numpy()
        errors = relative_rms(ours, expected), relative_rms(llama_cpp.embed(path, texts), expected)
        assert errors[0] < (1e-5 if type == "f32" else tolerance)
        assert errors[1] < tolerance
