"""Converting GGUF files whose architecture nybble does not know, and files that are quantized already."""

import json

import gguf
import numpy as np
import pytest

import nybble as nb
from tiny_models import relative_rms

LONG = "down_blocks.2.attentions.1.transformer_blocks.9.attn2.processor.to_k_ip.0.weight"
# Each tensor's shape, and its format in q4_k_m as ComfyUI-GGUF's quantizer chooses it. None is the source's.
DIFFUSION = {
    "img_in.weight": ((8, 256), None),
    "time_in.in_layer.weight": ((8, 256), None),
    "x_embedder.proj.weight": ((8, 4, 2, 2), None),
    "context_embedder.weight": ((8, 256), None),
    "pos_embed": ((1, 8, 256), None),
    "double_blocks.0.img_attn.qkv.weight": ((8, 256), "q5_k"),
    "double_blocks.0.img_attn.qkv.bias": ((8,), None),
    "double_blocks.0.img_attn.norm.key_norm.scale": ((32,), None),
    "double_blocks.0.img_mod.lin.weight": ((8, 256), "q4_k"),
    "double_blocks.0.img_mod.lin.scale": ((8,), None),
    "joint_blocks.0.x_block.adaLN_modulation.1.weight": ((8, 256), "q4_k"),
    "blocks.3.self_attn.v.weight": ((8, 256), "q6_k"),
    "blocks.3.ffn.2.weight": ((8, 256), "q6_k"),
    "blocks.3.modulation": ((1, 6, 256), None),
    "input_blocks.4.1.proj_out.weight": ((8, 256), "q4_k"),
    "input_blocks.4.0.in_layers.2.weight": ((2, 2, 32, 32), None),
    LONG: ((8, 256), "q4_k"),
    "proj_out.weight": ((8, 256), None),
    "final_layer.linear.weight": ((8, 256), None),
}
HYBRID = {
    "token_embd.weight": ((8, 256), "q6_k"),
    "blk.0.ssm_in.weight": ((8, 256), "q4_k"),
    "blk.0.ssm_conv1d.weight": ((8, 256), None),
    "blk.0.ssm_a": ((8, 256), None),
    "blk.0.ssm_norm.weight": ((8, 256), None),
    "blk.0.time_mix_lerp_x.weight": ((1, 1, 256), None),
    "blk.0.ffn_gate_inp.weight": ((8, 256), None),
    "blk.0.ffn_up_exps.weight": ((3, 8, 256), "q4_k"),
    "blk.0.ffn_up_exps.bias": ((3, 256), None),
    "blk.0.heads.weight": ((2, 3, 8, 256), "q4_k"),
    "mm.0.weight": ((8, 8, 3, 3), None),
}


