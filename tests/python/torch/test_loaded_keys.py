"""Each key that llama.cpp's loader reads for our architectures is honoured, or refused by name."""

import re

import numpy as np
import pytest

import nybble as nb
from tiny_models import PROSE, logits, nybble_torch, relative_rms, save_small_model, torch, with_metadata

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "gpt2")
F = np.float32
# fmt: off
# Values that llama.cpp takes, and with which we must compute as it does. "%s" is the architecture.
HONOURED = {
    "%s.attention.causal": False, "%s.pooling_type": 3, "%s.rope.freq_base": F(50), "%s.rope.scaling.factor": F(2),
    "%s.rope.scale_linear": F(2), "%s.rope.scaling.type": "yarn", "%s.rope.scaling.original_context_length": 16,
    "%s.attention.layer_norm_rms_epsilon": F(0.1), "%s.attention.layer_norm_epsilon": F(0.1),
}
# These change nothing in these architectures, or not with these values.
INERT = {
    "general.name": "a", "%s.vocab_size": 640, "%s.rope.scaling.finetuned": True, "%s.rope.scaling.alpha": F(2),
    "%s.attention.key_length_swa": 2, "%s.attention.value_length_swa": 2, "%s.rope.dimension_count_swa": 2,
    "%s.classifier.pooling_type": 1, "%s.classifier.activation": "gelu", "%s.classifier.output_labels": ["a"],
    "%s.decision.labels": ["a"], "%s.expert_group_used_count": 1, "%s.nextn_predict_layers": 0,
    "%s.embedding_length_out": 32, "%s.rope.section_order": "tyxz", "%s.attention.scale": F(0),
    "general.tensor_extra.name": ["output_norm.weight"], "general.tensor_extra.prec_a4": [False],
    # Other architectures' loaders read these.
    "%s.logit_scale": F(2), "%s.attention.sliding_window": 4, "%s.expert_weights_scale": F(2),
}
REFUSED = {
    "%s.nextn_predict_layers": 1, "%s.embedding_length_out": 16, "%s.expert_group_count": 2, "%s.pooling_type": 4,
    "%s.rope.section_order": "txyz", "%s.classifier_free_guidance": True, "%s.decision.type": "kev",
    "%s.attention.value_length": 4, "%s.expert_used_count": 7, "%s.attention.head_count": [4, 2],
    "%s.attention.head_count_kv": 3, "%s.feed_forward_length": [32, 64], "%s.attention.key_length": 3,
    **{f"prism.hadamard.{name}": 1 for name in (
        "version", "tied_output", "block_size", "transform", "axis", "sign_mode", "sign_widths", "sign_values",
        "weight_names", "inverse_weight_names", "gdn_v_grouped",
    )},
}
REFUSED_IN = {
    "llama": {"%s.attention.scale": F(0.1), "%s.rope.scaling.attn_factor": F(2)},
    "qwen3": {"%s.rope.dimension_count": 4, "%s.expert_count": 8},
}
# Every file has them, and its tensors must agree.
SIZES = ("%s.context_length", "%s.embedding_length", "%s.block_count", "%s.expert_feed_forward_length")
# The loader reads these only for a model of audio.
OF_OTHERS = ("%s.features_length", *(f"%s.{part}.{size}" for part in ("posnet", "convnext") for size in (
    "embedding_length", "block_count",
)))
# fmt: on


@pytest.fixture(scope="module", params=ARCHITECTURES)
def file(request, tmp_path_factory):
    folder = save_small_model(tmp_path_factory.mktemp("model"), request.param, 128)
    return nb.convert(folder, folder / "model.gguf", "f32").path


def architecture_of(path):
    return nb.load(path).metadata["general.architecture"]


def changed(path, tmp_path, keys):
    return with_metadata(path, tmp_path, {key.replace("%s", architecture_of(path)): keys[key] for key in keys})


