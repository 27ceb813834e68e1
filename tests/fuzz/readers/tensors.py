"""Tensors as parts of a case, and plain references for the weights that quantizers and adapters store in them."""

import json
import math
import re
import struct

import ml_dtypes
import numpy as np

_DTYPES = {
    **{"F16": "f2", "F32": "f4", "F64": "f8", "I8": "i1", "U8": "u1", "I16": "i2", "I32": "i4", "I64": "i8"},
    **{"BOOL": "?", "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn},
    **{"F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu},
}
_MOST_VALUES = 1 << 16
SMALLEST, LARGEST = 1e-30, 1e30
"""Beyond these sizes f32 overflows or loses bits, which the references do not."""


def tensor(dtype, *shape, values=1):
    """`values` is an integer seed for random ones, a float or a list to repeat, or an object to store as JSON."""
    return {"dtype": dtype, "shape": shape, "values": values}


def array_of(entry):
    dtype, shape, values = np.dtype(_DTYPES[entry["dtype"]]), list(entry["shape"]), entry["values"]
    if isinstance(values, dict):
        return np.frombuffer(json.dumps(values).encode(), dtype)
    if not all(type(size) is int for size in shape) or not 0 <= math.prod(shape) <= _MOST_VALUES:
        raise ValueError("no such tensor is written")
    if isinstance(values, list | float):
        return np.resize(np.array(values, np.float64), shape).astype(dtype)
    generator = np.random.default_rng(values)
    return np.asarray(generator.integers(0, 2**32, shape) if dtype.kind in "iu" else generator.random(shape)).astype(
        dtype
    )


def write_safetensors(path, entries):
    """Gives the arrays that it wrote."""
    arrays, header, end = {name: array_of(entry) for name, entry in entries.items()}, {}, 0
    for name, array in arrays.items():
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": entries[name]["dtype"], "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(array.tobytes() for array in arrays.values()))
    return arrays


def decoded_weight(module, arrays, settings):
    """A layer's weight [N, K] in f64, by the rule of the program that writes such tensors. None if it is floats."""
    own = {name.removeprefix(f"{module}."): array for name, array in arrays.items() if name.startswith(f"{module}.")}
    if "qweight" in own:
        packing = settings.get("packing_format") or settings.get("backend")
        is_round = settings["quant_method"] == "auto-round"
        if settings["quant_method"] == "awq" or (is_round and packing == "auto_round:auto_awq"):
            return _awq(own, settings)
        version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        return _gptq(own, settings, packing == "auto_round:auto_gptq" if is_round else version == "gptq")
    if state := next((name for name in own if "quant_state" in name), None):
        return _bitsandbytes(own, json.loads(own[state].tobytes()))
    if "weight_global_scale" in own:
        levels = _fields(own["weight_packed"], 4).astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)
        scales = own["weight_scale"].astype(float)[:, np.arange(levels.shape[1]) // 16]
        return levels * scales / own["weight_global_scale"].astype(float).item()
    if "weight_packed" in own or own["weight"].dtype == np.int8:
        return _compressed_integers(own, settings)
    return _fp8(own, settings) if own["weight"].dtype == ml_dtypes.float8_e4m3fn else None


def _fields(words, bits):
    """The fields in each row's words, from the lowest bits on."""
    shifts = np.arange(0, 8 * words.itemsize, bits)
    return ((words.astype(np.int64)[..., None] >> shifts) % 2**bits).reshape(len(words), -1)


def _groups(depth, count, sizes):
    """Each column's group. A layer whose scales fit none of the config's sizes has a size of its own."""
    fitting = {size for size in sizes if size and size > 0 and math.ceil(depth / size) == count}
    return np.arange(depth) // (fitting.pop() if len(fitting) == 1 else depth // count)


def _gptq(own, settings, is_less_one):
    bits = 32 * own["qzeros"].shape[1] // own["qweight"].shape[1]
    codes, zeros = _fields(own["qweight"].T, bits), _fields(own["qzeros"], bits)
    if is_less_one and settings["quant_method"] == "gptq" and "gptqmodel" in str(_meta(settings).get("quantizer")):
        zeros = _fields(own["qzeros"] + np.int32(sum(1 << shift for shift in range(0, 32, bits))), bits)
    elif is_less_one:
        zeros = (zeros + 1) % 2**bits
    groups = own.get("g_idx", _groups(codes.shape[1], len(zeros), [settings.get("group_size")]))
    return (codes - zeros[groups].T) * own["scales"].astype(float)[groups].T


def _meta(settings):
    return settings.get("meta") or {}


def _awq(own, settings):
    def outputs(words):
        return _fields(words, 4).reshape(len(words), -1, 8)[..., [0, 4, 1, 5, 2, 6, 3, 7]].reshape(len(words), -1)

    groups = _groups(len(own["qweight"]), len(own["scales"]), [settings.get("group_size")])
    return ((outputs(own["qweight"]) - outputs(own["qzeros"])[groups]) * own["scales"].astype(float)[groups]).T


def _bitsandbytes(own, state):
    octets, places = own["weight"].reshape(-1).view(np.uint8), np.arange(math.prod(state["shape"]))
    codes, scales = np.stack([octets >> 4, octets & 15], 1).ravel()[places], own["weight.absmax"]
    if state.get("nested_blocksize"):
        outer = own["weight.nested_absmax"].astype("f4")[np.arange(len(scales)) // state["nested_blocksize"]]
        scales = own["weight.nested_quant_map"].astype("f4")[scales] * outer + np.float32(state["nested_offset"])
    values = own["weight.quant_map"].astype(float)[codes] * scales.astype(float)[places // state["blocksize"]]
    return values.reshape(state["shape"])


def _schemes(settings):
    return [(group or {}).get("weights") or {} for group in (settings.get("config_groups") or {}).values()]


def _compressed_integers(own, settings):
    bits, codes = 8, own.get("weight")
    if "weight_packed" in own:
        depth = int(own["weight_shape"][1])
        bits = 4 if own["weight_packed"].shape[1] == math.ceil(depth / 8) else 8
        codes = _fields(own["weight_packed"], bits)[:, :depth] - 2 ** (bits - 1)
    scales, zeros = np.atleast_2d(own["weight_scale"].astype(float)), own.get("weight_zero_point", np.int8(0))
    if zeros.dtype == np.int32:
        zeros = _fields(zeros.T, bits).T[: len(codes)] - 2 ** (bits - 1)
    groups = _groups(codes.shape[1], scales.shape[1], [each.get("group_size") for each in _schemes(settings)])
    if "weight_g_idx" in own and own["weight_g_idx"].max() >= 0:
        groups = own["weight_g_idx"]
    zeros = np.broadcast_to(zeros, (len(codes), scales.shape[1]))
    return (codes.astype(float) - zeros[:, groups]) * scales[:, groups]


def _fp8(own, settings):
    levels, scales = own["weight"].astype(float), own.get("weight_scale", own.get("weight_scale_inv")).astype(float)
    if scales.size == 1 or scales.shape in ((len(levels),), (len(levels), 1)):
        return levels * scales.reshape(-1, 1)
    blocks = [settings.get("weight_block_size") or [128, 128]]
    if settings["quant_method"] == "compressed-tensors":
        blocks = [each["block_structure"] for each in _schemes(settings) if each.get("block_structure")]
    block = next(each for each in blocks if tuple(-(-np.array(levels.shape) // np.array(each, object))) == scales.shape)
    rows, columns = ([index // step for index in range(size)] for size, step in zip(levels.shape, block, strict=True))
    return levels * scales[np.ix_(rows, columns)]


def merged_weight(module, weight, arrays, settings):
    """The weight with LoRA's update, and a bound on the size of the terms that were summed for each value."""
    own = {
        name.partition(f"{module}.")[2].removesuffix(".weight"): array.astype(float)
        for name, array in arrays.items()
        if f"{module}." in name
    }
    stack, _, expert = module.removesuffix(".down_proj").rpartition(".")
    whole = [array.astype(float) for name, array in sorted(arrays.items()) if f"{stack}.lora_" in name]
    if stack.endswith("experts") and whole and (len(whole[1]), whole[0].shape[1]) == weight.shape:
        # PEFT's adapter of a stack has the A of its two experts one after the other, and their B interleaved.
        own = {"lora_A": np.split(whole[0], 2)[int(expert)], "lora_B": whole[1][:, int(expert) :: 2]}
        module = f"{stack}.down_proj"
    is_table = "lora_embedding_A" in own
    if not is_table and "lora_A" not in own:
        return weight, np.abs(weight)
    a, b = (own[f"lora_embedding_{each}" if is_table else f"lora_{each}"] for each in "AB")
    patterns = (settings.get("alpha_pattern") or {}).items()
    alpha = next(
        (each for key, each in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), settings.get("lora_alpha")
    )
    scale = (8 if alpha is None else alpha) / (math.sqrt(len(a)) if settings.get("use_rslora") else len(a))
    weight = weight.T if is_table else weight
    merged, sizes = weight + scale * b @ a, np.abs(weight) + abs(scale) * np.abs(b) @ np.abs(a)
    if settings.get("use_dora"):
        factors = (own["lora_magnitude_vector"] / np.linalg.norm(merged, axis=1))[:, None]
        overflows = sizes.max(1, keepdims=True) > LARGEST
        merged, sizes = merged * factors, np.where(overflows, np.inf, sizes * np.abs(factors))
    return (merged.T, sizes.T) if is_table else (merged, sizes)
