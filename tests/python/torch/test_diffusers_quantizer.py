"""diffusers' classes take a NybbleConfig, and save and reload what it makes."""

import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

from diffusion_models import denoised, empty_model
from tiny_models import nybble_torch, torch
from torch_models import assert_same_model, is_quantized, normal, quantized, randomized


@pytest.fixture(scope="module")
def diffusers(needs):
    needs("accelerate")
    return needs("diffusers")


@pytest.fixture(scope="module")
def kind(diffusers):
    return diffusers.FluxTransformer2DModel


@pytest.fixture(scope="module")
def floats(diffusers, tmp_path_factory):
    model = randomized(empty_model("flux-schnell", num_single_layers=1).to_empty(device="cpu"))
    model.save_pretrained(folder := tmp_path_factory.mktemp("flux"), max_shard_size="5MB")
    return folder


@pytest.fixture
def config():
    return nybble_torch.NybbleConfig("q4_k_m", method="fast")


@pytest.mark.parametrize(("dtype", "shard_size"), [(None, "1GB"), ("bfloat16", "500KB")])
def test_loading_saving_and_reloading(kind, floats, config, dtype, shard_size, tmp_path):
    dtype = dtype and getattr(torch, dtype)
    expected = quantized(kind.from_pretrained(floats, torch_dtype=dtype))
    model = kind.from_pretrained(floats, quantization_config=config, torch_dtype=dtype)
    assert_same_model(model, expected, denoised)
    for index, each in enumerate((model, expected)):
        each.save_pretrained(tmp_path / str(index), max_shard_size=shard_size)
        assert_same_model(kind.from_pretrained(tmp_path / str(index), torch_dtype=dtype), expected, denoised)


def test_a_model_with_a_quantized_part_is_saved_over_its_own_shards(kind, floats, tmp_path):
    model = kind.from_pretrained(folder := shutil.copytree(floats, tmp_path / "flux"))
    quantized(model.transformer_blocks)
    model.save_pretrained(folder)
    assert_same_model(kind.from_pretrained(folder), model, denoised)


@pytest.mark.parametrize("source", ["floats", "saved"])
def test_a_block_on_disk(kind, floats, config, source, tmp_path):
    (expected := quantized(kind.from_pretrained(floats))).save_pretrained(tmp_path / "saved")
    places = {name: "disk" if name == "transformer_blocks" else "cpu" for name, _ in expected.named_children()}
    folder, config = (floats, config) if source == "floats" else (tmp_path / "saved", None)
    model = kind.from_pretrained(
        folder, quantization_config=config, device_map=places, offload_folder=tmp_path / "disk"
    )
    weight = model.transformer_blocks[0].attn.to_q.weight
    assert is_quantized(weight)
    assert weight.is_meta
    with torch.no_grad():
        assert torch.equal(denoised(model), denoised(expected))


def test_an_automatic_map_counts_a_byte_for_each_weight(kind, floats, config):
    limit = 2 * kind.from_pretrained(floats).num_parameters()  # Half of what the floats take.
    model = kind.from_pretrained(floats, quantization_config=config, device_map="auto", max_memory={"cpu": limit})
    assert set(model.hf_device_map.values()) == {"cpu"}


def test_a_single_file(kind, floats, config, tmp_path):
    state = {
        key: torch.tensor(value) for path in floats.glob("*.safetensors") for key, value in load_file(path).items()
    }
    model = kind.from_single_file(state, config=str(floats), quantization_config=config, local_files_only=True)
    assert_same_model(model, quantized(kind.from_pretrained(floats)), denoised)
    model.save_pretrained(tmp_path)
    assert_same_model(kind.from_pretrained(tmp_path), model, denoised)


def test_a_pipeline(diffusers, tmp_path):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [32]}
    unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "floats")
    config = diffusers.PipelineQuantizationConfig(quant_mapping={"unet": nybble_torch.NybbleConfig("q8_0")})
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "floats", quantization_config=config)
    pipe.save_pretrained(tmp_path / "saved")
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "saved")
    assert_same_model(loaded.unet, pipe.unet, lambda model: model(normal(1, 3, 4, 4), 5).sample)


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import nybble.torch; assert 'diffusers' not in sys.modules; from diffusers import FluxTransformer2DModel",
        "from diffusers import FluxTransformer2DModel; import nybble.torch",
    ],
)
def test_either_package_may_be_imported_first(kind, floats, imports, tmp_path):
    quantized(kind.from_pretrained(floats)).save_pretrained(tmp_path)
    check = "assert FluxTransformer2DModel.from_pretrained(sys.argv[1]).proj_out.weight.format"
    subprocess.run([sys.executable, "-c", f"import sys; {imports}; {check}", tmp_path], check=True)
