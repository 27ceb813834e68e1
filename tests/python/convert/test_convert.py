"""What `convert` writes, read back with the gguf package."""

import codecs
import itertools
import json
import struct
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import nybble as nb
from nybble._models.conversion.shards import tensors_of
from reference import run_python
from tiny_models import (
    CHAT_TEMPLATE,
    content_of,
    edit_json,
    edit_weights,
    original_model,
    relative_rms,
    save_model,
    torch,
)


def read(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def formats(path):
    return {name: tensor.tensor_type.name.lower() for name, tensor in read(path).items()}


def values(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def converts_as(folder, expected_file, tmp_path, type="q8_0"):
    return content_of(nb.convert(folder, tmp_path / "out.gguf", type=type).path) == content_of(expected_file)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("llama-biases", "LLAMA"), ("qwen2", "QWEN2"), ("qwen3", "QWEN3"), ("gpt2-untied", "GPT2")],
)
def test_every_weight_lands_under_its_gguf_name(checkpoint, converted, name, architecture):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], 2)
    written = read(converted(name, "f32"))
    original = safetensors.numpy.load_file(checkpoint(name) / "model.safetensors")
    assert len(written) == len(original)
    for parameter, expected in original.items():
        actual = written[names.get_name(parameter, (".weight", ".bias"))].data
        if architecture == "GPT2" and ".c_" in parameter:
            actual = actual.T
        if architecture == "LLAMA" and ("q_proj" in parameter or "k_proj" in parameter):
            size = 64
            heads = range(len(actual) // size)
            actual = actual[[h * size + 2 * i + t for h in heads for t in (0, 1) for i in range(size // 2)]]
        np.testing.assert_array_equal(actual, expected, err_msg=parameter)


@pytest.mark.parametrize(
    ("name", "type"),
    [*itertools.product(["llama", "gpt2"], ["Q4_K_M", "q4_0", "q5_k", "f16", "bf16"]), ("qwen3moe", "iq4_nl")],
)
def test_report_describes_the_file(checkpoint, converted, tmp_path, name, type):
    report = nb.convert(checkpoint(name), tmp_path / "out.gguf", type=type)
    written, exact = read(report.path), read(converted(name, "f32"))
    assert (report.architecture, report.type, report.fallbacks) == (name, type.lower(), ())
    assert bool(report.notes) == (name == "qwen3moe")  # Its tokenizer composes accents.
    assert report.source_bytes == (checkpoint(name) / "model.safetensors").stat().st_size
    assert report.output_bytes == report.path.stat().st_size
    assert [tensor.name for tensor in report.tensors] == list(written)
    for tensor in report.tensors:
        stored, original = written[tensor.name], exact[tensor.name].data
        assert (tensor.format, tensor.nbytes, tensor.shape) == (
            stored.tensor_type.name.lower(),
            stored.n_bytes,
            original.shape,
        )
        assert tensor.error == pytest.approx(relative_rms(values(stored), original), rel=1e-4)
        assert tensor.error < 0.1


@pytest.mark.parametrize("type", ["q3_k", "q4_k", "q5_k", "mxfp4", "f16", "bf16"])
def test_a_plain_format_applies_to_every_matrix_but_the_positions(converted, type):
    for name, tensor in read(converted("gpt2", type)).items():
        is_matrix = len(tensor.shape) == 2 and name != "position_embd.weight"
        assert tensor.tensor_type.name.lower() == (type if is_matrix else "f32"), name


@pytest.mark.parametrize(("type", "nearest"), [("q3_k", "Q3_K_S"), ("q4_k", "Q4_K_S"), ("mxfp4", "MXFP4_MOE")])
def test_a_plain_format_has_the_file_type_of_its_nearest_mix(converted, type, nearest):
    file_type = gguf.GGUFReader(converted("gpt2", type)).fields["general.file_type"].contents()
    assert file_type == gguf.LlamaFileType[f"MOSTLY_{nearest}"]


def test_rows_that_do_not_fit_fall_back_and_are_reported(tmp_path):
    folder = save_model(tmp_path / "model", "llama", hidden_size=96, intermediate_size=80)
    report = nb.convert(folder, tmp_path / "out.gguf", type="q4_k_m")
    fallbacks = {tensor.name: (tensor.fallback_from, tensor.format) for tensor in report.fallbacks}
    assert fallbacks["blk.0.attn_q.weight"] == ("q4_k", "q5_0")
    assert fallbacks["output.weight"] == ("q6_k", "q8_0")
    assert fallbacks["blk.0.ffn_down.weight"] == ("q4_k", "f16")
    assert set(fallbacks) == {name for name, format in formats(report.path).items() if format != "f32"}


def test_the_first_matching_override_wins(checkpoint, converted, tmp_path):
    overrides = {"blk.1.ffn_up.weight": "F16", "blk.*.ffn_up.weight": "q8_0"}
    report = nb.convert(checkpoint("llama"), tmp_path / "out.gguf", overrides=overrides)
    changed = {"blk.0.ffn_up.weight": "q8_0", "blk.1.ffn_up.weight": "f16"}
    assert formats(report.path) == formats(converted("llama", "q4_k_m")) | changed


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_checkpoints_convert_exactly(tmp_path, dtype):
    folder = save_model(tmp_path / "model", "qwen2", dtype=getattr(torch, dtype))
    original = safetensors.numpy.load_file(folder / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    assert original.dtype.name == dtype
    written = read(nb.convert(folder, tmp_path / "out.gguf", type="q8_0", method="fast").path)["blk.1.ffn_up.weight"]
    np.testing.assert_array_equal(
        written.data, gguf.quantize(original.astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    )


@pytest.mark.parametrize("name", ["llama", "qwen3moe"])
def test_shards_give_the_same_file(converted, tmp_path, name):
    folder = save_model(tmp_path / "model", name, shard_size="1MB")
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert converts_as(folder, converted(name, "q8_0"), tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stacked", [False, True])
def test_experts_are_stacked_in_order_however_they_were_saved(tmp_path, stacked, dtype):
    sizes = {"num_experts": 11, "moe_intermediate_size": 32}  # As text, 10 sorts before 2.
    folder = save_model(tmp_path / "model", "qwen3moe", dtype=getattr(torch, dtype), stacked=stacked, **sizes)
    names = safetensors.numpy.load_file(folder / "model.safetensors")
    assert ("model.layers.1.mlp.experts.gate_up_proj" in names) == stacked
    written = read(nb.convert(folder, tmp_path / "out.gguf", type="f32").path)
    experts = original_model(folder).model.layers[1].mlp.experts
    gate, up = experts.gate_up_proj.chunk(2, dim=1)
    for part, expected in (("gate", gate), ("up", up), ("down", experts.down_proj)):
        np.testing.assert_array_equal(written[f"blk.1.ffn_{part}_exps.weight"].data, expected.detach().numpy())


def test_experts_of_different_types_are_stacked_exactly(editable, tmp_path):
    folder, names = editable("qwen3moe"), [f"model.layers.0.mlp.experts.{n}.up_proj.weight" for n in range(6)]
    edit_weights(folder, lambda weights: weights.update({names[0]: weights[names[0]].astype(np.float16)}))
    original = safetensors.numpy.load_file(folder / "model.safetensors")
    written = read(nb.convert(folder, tmp_path / "out.gguf", type="f32").path)
    np.testing.assert_array_equal(written["blk.0.ffn_up_exps.weight"].data, np.stack([original[n] for n in names]))


def test_the_published_name_for_the_number_of_experts_gives_the_same_file(editable, converted, tmp_path):
    folder = editable("qwen3moe")
    edit_json(folder / "config.json", {"num_local_experts": None, "num_experts": 6})
    assert converts_as(folder, converted("qwen3moe", "q8_0"), tmp_path)


def test_unaligned_data_gives_the_same_file(editable, converted, tmp_path):
    path = editable() / "model.safetensors"
    content = path.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    assert length % 8 == 0
    path.write_bytes(struct.pack("<Q", length + 1) + content[8 : 8 + length] + b" " + content[8 + length :])
    assert converts_as(path.parent, converted("llama", "q8_0"), tmp_path)


def test_files_saved_on_windows_give_the_same_file(editable, tmp_path):
    folder = editable()
    (folder / "chat_template.jinja").write_bytes(CHAT_TEMPLATE.encode())
    clean = nb.convert(folder, tmp_path / "clean.gguf", type="q8_0").path
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    folder = folder.rename(tmp_path / "mon modèle [1]")
    assert content_of(nb.convert(str(folder), tmp_path / "été 2.gguf", type="q8_0").path) == content_of(clean)


def test_a_config_in_the_older_style_gives_the_same_file(editable, converted, tmp_path):
    def older(config):
        scaling = config.pop("rope_parameters")
        config["rope_theta"] = int(scaling.pop("rope_theta"))
        config["rope_scaling"] = {"type": scaling.pop("rope_type"), **scaling}
        del config["head_dim"]

    folder = editable("llama-3")
    edit_json(folder / "config.json", older)
    assert converts_as(folder, converted("llama-3", "q8_0"), tmp_path)


def test_names_without_a_prefix_and_saved_buffers_give_the_same_file(editable, converted, tmp_path):
    def as_first_published(weights):
        for name in list(weights):
            weights[name.removeprefix("transformer.")] = weights.pop(name)
        weights["h.0.attn.bias"] = np.ones((1, 1, 4, 4), np.uint8)

    folder = editable("gpt2")
    edit_weights(folder, as_first_published)
    assert converts_as(folder, converted("gpt2", "q8_0"), tmp_path)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_pair_is_written_once_however_it_was_saved(editable, converted, tmp_path, keep_embedding):
    def store_output(weights):
        name = "model.embed_tokens.weight"
        weights["lm_head.weight"] = weights[name].copy() if keep_embedding else weights.pop(name)

    folder = editable("qwen2")
    edit_weights(folder, store_output)
    assert converts_as(folder, converted("qwen2", "q8_0"), tmp_path)
    assert "output.weight" not in read(tmp_path / "out.gguf")


def test_an_output_layer_that_differs_is_kept_though_the_config_ties_it(editable, converted, tmp_path):
    folder = editable("llama")
    edit_json(folder / "config.json", {"tie_word_embeddings": True})
    assert converts_as(folder, converted("llama", "q8_0"), tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "context"),
    [
        ("mistral", {"sliding_window": 64}, 64),
        ("mistral", {"sliding_window": 4096}, 256),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1, "layer_types": None}, 64),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 2, "layer_types": None}, 256),
        ("qwen3moe", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 2}, 64),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 64}, 256),
    ],
)
def test_a_sliding_window_limits_the_context(editable, tmp_path, name, changes, context):
    folder = editable(name)
    edit_json(folder / "config.json", changes)
    report = nb.convert(folder, tmp_path / "out.gguf", type="q8_0")
    assert gguf.GGUFReader(report.path).fields[f"{report.architecture}.context_length"].contents() == context
    assert any("sliding window" in note for note in report.notes) == (context == 64)