def test_every_key_of_the_loader_has_a_case(llama_source):
    names = dict(re.findall(r'\{ *(LLM_KV_\w+), *"([^"]+)"', (llama_source / "src/llama-arch.cpp").read_text()))
    shared = r"^void (?:llama_model_base::load_hparams\w*|llama_prec_policy::load)\(.*?^}"
    code = re.findall(shared, (llama_source / "src/llama-model.cpp").read_text(), re.MULTILINE | re.DOTALL)
    code += [(llama_source / f"src/models/{name}.cpp").read_text() for name in ARCHITECTURES]
    keys = {names[name] for name in re.findall(r"LLM_KV_\w+", "".join(code)) if "TOKENIZER" not in name}
    assert {"%s.attention.causal", "%s.expert_feed_forward_length"} <= keys
    cases = {*HONOURED, *INERT, *REFUSED, *SIZES, *OF_OTHERS, *(key for own in REFUSED_IN.values() for key in own)}
    assert sorted(keys - cases) == []


def test_we_compute_as_llama_cpp_does(file, llama_cpp, tmp_path):
    yarn = {key: value for key, value in HONOURED.items() if ".scaling." in key}
    changes = [*({key: value} for key, value in HONOURED.items()), INERT, yarn]
    for keys in [*changes, yarn | {"%s.rope.scaling.attn_factor": F(1.5)}]:
        ids, expected = llama_cpp.last_logits(path := changed(file, tmp_path, keys), PROSE[:80])
        tolerance = 2e-3 if architecture_of(file) == "gpt2" else 1e-4  # ggml looks GELU up in an f16 table.
        assert relative_rms(logits(nybble_torch.from_pretrained(path), ids)[-1], expected) < tolerance, keys


def test_the_others_are_refused_by_name(file, tmp_path):
    name = architecture_of(file)
    for key, value in (REFUSED | REFUSED_IN.get(name, {})).items():
        with pytest.raises(ValueError, match=re.escape(key.replace("%s", name))):
            nybble_torch.from_pretrained(changed(file, tmp_path, {key: value}))


@pytest.mark.parametrize(("key", "value"), [("prism.hadamard.version", 1), ("llama.attention.scale", F(0.1))])
def test_commands_refuse_such_a_key_and_converting_copies_it(nybble, converted, text, tmp_path, key, value):
    plain = converted("llama", "f32")
    path = with_metadata(plain, tmp_path, {key: value})
    out = nb.convert(path, tmp_path / "out.gguf", "q8_0").path
    assert nb.load(out).metadata[key] == value
    assert nybble("compare", path, out)[0] == 0  # Their weights mean the same.
    rotated_and_not = [("compare", plain, out), ("compare", path, converted("llama", "q8_0"))]
    for command in (
        *(rotated_and_not if key.startswith("prism.") else ()),
        ("run", out, "hello"),
        ("quantize", path, out, "--calibrate", text),
    ):
        status, output, errors = nybble(*command)
        assert (status, output) == (1, ""), command
        assert key in errors
    status, output, errors = nybble("compare", path, out, "--text", text)
    assert (status, output, key in errors) == (1, nybble("compare", path, out)[1], True)


def test_a_file_of_another_converter_serves_only_its_context(tmp_path):
    """It may be of a model whose sliding window or dynamic rope was dropped."""
    ours = nb.convert(save_small_model(tmp_path / "model", "llama", 16), tmp_path / "ours.gguf", "f32").path
    file = nb.load(ours)
    standard = {key: value for key, value in file.metadata.items() if not key.startswith("nybble.")}
    nb.save(tmp_path / "theirs.gguf", dict(file), standard)
    model, ids = nybble_torch.from_pretrained(tmp_path / "theirs.gguf"), range(1, 18)
    expected = logits(nybble_torch.from_pretrained(ours), ids)
    np.testing.assert_allclose(logits(model, ids[:16]), expected[:16], atol=1e-5)
    with pytest.raises(ValueError, match=r"position 16 is past the context of 16 tokens.*context_length"):
        logits(model, ids)
    with pytest.raises(ValueError, match="position 16 is past"):
        model.generate(torch.tensor([ids[:14]]), min_new_tokens=4, max_new_tokens=4, pad_token_id=0)

    compiled = torch.compile(model.model.rotary_emb, fullgraph=True, backend="eager")
    compiled(torch.ones(1), torch.tensor([[15]]))
    with pytest.raises(RuntimeError, match="context_length"):
        compiled(torch.ones(1), torch.tensor([[16]]))
    model.config.max_position_embeddings = 17
    np.testing.assert_array_equal(logits(model, ids), expected)