def write(path, architecture, shapes, add_keys=lambda writer: None):
    """A file of f16 tensors, as the gguf package writes it. It leaves out an architecture that is empty."""
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    add_keys(writer)
    for name, (shape, _) in shapes.items():
        writer.add_tensor(name, rng.standard_normal(shape).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def decoded(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.fixture
def hybrid(tmp_path):
    return write(tmp_path / "hybrid.gguf", "not-invented-yet", HYBRID)


@pytest.mark.parametrize(
    ("architecture", "prefix", "shapes"),
    [("flux", "", DIFFUSION), ("", "model.diffusion_model.", DIFFUSION), ("not-invented-yet", "", HYBRID)],
)
def test_the_names_choose_the_formats(nybble, tmp_path, architecture, prefix, shapes):
    shapes = {prefix + name: row for name, row in shapes.items()}
    source = write(tmp_path / "source.gguf", architecture, shapes)
    status, _, errors = nybble("quantize", source, out := tmp_path / "out.gguf")
    assert status == 0, errors
    before, after = tensors_of(source), tensors_of(out)
    assert list(after) == list(shapes)
    compared = json.loads(nybble("compare", source, out, "--json", "--plot", tmp_path / "plot.svg")[1])["tensors"]
    for row, (name, (shape, format)) in zip(compared, shapes.items(), strict=True):
        assert (after[name].tensor_type.name.lower(), tuple(after[name].shape[::-1])) == (format or "f16", shape), name
        error = relative_rms(decoded(after[name]), before[name].data)
        assert 0 < error < 0.08 if format else error == 0
        assert row["error"] == pytest.approx(error, rel=1e-4)


def test_the_metadata_is_copied_whole_with_its_types(nybble, tmp_path):
    def add_keys(writer):
        writer.add_custom_alignment(64)
        for kind in gguf.GGUFValueType:
            if kind != gguf.GGUFValueType.ARRAY:
                value = {"STRING": "naïve\0\n", "BOOL": True, "FLOAT64": 0.1}.get(kind.name, 7)
                writer.add_key_value(f"one.{kind.name}", value, kind)
                for count in (1, 3):
                    writer.add_key_value(f"{count}.{kind.name}", [value] * count, gguf.GGUFValueType.ARRAY, kind)
        writer.add_array(f"comfy.gguf.orig_shape.{LONG}", (8, 16, 4, 4))
        writer.add_array("sdxl.attention.head_count_kv", [0, 2])
        writer.add_token_list([b"\xff\xfe", b"a"])

    def keys_of(path):
        fields = (field for field in gguf.GGUFReader(path).fields.values() if not field.name.startswith("GGUF."))
        return {field.name: b"".join(part.tobytes() for part in field.parts) for field in fields}

    source = write(tmp_path / "source.gguf", "sdxl", DIFFUSION, add_keys)
    before, after = keys_of(source), keys_of(nb.convert(source, tmp_path / "out.gguf").path)
    assert len(before) == 41
    assert {key: after.get(key) for key in before} == before
    assert nybble("compare", source, tmp_path / "out.gguf")[0] == 0  # Though a token is not UTF-8.


def test_integers_and_what_a_projector_has_in_f32_are_copied(nybble, tmp_path):
    halves = {f"v.blk.{layer}.attn_q.weight": np.ones((8, 32), np.float16) for layer in range(3)}
    kept = {
        "v.ids.weight": np.arange(256, dtype=np.int32).reshape(8, 32),
        "a.lstm.weight": np.ones((8, 32), np.float32),
    }
    nb.save(source := tmp_path / "mmproj.gguf", halves | kept, {"general.architecture": "clip"})
    result = nb.load(nb.convert(source, out := tmp_path / "out.gguf", "q8_0").path)
    assert [info.format for info in result.infos.values()] == ["q8_0", "q8_0", "q8_0", "i32", "f32"]
    np.testing.assert_array_equal(result["v.ids.weight"], kept["v.ids.weight"])
    assert [row["error"] for row in json.loads(nybble("compare", source, out, "--json")[1])["tensors"][3:]] == [0, 0]


def save_importance(path, importance):
    counts = {f"{name}.counts": np.ones(1, np.float32) for name in importance}
    nb.save(path, {f"{name}.in_sum2": values for name, values in importance.items()} | counts)
    return path


def test_importance_and_overrides(hybrid, tmp_path):
    rng, names = np.random.default_rng(1), ("blk.0.ssm_in.weight", "blk.0.ffn_up_exps.weight", "blk.0.heads.weight")
    importance = {name: np.exp(3 * rng.standard_normal((*HYBRID[name][0][:-2], 256), np.float32)) for name in names}
    # llama-imatrix also records a matrix that the model reshapes, and stable-diffusion.cpp a convolution's patches.
    others = {"blk.0.heads.weight (reshaped)": np.ones(7, np.float32), "mm.0.weight": np.ones(72, np.float32)}
    path = save_importance(tmp_path / "importance.gguf", importance | others)
    report = nb.convert(hybrid, tmp_path / "out.gguf", "q4_0", overrides={"*ssm*": "q3_k"}, imatrix=path)
    for name, format in zip(names, ("q3_k", "q4_0", "q4_0"), strict=True):
        expected = nb.quantize(nb.load(hybrid)[name], format, "best", importance[name])
        assert nb.load(report.path)[name].tobytes() == expected.tobytes()
    assert report.notes == ()


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [("nextn_predict_layers", 1, "ffn_up"), ("attention.shared_kv_layers", 1.0, "attn_k")],  # Some files have a float.
)
def test_a_matrix_that_no_run_uses_needs_importance_only_below_two_and_a_half_bits(tmp_path, key, value, kind):
    def add_keys(writer):
        writer.add_block_count(2)
        writer.add_key_value(f"other.{key}", value, gguf.GGUFValueType.get_type(value))

    first, last = (f"blk.{layer}.{kind}.weight" for layer in range(2))
    source = write(tmp_path / "source.gguf", "other", dict.fromkeys((first, last), ((8, 256), None)), add_keys)
    options = {"imatrix": save_importance(tmp_path / "importance.gguf", {first: np.ones(256, np.float32)})}
    report = nb.convert(source, tmp_path / "out.gguf", **options)
    assert report.notes == (f"1 tensor had no entry in the importance file, such as {last}",)
    with pytest.raises(ValueError, match=f"no importance for {last}.*override"):
        nb.convert(source, tmp_path / "out.gguf", "iq1_s", **options)


def test_importance_for_a_diffusion_model_may_have_its_checkpoints_prefix(tmp_path):
    source, values = write(tmp_path / "source.gguf", "flux", DIFFUSION), np.arange(256, dtype=np.float32) ** 4
    path = save_importance(tmp_path / "importance.gguf", {"model.diffusion_model.blocks.3.ffn.2.weight": values})
    result = nb.load(nb.convert(source, tmp_path / "out.gguf", imatrix=path).path)
    expected = nb.quantize(nb.load(source)["blocks.3.ffn.2.weight"], "q6_k", "best", values)
    assert result["blocks.3.ffn.2.weight"].tobytes() == expected.tobytes()


def test_what_needs_more_than_the_names_says_so(nybble, hybrid, text, tmp_path):
    vectors = write(tmp_path / "vectors.gguf", "llama", {"output_norm.weight": ((8,), None)})
    mixtral = write(tmp_path / "mixtral.gguf", "llama", HYBRID, lambda writer: writer.add_expert_count(3))
    for source, options, cause in (
        (mixtral, ["--type", "f8_e4m3"], "not known to apply those in the architecture 'llama' with experts"),
        (hybrid, ["--calibrate", text], "general.architecture is 'not-invented-yet'"),
        (hybrid, ["--size", "1MB"], "(--imatrix) work for any"),
        (hybrid, ["--type", "nvfp4"], "not known to apply those in the architecture 'not-invented-yet'"),
        (vectors, [], "vectors.gguf has no weight matrix"),
    ):
        status, _, errors = nybble("quantize", source, tmp_path / "out.gguf", *options)
        assert (status, (tmp_path / "out.gguf").exists()) == (1, False)
        assert cause in errors
    with pytest.raises(ValueError, match=r"only tensors that no type changes, such as blk\.0\.ssm_conv1d\.weight"):
        nb.convert(hybrid, tmp_path / "out.gguf", overrides={"*conv*": "q8_0"})


def test_compare_gives_the_weights_errors_where_it_cannot_run_the_model(nybble, hybrid, text, tmp_path):
    out = nb.convert(hybrid, tmp_path / "out.gguf").path
    status, output, errors = nybble("compare", hybrid, out, "--text", text, "--json")
    assert (status, output) == (1, nybble("compare", hybrid, out, "--json")[1])
    assert "only the weights were compared" in errors
    assert "'not-invented-yet'" in errors


@pytest.mark.parametrize("type", ["q4_k_m", "f32"])
def test_requantizing_starts_from_the_decoded_values_and_copies_what_keeps_its_format(nybble, hybrid, tmp_path, type):
    # The search would choose other bytes than the fast method did, so quantizing these again would show.
    source = nb.convert(hybrid, tmp_path / "q5.gguf", "q5_k_m", "fast").path
    status, _, errors = nybble("quantize", source, out := tmp_path / "out.gguf", "--type", type, "--force")
    assert (status, out.exists()) == (1, False)
    assert "already quantized" in errors
    assert "--requantize" in errors
    status, _, errors = nybble("quantize", source, out, "--type", type, "--requantize")
    assert status == 0
    assert "come on top of what they had lost" in errors
    before, after = tensors_of(source), tensors_of(out)
    for name, (_, format) in HYBRID.items():
        wanted = "f16" if format is None else "f32" if type == "f32" else format
        expected = before[name].data
        if wanted != before[name].tensor_type.name.lower():
            expected = nb.quantize(decoded(before[name]), wanted, "best")
        assert after[name].data.tobytes() == expected.tobytes(), name


def test_requantizing_applies_a_scale(converted, tmp_path):
    source = converted("llama", "f8_e4m3")
    result = nb.load(nb.convert(source, tmp_path / "out.gguf", "q8_0", requantize=True).path)
    original = nb.load(converted("llama", "f32"))
    assert list(result) == list(original)
    assert relative_rms(nb.dequantize(result["blk.0.ffn_up.weight"]), original["blk.0.ffn_up.weight"]) < 0.03


def test_requantizing_to_a_size(converted, tmp_path):
    source = converted("llama", "q8_0")
    size = source.stat().st_size * 9 // 10
    report = nb.convert(source, tmp_path / "out.gguf", size=size, calibration_tokens=256, requantize=True)
    assert 0.95 * size < report.output_bytes <= size
    kept = [tensor.name for tensor in report.tensors if tensor.format == "q8_0"]
    assert kept
    assert all(nb.load(report.path)[name].tobytes() == nb.load(source)[name].tobytes() for name in kept)


def test_experts_that_are_published_in_mxfp4_keep_their_bytes(hybrid, tmp_path):
    name, file = "blk.0.ffn_up_exps.weight", nb.load(hybrid)
    experts = nb.quantize(file[name], "mxfp4")
    nb.save(source := tmp_path / "source.gguf", {**file, name: experts}, file.metadata)
    for type in ("q4_k_m", "f32"):
        assert nb.load(nb.convert(source, tmp_path / "out.gguf", type).path)[name].tobytes() == experts.tobytes()
    assert nb.load(nb.convert(source, tmp_path / "out.gguf", requantize=True).path).infos[name].format == "q4_k"
    with pytest.raises(ValueError, match=r"already quantized \(mxfp4\)"):
        nb.convert(source, tmp_path / "out.gguf", overrides={name: "q8_0"})


def test_requantize_is_checked_and_noted_where_it_is_idle(hybrid, tmp_path):
    with pytest.raises(TypeError, match="requantize is 'no'"):
        nb.convert(hybrid, tmp_path / "out.gguf", requantize="no")
    (note,) = nb.convert(hybrid, tmp_path / "out.gguf", requantize=True).notes
    assert note.startswith("requantize had no effect")
    nb.save(source := tmp_path / "q8_k.gguf", {"output.weight": nb.frombuffer(bytes(2 * 292), "q8_k", (2, 256))})
    with pytest.raises(ValueError, match="q8_k, a format that nybble cannot decode"):
        nb.convert(source, tmp_path / "other.gguf", requantize=True)
