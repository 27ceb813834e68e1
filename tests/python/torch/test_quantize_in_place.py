"""What `quantize_` does to each kind of layer, and what it reports."""

import copy
import itertools
import json
import sys
from inspect import signature
from types import SimpleNamespace

import pytest

import nybble as nb
from marks import slow_except
from nybble._formats import formats
from reference import decoded, run_python
from tiny_models import nybble_torch, original_model, relative_rms, save_model, torch, transformers
from torch_models import (
    CONFIGS,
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


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_computes_with_its_decoded_weights(name):
    original = small_model(name)
    model, twin = with_decoded_twin(copy.deepcopy(original))
    assert relative_rms(output_of(model), output_of(twin)) < 1e-5
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "attention_mask": torch.ones(2, 9)}
    assert torch.equal(model.generate(some_ids(), **options), twin.generate(some_ids(), **options))
    assert [type(module) for module in model.modules()] == [type(module) for module in original.modules()]
    for (key, weight), before in zip(model.named_parameters(), original.parameters(), strict=True):
        assert (weight.shape, weight.dtype) == (before.shape, before.dtype)
        exact = weight.ndim == 1 or key.endswith(("bias", "wpe.weight", "gate.weight", "router.weight"))
        assert is_quantized(weight) != exact, key
        assert torch.equal(weight, before) if exact else relative_rms(weight.dequantize(), before.detach()) < 0.1


@pytest.mark.parametrize("format", [info.name for info in formats() if info.computable and info.family != "per-tensor"])
@pytest.mark.filterwarnings("ignore:rounding 1 weight to fewer")
def test_every_format(format):
    layer, x, type = randomized(torch.nn.Linear(256, 40)), normal(3, 256), "iq2_m" if format == "iq2_s" else format
    original = layer.weight.detach()
    report = nybble_torch.quantize_(layer, type.upper())
    scales = torch.ones(40, 1) if layer.weight.scales is None else layer.weight.scales[:, None]
    q = nb.quantize(original / scales, format, "best")
    assert layer.weight.quantized.tobytes() == q.tobytes()
    expected = x.double().numpy() @ (decoded(q) * scales.numpy()).T + layer.bias.detach().numpy()
    assert relative_rms(layer(x).detach(), expected) < 0.01
    assert (report.type, report.layers[0].name, report.layers[0].format) == (type, "weight", format)


@pytest.mark.parametrize(("name", "layers"), [("llama", {"num_hidden_layers": 8}), ("gpt2", {}), ("qwen3moe", {})])
@pytest.mark.parametrize("type", slow_except("q4_k_m", ["q4_k_m", "q3_k_m", "iq2_m", "iq3_xxs", "iq3_xs"]))
def test_a_mix_gives_the_model_that_converting_it_gives(tmp_path, name, layers, type):
    folder = save_model(tmp_path / "model", name, **layers)
    loaded = nybble_torch.from_pretrained(nb.convert(folder, tmp_path / "model.gguf", type, method="fast").path)
    model = quantized(original_model(folder), type)
    for (key, weight), expected in zip(model.state_dict().items(), loaded.state_dict().values(), strict=True):
        assert (repr(weight), torch.equal(weight, expected)) == (repr(expected), True), key
    assert torch.equal(output_of(model), output_of(loaded))