@pytest.mark.parametrize("name", ["llama-3", "qwen3moe", "gpt2"])
def test_a_float_gguf_converts_as_its_checkpoint_does(converted, tmp_path, name):
    assert converts_as(converted(name, "f32"), converted(name, "q4_k_m"), tmp_path, "q4_k_m")


def test_tensors_already_in_the_wanted_format_are_copied(converted, tmp_path):
    assert converts_as(converted("llama", "q4_k_m"), converted("llama", "q4_k_m"), tmp_path, "q4_k_m")


_MEASURE = """
import json, sys
from nybble import convert
from resident import status

before = status("VmRSS")
convert(*sys.argv[1:])
print(json.dumps({"growth": status("VmHWM") - before, "modules": list(sys.modules)}))
"""


def measure_conversion(*arguments):
    return json.loads(run_python(_MEASURE, *arguments))


@pytest.mark.slow
def test_conversion_streams_and_needs_no_torch(editable, require, tmp_path):
    require(sys.platform == "linux", "resident memory is read from /proc")
    folder, layers = editable(), 16
    edit_json(folder / "config.json", {"num_hidden_layers": layers, "intermediate_size": 16384})
    matrix = np.random.default_rng(0).standard_normal((16384, 256), np.float32).astype(ml_dtypes.bfloat16)

    def enlarge(weights):
        first = {name: array for name, array in weights.items() if ".layers.0." in name}
        for layer in range(layers):
            for name, array in first.items():
                large = matrix.reshape(256, -1) if "down_proj" in name else matrix
                weights[name.replace(".0.", f".{layer}.")] = large if ".mlp." in name else array

    edit_weights(folder, enlarge)
    assert (folder / "model.safetensors").stat().st_size > 48 * matrix.nbytes
    for arguments in ((folder, tmp_path / "f16.gguf", "f16"), (tmp_path / "f16.gguf", tmp_path / "q4_0.gguf", "q4_0")):
        result = measure_conversion(*arguments)
        assert result["growth"] < 8 * matrix.nbytes
        assert not {"torch", "transformers"} & set(result["modules"])


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
def test_experts_stream_a_stack_at_a_time(require, tmp_path, stacked):
    require(sys.platform == "linux", "resident memory is read from /proc")
    sizes = {"num_hidden_layers": 3, "num_experts": 16, "moe_intermediate_size": 512}
    folder = save_model(tmp_path / "model", "qwen3moe", stacked=stacked, **sizes)
    stack_bytes = 16 * 512 * 256 * 4
    assert (folder / "model.safetensors").stat().st_size > 9 * stack_bytes
    assert measure_conversion(folder, tmp_path / "out.gguf", "q4_0")["growth"] < 4 * stack_bytes


def test_weights_are_found_after_tensors_of_any_type(tmp_path):
    """Offsets follow from the sizes of the tensors before, such as the masks that old GPT-2 checkpoints hold."""
    bytes_of_eight = {"BOOL": 8, "F4": 4, "F6_E2M3": 6, "U8": 8, "F8_E4M3": 8, "BF16": 16, "I64": 64, "C64": 64}
    header, data = {}, b""
    for index, (dtype, nbytes) in enumerate(bytes_of_eight.items()):
        for name, kind, shape, stored in [
            (f"other {index}", dtype, [2, 4], bytes(nbytes)),
            (f"empty {index}", "F32", [0], b""),
            (f"weight {index}", "F32", [], np.float32(index + 1).tobytes()),
        ]:
            header[name] = {"dtype": kind, "shape": shape, "data_offsets": [len(data), len(data := data + stored)]}
    text = json.dumps(header, sort_keys=True).encode()
    (path := tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    assert [each.read() for each in tensors_of(path) if each.name.startswith("weight")] == [1, 2, 3, 4, 5, 6, 7, 8]
