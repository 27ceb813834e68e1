"""diffusers' ways of changing a model's weights: joining Q, K and V, and merging a LoRA adapter."""

import pytest

from tiny_models import relative_rms, torch
from torch_models import is_quantized, normal, quantized_keys, randomized, with_decoded_twin

_SIZES = {"num_layers": 1, "attention_head_dim": 64, "num_attention_heads": 4}
_SIZES |= {"joint_attention_dim": 32, "pooled_projection_dim": 32, "in_channels": 32}


@pytest.fixture
def diffusers(needs):
    return needs("diffusers")


def flux(diffusers):
    model = diffusers.FluxTransformer2DModel(**_SIZES, num_single_layers=1, axes_dims_rope=(8, 28, 28))
    inputs = {"hidden_states": normal(1, 6, 32), "encoder_hidden_states": normal(1, 3, 32, seed=1)}
    inputs |= {"pooled_projections": normal(1, 32), "img_ids": normal(6, 3), "txt_ids": normal(3, 3)}
    return randomized(model).eval(), inputs | {"timestep": torch.tensor([0.5])}


def unet(diffusers):
    """It has the older class of attention, and cross-attention, which joins only K and V."""
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    model = diffusers.UNet2DConditionModel(**blocks, block_out_channels=[64], cross_attention_dim=32)
    inputs = {"sample": normal(1, 4, 4, 4), "encoder_hidden_states": normal(1, 3, 32), "timestep": 5}
    return randomized(model).eval(), inputs


def prediction(model, inputs):
    with torch.no_grad():
        return model(**inputs).sample


@pytest.mark.parametrize("make", [flux, unet])
@pytest.mark.filterwarnings("ignore:quantize_ leaves")
def test_fused_projections_stay_quantized_and_give_the_same_result(diffusers, make):
    model, inputs = make(diffusers)
    model, _ = with_decoded_twin(model)
    expected, keys = prediction(model, inputs), quantized_keys(model)
    model.fuse_qkv_projections()
    fused = [layer for name, layer in model.named_modules() if name.endswith(("_qkv", "to_kv"))]
    assert len(fused) >= 3
    assert all(is_quantized(layer.weight) for layer in fused)
    called = set()
    for layer in fused:
        layer.register_forward_hook(lambda layer, *_: called.add(layer))
    assert relative_rms(prediction(model, inputs), expected) < 1e-5
    assert called == set(fused)
    model.unfuse_qkv_projections()
    assert set(quantized_keys(model)) >= set(keys)
    assert torch.equal(prediction(model, inputs), expected)


def test_an_adapter_is_fused_and_taken_out_again(diffusers, needs):
    model, inputs = flux(diffusers)
    model, _ = with_decoded_twin(model, "q6_k")
    plain, keys = prediction(model, inputs), quantized_keys(model)
    torch.manual_seed(0)
    model.add_adapter(needs("peft").LoraConfig(target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False))
    adapted = prediction(model, inputs)
    effect = relative_rms(adapted, plain)
    model.fuse_lora(safe_fusing=True)
    assert relative_rms(prediction(model, inputs), adapted) < 0.2 * effect
    model.unfuse_lora()
    model.unload_lora()
    assert quantized_keys(model) == keys
    assert relative_rms(prediction(model, inputs), plain) < 0.2 * effect