def test_the_report():
    original = small_model("gpt2", n_inner=96)
    model = copy.deepcopy(original)
    report = nybble_torch.quantize_(model, "q4_k_m", filter=lambda _, name: name != "transformer.h.0.attn.c_proj")
    layers = {layer.name: layer for layer in report.layers}
    assert list(layers) == [key for key, weight in original.named_parameters() if weight.ndim == 2]
    assert [layer.name for layer in report.left] == ["transformer.wpe.weight", "transformer.h.0.attn.c_proj.weight"]
    table, down = layers["transformer.wte.weight"], layers["transformer.h.0.mlp.c_proj.weight"]
    assert (table.tied, table.format, table.activations) == (("lm_head.weight",), "q6_k", "auto")
    assert (down.shape, down.format, down.fallback_from, down.activations) == ((96, 256), "q5_0", "q4_k", "auto")
    assert (down.source_bytes, down.nbytes) == (96 * 256 * 4, 96 * 256 * 22 // 32)
    for layer in report.quantized:
        expected = relative_rms(model.get_parameter(layer.name).dequantize(), original.get_parameter(layer.name).data)
        assert layer.error == pytest.approx(expected, rel=1e-3)
    lines = str(report).splitlines()
    assert len(lines) == len(layers) + 1
    assert lines[0].endswith("tied to lm_head.weight")
    assert "left: the filter left it out" in lines[3]
    assert lines[-1].startswith("q4_k_m: 8 weights quantized, 2 left, 3.2 MB -> ")
    assert lines[-1] in repr(report)
    again = nybble_torch.quantize_(model, "q8_0")
    assert [layer.name for layer in again.quantized] == ["transformer.h.0.attn.c_proj.weight"]
    assert (again.layers[0].reason, again.source_bytes) == ("it is q6_k already", report.nbytes)


def test_a_name_stays_text():
    model = torch.nn.ModuleDict({"\x1b[2J\n": torch.nn.Linear(32, 16)})
    assert str(nybble_torch.quantize_(model, "q4_0")).startswith(r"\x1b[2J\n.weight")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda nn: nn.Linear(50, 16), "rows of 50 are not whole blocks"),
        (lambda nn: nn.Linear(64, 16).double(), "torch.float64"),
        (lambda nn: nn.Linear(64, 16, device="meta"), "on meta"),
        (lambda nn: nn.Embedding(0, 64), "empty"),
        (lambda nn: nn.Conv2d(32, 32, 1), "Conv2d"),
        (lambda nn: nn.EmbeddingBag(16, 64), "EmbeddingBag"),
        (lambda nn: nn.Embedding(16, 64, max_norm=1.0), "max_norm"),
        (lambda nn: nn.ModuleDict({"token_type_embeddings": nn.Embedding(2, 64)}), "positions or segments"),
        (lambda nn: nn.ModuleDict({"gate": nn.Linear(64, 4), "experts": nn.ModuleList()}), "router"),
        (lambda nn: nn.ModuleDict({"gate": nn.Sequential(nn.Linear(64, 4)), "experts": nn.ModuleList()}), "router"),
        (lambda nn: nn.ModuleDict({"lora_A": nn.Linear(64, 4)}), "adapter"),
        (lambda nn: nn.utils.parametrizations.weight_norm(nn.Linear(64, 16)), "ParametrizationList"),
    ],
)
def test_what_is_left_and_why(make, reason):
    model = make(torch.nn)
    before = list(map(id, model.parameters()))
    report = nybble_torch.quantize_(model, "q8_0")
    assert reason in report.left[0].reason
    assert (report.quantized, list(map(id, model.parameters()))) == ((), before)


def test_tied_weights_stay_one():
    model = quantized(small_model("llama"))
    assert model.lm_head.weight is model.model.embed_tokens.weight

    model = small_model("llama")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data)  # A load with assign=True does this.
    assert quantized(model).lm_head.weight is model.model.embed_tokens.weight

    model = small_model("llama")
    left = nybble_torch.quantize_(model, filter=lambda _, name: name != "lm_head", method="fast").left
    assert [layer.reason for layer in left] == ["as lm_head.weight, the filter left it out"]
    assert model.lm_head.weight is model.model.embed_tokens.weight

    crossed = torch.nn.Sequential(torch.nn.Linear(32, 32), transformers.Conv1D(32, 32))
    crossed[1].weight = crossed[0].weight
    assert "different axes" in nybble_torch.quantize_(crossed, "q8_0").left[0].reason


