"""What a publisher asks of `nybble quantize`: overrides, keys, a dry run, the reports, and files on the Hub."""

import json
import math
import pickle
import shutil
import struct

import gguf
import numpy as np
import pytest

import nybble as nb
from paths import RELEASES
from tiny_models import nybble_torch, save_small_model, with_metadata

FAST = ("--type", "q8_0", "--method", "fast")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_small_model(tmp_path_factory.mktemp("model"), "llama", 64)


@pytest.fixture(scope="module")
def floats(model, tmp_path_factory):
    return nb.convert(model, tmp_path_factory.mktemp("floats") / "f16.gguf", "f16").path


def keys_of(path, prefix=""):
    """Each key's type, or its items' type, and its value, as llama.cpp's package reads them."""
    fields = gguf.GGUFReader(path).fields.values()
    return {field.name: (field.types[-1].name, field.contents()) for field in fields if field.name.startswith(prefix)}


def test_overrides_in_their_order(nybble, model, tmp_path):
    overrides = ("--override", "blk.0.ffn_*=Q4_0", "--override", "*.ffn_down.weight=f16")
    assert nybble("quantize", model, tmp_path / "out.gguf", *FAST, *overrides)[0] == 0
    infos = nb.load(tmp_path / "out.gguf").infos
    found = [infos[f"blk.{name}.weight"].format for name in ("0.ffn_down", "1.ffn_down", "1.ffn_up")]
    assert found == ["q4_0", "f16", "q8_0"]


SETTINGS = {
    "general.name=1.50": ("STRING", "1.50"),
    "general.version=2": ("STRING", "2"),
    "general.url=https://a.example/?b=c": ("STRING", "https://a.example/?b=c"),
    "general.description= Größe\n🦙": ("STRING", " Größe\n🦙"),
    'general.tags=["a", "b"]': ("STRING", ["a", "b"]),
    "general.sampling.temp=1": ("FLOAT32", 1),
    "llama.context_length=128": ("UINT32", 128),
    "llama.rope.freq_base=5000": ("FLOAT32", 5000),
    "llama.rope.scaling.factor=4": ("FLOAT32", 4),
    "tokenizer.ggml.add_bos_token=True": ("BOOL", True),
    "tokenizer.ggml.eos_token_id=int:7": ("UINT32", 7),
    "tokenizer.ggml.pre=str:gpt-2": ("STRING", "gpt-2"),
    "tokenizer.chat_template=[1]": ("STRING", "[1]"),
    "my.count=3": ("UINT32", 3),
    "my.offset=-3": ("INT32", -3),
    "my.share=0.5": ("FLOAT32", 0.5),
    "my.whole_share=float:1": ("FLOAT32", 1),
    "my.flag=false": ("BOOL", False),
    "my.digits=str:12": ("STRING", "12"),
    "my.word=NaN": ("STRING", "NaN"),
    "my.nothing=": ("STRING", ""),
    "my.list=[1, 2]": ("UINT32", [1, 2]),
}


def test_a_key_keeps_its_type_or_gets_the_usual_one(nybble, floats, tmp_path):
    assert nybble("quantize", floats, tmp_path / "out.gguf", *FAST, *(f"--set={each}" for each in SETTINGS))[0] == 0
    keys = keys_of(tmp_path / "out.gguf")
    assert {each: keys[each.partition("=")[0]] for each in SETTINGS} == SETTINGS


def test_a_new_standard_key_gets_the_type_that_llama_cpps_package_writes(nybble, tmp_path):
    nb.save(source := tmp_path / "source.gguf", {"a.weight": np.ones((3, 32), "f4")})
    writer = gguf.GGUFWriter(None, "llama")
    for name in (
        *("sampling_top_k", "sampling_mirostat", "sampling_mirostat_tau", "sampling_xtc_threshold", "logit_scale"),
        *("embedding_scale", "expert_weights_scale", "attention_scale", "clamp_kqv", "max_alibi_bias"),
        *("rope_scaling_yarn_beta_fast", "rope_scaling_yarn_log_mul", "rope_scaling_orig_ctx_len", "sliding_window"),
        *("add_bos_token", "add_space_prefix", "causal_attention", "expert_weights_norm", "vision_use_gelu"),
    ):
        getattr(writer, f"add_{name}")(1)
    types = {key: entry.type.name for key, entry in writer.kv_data[0].items() if key != "general.architecture"}
    settings = [f"--set={key}={'true' if type == 'BOOL' else 1}" for key, type in types.items()]
    assert nybble("quantize", source, out := tmp_path / "out.gguf", *settings)[0] == 0
    assert {key: entry for key, entry in keys_of(out).items() if key in types} == {k: (t, 1) for k, t in types.items()}
    for key in (key for key in types if types[key] == "BOOL"):  # llama.cpp would refuse the file for a number.
        assert "true or false" in nybble("quantize", source, out, f"--set={key}=1")[2]


