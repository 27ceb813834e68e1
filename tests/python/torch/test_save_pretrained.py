"""`save_pretrained` writes records that the manual describes, and `from_pretrained` gives the same bits from them."""

import copy
import json
import pickle
import struct
import zlib
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import nybble as nb
from families import FAMILIES
from marks import slow_except
from reference import assert_same_bits
from tiny_models import MODELS, edit_json, edit_weights, nybble_torch, torch, transformers
from torch_models import assert_same_model, load, normal, output_of, quantized, quantized_keys, small_model

NAME = "model.layers.0.mlp.up_proj.weight"


def taken_apart(record):
    """By the manual."""
    data = record.tobytes()
    magic, version, checksum, length = struct.unpack_from("<4sIII", data)
    assert (magic, version, checksum, (16 + length) % 64) == (b"NYBW", 1, zlib.crc32(data[16:]), 0)
    return json.loads(data[16 : 16 + length]), data[16 + length :]


def put_together(fields, data, version=1):
    text = json.dumps(fields).encode()
    text += b" " * (-(16 + len(text)) % 64)
    head = struct.pack("<4sIII", b"NYBW", version, zlib.crc32(text + data), len(text))
    return np.frombuffer(head + text + data, np.uint8)


@pytest.fixture
def folder(tmp_path):
    quantized(small_model("llama", num_hidden_layers=1), "nvfp4").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "type", "dtype"),
    [
        ("llama", "q4_k_m", "float32"),
        ("gpt2", "int4", "float16"),
        ("qwen3_moe", "nvfp4", "bfloat16"),
        ("gpt_oss", "mxfp4", "float32"),
    ],
)
@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_after_quantize_(name, type, dtype, shard_size, tmp_path):
    small_model(name).save_pretrained(tmp_path / "floats")
    model = quantized(load(tmp_path / "floats", dtype=getattr(torch, dtype)), type, activations="int16")
    model.save_pretrained(tmp_path / "saved", max_shard_size=shard_size)
    assert (tmp_path / "saved/model.safetensors.index.json").exists() == (shard_size == "100KB")
    loaded, report = load(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values())
    assert_same_model(loaded, model)
    assert_same_model(nybble_torch.from_pretrained(tmp_path / "saved"), model)
    assert {key: loaded.get_parameter(key).quantized.layout for key in quantized_keys(model)} == {
        key: model.get_parameter(key).quantized.layout for key in quantized_keys(model)
    }
    loaded.save_pretrained(tmp_path / "saved", max_shard_size=shard_size)  # Over the files that it came from.
    assert_same_model(load(tmp_path / "saved"), loaded)


def test_the_files_are_as_the_manual_says(tmp_path):
    model = quantized(small_model("gpt2"), "q5_k")
    model.save_pretrained(tmp_path)
    settings = {"type": "q5_k", "skip": [], "activations": "auto", "method": "fast"}
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config == {"quant_method": "nybble", "version": 1, **settings}
    stored = load_file(tmp_path / "model.safetensors")
    assert stored.keys() == model.state_dict().keys() - {"lm_head.weight"}
    fields, data = taken_apart(stored[name := "transformer.h.0.mlp.c_fc.weight"])
    assert fields == {
        "format": "q5_k",
        "shape": [1024, 256],
        "layout": "rows",
        "transposed": True,
        "activations": "auto",
    }
    values = gguf.dequantize(np.frombuffer(data, np.uint8).reshape(1024, -1), gguf.GGMLQuantizationType.Q5_K)
    assert_same_bits(values.T.copy(), model.get_parameter(name).dequantize().contiguous().numpy())


@pytest.mark.parametrize("name", slow_except("qwen3next", FAMILIES | MODELS))
def test_a_model_from_a_gguf_file(converted, name, tmp_path):
    model = nybble_torch.from_pretrained(converted(name, "q4_k_m"))
    model.save_pretrained(tmp_path)
    options = {"add_pooling_layer": False} if name == "bert" else {}
    assert_same_model(type(model).from_pretrained(tmp_path, **options), model)