def test_a_bad_weight_leaves_the_model_as_it_was():
    model = small_model("llama")
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.nan
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.up_proj.weight: .*\[3, 5\]"):
        quantized(model)
    assert not quantized_keys(model)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interruption_at_any_layer_leaves_the_model_as_it_was(error, monkeypatch):
    model = small_model("qwen3_moe", num_hidden_layers=1)
    before, expected = list(map(id, model.parameters())), output_of(model)

    def fail_at(call):
        left = itertools.count(call, -1)

        def count_down(*_):
            if next(left) == 0:
                raise error

        return count_down

    for call in range(8):  # There are eight weights to quantize, and then to put in place.
        with monkeypatch.context() as patch, pytest.raises(error):  # noqa: PT012
            count_down, quantize = fail_at(call), nb.quantize
            patch.setattr(
                nb, "quantize", lambda *given, fail=count_down, run=quantize, **named: fail() or run(*given, **named)
            )
            quantized(model, "q4_0")
        with torch.nn.modules.module.register_module_parameter_registration_hook(fail_at(call)), pytest.raises(error):
            quantized(model, "q4_0")
        assert list(map(id, model.parameters())) == before
        assert torch.equal(output_of(model), expected)


def test_a_float_model_that_shares_the_config_is_not_affected():
    model = small_model("qwen3_moe")
    sibling = type(model)(model.config)
    before = sibling.config._experts_implementation
    expected = output_of(quantized(model))
    assert sibling.config._experts_implementation == before
    sibling.set_experts_implementation("eager")
    assert torch.equal(output_of(model), expected)


@pytest.mark.parametrize(
    ("kind", "value_heads", "format"),
    [("llama", 2, "q5_k"), ("llama", 4, "q3_k"), ("qwen2", 4, "q5_k"), ("qwen3", 2, "q3_k"), (None, 2, "q3_k")],
)
def test_only_what_llama_cpp_takes_for_a_70b_gets_finer_values(kind, value_heads, format):
    model = torch.nn.ModuleList(torch.nn.ModuleDict({"v_proj": torch.nn.Linear(256, 1)}) for _ in range(80))
    model.config = SimpleNamespace(model_type=kind, num_attention_heads=4, num_key_value_heads=value_heads)
    assert {layer.format for layer in nybble_torch.quantize_(model, "q3_k_s", method="fast").layers} == {format}


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"type": "q4"}, ValueError, "'q4'; expected one of .*q4_k_m"),
        ({"type": "qint8"}, ValueError, "'qint8'; expected one of .*int8"),
        ({"type": None}, ValueError, "None; expected one of"),
        ({"activations": "int4"}, ValueError, "'int4'.*int16"),
        ({"method": "slow"}, ValueError, "'slow'.*best"),
        ({"filter": "lm_head"}, TypeError, "function of a module and its name"),
        ({"model": "gpt2"}, TypeError, "is a str"),
    ],
)
def test_bad_arguments(arguments, error, cause):
    with pytest.raises(error, match=cause):
        nybble_torch.quantize_(**{"model": torch.nn.Identity(), **arguments})


@pytest.mark.parametrize("type", ["q8_0", "q6_k", "q5_k", "int8"])
def test_outlier_channels_cost_fine_weights_no_accuracy(type):
    layer, x = randomized(torch.nn.Linear(1024, 64, bias=False)), normal(8, 1024)
    x[:, ::256] *= 100
    layer.weight.data[:, ::256] /= 100
    errors = {}
    for mode in ("auto", "int8"):
        model, twin = with_decoded_twin(copy.deepcopy(layer), type, activations=mode)
        errors[mode] = relative_rms(model(x), twin(x))
    assert errors["auto"] < 0.01 < 0.02 < errors["int8"]


@pytest.mark.parametrize("gain", [30, 0])
def test_an_output_layer_takes_most_care_of_the_channels_that_its_norm_raises(gain):
    model = randomized(torch.nn.ModuleDict({"norm": torch.nn.LayerNorm(256), "lm_head": torch.nn.Linear(256, 64)}))
    model.norm.weight.data[5] = 1
    model.norm.weight.data[torch.arange(256) != 5] /= gain  # A gain of 0 makes these infinite.
    original = model.lm_head.weight.detach()
    nybble_torch.quantize_(model, "q6_k")
    errors = (model.lm_head.weight.dequantize() - original).square().mean(0).sqrt()
    assert (errors[5] < 0.5 * errors.median()) == bool(gain)


