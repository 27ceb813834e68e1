"""Other quantizers' checkpoints, LoRA adapters, and the records in which nybble saves a weight.

Each is refused by name, or gives the weights that a plain reference computes from its tensors.
"""

import json
import struct
import zlib

import numpy as np
import torch

import nybble as nb
from nybble._models.conversion.adapter.settings import CONFIG_FILE, WEIGHTS_FILE, AdapterSettings
from nybble._models.conversion.architectures import read_config
from nybble._models.conversion.fields import Fields
from nybble._models.conversion.parameters import Parameters
from nybble._models.conversion.quantized import GPTQ_FILE, read_layers, settings_of
from nybble._models.conversion.quantized.stored import QuantizedTensor
from nybble._models.conversion.shards import list_tensors
from nybble._text import blaming
from nybble.torch import _memory
from nybble.torch._coded import held
from nybble.torch._record import record_of, weight_in
from nybble.torch._weight import wrap
from readers import cases
from readers.harness import Skipped, building, damaged, refusals_name, write_json
from readers.tensors import LARGEST, SMALLEST, array_of, decoded_weight, merged_weight, tensor, write_safetensors

N, K = 16, 64
_SIZES = {"hidden_size": K, "intermediate_size": 8, "vocab_size": 5, "num_hidden_layers": 1, "head_dim": N}
_LLAMA = {"model_type": "llama", "num_attention_heads": 1, "num_key_value_heads": 1, **_SIZES}
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": N}
_MODELS = {"llama": _LLAMA, "experts": _LLAMA | _EXPERTS | {"norm_topk_prob": True}}
# The layers of N by K. A file has the queries' rows in another order, and the experts in one stack.
_MODULES = {
    "llama": ["model.layers.0.self_attn.q_proj"],
    "experts": [f"model.layers.0.mlp.experts.{expert}.up_proj" for expert in range(2)],
}


def _compressed(format, **weights):
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": {"weights": weights}}}