def test_an_architecture_is_renamed_only_with_its_keys(tmp_path):
    source, out, tensors = tmp_path / "source.gguf", tmp_path / "out.gguf", {"a.weight": np.ones((3, 32), "f4")}
    nb.save(source, tensors, {"general.architecture": "ferry", "ferry.block_count": 1})
    with pytest.raises(ValueError, match=r"keys such as ferry\.block_count are named after it"):
        nb.convert(source, out, metadata={"general.architecture": "barge"})
    nb.convert(source, out, metadata={"general.architecture": "barge", "barge.block_count": 1})
    assert nb.load(out).metadata["general.architecture"] == "barge"
    nb.save(source, tensors, {"general.architecture": "ferry"})
    nb.convert(source, out, metadata={"general.architecture": "flux"}, overwrite=True)
    assert nb.load(out).metadata["general.architecture"] == "flux"


def test_a_bad_key_does_not_wait_for_the_trials_of_a_size(model, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble._models.calibration.study.Study.measure", lambda *_: pytest.fail("it measures"))
    with pytest.raises(ValueError, match="power of two"):
        nb.convert(model, tmp_path / "out.gguf", size="60kB", metadata={"general.alignment": 12})


def test_keys_in_python(floats, tmp_path):
    source = with_metadata(floats, tmp_path, {"wide": np.uint64(1), "list": np.int16([1]), "llama.context_length": 9})
    metadata = {"wide": 2, "list": [3, 4], "llama.context_length": np.int64(5), "text": "6", "byte": np.int8(7)}
    keys = keys_of(nb.convert(source, tmp_path / "out.gguf", "f16", metadata=metadata).path)
    expected = [("UINT64", 2), ("INT16", [3, 4]), ("UINT32", 5), ("STRING", "6"), ("INT8", 7)]
    assert [keys[key] for key in metadata] == expected
    with pytest.raises(TypeError, match="expected a mapping"):
        nb.convert(source, tmp_path / "out.gguf", metadata=["a=b"])


@pytest.mark.parametrize("dry_run", [(), ("--dry-run",)])
def test_a_bad_option_is_named(nybble, floats, tmp_path, dry_run):
    for options, cause in (
        (["--override", "q8_0"], "an equals sign"),
        (["--override", "*=q9"], "'q9'"),
        (["--override", "ferry*=q8_0"], "matches no weight matrix"),
        (["--set", "a=1", "--set", "a=2"], "both '1' and '2'"),
        (["--set", "general.name = a"], "not a GGUF key"),
        (["--set", "general.name=a\udcff"], "not valid UTF-8"),
        (["--set", "split.count=2"], "cannot be set"),
        (["--set", "nybble.source_fingerprint=0"], "cannot be set"),
        (["--set", "general.alignment=12"], "power of two"),
        (["--set", "general.tags=a,b"], "a list in [...], each text"),
        (["--set", 'my.list=[1, "a"]'], "holds int and str"),
        (["--set", "my.count=int:a"], "a number of type int64"),
        *((["--set", f"llama.block_count={each}"], "type uint32") for each in ("-1", "1.5", "true", "8k", 2**32, "")),
        *((["--set", f"llama.rope.freq_base={each}"], "type float32") for each in ("1e39", "1e-60", "NaN", "1,5")),
        (["--set", "tokenizer.ggml.add_bos_token=1"], "true or false"),
        *((["--split-size", each], "the split size is") for each in ("0", "big", "1,5GB")),
        (["--revision", "main"], "needs a Hugging Face id"),
        (["--json", "--verbose"], "not allowed with"),
    ):
        status, output, errors = nybble("quantize", floats, tmp_path / "out.gguf", *options, *dry_run)
        assert (bool(status), output, errors.count("\n")) == (True, "", 1), options
        assert cause in errors
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"type": "nvfp4", "method": "fast", "metadata": {"general.alignment": 256, "my.list": ["é", ""]}},
        {"type": "q4_0", "split_size": "20kB", "overrides": {"*attn*": "f16"}},
        {"type": "q4_0", "split_size": "20kB", "calibrate": "TEXT", "calibration_tokens": 256},
        {"size": "60kB", "calibration_tokens": 256},
    ],
)
def test_a_dry_run_writes_nothing_and_foretells_every_byte(model, text, tmp_path, options):
    options = {name: text if value == "TEXT" else value for name, value in options.items()}
    plan = nb.convert(model, tmp_path / "out.gguf", **options, dry_run=True)
    assert list(tmp_path.iterdir()) == []
    assert math.isnan(plan.tensors[0].error)
    nb.convert(model, tmp_path / "out.gguf", **options)
    assert sorted(tmp_path.iterdir()) == list(plan.shards or [plan.path])
    assert plan.output_bytes == sum(path.stat().st_size for path in tmp_path.iterdir())
    written = [(info.name, info.format, info.nbytes) for info in nb.load(plan.path).infos.values()]
    assert [(tensor.name, tensor.format, tensor.nbytes) for tensor in plan.tensors] == written


