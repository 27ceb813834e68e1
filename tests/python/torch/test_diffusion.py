"""FLUX, SD3 and T5 files through `load_gguf_`, judged by diffusers' own loader and by llama.cpp's converter."""

import copy
import functools
from unittest import mock

import pytest

import nybble as nb
from diffusion_models import WIDTH, as_published, denoised, empty_model, original_weights, save_lora, write_gguf
from marks import slow_except
from nybble import _cli
from reference import BLOCK_FORMATS, decoded, random_blocks
from their_converter import convert_all
from tiny_models import nybble_torch, relative_rms, torch, transformers
from torch_models import is_quantized, normal, quantized_keys, randomized

PREFIX = "model.diffusion_model."
TYPES_OF_DIFFUSERS = [
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
]


@pytest.fixture(scope="module", autouse=True)
def diffusers(needs):
    needs("accelerate")
    return needs("diffusers")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @functools.cache
    def file(name, format="q4_k", floats="bf16", prefix=""):
        tensors = as_published(original_weights(name), format, floats)
        return write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", tensors, name[:4].strip("."), prefix)

    return file


def by_diffusers(name, path, dtype=None):
    """diffusers cuts FLUX's single blocks at the real model's width, so that one call gets the tiny model's."""
    import diffusers

    def split(tensor, sizes, dim):
        return tensor.split([size * WIDTH // 3072 for size in sizes], dim)

    model, dtype = empty_model(name), dtype or torch.float32
    model.save_config(path.parent)
    config = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
    with mock.patch.object(torch, "split", split):
        return model.from_single_file(str(path), config=str(path.parent), quantization_config=config, dtype=dtype)


def loaded(name, path, **options):
    return nybble_torch.load_gguf_(empty_model(name), path, **options)


def pipeline_around(model, kind):
    return kind(**dict.fromkeys(kind._get_signature_keys(kind)[0]) | {"transformer": model})


def assert_same_bytes(ours, theirs):
    from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

    ours, theirs = ours.state_dict(), theirs.state_dict(keep_vars=True)
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        if is_quantized(tensor):
            assert tensor.format == theirs[key].quant_type.name.lower(), key
            assert tensor.quantized.tobytes() == theirs[key].as_tensor().numpy().tobytes(), key
        else:
            assert torch.equal(tensor, dequantize_gguf_tensor(theirs[key]).float()), key


@pytest.mark.parametrize(
    ("name", "format", "floats", "prefix"),
    [
        ("flux-dev", "q4_k", "bf16", ""),
        ("flux-schnell", "q8_0", "f16", PREFIX),
        ("flux-schnell", "bf16", "bf16", ""),
        ("sd3", "q5_1", "f16", PREFIX),
        ("sd3", "f16", "f16", ""),
        ("sd3.5", "q4_0", "f16", ""),
    ],
)
def test_a_model_has_the_bytes_and_the_results_of_diffusers_loader(published, name, format, floats, prefix):
    path = published(name, format, floats, prefix)
    ours, theirs = loaded(name, path), by_diffusers(name, path)
    assert_same_bytes(ours, theirs)
    matrices = [key for key, value in ours.state_dict().items() if "blocks" in key and value.ndim == 2]
    assert quantized_keys(ours) == ([] if format in ("f16", "bf16") else matrices)
    # diffusers rounds the decoded weights to f16.
    assert relative_rms(denoised(loaded(name, path, activations="float")), denoised(theirs)) < 3e-3
    assert relative_rms(denoised(ours), denoised(theirs)) < 0.03


@pytest.mark.parametrize("format", slow_except("q6_k", TYPES_OF_DIFFUSERS))
def test_each_type_that_diffusers_reads(published, format):
    path = published("flux-schnell", format)
    assert_same_bytes(loaded("flux-schnell", path), by_diffusers("flux-schnell", path))


@pytest.mark.slow
def test_every_block_format_is_split_and_swapped_without_loss(tmp_path):
    """diffusers' conversion of the decoded floats is the reference. The last block's norm has its halves swapped."""
    from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers as convert

    weights = original_weights("sd3.5")
    changed = [f"joint_blocks.1.context_block.{layer}.weight" for layer in ("attn.qkv", "adaLN_modulation.1")]
    floats = {name: torch.from_numpy(values) for name, values in weights.items()}
    others = as_published(weights, "q4_0", "f16")
    for format in BLOCK_FORMATS:
        blocks = {name: random_blocks(format, weights[name].shape) for name in changed}
        nb.save(tmp_path / "model.gguf", others | blocks)
        state = loaded("sd3.5", tmp_path / "model.gguf").state_dict()
        expected = convert(floats | {name: torch.from_numpy(decoded(q)) for name, q in blocks.items()})
        for layer in ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "norm1_context.linear"):
            key = f"transformer_blocks.1.{layer}.weight"
            assert state[key].format == format
            assert torch.equal(state[key].dequantize(), expected[key]), (format, key)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_model_computes_in_the_dtype_that_is_asked_for(published, dtype):
    dtype, path = getattr(torch, dtype), published("flux-schnell", "q8_0", "f16", PREFIX)
    model = loaded("flux-schnell", path, dtype=dtype)
    assert {tensor.dtype for tensor in model.state_dict().values()} == {dtype}
    assert relative_rms(denoised(model), denoised(by_diffusers("flux-schnell", path, dtype))) < 0.05


def test_a_loaded_model_is_saved_and_loaded_again_by_diffusers(published, tmp_path):
    model = loaded("sd3.5", published("sd3.5", "q4_0", "f16"), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert quantized_keys(again) == quantized_keys(model)
    assert torch.equal(denoised(again), denoised(model))


def test_other_forms_of_a_flux_file_give_the_same_model(published, tmp_path):
    tensors = as_published(original_weights("flux-dev"), "q4_k")
    model = loaded("flux-dev", published("flux-dev"))
    forms = {
        "norms named as weights": {name.replace(".scale", ".weight"): q for name, q in tensors.items()},
        "a whole checkpoint": {PREFIX + name: q for name, q in tensors.items()} | {"vae.bias": tensors["img_in.bias"]},
        "diffusers' names": {key: getattr(value, "quantized", value) for key, value in model.state_dict().items()},
    }
    for form, content in forms.items():
        assert torch.equal(denoised(loaded("flux-dev", write_gguf(tmp_path / "m.gguf", content))), denoised(model)), (
            form
        )


def test_positions_that_lost_their_first_axis(published, tmp_path):
    weights = original_weights("sd3.5")
    path = write_gguf(
        tmp_path / "m.gguf", as_published(weights | {"pos_embed": weights["pos_embed"][0]}, "q4_0", "f16")
    )
    assert torch.equal(denoised(loaded("sd3.5", path)), denoised(loaded("sd3.5", published("sd3.5", "q4_0", "f16"))))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("flux-schnell", {}, "4 tensors left over in the file: guidance_in.in_layer.weight; "),
        (
            "flux-dev",
            {"num_single_layers": 3},
            "8 tensors missing from the file: single_blocks.2.modulation.lin.weight",
        ),
        ("flux-dev", {"in_channels": 32}, r"img_in.weight is \[256, 16\] where x_embedder.weight has \[256, 32\]"),
        ("sd3", {}, "does not fit this SD3Transformer2DModel"),
    ],
)
def test_another_config_is_refused_in_the_files_own_names(published, name, changes, cause):
    with pytest.raises(ValueError, match=cause):
        nybble_torch.load_gguf_(empty_model(name, **changes), published("flux-dev"))