def _quantized_layers():
    """Yields settings, and the tensors of a layer."""
    scales = {"scales": tensor("F16", 2, N)}
    gptq = {"qweight": tensor("I32", K // 8, N), "qzeros": tensor("I32", 2, N // 8), **scales}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    yield settings | {"sym": True}, gptq | {"qzeros": tensor("I32", 2, N // 8, values=[0x77777777])}
    yield settings | {"desc_act": True}, gptq | {"g_idx": tensor("I32", K, values=[0, 1, 1, 0])}
    yield settings | {"meta": {"quantizer": ["gptqmodel:2"]}}, gptq | {"bias": tensor("F16", N, values=[0])}
    eight = {"qweight": tensor("I32", K // 4, N), "qzeros": tensor("I32", 2, N // 4), **scales}
    yield settings | {"bits": 8, "checkpoint_format": "gptq_v2"}, eight
    yield settings | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, gptq
    yield settings | {"quant_method": "awq", "version": "gemm"}, gptq | {"qweight": tensor("I32", K, N // 8)}

    state, settings = {"shape": [N, K], "blocksize": 128}, {"quant_method": "bitsandbytes"}
    plain = {"weight": tensor("U8", N * K // 2, 1), "weight.quant_map": tensor("F32", 16)}
    name, nesting = "weight.quant_state.bitsandbytes__nf4", {"nested_blocksize": 4, "nested_offset": 0.5}
    yield settings, plain | {"weight.absmax": tensor("F32", 8), name: tensor("U8", values=state)}
    nested = {"weight.nested_absmax": tensor("F32", 2), "weight.nested_quant_map": tensor("F32", 256)}
    yield settings, plain | nested | {"weight.absmax": tensor("U8", 8), name: tensor("U8", values=state | nesting)}

    packed = {"weight_packed": tensor("I32", N, K // 8), "weight_shape": tensor("I64", 2, values=[N, K])}
    packed |= {"weight_scale": tensor("BF16", N, 2, values=[0.5, 2])}
    settings = {"num_bits": 4, "strategy": "group", "group_size": 32}
    yield _compressed("pack-quantized", **settings), packed
    packed |= {"weight_zero_point": tensor("I32", N // 8, 2), "weight_g_idx": tensor("I32", K, values=[1, 0])}
    yield _compressed("pack-quantized", **settings, symmetric=False), packed
    by_row = {"weight": tensor("I8", N, K), "weight_scale": tensor("F16", N, 1)}
    yield _compressed("int-quantized", strategy="channel"), by_row
    yield _compressed("int-quantized", symmetric=False), by_row | {"weight_zero_point": tensor("I8", N, 1)}
    fp4 = {"weight_packed": tensor("U8", N, K // 2), "weight_scale": tensor("F8_E4M3", N, K // 16)}
    fp4["weight_global_scale"] = tensor("F32", 1, values=[3.0])
    yield _compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16), fp4

    fp8 = {"weight": tensor("F8_E4M3", N, K)}
    yield {"quant_method": "fp8"}, fp8 | {"weight_scale": tensor("F32", values=[0.25]), "input_scale": tensor("F32")}
    yield {"quant_method": "fp8", "weight_block_size": [8, 32]}, fp8 | {"weight_scale_inv": tensor("F8_E8M0", 2, 2)}
    blocks = _compressed("float-quantized", type="float", strategy="block", block_structure=[6, 48])
    yield blocks, fp8 | {"weight_scale": tensor("F32", 3, 2)}


def _adapters():
    """Yields a model's name, settings, and tensors."""
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "up_proj", "embed_tokens"]}
    lora = {"lora_A.weight": tensor("F32", 2, K), "lora_B.weight": tensor("BF16", N, 2)}
    dora = lora | {"lora_magnitude_vector": tensor("F32", N)}
    patterns = {"r": 4, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"0.self_attn.q_.*": 0.5}, "use_rslora": True}
    for model, changes, own in (("llama", patterns, lora), ("llama", {"use_dora": True}, dora), ("experts", {}, lora)):
        yield model, settings | changes, _within([f"base_model.model.{each}" for each in _MODULES[model]], own)
    stack = {"lora_A.weight": tensor("F32", 4, N), "lora_B.weight": tensor("F32", K, 4)}
    by_parameter = settings | {"target_parameters": ["experts.down_proj"]}
    yield "experts", by_parameter, _within(["base_model.model.model.layers.0.mlp.experts"], stack)
    table = {"lora_embedding_A": tensor("F32", 2, 5), "lora_embedding_B": tensor("F16", K, 2)}
    yield "llama", settings | {"layers_to_transform": []}, _within(["base_model.model.model.embed_tokens"], table)


def _within(modules, tensors):
    return {f"{module}.{name}": each for module in modules for name, each in tensors.items()}


def _records():
    """Yields descriptions, each with the numbers of its tail."""
    usual = {"shape": [3, 32], "layout": "rows", "transposed": False, "activations": "auto"}
    yield usual | {"format": "q4_0"}, []
    yield usual | {"format": "q6_k", "shape": [2, 3, 256], "transposed": True}, []
    yield usual | {"format": "int4", "group_size": 16, "symmetric": False, "reordered": True}, list(range(32))[::-1]
    yield usual | {"format": "nvfp4", "shape": [3, 64], "scaled": True}, [0.5, 2.0]
    yield usual | {"format": "f8_e4m3", "scaled": [3, 2], "activations": "float"}, [0.5, 2.0]
    yield usual | {"format": "quint8", "scale": 0.5, "zero_point": 3}, []


def seeds():
    found = []
    for number, (settings, layer) in enumerate(_quantized_layers()):
        for model in ("llama", "experts")[: 1 + (number % 3 == 0)]:
            parts = {"quantization": settings, "tensors": _within(_MODULES[model], layer), "config": {"hidden_size": K}}
            found.append(cases.encoded(model, parts | ({GPTQ_FILE: settings} if "sym" in settings else {})))
    for model, settings, own in _adapters():
        found.append(cases.encoded(model, {CONFIG_FILE: settings, WEIGHTS_FILE: own}))
    for description, tail in _records():
        found.append(cases.encoded("record", {"description": description, "tail": tail, "damage": []}))
    return found


mutate = cases.Mutator(
    seeds, "_models/conversion/quantized/*.py", "_models/conversion/adapter/*.py", "_formats.py", "torch/_tails.py"
)


def check(data, folder):
    kind, parts = cases.decoded(data)
    if kind is None:
        raise Skipped
    _check_record(parts) if kind == "record" else _check_checkpoint(kind, parts, folder)


def _check_checkpoint(kind, parts, folder):
    with building():  # The target `settings` is for the rest of the config.
        values = _MODELS[kind] | {"hidden_size": parts.get("config", _SIZES)["hidden_size"]}
        config = Fields(values | {"quantization_config": parts.get("quantization")}, folder / "config.json")
        architecture, model = read_config(config, [])
        specs = {spec.name: spec for spec in architecture.tensors(model)}
        floats = {
            name: tensor("F32", *(spec.shape[1:] if spec.per_expert else spec.shape))
            for spec in specs.values()
            for name in _parameters(spec)
            if "tensors" not in parts or name.removesuffix(".weight") not in _MODULES[kind]
        }
        arrays = write_safetensors(folder / "model.safetensors", floats | parts.get("tensors", {}))
        changes = write_safetensors(folder / WEIGHTS_FILE, parts.get(WEIGHTS_FILE, {}))
        write_json(folder, {name: parts[name] for name in (CONFIG_FILE, GPTQ_FILE) if name in parts})

    with refusals_name(folder):
        adapter = AdapterSettings(folder) if CONFIG_FILE in parts else None
        stored = read_layers(quantization := settings_of(folder, config), list_tensors(folder, config))
        tensors = list(Parameters(architecture, model, folder, stored.values(), adapter).tensors())
        found = [(each.name, form.floats()) for each in tensors for form in (each, each.exact) if form]

    def expected(parameter):
        module = parameter.removesuffix(".weight")
        weight = decoded_weight(module, arrays, quantization and quantization.values)
        saved = (each for name, each in changes.items() if name.replace(".base_layer", "").endswith(parameter))
        weight = next(saved, arrays[parameter] if weight is None else weight).astype(float)
        return merged_weight(module, weight, changes, parts.get(CONFIG_FILE))

    for name, actual in found:
        with np.errstate(all="ignore"):
            spec = specs[name]
            pairs = (
                map(expected, _parameters(spec)) if spec.per_expert else [map(spec.arranged, expected(spec.parameter))]
            )
            wanted, sizes = (np.reshape(each, actual.shape) for each in zip(*pairs, strict=True))
            is_close = np.abs(actual - wanted) <= 1e-5 * sizes + SMALLEST
            assert np.all(is_close | ~(sizes < LARGEST)), name
    names = [f"{module}.weight" for module in _MODULES[kind]]
    if all(isinstance(stored[name], QuantizedTensor) for name in names):
        with np.errstate(all="ignore"):
            wanted = np.array([expected(name)[0] for name in names])
        _check_on_kernels([stored[name].coded(0) for name in names], wanted)


def _check_on_kernels(matrices, wanted):
    """`from_pretrained` keeps the codes. It rounds a table's levels to at least 96 steps on each side of 0."""
    if memory := held(matrices, is_stack=True, multiplied=True):
        actual = wrap(memory, False, "auto", torch.float32).dequantize().numpy()
        for matrix, own, values in zip(matrices, actual, wanted, strict=True):
            step = 1e-3 if matrix.table is None else float(np.abs(matrix.table).max()) / 190
            scale = np.abs(matrix.scales.astype(float)).max() * (
                1 if matrix.row_scales is None else matrix.row_scales[0]
            )
            assert not SMALLEST < abs(scale) * step < LARGEST or np.abs(own - values).max() <= abs(scale) * step


def _parameters(spec):
    return (
        [spec.per_expert.replace("*", str(each)) for each in range(spec.shape[0])]
        if spec.per_expert
        else [spec.parameter]
    )


def _check_record(parts):
    """The record gets the checksum of its damaged bytes, as one from a faulty writer would have."""
    with building():
        fields = dict(parts["description"])
        text = json.dumps(fields).encode()
        text += b" " * (-(16 + len(text)) % 64)
        body = damaged(text + _content(fields, parts["tail"]), parts["damage"])
    record = b"NYBW" + struct.pack("<III", 1, zlib.crc32(body), len(text)) + body
    with refusals_name("the weight's name"), blaming("the weight's name"):  # Loading adds the name in this way.
        weight = weight_in(torch.frombuffer(bytearray(record), dtype=torch.uint8), torch.float32)

    fields, content = json.loads(body[: len(text)]), body[len(text) :]
    transposed, _, grid, order = (fields.pop(key, None) for key in ("transposed", "activations", "scaled", "reordered"))
    size = nb.zeros(**fields).nbytes
    wanted = nb.dequantize(nb.frombuffer(content[:size], **fields))
    tail, (*stack, outputs, depth) = content[size + -size % 4 :], wanted.shape
    if order:
        wanted = np.take_along_axis(wanted, np.frombuffer(tail, "<i4").reshape(*stack, 1, depth).argsort(), -1)
    elif grid:
        rows, columns = (outputs, 1) if grid is True else grid
        scales = np.frombuffer(tail, "<f4").reshape(*stack, rows, columns)
        with np.errstate(all="ignore"):
            wanted = wanted * scales.repeat(outputs // rows, -2).repeat(depth // columns, -1)
    for each in (weight, weight_in(record_of(weight), torch.float32)):
        np.testing.assert_array_equal(each.dequantize().numpy(), wanted.swapaxes(-1, -2) if transposed else wanted)


def _content(fields, tail):
    """Random codes and this tail, in the sizes that a description calls for if it is valid and they are small."""
    description = json.dumps({key: each for key, each in fields.items() if key not in ("transposed", "activations")})
    try:
        size, form = _memory.sized(description, -1)[2], _memory.tail_of(description)
        content = array_of(tensor("U8", size)).tobytes()
    except ValueError:
        return bytes(64)
    if form is None:
        return content
    dtype = "I32" if form.kind == "order" else "F32"
    return content[: size - form.nbytes] + array_of(tensor(dtype, *form.shape, values=tail)).tobytes()
