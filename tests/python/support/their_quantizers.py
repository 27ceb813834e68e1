"""Writes quantized checkpoints with auto-round, bitsandbytes and compressed-tensors, and decodes them with the same.

It runs as a program, because transformers behaves differently once it can import those. Its arguments are triples of
a float checkpoint, a recipe and a folder. The folder gets the checkpoint, and `decoded.safetensors` with each quantized
matrix as its library decodes it, under the float weight's name.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

DECODED = "decoded.safetensors"


def grid(weight, bits, size, symmetric):
    """The scales in f16 and the zero points, counted from 0, of plain rounding. Both are [N, groups]."""
    groups, top = weight.unflatten(1, (-1, size)), 2**bits - 1
    if symmetric:
        scales = (2 * groups.abs().amax(-1) / top).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((groups.amax(-1) - groups.amin(-1)) / top).half().float()
    return scales, (-groups.amin(-1) / scales).round().clamp(1, top)


def linear_of(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


def gptq(bits=4, size=32, sym=True, version="gptq", desc_act=False):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    def encode(weight):
        outputs, depth = weight.shape
        group = depth if size < 0 else size
        layer = (qlinear_torch_zp if version == "gptq" else qlinear_torch).QuantLinear(
            bits, group, depth, outputs, False
        )
        order = torch.randperm(depth) if desc_act else torch.arange(depth)
        scales, zeros = grid(weight[:, order], bits, group, sym)
        layer.device = "cpu"
        layer.pack(linear_of(weight[:, order]), scales, zeros, device="cpu")
        # auto-round has no activation order, so it is given the columns in that order, and each code is then put back.
        shifts = torch.arange(0, 32, bits).view(1, -1, 1)
        codes = ((layer.qweight.unsqueeze(1) >> shifts) & (2**bits - 1)).flatten(0, 1)[order.argsort()]
        tensors = {"qzeros": layer.qzeros, "scales": layer.scales, "g_idx": (order.argsort() // group).int()}
        tensors["qweight"] = (codes.unflatten(0, (-1, 32 // bits)) << shifts).sum(1).int()
        layer.scales = layer.scales.float()
        return tensors, lambda: layer(torch.eye(depth)[:, order]).T

    settings = {"bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act, "checkpoint_format": version}
    return encode, {"quant_method": "gptq", **settings}


def awq(size=32):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    def encode(weight):
        scales, zeros = (each.T.contiguous() for each in grid(weight, 4, size, False))
        layer = WQLinear_GEMM.from_linear(linear_of(weight), 4, size, scales=scales, zeros=zeros, device="cpu")
        tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
        return tensors, lambda: dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size).T

    return encode, {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "gemm"}


def bitsandbytes(kind="nf4", nested=True, storage=torch.uint8):
    from bitsandbytes import functional

    def encode(weight):
        codes, state = functional.quantize_4bit(
            weight, quant_type=kind, compress_statistics=nested, quant_storage=storage
        )
        tensors = {"weight": codes} | {
            f"weight.{name}": each.clone() for name, each in state.as_dict(packed=True).items()
        }
        return tensors, lambda: functional.dequantize_4bit(codes, state)

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    return encode, settings.to_dict()


def compressed(format, **weights):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = quantization.QuantizationArgs(**weights | ({"scale_dtype": torch.float8_e4m3fn} if "fp4" in format else {}))
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args, format=format)
    compressor = BaseCompressor.get_value_from_registry(format)

    def encode(weight):
        depth = weight.shape[1]
        cells = {"tensor": weight.shape, "channel": (1, depth), "block": args.block_structure}
        cell = tuple(cells.get(args.strategy, (1, args.group_size)))
        most, least = (
            sign * torch.nn.functional.max_pool2d(sign * weight[None], cell, ceil_mode=True)[0] for sign in (1, -1)
        )
        state = {"weight_global_scale": generate_gparam(least.min(), most.max())} if "fp4" in format else {}
        scale, zero = calculate_qparams(least, most, args, state.get("weight_global_scale"))
        if args.type == "int":
            scale = scale.bfloat16().float()  # A model of bf16 has such scales.
        if args.strategy == "tensor":
            scale, zero = scale.view(1), zero.view(1)
        tensors = compressor.compress(
            state | {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        return tensors, lambda: compressor.decompress(tensors, scheme)["weight"]

    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=format, quantization_status="compressed", ignore=["lm_head"]
    )
    return encode, config.model_dump(mode="json")


def block_fp8():
    """DeepSeek's form has compressed-tensors' numbers under another name."""
    encode, _ = compressed("float-quantized", type="float", strategy="block", block_structure=[128, 128])

    def renamed(weight):
        tensors, decode = encode(weight)
        return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}, decode

    return renamed, {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }


_PACKED, _FP8 = partial(compressed, "pack-quantized"), partial(compressed, "float-quantized", type="float")
BY_LAYER = {
    "gptq": gptq,
    "gptq-128": partial(gptq, size=128),
    "gptq-zeros": partial(gptq, sym=False),
    "gptq-v2": partial(gptq, sym=False, version="gptq_v2"),
    "gptq-8": partial(gptq, 8, -1),
    "gptq-8-zeros": partial(gptq, 8, sym=False),
    "gptq-order": partial(gptq, sym=False, desc_act=True),
    "awq": awq,
    "awq-128": partial(awq, 128),
    "nf4": bitsandbytes,
    "nf4-plain": partial(bitsandbytes, nested=False, storage=torch.bfloat16),
    "fp4": partial(bitsandbytes, "fp4"),
    "int4": partial(_PACKED, num_bits=4, group_size=32),
    "int4-128": partial(_PACKED, num_bits=4, group_size=128),
    "int4-zeros": partial(_PACKED, num_bits=4, group_size=32, symmetric=False),
    "int8": partial(_PACKED, strategy="channel"),
    "int8-plain": partial(compressed, "int-quantized", strategy="channel", symmetric=False),
    "fp8-tensor": partial(_FP8, strategy="tensor"),
    "fp8-row": partial(_FP8, strategy="channel"),
    "fp8-block": partial(_FP8, strategy="block", block_structure=[128, 128]),
    "nvfp4": partial(
        compressed, "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
    ),
    "deepseek": block_fp8,
}
"""Recipes for which a library packs each matrix. They serve any architecture, experts included."""


def by_layer(source, recipe, folder, decodes=True):
    encode, settings = BY_LAYER[recipe]()
    shutil.copytree(source, folder)
    config, tensors, decoded = json.loads((source / "config.json").read_text()), {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        is_layer = weight.ndim == 2 and name.endswith(".weight") and any(each in name for each in ("layers.", ".h."))
        if not is_layer or name.endswith(("gate.weight", "router.weight")):
            tensors[name] = weight
            continue
        turn = torch.t if config["model_type"] == "gpt2" else torch.clone
        own, decode = encode(turn(weight.float()).contiguous())
        tensors |= {name.removesuffix("weight") + ending: each.contiguous() for ending, each in own.items()}
        if decodes:
            decoded[name] = turn(decode().float()).contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    save_file(decoded, folder / DECODED)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def by_auto_round(source, format, folder, sym):
    """The whole tool writes the checkpoint. It holds the rounded weights as floats before it packs them."""
    from auto_round import AutoRound

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "low_cpu_mem_usage": False}
    tool = AutoRound(model, tokenizer, scheme="W4A16", group_size=32, sym=sym, **options)
    model, _ = tool.quantize()
    decoded = {name: each.detach().float().clone() for name, each in model.named_parameters() if "_proj" in name}
    tool.save_quantized(str(folder), format=format)
    save_file(decoded, folder / DECODED)


def by_transformers_with_bitsandbytes(source, folder):
    from bitsandbytes import functional

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, device_map="cpu")
    model.save_pretrained(folder)
    quantized = ((name, each) for name, each in model.named_parameters() if hasattr(each, "quant_state"))
    save_file({name: functional.dequantize_4bit(each, each.quant_state) for name, each in quantized}, folder / DECODED)


WHOLE = {
    "tool-gptq": lambda source, folder: by_auto_round(source, "auto_gptq", folder, True),
    "tool-awq": lambda source, folder: by_auto_round(source, "auto_awq", folder, False),
    "tool-round": lambda source, folder: by_auto_round(source, "auto_round", folder, True),
    "tool-round-zeros": lambda source, folder: by_auto_round(source, "auto_round:gptqmodel", folder, False),
    "tool-nf4": by_transformers_with_bitsandbytes,
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for source, recipe, folder in zip(*[iter(sys.argv[1:])] * 3, strict=True):
        torch.manual_seed(0)
        if recipe in WHOLE:
            WHOLE[recipe](Path(source), Path(folder))
        else:
            by_layer(Path(source), recipe, Path(folder))