def test_torch_s_own_transformer():
    layer = torch.nn.TransformerDecoderLayer(64, 4, 128, dropout=0, batch_first=True)
    encoder = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    for block, inputs in ((layer, (normal(2, 5, 64), normal(2, 7, 64))), (encoder, (normal(2, 5, 64),))):
        model, twin = with_decoded_twin(randomized(block).eval(), "q4_0")
        assert {"linear1.weight", "self_attn.in_proj_weight", "self_attn.out_proj.weight"} <= set(quantized_keys(model))
        with torch.no_grad():
            assert relative_rms(model(*inputs), twin(*inputs)) < 1e-5


def test_torch_s_own_encoder_with_padding_and_a_float_first_layer():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    model, twin = with_decoded_twin(randomized(encoder).eval(), "q4_0", filter=lambda _, name: "layers.1" in name)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        actual, expected = (each(normal(2, 5, 64), src_key_padding_mask=padding)[~padding] for each in (model, twin))
    assert relative_rms(actual, expected) < 1e-5


@pytest.mark.parametrize("has_gate", [True, False])
@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("has_post_expert_norm", [True, False])
def test_every_kind_of_experts(has_gate, is_transposed, has_bias, has_post_expert_norm):
    kind = {"has_gate": has_gate, "is_transposed": is_transposed, "has_bias": has_bias}
    if has_post_expert_norm:
        if "has_post_expert_norm" not in signature(transformers.integrations.use_experts_implementation).parameters:
            pytest.skip("this release of transformers has no norm after each expert")
        kind["has_post_expert_norm"] = True

    @transformers.integrations.use_experts_implementation(**kind)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, torch.tanh
            up = {"gate_up_proj": (96, 64)} if has_gate else {"up_proj": (48, 64)}
            for name, (n, k) in (up | {"down_proj": (64, 48)}).items():
                setattr(self, name, torch.nn.Parameter(torch.empty((3, k, n) if is_transposed else (3, n, k))))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.empty(3, n)))

        def _apply_post_expert_norm(self, rows, ids):
            return rows * torch.tensor([1.0, 2, 3])[ids, None] + 1

    model, twin = with_decoded_twin(randomized(Experts(SimpleNamespace(_experts_implementation="batched_mm"))), "q4_0")
    assert [weight.format for weight in model.parameters() if is_quantized(weight)] == ["q4_0", "f16"]
    x, ids, shares = normal(4, 64).requires_grad_(), torch.tensor([[0, 2], [1, 1], [3, 0], [3, 3]]), normal(4, 2)
    actual, expected = model(x, ids, shares), twin(x, ids % 3, shares * (ids != 3))  # 3 is no expert.
    assert relative_rms(actual.detach(), expected.detach()) < 1e-5
    assert relative_rms(*(torch.autograd.grad(y, x, normal(4, 64, seed=1))[0] for y in (actual, expected))) < 1e-5


def test_a_filter_may_leave_some_experts():
    model, twin = with_decoded_twin(small_model("qwen3_moe"), filter=lambda _, name: "layers.0" not in name)
    assert [is_quantized(layer.mlp.experts.down_proj) for layer in model.model.layers] == [False, True]
    assert relative_rms(output_of(model), output_of(twin)) < 1e-5


_MEASURE = """
import json, sys
import torch, transformers
import nybble.torch
from resident import status

def run(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if sys.argv[3] == "copied":
        model.half().float()
    report = nybble.torch.quantize_(model, "q4_0", method="fast")
    with torch.no_grad():
        model(torch.tensor([[1, 2]]))
    return model, report

run(sys.argv[1])  # A small model loads the code that both need.
before = status("VmRSS")
model, report = run(sys.argv[2])
print(json.dumps([status("VmRSS") - before, sum(map(lambda layer: layer.shape[0] * layer.shape[1], report.layers))]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["mapped", "copied"])
def test_the_float_weights_are_given_back(checkpoint, require, tmp_path, source):
    require(sys.platform == "linux", "resident memory is read from /proc")
    folder = save_model(tmp_path, "llama", intermediate_size=4096, num_hidden_layers=24)
    resident, weights = json.loads(run_python(_MEASURE, checkpoint("llama"), folder, source))
    assert resident < 1.15 * weights * 18 / 32
