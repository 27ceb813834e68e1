"""`quantize_` on models that another library has quantized or offloaded, and on those that it must mostly leave."""

import copy
import warnings

import pytest

from tiny_models import nybble_torch, relative_rms, torch, transformers
from torch_models import normal, output_of, quantized, quantized_keys, randomized, small_model

pytestmark = pytest.mark.filterwarnings("error:quantize_ leaves")


@pytest.mark.parametrize("mark", ["scheme", "offload"])
def test_a_model_of_compressed_tensors_is_refused_whole(mark):
    """The marks are those that compressed-tensors 0.21 leaves on a layer."""
    model = small_model("llama")
    layer = model.model.layers[1].mlp.up_proj
    if mark == "scheme":
        layer.quantization_scheme = object()
    else:
        cache = type("CPUCache", (dict,), {"__module__": "compressed_tensors.offload.cache.cpu"})
        layer._parameters = cache(layer._parameters)
    with pytest.raises(ValueError, match=r"compressed-tensors manages model.layers.1.mlp.up_proj.*dequantize=True"):
        quantized(model)
    assert not quantized_keys(model)


def test_a_layer_that_rounds_its_own_floats_keeps_them():
    own = transformers.integrations.bitnet.AutoBitLinear(64, 32, online_quant=True)
    model = randomized(torch.nn.Sequential(torch.nn.Linear(256, 64), own))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        expected = model(x := normal(3, 256))
        with pytest.warns(UserWarning, match=r"leaves 1 weight unchanged.*1.weight: .* quantizer's AutoBitLinear"):
            assert quantized_keys(quantized(model, "q8_0")) == ["0.weight"]
        assert relative_rms(model(x), expected) < 0.05


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("layer", "recipe", "size"),
    [
        (lambda: torch.nn.Linear(64, 100), "default_dynamic_qconfig", "6.4 kB"),
        (lambda: torch.nn.Linear(64, 100), "float16_dynamic_qconfig", "12.8 kB"),
        (lambda: torch.nn.Embedding(100, 64), "float_qparams_weight_only_qconfig", "6.4 kB"),
        (lambda: torch.nn.LSTM(30, 20), "default_dynamic_qconfig", "4.0 kB"),
        (lambda: torch.nn.GRUCell(30, 20), "default_dynamic_qconfig", "3.0 kB"),
    ],
)
def test_weights_that_torch_has_packed_are_warned_of(layer, recipe, size):
    """The warning comes even beside a larger float layer. A size counts one byte for each weight, or two for f16."""
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(256, 64), "body": layer()})
    model = torch.ao.quantization.quantize_dynamic(model, {"body": getattr(torch.ao.quantization, recipe)})
    with pytest.warns(UserWarning, match=rf"unchanged, {size} of .* largest is body.*torch.ao.quantization"):
        assert quantized_keys(quantized(model, "q8_0")) == ["head.weight"]


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_model_that_is_partly_on_disk_still_runs(name, require, tmp_path):
    require(transformers.utils.is_accelerate_available(), "accelerate is not installed")
    small_model(name).save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    expected = output_of(model)
    with pytest.warns(UserWarning, match=r"largest is model.layers.1.*offloaded") as caught:
        nybble_torch.quantize_(model, "q8_0", method="fast")
    assert caught[0].filename == __file__
    assert "model.layers.0.self_attn.q_proj.weight" in quantized_keys(model)
    assert relative_rms(output_of(model), expected) < 0.1


@pytest.mark.parametrize("kind", ["convolution", "packed buffer", "float8 buffer", "plain attribute"])
def test_leaving_most_of_the_bytes_warns_before_any_change(kind):
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(64, 16), "body": torch.nn.Module()})
    if kind == "convolution":
        model["body"] = torch.nn.Conv2d(32, 64, 1)
    elif kind == "plain attribute":
        model.body.qweight = torch.zeros(128, 64, dtype=torch.uint8)
    elif kind == "float8 buffer":
        model.body.register_buffer("qweight", torch.zeros(128, 64, dtype=torch.float8_e4m3fn))
    else:
        model.body.register_buffer("qweight", torch.zeros(32, 64, dtype=torch.int32))
    with pytest.raises(UserWarning, match=r"1 weight unchanged, 8.2 kB of 12.3 kB; the largest is body"):
        quantized(model, "q8_0")
    assert not quantized_keys(model)


def test_what_is_small_or_left_by_choice_gives_no_warning():
    model = small_model("gpt2")
    with warnings.catch_warnings(record=True) as caught:
        quantized(copy.deepcopy(model))
        quantized(model, filter=lambda _, name: name.endswith("h.0.attn.c_proj"))
        quantized(quantized(model))
    assert not caught