def test_mapped_experts(converted, tmp_path):
    model = nybble_torch.from_pretrained(converted("qwen3moe", "q4_k_m"), map_experts=True)
    model.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), model)


def test_a_limit_to_the_context_is_kept(converted, tmp_path):
    model = nybble_torch.from_pretrained(converted("llama", "q8_0"))
    model.model.rotary_emb.register_forward_pre_hook(
        nybble_torch._context.refuse_positions_past_context, with_kwargs=True
    )
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="past the context"):
        load(tmp_path)(torch.tensor([[1]]), position_ids=torch.tensor([[model.config.max_position_embeddings]]))


@pytest.mark.parametrize("grid", [(2, 2), (32, 2), None])
def test_block_scales_and_an_order_of_columns(grid, tmp_path):
    tail = normal(*grid).exp() if grid else torch.arange(256).roll(3).int()
    model = quantized(small_model("llama", num_hidden_layers=1))
    held = nybble_torch._memory.adopt(nb.quantize(normal(256, 256), "int4" if tail.ndim == 1 else "f8_e4m3"), tail)
    weight = nybble_torch._weight.wrap(held, False, "auto", torch.float32)
    model.model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(weight, requires_grad=False)
    model.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), model)


def test_an_order_that_repeats_a_column_is_refused(folder):
    fields = {"format": "q8_0", "shape": [256, 256], "layout": "rows", "transposed": False, "activations": "auto"}
    record = put_together(fields | {"reordered": True}, bytes(256 * 8 * 34 + 4 * 256))
    edit_weights(folder, lambda weights: weights.update({NAME: record}))
    with pytest.raises(ValueError, match="each column once"):
        load(folder)


def test_the_base_model_and_another_head_load_it(folder):
    model = load(folder)
    assert_same_model(transformers.AutoModelForSequenceClassification.from_pretrained(folder).model, model.model)
    assert_same_model(base := transformers.AutoModel.from_pretrained(folder), model.model)
    base.save_pretrained(folder / "base")
    assert_same_model(load(folder / "base"), model)


def test_the_whole_around_a_quantized_part_and_a_part_of_a_quantized_whole(tmp_path):
    quantized((model := small_model("llama", num_hidden_layers=1)).model.layers[0].mlp)
    model.save_pretrained(tmp_path / "whole")
    assert_same_model(loaded := load(tmp_path / "whole"), model)
    loaded.model.save_pretrained(tmp_path / "part")
    assert_same_model(transformers.AutoModel.from_pretrained(tmp_path / "part"), model.model)


@pytest.mark.parametrize("variant", [None, "small"])
def test_an_earlier_save_does_not_hide_a_later_one(folder, variant):
    model, first = quantized(small_model("llama", 1, num_hidden_layers=1)), load(folder)
    first.save_pretrained(folder, variant=variant)
    model.save_pretrained(save_directory=folder, max_shard_size="100KB", variant=variant)
    assert_same_model(load(folder, variant=variant), model)
    assert (folder / "model.safetensors").exists() == bool(variant)


def test_an_output_layer_of_floats_that_was_untied_stays_so(tmp_path):
    """PEFT's `modules_to_save` leaves a model like this, whose config still ties the two."""
    model = quantized(small_model("llama", num_hidden_layers=1))
    model.lm_head.weight = torch.nn.Parameter(normal(*model.lm_head.weight.shape))
    model.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), model)


def test_a_float_model_with_the_same_config_is_left_alone(tmp_path):
    floats = small_model("qwen3_moe")
    model = quantized(transformers.AutoModelForCausalLM.from_config(floats.config).eval())
    model.save_pretrained(tmp_path / "quantized")
    floats.save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in (tmp_path / "floats/config.json").read_text()
    assert model.model.config is model.config
    transformers.AutoModelForCausalLM.from_config(copy.copy(model.config)).save_pretrained(tmp_path / "floats")
    with pytest.warns(UserWarning, match="no quantized weight"):
        assert not any(load(tmp_path / "floats", output_loading_info=True)[1].values())


