"""`from_pretrained` with a NybbleConfig gives the model that `quantize_` makes of the float one."""

import copy
import json
import pickle
import subprocess
import sys

import pytest

from families import FAMILIES
from marks import slow_except
from paths import ROOT
from tiny_models import auto_class, edit_weights, nybble_torch, save_model, save_small_model, torch, transformers
from torch_models import assert_same_model, is_quantized, load, output_of, quantized_keys


def both_ways(folder, type="q4_k_m", method="fast", kind=None, **options):
    kind = kind or auto_class(transformers.AutoConfig.from_pretrained(folder))
    expected = kind.from_pretrained(folder, **options)
    nybble_torch.quantize_(expected, type, method=method)
    config = nybble_torch.NybbleConfig(type, method=method)
    return kind.from_pretrained(folder, quantization_config=config, **options), expected


@pytest.mark.parametrize("name", slow_except("qwen3moe", FAMILIES))
def test_every_family_is_quantized_saved_and_reloaded(checkpoint, name, tmp_path):
    model, expected = both_ways(checkpoint(name))
    assert_same_model(model, expected)
    model.save_pretrained(tmp_path)
    assert_same_model(type(model).from_pretrained(tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "type", "stacked"),
    [("qwen3moe", "nvfp4", False), ("qwen3moe", "int4", True), ("gpt-oss", "q4_0", True), ("qwen2", "f8_e4m3", False)],
)
def test_floats_are_cast_first_and_each_expert_has_its_own_scale(name, type, stacked, tmp_path):
    save_small_model(tmp_path, name, 64, stacked=stacked)
    assert_same_model(*both_ways(tmp_path, type, dtype=torch.bfloat16))


def test_the_search_knows_the_last_norm_before_it_is_loaded(tmp_path):
    """transformers reads in the order of the names, so lm_head comes first."""
    edit_weights(
        save_small_model(tmp_path, "gpt2-untied", 64),
        lambda weights: weights["transformer.ln_f.weight"].put(range(4), 30),
    )
    assert_same_model(*both_ways(tmp_path, "q4_0", "best"))


def test_a_layer_that_is_kept_in_f32_stays_so(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=1, decoder_start_token_id=0)
    kind = transformers.T5ForConditionalGeneration
    kind(config).save_pretrained(tmp_path / "floats")
    model, expected = both_ways(tmp_path / "floats", "q8_0", kind=kind, dtype=torch.float16)
    model.save_pretrained(tmp_path / "saved")
    for each in (model, kind.from_pretrained(tmp_path / "saved")):
        assert each.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
        assert_same_model(each, expected, run=lambda model: model.generate(torch.tensor([[5, 6]]), max_new_tokens=3))


@pytest.mark.parametrize("stored", ["both", "the output layer", "two that differ", "a pickle"])
def test_tied_weights_as_checkpoints_store_them(editable, stored):
    def change(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * (2 if stored == "two that differ" else 1)
        if stored == "the output layer":
            del weights["model.embed_tokens.weight"]
        if stored == "a pickle":
            torch.save({key: torch.from_numpy(array) for key, array in weights.items()}, folder / "pytorch_model.bin")

    edit_weights(folder := editable("qwen2"), change)
    model, expected = both_ways(folder, "q8_0", use_safetensors=stored != "a pickle")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (stored != "two that differ")
    assert torch.equal(output_of(model), output_of(expected))


def test_a_key_that_a_renaming_misreads(checkpoint):
    assert_same_model(*both_ways(checkpoint("llama"), key_mapping={"up_proj": "upward"}))


def test_stacks_that_are_stored_transposed(needs, tmp_path, monkeypatch):
    def transpose(weights):
        weights.update({key: array.mT.copy() for key, array in weights.items() if key.endswith("gate_up_proj")})

    converters = needs("transformers.core_model_loading")
    model, _ = both_ways(save_small_model(tmp_path, "qwen3moe", 64, stacked=True), "q8_0")
    swap = converters.WeightConverter("gate_up_proj", "gate_up_proj", [converters.Transpose(1, 2, check_dims=True)])
    monkeypatch.setattr(
        needs("transformers.conversion_mapping"), "get_checkpoint_conversion_mapping", lambda _: [copy.copy(swap)]
    )
    assert_same_model(load(tmp_path, config := nybble_torch.NybbleConfig("q8_0", method="fast")), model)
    edit_weights(tmp_path, transpose)
    assert_same_model(load(tmp_path, config), model)


def test_skip_takes_whole_parts_of_names(checkpoint):
    config = nybble_torch.NybbleConfig("q8_0", skip=["lm_head", "layers.0", "*_proj", "layers.1.ml"], method="fast")
    with pytest.warns(UserWarning, match="skip has 'layers.1.ml', which names no module"):
        assert quantized_keys(load(checkpoint("llama"), config)) == ["model.embed_tokens.weight"]
    config = nybble_torch.NybbleConfig("q8_0", skip=["lm_head", "self_attn", "layers.0"], activations="int16")
    tied = load(checkpoint("qwen2"), config)
    assert quantized_keys(tied) == [f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")]
    assert tied.model.layers[1].mlp.up_proj.weight.activations == "int16"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"type": "q4"}, ValueError, "type is 'q4'"),
        ({"skip": "lm_head"}, TypeError, "must be a list"),
        ({"activations": "int3"}, ValueError, "int3"),
        ({"method": "slow"}, ValueError, "slow"),
        ({"type": None}, ValueError, "has no type"),
    ],
)
def test_a_bad_config_is_refused(checkpoint, arguments, error, message):
    with pytest.raises(error, match=message):
        load(checkpoint("llama"), nybble_torch.NybbleConfig(**arguments))


