"""Tiny diffusion models, and their files as ComfyUI-GGUF writes them: by the gguf package, with original names."""

import gguf
import numpy as np

import nybble as nb
from reference import gguf_type, normal
from tiny_models import VOCABULARY, save_tokenizer, torch, transformers

WIDTH, HEAD, TEXT, POOLED = 256, 64, 64, 32
_SHARED = {"attention_head_dim": HEAD, "num_attention_heads": WIDTH // HEAD}
_SHARED |= {"joint_attention_dim": TEXT, "pooled_projection_dim": POOLED}
_FLUX = {**_SHARED, "in_channels": 16, "num_layers": 1, "num_single_layers": 2, "axes_dims_rope": (8, 28, 28)}
_SD3 = {**_SHARED, "in_channels": 4, "out_channels": 4, "num_layers": 2, "caption_projection_dim": WIDTH}
_SD3 |= {"sample_size": 8, "pos_embed_max_size": 6}
MODELS = {
    "flux-dev": ("FluxTransformer2DModel", _FLUX | {"guidance_embeds": True}),
    "flux-schnell": ("FluxTransformer2DModel", _FLUX),
    "sd3": ("SD3Transformer2DModel", _SD3),
    "sd3.5": ("SD3Transformer2DModel", _SD3 | {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}),
}


def empty_model(name, **changes):
    import diffusers

    kind, config = MODELS[name]
    with torch.device("meta"):
        return getattr(diffusers, kind)(**config | changes)


def _linear(name, outputs, inputs=WIDTH):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _final_layer():
    return _linear("final_layer.adaLN_modulation.1", 2 * WIDTH) | _linear("final_layer.linear", 16)


def _flux_shapes(config):
    shapes = _linear("img_in", WIDTH, 16) | _linear("txt_in", WIDTH, TEXT) | _final_layer()
    embedders = {"time_in": 256, "vector_in": POOLED} | ({"guidance_in": 256} if "guidance_embeds" in config else {})
    for name, inputs in embedders.items():
        shapes |= _linear(f"{name}.in_layer", WIDTH, inputs) | _linear(f"{name}.out_layer", WIDTH)
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        shapes |= _linear(f"{stream}_mod.lin", 6 * WIDTH) | _linear(f"{stream}_attn.qkv", 3 * WIDTH)
        shapes |= _linear(f"{stream}_attn.proj", WIDTH) | _linear(f"{stream}_mlp.0", 4 * WIDTH)
        shapes |= _linear(f"{stream}_mlp.2", WIDTH, 4 * WIDTH)
        shapes |= {f"{stream}_attn.norm.{part}_norm.scale": (HEAD,) for part in ("query", "key")}
    for block in ("single_blocks.0", "single_blocks.1"):
        shapes |= _linear(f"{block}.modulation.lin", 3 * WIDTH) | _linear(f"{block}.linear1", 7 * WIDTH)
        shapes |= _linear(f"{block}.linear2", WIDTH, 5 * WIDTH)
        shapes |= {f"{block}.norm.{part}_norm.scale": (HEAD,) for part in ("query", "key")}
    return shapes


def _sd3_shapes(config):
    shapes = {"pos_embed": (1, 36, WIDTH), "x_embedder.proj.weight": (WIDTH, 4, 2, 2), "x_embedder.proj.bias": (WIDTH,)}
    shapes |= _linear("context_embedder", WIDTH, TEXT) | _final_layer()
    for name, inputs in {"t_embedder": 256, "y_embedder": POOLED}.items():
        shapes |= _linear(f"{name}.mlp.0", WIDTH, inputs) | _linear(f"{name}.mlp.2", WIDTH)
    for name in ("0.x_block", "0.context_block", "1.x_block", "1.context_block"):
        block, is_last = f"joint_blocks.{name}", name == "1.context_block"
        is_dual = name == "0.x_block" and "dual_attention_layers" in config
        shapes |= _linear(f"{block}.adaLN_modulation.1", (2 if is_last else 9 if is_dual else 6) * WIDTH)
        for attention in ("attn", "attn2")[: 1 + is_dual]:
            shapes |= _linear(f"{block}.{attention}.qkv", 3 * WIDTH)
            shapes |= {} if is_last else _linear(f"{block}.{attention}.proj", WIDTH)
            shapes |= {f"{block}.{attention}.ln_{part}.weight": (HEAD,) for part in "qk" if "qk_norm" in config}
        if not is_last:
            shapes |= _linear(f"{block}.mlp.fc1", 4 * WIDTH) | _linear(f"{block}.mlp.fc2", WIDTH, 4 * WIDTH)
    return shapes


def original_weights(name):
    """Random weights under the names of the model's original code."""
    shapes = (_flux_shapes if name.startswith("flux") else _sd3_shapes)(MODELS[name][1])
    return {
        key: normal(*shape, seed=seed) / 20 + np.float32(len(shape) == 1 and not key.endswith("bias"))
        for seed, (key, shape) in enumerate(shapes.items())
    }


def as_published(weights, format, floats="bf16"):
    """The blocks' matrices get `format`, other tensors of several axes `floats`, and vectors stay f32."""

    def format_of(name, values):
        return "f32" if values.ndim == 1 else format if "_blocks." in name else floats

    return {name: nb.quantize(values, format_of(name, values), method="fast") for name, values in weights.items()}


def write_gguf(path, tensors, architecture="flux", prefix="", shapes=None):
    """`shapes` are the original shapes of tensors that are stored in others."""
    writer = gguf.GGUFWriter(path, architecture)
    for name, shape in (shapes or {}).items():
        writer.add_array(f"comfy.gguf.orig_shape.{prefix}{name}", shape)
    for name, tensor in tensors.items():
        if isinstance(tensor, nb.Tensor):
            data = np.frombuffer(tensor.tobytes(), np.uint8).reshape(*tensor.shape[:-1], -1)
            writer.add_tensor(prefix + name, data, raw_dtype=gguf_type(tensor.format))
        else:
            writer.add_tensor(prefix + name, np.asarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def denoised(model):
    """One step's prediction for fixed inputs."""
    generator = torch.Generator().manual_seed(0)

    def values(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    inputs = {"encoder_hidden_states": values(2, 5, TEXT), "pooled_projections": values(2, POOLED)}
    inputs["timestep"] = torch.tensor([0.25, 0.75], dtype=model.dtype)
    if "axes_dims_rope" in model.config:
        inputs |= {"hidden_states": values(2, 9, 16), "img_ids": values(9, 3), "txt_ids": torch.zeros(5, 3)}
        inputs |= {"guidance": torch.tensor([3.5, 1.0])} if model.config.guidance_embeds else {}
    else:
        inputs["hidden_states"] = values(2, 4, 8, 8)
    with torch.no_grad():
        return model(**inputs).sample.float()


def save_lora(path, name, seed, rank=4):
    """Writes an adapter for every linear layer of the blocks, as diffusers names it. Gives each layer's change."""
    from safetensors.torch import save_file

    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    for key, layer in empty_model(name).named_modules():
        if isinstance(layer, torch.nn.Linear) and "blocks" in key:
            down = torch.randn(rank, layer.in_features, generator=generator) / 10
            up = torch.randn(layer.out_features, rank, generator=generator) / 10
            tensors |= {f"transformer.{key}.lora_A.weight": down, f"transformer.{key}.lora_B.weight": up}
            changes[f"{key}.weight"] = up @ down
    save_file(tensors, path)
    return changes


def with_llama_cpps_names(t5_tensors, layers):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, layers)
    return {names.get_name(key, [".weight"]): value for key, value in t5_tensors.items() if "embed_tokens" not in key}


def save_stand_ins(folder):
    """Writes what the manual downloads, in folders that are named like the repositories."""
    import diffusers

    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    torch.manual_seed(0)
    save_tokenizer(folder, "gpt-2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="</s>", model_max_length=77)
    clip = transformers.CLIPTextConfig(vocab_size=VOCABULARY, hidden_size=POOLED, num_hidden_layers=1)
    t5 = transformers.T5Config(vocab_size=VOCABULARY, d_model=TEXT, d_ff=64, num_layers=1)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 5, "up_block_types": ["UpDecoderBlock2D"] * 5}
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(**blocks, block_out_channels=[4] * 5, norm_num_groups=1, shift_factor=0.1),
        text_encoder=transformers.CLIPTextModel(clip),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        transformer=empty_model("flux-schnell").to_empty(device="cpu"),
    )
    pipe.save_pretrained(folder / "black-forest-labs/FLUX.1-schnell")
    empty_model("sd3.5").save_config(folder / "stabilityai/stable-diffusion-3.5-medium/transformer")
    flux = as_published(original_weights("flux-schnell"), "q4_k")
    write_gguf(place("city96/FLUX.1-schnell-gguf/flux1-schnell-Q4_K_S.gguf"), flux)
    write_gguf(folder / "sd3.5_medium-F16.gguf", as_published(original_weights("sd3.5"), "f16", "f16"), "sd3")
    state = with_llama_cpps_names(pipe.text_encoder_2.state_dict(), 1)
    tensors = {name: nb.quantize(w, "q8_0" if w.shape[-1] % 32 == 0 else "f32") for name, w in state.items()}
    write_gguf(place("city96/t5-v1_1-xxl-encoder-gguf/t5-v1_1-xxl-encoder-Q8_0.gguf"), tensors, "t5encoder")
    save_lora(folder / "style.safetensors", "flux-schnell", 0)