@pytest.mark.parametrize("name", ["flux-dev", "sd3.5"])
def test_a_float_file_through_nybble_quantize(published, name, tmp_path):
    source, path = published(name, "f16", "f16"), tmp_path / "q.gguf"
    assert _cli.main(["quantize", str(source), str(path), "--type", "q5_k_m"]) == 0
    model = loaded(name, path)
    assert {model.get_parameter(key).format for key in quantized_keys(model)} == {"q5_k", "q6_k"}
    assert_same_bytes(model, by_diffusers(name, path))
    assert relative_rms(denoised(model), denoised(by_diffusers(name, source))) < 0.1


@pytest.mark.parametrize(
    ("name", "pipeline"), slow_except("flux-dev", [("flux-dev", "FluxPipeline"), ("sd3.5", "StableDiffusion3Pipeline")])
)
@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_lora_files_load_on_top(diffusers, needs, published, tmp_path, name, pipeline):
    needs("peft")
    path = published(name, "q4_k", "f16")
    model, floats = loaded(name, path, activations="float"), loaded(name, path, filter=lambda *_: False)
    first, second = (save_lora(tmp_path / f"{seed}.safetensors", name, seed) for seed in (1, 2))
    before, keys = denoised(model), quantized_keys(model)

    def assert_adapted(first_share, second_share):
        merged = copy.deepcopy(floats).requires_grad_(False)
        for key in first:
            merged.get_parameter(key).add_(first_share * first[key] + second_share * second[key])
        assert relative_rms(denoised(model), denoised(merged)) < 1e-4 < 0.1 < relative_rms(denoised(model), before)

    pipe = pipeline_around(model, getattr(diffusers, pipeline))
    pipe.load_lora_weights(tmp_path, weight_name="1.safetensors", adapter_name="first")
    assert_adapted(1, 0)
    model.load_lora_adapter(tmp_path, weight_name="2.safetensors", adapter_name="second")
    pipe.set_adapters(["first", "second"], [0.5, -0.75])
    assert_adapted(0.5, -0.75)
    with pytest.raises(ValueError, match="Load the file before you add adapters"):
        nybble_torch.load_gguf_(model, path)
    pipe.delete_adapters("first")
    assert_adapted(0, -0.75)
    pipe.unload_lora_weights()
    assert torch.equal(denoised(model), before)
    assert quantized_keys(model) == keys


