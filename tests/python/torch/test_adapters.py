"""Training PEFT's adapters on a quantized model."""

import copy
from importlib import import_module
from types import SimpleNamespace

import pytest

from marks import slow_except
from tiny_models import relative_rms, torch, transformers
from torch_models import (
    is_quantized,
    normal,
    output_of,
    quantized,
    quantized_keys,
    randomized,
    small_model,
    some_ids,
    with_decoded_twin,
)


@pytest.fixture
def peft(needs):
    return needs("peft")


def gradients(model, labels):
    model(some_ids(), labels=labels).loss.backward()
    return {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("name", slow_except("llama", ["llama", "gpt2", "qwen3_moe"]))
@pytest.mark.parametrize("adapter_first", [False, True])
def test_a_lora_adapter_trains_and_is_saved(peft, tmp_path, name, adapter_first):
    config = peft.LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=name == "gpt2")
    torch.manual_seed(0)
    base = small_model(name)
    model = (
        quantized(peft.get_peft_model(base, config)) if adapter_first else peft.get_peft_model(quantized(base), config)
    )
    frozen = {key: copy.deepcopy(model.get_parameter(key)) for key in quantized_keys(model)}
    assert all("lora_" in key for key, weight in model.named_parameters() if weight.requires_grad)
    optimizer, losses = torch.optim.Adam(model.parameters(), 2e-3), []
    for _ in range(12):
        losses.append(model(some_ids(), labels=some_ids()).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.3 * losses[0]
    assert len(frozen) > 8
    assert all(torch.equal(model.get_parameter(key), weight) for key, weight in frozen.items())
    model.save_pretrained(tmp_path)
    assert torch.equal(
        output_of(peft.PeftModel.from_pretrained(quantized(small_model(name)), tmp_path)), output_of(model)
    )
    merged = model.merge_and_unload()
    assert len(quantized_keys(merged)) == len(frozen)
    assert merged(some_ids(), labels=some_ids()).loss < 1.3 * losses[-1]


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_on_experts_equals_that_on_their_decoded_weights(peft, name):
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    results = []
    for model in with_decoded_twin(small_model(name)):
        torch.manual_seed(0)
        before = output_of(model)
        config = peft.LoraConfig(lora_alpha=3, target_modules=[], target_parameters=stacks, init_lora_weights=False)
        tuned = peft.get_peft_model(model, config)
        results.append({"logits": output_of(tuned), **gradients(tuned, some_ids())})
        assert relative_rms(output_of(tuned), before) > 0.01
        with tuned.disable_adapter():
            assert torch.equal(output_of(tuned), before)
    actual, expected = results
    assert len(expected) == 9
    assert max(relative_rms(actual[key], value) for key, value in expected.items()) < 1e-4


@pytest.mark.parametrize("family", ["llama4", "jetmoe", "inkling"])
def test_an_adapter_on_experts_that_their_model_multiplies(peft, family):
    code, x = import_module(f"transformers.models.{family}.modeling_{family}"), normal(12, 64)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 96}
    config = SimpleNamespace(**sizes, num_local_experts=4, n_shared_experts=4, hidden_act="silu")
    make, others = {
        "llama4": (lambda: code.Llama4TextExperts(config), ()),
        "jetmoe": (lambda: code.JetMoeParallelExperts(4, 64, 96), ([5, 0, 4, 3],)),
        "inkling": (lambda: code.InklingSharedExperts(config), (normal(12, 4),)),
    }[family]
    results = []
    for model in with_decoded_twin(randomized(torch.nn.ModuleDict({"experts": make()})), "q4_0"):
        torch.manual_seed(0)
        before, stacks = model.experts(x, *others), list(model.state_dict())
        lora = peft.LoraConfig(lora_alpha=3, target_modules=[], target_parameters=stacks, init_lora_weights=False)
        y = peft.get_peft_model(model, lora).experts(x.requires_grad_(), *others)
        assert relative_rms(y.detach(), before.detach()) > 0.01
        trained = [x, *(each for each in model.parameters() if each.requires_grad)]
        results.append([y, *torch.autograd.grad(y.square().sum(), trained)])
    assert len(results[0]) == 2 + 2 * len(stacks)
    assert max(relative_rms(a.detach(), b.detach()) for a, b in zip(*results, strict=True)) < 1e-4


def test_a_task_s_head_trains_with_the_adapter(peft, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_config(small_model("llama", pad_token_id=0).config)
    tuned = peft.get_peft_model(quantized(model), peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]))
    assert gradients(tuned, torch.tensor([0, 1]))["base_model.model.score.modules_to_save.default.weight"].any()
    tuned.save_pretrained(tmp_path)


def test_a_quantized_layer_that_is_asked_to_train_warns(peft):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="stays frozen"):
        peft.get_peft_model(quantized(small_model("llama", tie_word_embeddings=False)), config)
    tuned = quantized(peft.get_peft_model(small_model("llama", tie_word_embeddings=False), config))
    assert gradients(tuned, some_ids())["base_model.model.lm_head.modules_to_save.default.weight"].any()


def test_a_tuned_prompt_stays_trainable(peft):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    tuned = quantized(peft.get_peft_model(small_model("llama"), config))
    assert list(gradients(tuned, some_ids())) == ["prompt_encoder.default.embedding.weight"]


def test_an_adapter_on_the_output_layer_is_saved_without_it(peft, tmp_path):
    model = quantized(small_model("llama", tie_word_embeddings=False))
    tuned = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    )
    with pytest.raises(TypeError, match="save_embedding_layers=False"):
        tuned.save_pretrained(tmp_path)
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    assert torch.equal(output_of(peft.PeftModel.from_pretrained(model, tmp_path)), output_of(tuned))


def test_distributed_data_parallel(peft, tmp_path, monkeypatch):
    tuned = peft.get_peft_model(quantized(small_model("llama")), peft.LoraConfig(target_modules=["q_proj"]))
    expected = gradients(copy.deepcopy(tuned), some_ids())
    tuned._ddp_params_and_buffers_to_ignore = [key for key, weight in tuned.named_parameters() if is_quantized(weight)]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        actual = gradients(torch.nn.parallel.DistributedDataParallel(tuned), some_ids())
    finally:
        torch.distributed.destroy_process_group()
    assert len(expected) == 4
    assert all(torch.equal(actual[f"module.{key}"], value) for key, value in expected.items())