def test_a_pickled_model_can_still_be_saved(tmp_path):
    model = quantized(small_model("gpt2"))
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), model)


def test_what_cannot_be_saved_is_refused_before_any_file_is_written(tmp_path):
    model = quantized(small_model("llama"))
    with pytest.raises(ValueError, match=r"embed_tokens.weight: .*meta device"):
        copy.deepcopy(model).to("meta").save_pretrained(tmp_path)
    model.model.norm = type("Novel", (torch.nn.Module,), {"__module__": "nybble.torch._novel"})()
    with pytest.raises(TypeError, match=r"model.norm is a Novel"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_without_nybble_the_folder_is_refused(folder, needs, monkeypatch):
    monkeypatch.delitem(needs("transformers.quantizers.auto").AUTO_QUANTIZATION_CONFIG_MAPPING, "nybble")
    with pytest.raises(RuntimeError, match="mismatched"):
        load(folder)


def test_push_to_hub_uploads_a_folder_that_loads(monkeypatch):
    """These stand in for every call that would reach the Hub."""
    model, uploaded = quantized(small_model("llama")), []

    def upload(self, folder, repo_id, *_, **__):
        uploaded.append((repo_id, sorted(path.name for path in Path(folder).iterdir()), output_of(load(folder))))

    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda _, name, **__: SimpleNamespace(repo_id=name))
    monkeypatch.setattr("huggingface_hub.ModelCard.load", lambda *_, **__: SimpleNamespace(save=lambda path: None))
    monkeypatch.setattr(type(model), "_upload_modified_files", upload)
    model.push_to_hub("nobody/model")
    [(name, files, logits)] = uploaded
    assert (name, files) == ("nobody/model", ["config.json", "generation_config.json", "model.safetensors"])
    assert torch.equal(logits, output_of(model))


def flipped(record, index):
    record[index] ^= 1
    return record


def edited(record, **changes):
    fields, data = taken_apart(record)
    return put_together({key: value for key, value in (fields | changes).items() if value is not None}, data)


DAMAGE = {
    "does not start with NYBW": lambda record: flipped(record, 0),
    "version 2": lambda record: put_together(*taken_apart(record), version=2),
    "CRC-32": lambda record: flipped(record, -2000),
    "damaged": lambda record: record[:-64],
    "not one of nybble's": lambda record: record[:7],
    "description has": lambda record: flipped(record, 15),
    "the model takes": lambda record: edited(record, shape=[2, 128, 256]),
    "takes .* contiguous bytes": lambda record: edited(record, shape=[2**20, 2**20]),
    "packed": lambda record: edited(record, layout="packed"),
    "q9": lambda record: edited(record, format="q9"),
    "rotated": lambda record: edited(record, rotated=True),
    "activations": lambda record: edited(record, activations=None),
    "true or false": lambda record: edited(record, transposed="no"),
    "description is": lambda record: put_together([], b""),
    "not finite": lambda record: put_together(taken_apart(record)[0], taken_apart(record)[1][:-4] + b"\xff" * 4),
}


def test_a_damaged_weight_is_refused_by_name(folder):
    sound = load_file(folder / "model.safetensors")[NAME].copy()
    for message, damage in DAMAGE.items():
        edit_weights(folder, lambda weights, damage=damage: weights.update({NAME: damage(sound.copy())}))
        with pytest.raises(ValueError, match=f"{NAME}: .*{message}"):
            load(folder)


@pytest.mark.parametrize(("change", "message"), [({"version": 2}, "needs a later nybble"), ({"turn": 1}, "'turn'")])
def test_a_later_config_is_refused(folder, change, message):
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(change))
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_record_may_lie_at_any_offset(folder):
    expected = load(folder)
    edit_weights(folder, lambda weights: weights.update({"a": np.zeros(3, np.uint8)}))
    assert_same_model(load(folder), expected)
