"""A PEFT adapter is merged as transformers loads it, or refused by name."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import nybble as nb
from tiny_models import edit_json, logits, nybble_torch, original_model, relative_rms, save_small_model, torch

IDS = range(3, 600, 29)
ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ENDS = ["embed_tokens", "lm_head"]
# qwen2 and gpt2 have tied embeddings.
MERGED = [
    ("llama", {"target_modules": "all-linear"}),
    ("llama", {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["v_proj"], "use_rslora": True}),
    ("llama", {"target_modules": MLP, "layers_to_transform": [1], "layers_pattern": "layers", "lora_dropout": 0.5}),
    ("llama", {"rank_pattern": {"0.self_attn.q_proj": 2, "[qk]_proj": 3}, "alpha_pattern": {"^model.*1.*v_proj": -5}}),
    ("llama", {"target_modules": ENDS}),
    ("llama", {"target_modules": [*ATTENTION, *ENDS], "use_dora": True}),
    ("llama", {"modules_to_save": [*ENDS, "norm", "mlp"]}),
    *(("llama", {"init_lora_weights": start}) for start in ("gaussian", "orthogonal", "mica", "nora", False)),
    *(("llama-biases", {"bias": bias}) for bias in ("all", "lora_only")),
    ("llama-biases", {"use_dora": True}),
    *(
        ("qwen2", {key: modules, "ensure_weight_tying": tying})
        for key in ("target_modules", "modules_to_save")
        for modules in (ENDS[:1], ENDS[1:], ENDS)
        for tying in (False, True)
    ),
    ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wte", "wpe"], "fan_in_fan_out": True}),
    ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": False, "use_dora": True}),
    ("qwen3moe", {"target_modules": [*ATTENTION, *MLP, "gate"]}),
    ("qwen3moe", {"target_modules": "all-linear", "use_rslora": True}),
    ("qwen3moe", {"target_modules": [], "target_parameters": STACKS, "rank_pattern": {"gate_up_proj": 3}}),
    *(("qwen3moe", {"target_parameters": [stack]}) for stack in STACKS),
    ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    ("phi3", {"target_modules": "all-linear"}),
    ("gemma2", {"modules_to_save": ["norm"]}),
    ("gemma3-vision", {}),
]
REFUSED = {
    "peft_type": "IA3",
    "init_lora_weights": "pissa",
    "lora_bias": True,
    "trainable_token_indices": [3],
    "layer_replication": [[0, 2], [0, 2]],
    "alora_invocation_tokens": [3],
    **{key: {"a": 1} for key in ("arrow_config", "kasa_config", "monteclora_config", "velora_config", "use_bdlora")},
    "r": 5,
    "lora_alpha": "8",
    "rank_pattern": {"(": 2},
    "target_modules": ["q_proj"],
    "exclude_modules": ".*v_proj",
    "layers_to_transform": 0,
}
# These choose how training starts or runs, or say what the adapter is for.
INERT = {
    **{f"{name}_config": {} for name in ("astra", "corda", "eva", "loftq", "lora_ga", "megatron", "runtime")},
    "megatron_core": "a.b",
    "use_qalora": True,
    "qalora_group_size": 4,
    "task_type": "CAUSAL_LM",
    "inference_mode": False,
    "peft_version": "0.1.0",
    "auto_mapping": {"base_model_class": "A"},
    "base_model_name_or_path": "someone/else",
    "revision": "a",
}


@pytest.fixture(autouse=True)
def _an_expert_at_a_time(monkeypatch):
    monkeypatch.setattr("nybble._models.conversion.parts._PIECE_VALUES", 1 << 10)


@pytest.fixture
def adapted(needs, tmp_path):
    """Saves a model, and an adapter with random weights in the same folder or in one of its own."""
    peft = needs("peft")

    def save(name="llama", apart=False, **options):
        base = save_small_model(tmp_path / "base", name, 64)
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ATTENTION, **options})
        model = peft.get_peft_model(original_model(base), config)
        generator = torch.Generator().manual_seed(1)
        for parameter_name, parameter in model.named_parameters():
            if parameter.requires_grad or "lora_" in parameter_name:
                parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
        model.save_pretrained(folder := tmp_path / "adapter" if apart else base)
        return folder

    return save


def with_adapter(folder):
    """transformers 5.27 reports DoRA's trained magnitudes as missing and makes up others. PEFT's loader has them."""
    if not json.loads((folder / "adapter_config.json").read_text()).get("use_dora"):
        return original_model(folder)
    import peft

    base = shutil.copytree(folder, folder.with_name("without"), ignore=shutil.ignore_patterns("adapter_*"))
    return peft.PeftModel.from_pretrained(original_model(base), folder)


def assert_merged(source, folder, tmp_path):
    path = nb.convert(source, tmp_path / "out.gguf", "f32").path
    expected = logits(with_adapter(folder), IDS)
    assert relative_rms(logits(nybble_torch.from_pretrained(path), IDS), expected) < 1e-5
    return expected


def edit_adapter(folder, change):
    tensors = dict(safetensors.numpy.load_file(path := folder / "adapter_model.safetensors"))
    change(tensors)
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "options"), MERGED, ids=str)
def test_it_is_merged(adapted, tmp_path, name, options):
    folder = adapted(name, **options)
    merged = assert_merged(folder, folder, tmp_path)
    (folder / "adapter_config.json").unlink()
    assert relative_rms(merged, logits(original_model(folder), IDS)) > 1e-3


def test_every_field_of_a_lora_config_has_a_case(needs):
    cases = {*REFUSED, *INERT, *(key for _, options in MERGED for key in options)}
    assert sorted({field.name for field in dataclasses.fields(needs("peft").LoraConfig)} - cases) == []


def test_other_kinds_are_refused_by_name(adapted, tmp_path):
    folder = adapted()
    plain = (path := folder / "adapter_config.json").read_text()
    for key, value in [*REFUSED.items(), ("use_something_new", True)]:
        path.write_text(json.dumps(json.loads(plain) | {key: value}))
        with pytest.raises(ValueError, match=rf"adapter_config.json.*\b{key}\b|\b{key}\b.*adapter_config.json"):
            nb.convert(folder, tmp_path / "out.gguf")
    path.write_text(json.dumps(json.loads(plain) | INERT | dict.fromkeys(("runtime_config", "megatron_config"))))
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if value}))
    assert_merged(folder, folder, tmp_path)


def test_an_adapter_of_each_expert_as_transformers_4_had_them(adapted, tmp_path):
    folder, random = adapted("qwen3moe"), np.random.default_rng(0)
    edit_json(folder / "adapter_config.json", {"target_modules": [*ATTENTION, *MLP]})
    base = safetensors.numpy.load_file(folder / "model.safetensors")
    added = {
        f"base_model.model.{name.removesuffix('weight')}lora_{matrix}.weight": random.normal(0, 0.1, shape).astype("f4")
        for name, weight in base.items()
        if ".experts." in name
        for matrix, shape in (("A", (4, weight.shape[1])), ("B", (len(weight), 4)))
    }
    edit_adapter(folder, lambda tensors: tensors.update(added))
    assert_merged(folder, folder, tmp_path)
    edit_json(folder / "adapter_config.json", {"use_rslora": True})
    with pytest.raises(ValueError, match="use_rslora"):
        nb.convert(folder, tmp_path / "other.gguf")


def test_an_adapter_by_itself_finds_its_base(adapted, tmp_path):
    folder = adapted(apart=True)
    assert_merged(folder, folder, tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tmp_path / "base" / name, folder)
    (folder / "chat_template.jinja").write_text("its own")
    assert nb.load(nb.convert(folder, tmp_path / "own.gguf").path).metadata["tokenizer.chat_template"] == "its own"
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(ValueError, match="base_model_name_or_path"):
        nb.convert(folder, tmp_path / "other.gguf")


def test_an_adapter_with_a_tokenizer_generates_as_its_base_is_set_to(adapted, tmp_path):
    folder = adapted(apart=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tmp_path / "base" / name, folder)
    for own, top_k in ((tmp_path / "base", 7), (folder, 9)):
        (own / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": top_k}))
        path = nb.convert(folder, tmp_path / f"{top_k}.gguf").path
        assert nb.load(path).metadata["general.sampling.top_k"] == original_model(folder).generation_config.top_k == 7


def test_an_adapter_and_its_base_on_the_hub(adapted, hub, tmp_path):
    folder = adapted(apart=True)
    uploaded = shutil.copytree(folder, tmp_path / "uploaded")
    edit_json(uploaded / "adapter_config.json", {"base_model_name_or_path": "someone/base"})
    # On the Hub, transformers takes the base that the adapter names, and not weights that lie beside it.
    save_small_model(uploaded, "llama", 64, seed=2)
    hub.update({"someone/base": tmp_path / "base", "someone/tuned": uploaded})
    assert_merged("someone/tuned", folder, tmp_path)


def test_compare_sees_the_merged_original(nybble, adapted, text, tmp_path):
    folder = adapted(apart=True)
    for source, is_merged in ((folder, True), (tmp_path / "base", False)):
        path = nb.convert(source, tmp_path / "out.gguf", "f32", overwrite=True).path
        result = json.loads(nybble("compare", folder, path, "--text", text, "--tokens", 64, "--json")[1])
        assert (max(row["error"] for row in result["tensors"]) == 0) == is_merged
        assert (result["text"]["kl_divergence"]["value"] < 1e-6) == is_merged


def test_calibration_sees_the_merged_original(adapted, text, tmp_path):
    folder = adapted(apart=True)
    merged = nb.convert(folder, tmp_path / "merged.gguf", "f32").path
    direct, indirect = (
        nb.load(nb.convert(source, tmp_path / name, "q4_0", calibrate=text, calibration_tokens=1024).path)
        for source, name in ((folder, "direct.gguf"), (merged, "indirect.gguf"))
    )
    assert {name: direct[name].tobytes() for name in direct} == {name: indirect[name].tobytes() for name in indirect}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.clear(), "holds no tensors"),
        (lambda tensors: tensors.pop(min(tensors)), "lora_A.weight is missing"),
        (
            lambda tensors: tensors.update({"base_model.model.score.weight": np.ones((2, 32), "f4")}),
            "score.*unexpected",
        ),
        (lambda tensors: tensors.update({"lm_head.weight": np.ones((641, 32), "f4")}), r"\[641, 32\].*vocab_size"),
        (lambda tensors: tensors.update({min(tensors): tensors[min(tensors)] * np.nan}), "lora_A.weight has nan"),
    ],
)
def test_weights_that_do_not_fit(adapted, tmp_path, change, cause):
    edit_adapter(folder := adapted(), change)
    with pytest.raises(ValueError, match=f"adapter_model.safetensors.*{cause}"):
        nb.convert(folder, tmp_path / "out.gguf")
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        nb.convert(folder, tmp_path / "out.gguf")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_update_that_overflows_gets_one_message(adapted, tmp_path):
    edit_adapter(folder := adapted(), lambda tensors: [each.fill(3e38) for each in tensors.values()])
    with pytest.raises(ValueError, match=r"with its adapter: .*(inf|nan)"):
        nb.convert(folder, tmp_path / "out.gguf")