def test_a_lora_with_kohyas_names(diffusers, needs, published, tmp_path):
    """The reference has the changes added under the original names. diffusers fixes the widths of single blocks."""
    needs("peft")
    weights, lora = {name: decoded(q) for name, q in as_published(original_weights("flux-dev"), "q4_k").items()}, {}
    for seed, (name, values) in enumerate(weights.items()):
        if name.startswith("double_blocks") and values.ndim == 2:
            down, up = normal(4, values.shape[1], seed=seed) / 10, normal(len(values), 4, seed=1000 + seed) / 10
            key = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            lora |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(2.0)}
            values += (up @ down).numpy() * (2 / 4)
    model = loaded("flux-dev", published("flux-dev"), activations="float")
    before, expected = denoised(model), denoised(loaded("flux-dev", write_gguf(tmp_path / "merged.gguf", weights)))
    pipeline_around(model, diffusers.FluxPipeline).load_lora_weights(lora)
    assert relative_rms(denoised(model), expected) < 1e-4 < 0.1 < relative_rms(before, expected)


def test_an_adapter_and_the_projections_are_fused(needs, published, tmp_path):
    needs("peft")
    model = loaded("flux-schnell", published("flux-schnell", "q8_0", "f16", PREFIX), activations="float")
    before = denoised(model)
    save_lora(tmp_path / "lora.safetensors", "flux-schnell", 0)
    model.load_lora_adapter(tmp_path, weight_name="lora.safetensors")
    adapted = denoised(model)
    model.fuse_lora()
    model.unload_lora()
    merged = denoised(model)
    assert relative_rms(merged, adapted) < 0.02 < 0.1 < relative_rms(merged, before)
    model.fuse_qkv_projections()
    assert model.transformer_blocks[0].attn.to_qkv.weight.format == "q8_0"
    assert relative_rms(denoised(model), merged) < 1e-5


def test_t5_encoders_from_llama_cpps_converter(llama_source, tmp_path):
    from accelerate import init_empty_weights

    sizes = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 128, "num_layers": 2}
    originals = {
        "gated": transformers.T5EncoderModel(transformers.T5Config(**sizes, feed_forward_proj="gated-gelu")),
        "plain": transformers.T5EncoderModel(transformers.T5Config(**sizes)),
        "umt5": transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)),
    }
    for name, original in originals.items():
        original.config.architectures = ["T5EncoderModel"]
        original.config.save_pretrained(tmp_path / name)
        torch.save(randomized(original).eval().state_dict(), tmp_path / name / "pytorch_model.bin")
    jobs = [[tmp_path / name, "--outfile", tmp_path / f"{name}.gguf", "--outtype", "f32"] for name in originals]
    convert_all(llama_source, jobs)
    ids = torch.arange(0, 96, 3)[None]
    for name, original in originals.items():
        nb.convert(tmp_path / f"{name}.gguf", tmp_path / f"{name}-q8_0.gguf", "q8_0")
        with init_empty_weights():
            exact, small = type(original)(original.config), type(original)(original.config)
        nybble_torch.load_gguf_(exact, tmp_path / f"{name}.gguf")
        nybble_torch.load_gguf_(small, tmp_path / f"{name}-q8_0.gguf")
        assert is_quantized(small.shared.weight)
        assert small.encoder.embed_tokens.weight is small.shared.weight
        with torch.no_grad():
            assert torch.equal(exact(ids)[0], original(ids)[0])
            assert relative_rms(small(ids)[0], original(ids)[0]) < 0.03