def test_no_padding_hides_a_miscounted_header(tmp_path):
    nb.save(source := tmp_path / "source.gguf", {"a.weight": np.ones((3, 32), "f4"), "b": np.ones(3, "f2")})
    for length in range(8):
        metadata = {"general.alignment": 8, "text": "a" * length, "texts": ["é", ""], "numbers": np.int16([1, 2, 3])}
        report = nb.convert(source, tmp_path / "out.gguf", "q8_0", metadata=metadata)
        assert report.output_bytes == report.path.stat().st_size


def test_a_dry_run_reads_no_weights_and_warns_of_a_file_in_the_way(nybble, floats, tmp_path, monkeypatch):
    size = nb.convert(floats, out := tmp_path / "out.gguf").output_bytes
    out.write_text("mine")
    for name in ("streaming._read", "overwriting._digest"):
        monkeypatch.setattr(f"nybble._models.conversion.{name}", pytest.fail)
    status, output, errors = nybble("quantize", floats, out, "--dry-run", "--verbose")
    assert (status, out.read_text()) == (0, "mine")
    assert f"exactly {size} bytes" in output
    assert "blk.1.ffn_down.weight" in output
    assert "error" not in output
    assert "a real run would be refused" in errors


def test_the_summary_fits_on_a_screen(nybble, tmp_path):
    model = save_small_model(tmp_path / "model", "llama", 64, num_hidden_layers=30)
    status, output, _ = nybble("quantize", model, tmp_path / "out.gguf", "--split-size", "20kB")
    assert status == 0
    assert len(output.splitlines()) <= 15
    assert f"and {len(list(tmp_path.glob('*.gguf'))) - 1} more shards" in output


@pytest.mark.parametrize("dry_run", [False, True])
def test_json(nybble, floats, tmp_path, dry_run):
    command = ("quantize", floats, tmp_path / "out.gguf", "--type", "q4_0", "--split-size", "30kB", "--json")
    document = json.loads(nybble(*command, *["--dry-run"] * dry_run)[1], parse_constant=pytest.fail)
    report = nb.convert(floats, tmp_path / "out.gguf", "q4_0", split_size="30kB")
    files = [{"path": str(path), "nbytes": path.stat().st_size} for path in sorted(tmp_path.iterdir())]
    assert (document["files"], document["path"], document["dry_run"]) == (files, files[0]["path"], dry_run)
    assert (document["source_bytes"], document["output_bytes"]) == (floats.stat().st_size, report.output_bytes)
    first = {"name": "token_embd.weight", "shape": list(report.tensors[0].shape), "format": "q4_0"}
    error = None if dry_run else pytest.approx(report.tensors[0].error)
    assert document["tensors"][0] == {
        **first,
        "nbytes": report.tensors[0].nbytes,
        "error": error,
        "fallback_from": None,
    }


def test_a_released_report_has_no_shards():
    assert pickle.loads((RELEASES / "0.1.0/reports.pickle").read_bytes())[0].shards == ()


@pytest.mark.parametrize("kind", ["gguf", "dat"])
def test_the_importance_file_is_recorded_as_llama_quantize_does(floats, llama_cpp, text, tmp_path, kind):
    importance = llama_cpp.importance(floats, text, kind)
    theirs = keys_of(llama_cpp.quantize(floats, "q4_0", "--imatrix", importance), "quantize.")
    for key in ("quantize.imatrix.file", "quantize.imatrix.dataset"):  # Older releases give away the folders.
        theirs[key] = ("STRING", theirs[key][1].rpartition("/")[2])
    assert len(theirs) == 4
    assert keys_of(nb.convert(floats, tmp_path / "out.gguf", "q4_0", imatrix=importance).path, "quantize.") == theirs
    assert keys_of(nb.convert(floats, tmp_path / "out.gguf", "f32", imatrix=importance).path, "quantize.") == {}


def test_a_bare_importance_file_replaces_the_sources_record(tmp_path):
    name, stale = b"blk.0.ffn_up.weight", {"quantize.imatrix.dataset": "old", "quantize.imatrix.file": "old"}
    nb.save(tmp_path / "source.gguf", {name.decode(): np.ones((1000, 32), "f4")}, stale)
    entry = struct.pack("<ii", 1, len(name)) + name + struct.pack("<ii32f", 1, 32, *[1] * 32)
    (tmp_path / "bare.dat").write_bytes(entry)
    out = nb.convert(tmp_path / "source.gguf", tmp_path / "out.gguf", "q4_0", imatrix=tmp_path / "bare.dat").path
    expected = {"quantize.imatrix.file": ("STRING", "bare.dat"), "quantize.imatrix.entries_count": ("UINT32", 1)}
    assert keys_of(out, "quantize.") == expected