def test_a_config_survives_json():
    config = nybble_torch.NybbleConfig("Q5_K_M", skip=("lm_head",), activations="int8", method="fast")
    assert nybble_torch.NybbleConfig.from_dict(json.loads(config.to_json_string())) == config
    assert config != nybble_torch.NybbleConfig("q5_k_m")


def test_bad_weights_are_named(editable):
    config, name = nybble_torch.NybbleConfig(method="fast"), "model.layers.1.mlp.experts.2.up_proj.weight"
    edit_weights(folder := editable("qwen3moe"), lambda weights: weights[name].put(5, torch.nan))
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.experts.gate_up_proj\[2\]: .*(?i:nan)"):
        load(folder, config)


def test_a_new_head_and_one_of_another_size_stay_floats(checkpoint):
    config, kind = nybble_torch.NybbleConfig(method="fast"), transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(checkpoint("llama"), quantization_config=config)
    assert is_quantized(model.model.embed_tokens.weight)
    assert not is_quantized(model.score.weight)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(checkpoint("llama"), config, vocab_size=96)
    model = load(checkpoint("llama"), config, vocab_size=96, ignore_mismatched_sizes=True)
    assert model(torch.tensor([[3, 4]])).logits.shape == (1, 2, 96)


def test_few_bits_and_leaving_most_bytes_are_warned_of(checkpoint):
    with pytest.warns(UserWarning, match=r"nybble leaves .* torch.float64"):
        load(checkpoint("llama"), nybble_torch.NybbleConfig(), dtype=torch.float64)
    with pytest.warns(UserWarning, match="without calibration"):
        load(checkpoint("llama"), nybble_torch.NybbleConfig("tq2_0", method="fast"))


def test_the_model_can_be_copied_and_pickled(checkpoint):
    model = load(checkpoint("qwen2"), nybble_torch.NybbleConfig(method="fast"))
    assert len(pickle.dumps(model.hf_quantizer)) < 1000
    assert_same_model(copy.deepcopy(model), model)


def test_a_pipeline(checkpoint):
    config = nybble_torch.NybbleConfig(method="fast")
    folder = str(checkpoint("llama"))
    pipe = transformers.pipeline("text-generation", folder, model_kwargs={"quantization_config": config}, device="cpu")
    assert_same_model(pipe.model, both_ways(folder)[1])
    assert pipe("one, two", max_new_tokens=2)[0]["generated_text"].startswith("one, two")


@pytest.mark.slow
def test_sentence_transformers(checkpoint, needs, tmp_path):
    kind, texts = needs("sentence_transformers").SentenceTransformer, ["one, two", "three"]
    model = kind(str(checkpoint("bert")), model_kwargs={"quantization_config": nybble_torch.NybbleConfig("q8_0")})
    nybble_torch.quantize_(expected := kind(str(checkpoint("bert"))), "q8_0")
    for index, each in enumerate((model, expected)):
        each.save(str(tmp_path / str(index)), create_model_card=False)
        assert (kind(str(tmp_path / str(index))).encode(texts) == expected.encode(texts)).all()
    dense = needs("sentence_transformers.base.modules").Dense
    expected.append(dense(expected.get_embedding_dimension(), 64, use_residual=True))
    expected.save(str(tmp_path / "floats"), create_model_card=False)
    assert (kind(str(tmp_path / "floats")).encode(texts) == expected.encode(texts)).all()
    nybble_torch.quantize_(expected, "q4_0")
    expected.save(str(tmp_path / "dense"), create_model_card=False)
    model = kind(str(tmp_path / "dense"))
    assert quantized_keys(model[-1]) == ["linear.weight", "residual.weight"]
    assert (model.encode(texts) == expected.encode(texts)).all()


def test_an_adapter_loads_on_top_and_is_saved_alone(checkpoint, needs, tmp_path):
    peft, config = needs("peft"), nybble_torch.NybbleConfig(method="fast")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(load(checkpoint("llama"), config), lora)
    tuned.save_pretrained(tmp_path / "first")
    model = load(tmp_path / "first", config)
    assert quantized_keys(model)
    assert torch.equal(output_of(model), output_of(tuned))
    model.save_pretrained(tmp_path / "second")
    assert torch.equal(output_of(load(tmp_path / "second", config)), output_of(tuned))


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
def test_the_peak_of_memory_is_the_result_and_two_matrices(stacked, tmp_path):
    """As f32, a layer's gate and up take 64 MiB, and the largest matrix 8."""
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 16, "vocab_size": 2048}
    save_model(tmp_path, "qwen3moe", torch.bfloat16, stacked=stacked, **sizes, intermediate_size=256)
    command = [sys.executable, ROOT / "bench/loading.py", tmp_path, "--dtype=float32", "--method=fast", "--json"]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert found["largest"] == 8 << 20
    assert found["result"] < found["peak"] <= found["result"] + 2 * found["largest"]