@pytest.mark.parametrize(("metadata", "label"), [({}, "4x96K"), ({"general.size_label": "Mini"}, "Mini")])
def test_a_file_without_a_size_label_gets_one(tmp_path, metadata, label):
    shapes = {"blk.0.ffn_up_exps.weight": (4, 1000, 64), "blk.0.attn_k_b.weight": (2, 500, 32)}
    nb.save(tmp_path / "source.gguf", {name: np.ones(shape, "f2") for name, shape in shapes.items()}, metadata)
    out = nb.convert(tmp_path / "source.gguf", tmp_path / "out.gguf", "q8_0", "fast").path
    assert nb.load(out).metadata["general.size_label"] == label


def test_a_revision_of_a_checkpoint(nybble, hub, model, tmp_path):
    tagged = save_small_model(tmp_path / "tagged", "llama", 64, hidden_size=64)
    hub.update({"someone/ferry": model, "someone/ferry@v1": tagged})
    assert nybble("quantize", "someone/ferry", out := tmp_path / "v1.gguf", *FAST, "--revision", "v1")[0] == 0
    assert nb.load(out).metadata["llama.embedding_length"] == 64
    assert nybble("compare", "someone/ferry", out, "--revision", "v1")[0] == 0
    assert "was not made from" in nybble("compare", "someone/ferry", out)[2]
    with pytest.raises(OSError, match="could not be fetched"):
        nb.convert("someone/ferry", tmp_path / "v2.gguf", revision="v2")


def test_a_gguf_file_on_the_hub_wherever_a_path_is_taken(nybble, hub, floats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (main := tmp_path / "main").mkdir()
    (tagged := tmp_path / "tagged" / "F16").mkdir(parents=True)
    hub.update({"someone/ferry": main, "someone/ferry@v1": tagged.parent})
    shards = nb.convert(floats, tagged / "ferry.gguf", "f16", split_size="60kB").shards
    shutil.copy(floats, main / "ferry.gguf")
    infos = [info for info in nb.load(floats).infos.values() if len(info.shape) == 2]
    entries = {f"{info.name}.in_sum2": np.ones(info.shape[1], "f4") for info in infos}
    nb.save(main / "imatrix.gguf", entries | {f"{info.name}.counts": np.ones(1, "f4") for info in infos})

    whole, first = "someone/ferry/ferry.gguf", f"someone/ferry/F16/{shards[0].name}"
    assert len(nb.load(f"someone/ferry/F16/{shards[1].name}", revision="v1").paths) == len(shards) > 1
    assert nybble("quantize", first, "out.gguf", "--revision", "v1", "--imatrix", "someone/ferry/imatrix.gguf")[0] == 0
    assert nb.load("out.gguf").metadata["quantize.imatrix.file"] == "imatrix.gguf"
    assert nybble("compare", first, whole, "--revision", "v1")[0] == 0
    assert f"in {len(shards)} shards" in nybble("inspect", first, "--revision", "v1")[1]
    answer = nybble("run", floats, "the ferry", "--max-tokens", 3)[:2]
    assert nybble("run", first, "the ferry", "--max-tokens", 3, "--revision", "v1")[:2] == answer
    assert nybble_torch.from_pretrained(first, revision="v1").config.hidden_size == 32
    assert len(nybble_torch.load_tokenizer(first, revision="v1")) == len(nybble_torch.load_tokenizer(floats))
    assert "is named someone/ferry/FILE.gguf" in nybble("run", "someone/ferry", "hello")[2]

    with pytest.raises(FileNotFoundError, match="could not be fetched"):
        nb.load("someone/else/ferry.gguf")
    with pytest.raises(ValueError, match="claims 99999 shards"):
        nb.load("someone/ferry/ferry-00001-of-99999.gguf")
    (tmp_path / "someone/ferry").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match="cannot open"):
        nb.load(whole)


def test_run_converts_a_checkpoint_first(nybble, hub, model, tmp_path):
    hub["someone/ferry"] = model
    file = nb.convert(model, tmp_path / "q8_0.gguf", "q8_0", "fast").path
    status, output, errors = nybble("run", "someone/ferry", "the ferry", "--max-tokens", 4)
    assert (status, output) == nybble("run", file, "the ferry", "--max-tokens", 4)[:2]
    assert "converting someone/ferry to q8_0" in errors
