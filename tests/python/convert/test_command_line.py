"""The `nybble` command."""

import json
import os
import re
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest

import nybble as nb
from nybble._text import printable
from tiny_models import CHAT_TEMPLATE, PROSE, logits, nybble_torch, original_model, original_tokenizer, save_model

COMMAND = [sys.executable, "-m", "nybble"]
HOSTILE = "\x1b[2J[bold]:smile:[/x]\x9b\u202e\r\n"
ESCAPED = r"\x1b[2J[bold]:smile:[/x]\x9b\u202e\r\n"


def rows(output):
    return {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}


def with_metadata(path, tmp_path, changes):
    file = nb.load(path)
    nb.save(tmp_path / "changed.gguf", dict(file), file.metadata | changes)
    return tmp_path / "changed.gguf"


def test_quantize_reports_each_tensor_and_the_sizes(nybble, tmp_path):
    folder, out = save_model(tmp_path / "model", "llama", intermediate_size=96), tmp_path / "out.gguf"
    status, output, errors = nybble("quantize", folder, out, "--verbose")
    assert (status, errors) == (0, "")
    exact = {t.name: t.data for t in gguf.GGUFReader(nb.convert(folder, tmp_path / "f32.gguf", "f32").path).tensors}
    for tensor in gguf.GGUFReader(out).tensors:
        row, original = rows(output)[tensor.name], exact[tensor.name]
        error = np.linalg.norm(gguf.dequantize(tensor.data, tensor.tensor_type) - original) / np.linalg.norm(original)
        assert tensor.tensor_type.name.lower() in row
        assert float(row[-1].rstrip("%")) == pytest.approx(100 * error, rel=0.01)
    assert "q5_0 (for q4_k)" in " ".join(rows(output)["blk.0.ffn_down.weight"])
    assert "1 tensor fell back from q4_k to q5_0" in output
    assert (
        f"{(folder / 'model.safetensors').stat().st_size / 1e6:.1f} MB -> {out.stat().st_size / 1e3:.1f} kB" in output
    )


def test_quantize_shows_progress_on_a_terminal(nybble, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    status, _, errors = nybble("quantize", checkpoint("qwen2"), tmp_path / "out.gguf", "--type", "Q8_0")
    assert status == 0
    assert "100%" in errors
    assert "nybble: note: the tokenizer composes accents" in errors


def test_inspect_lists_what_the_gguf_package_reads(nybble, converted):
    path = converted("qwen3", "q4_k_m")
    reader = gguf.GGUFReader(path)
    document, table = json.loads(nybble("inspect", path, "--json")[1]), rows(nybble("inspect", path)[1])
    assert (document["files"], document["nbytes"]) == ([str(path)], path.stat().st_size)
    assert document["tensors"] == [
        {"name": t.name, "format": t.tensor_type.name.lower(), "shape": t.shape[::-1].tolist(), "nbytes": t.n_bytes}
        for t in reader.tensors
    ]
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert list(document["metadata"]) == list(fields)
    for key, value in fields.items():
        assert document["metadata"][key] == (pytest.approx(value) if isinstance(value, float) else value)
        assert key in table
    assert table["blk.1.ffn_down.weight"] == ["256", "x", "512", "q6_k", "107.5", "kB"]
    assert table["all"][:2] == [str(len(reader.tensors)), f"{sum(t.n_elements for t in reader.tensors):,}"]


def test_inspect_shows_a_files_text_as_text(nybble, tmp_path):
    metadata = {HOSTILE: HOSTILE, "list": [HOSTILE], "bytes": "a\udcffb", "floats": np.float32([np.nan, -np.inf, 0.1])}
    nb.save(tmp_path / "odd.gguf", {HOSTILE: np.ones(2, np.float32)}, metadata)
    status, output, _ = nybble("inspect", tmp_path / "odd.gguf")
    assert status == 0
    assert output.count(ESCAPED) == 4
    assert output.replace("\n", "").isprintable()
    output = nybble("inspect", tmp_path / "odd.gguf", "--json")[1]
    assert output.isascii()
    document = json.loads(output, parse_constant=pytest.fail)
    assert document["metadata"] == {
        HOSTILE: HOSTILE,
        "list": [HOSTILE],
        "bytes": r"a\xffb",
        "floats": ["nan", "-inf", 0.1],
    }


def test_inspect_an_empty_file(nybble, tmp_path):
    nb.save(tmp_path / "empty.gguf", {})
    assert rows(nybble("inspect", tmp_path / "empty.gguf")[1])["all"] == ["0", "0", "0", "bytes", "-"]


def test_info_follows_the_environment():
    environment = {**os.environ, "NYBBLE_ISA": "scalar", "NYBBLE_NUM_THREADS": "3"}
    table = rows(subprocess.check_output([*COMMAND, "info"], env=environment, text=True))
    assert (table["instruction"], table["threads"], table["version"]) == (["set", "scalar"], ["3"], [nb.__version__])
    assert {"q4_k_m", "q4_k", "f16"} <= set(table["conversion"])
    assert not {"int4", "int8", "quint8", "qint8", "quint4", "qint4", "qint32"} & set(table["conversion"])


def test_info_lists_the_kernels_of_each_device(nybble):
    header, *lines = nybble("info")[1].split("\n\n")[1].splitlines()
    assert header.split()[:2] == ["device", "kernel"]
    kernels = [re.fullmatch(r"(\S+) +(\w+) +[1-9]\d* x [1-9]\d* +\w.+", line).groups() for line in lines]
    assert {device for device, _ in kernels} == set(nb.devices())
    assert {("cpu", "gemv"), ("cpu", "gemm")} <= set(kernels)
    assert len(set(kernels)) == len(kernels)


@pytest.mark.parametrize("raw", [False, True])
def test_run_decodes_greedily(nybble, checkpoint, converted, tmp_path, raw):
    folder = checkpoint("llama-3")
    path = with_metadata(converted("llama-3", "f32"), tmp_path, {"tokenizer.chat_template": CHAT_TEMPLATE})
    tokenizer, model = original_tokenizer(folder), original_model(folder)
    text = "the ferry" if raw else "<|im_start|>user\nthe ferry<|im_end|>\n<|im_start|>assistant\n"
    ids = tokenizer.encode(text, add_special_tokens=raw).ids
    for _ in range(6):
        ids.append(int(logits(model, ids)[-1].argmax()))
    status, output, errors = nybble("run", path, "the ferry", "--max-tokens", 6, *["--raw"] * raw)
    assert status == 0
    assert output == printable(tokenizer.decode(ids[-6:]), keep="\n\t") + "\n"
    speed = r"at [0-9.]+ tokens/s"
    statistics = (
        rf"{nb.instruction_set()}, \d+ threads?: read {len(ids) - 6} tokens {speed}, generated 6 tokens {speed}"
    )
    assert re.fullmatch(f"{statistics}; --max-tokens 6 cut the answer\n", errors)


def test_run_goes_through_the_experts(nybble, checkpoint, converted):
    tokenizer, model = original_tokenizer(checkpoint("qwen3moe")), original_model(checkpoint("qwen3moe"))
    ids = tokenizer.encode("the ferry").ids
    for _ in range(4):
        ids.append(int(logits(model, ids)[-1].argmax()))
    expected = printable(tokenizer.decode(ids[-4:]), keep="\n\t") + "\n"
    assert nybble("run", converted("qwen3moe", "f16"), "the ferry", "--max-tokens", 4)[:2] == (0, expected)


def test_run_shows_generated_controls_as_text(nybble, converted, tmp_path):
    source = converted("llama", "q8_0")
    ids = nybble_torch.load_tokenizer(source).encode("the ferry")
    first = logits(nybble_torch.from_pretrained(source), ids)[-1].argmax()
    tokens, types = (nb.load(source).metadata[f"tokenizer.ggml.{key}"].copy() for key in ("tokens", "token_type"))
    tokens[first], types[first] = "\x1b[2J", gguf.TokenType.NORMAL
    path = with_metadata(source, tmp_path, {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types})
    assert nybble("run", path, "the ferry", "--max-tokens", 1)[:2] == (0, "\\x1b[2J\n")


def test_run_stops_when_the_context_is_full(nybble, converted):
    status, _, errors = nybble("run", converted("gpt2", "q8_0"), "\x01" * 253)
    assert status == 0
    assert re.search("generated 3 tokens .*the context of 256 is full", errors)


def test_an_error_is_one_line(nybble, checkpoint, converted, tmp_path):
    model, out = converted("gpt2", "q8_0"), tmp_path / "out.gguf"
    failing_template = with_metadata(model, tmp_path, {"tokenizer.chat_template": "{{ raise_exception('no') }}"})
    for arguments, cause in (
        ([], "COMMAND"),
        (["quantize", "model"], "OUT.gguf"),
        (["quantize", tmp_path / "absent", out], "absent does not exist"),
        (["quantize", checkpoint("gpt2"), out, "--type", "q9"], "'q9'"),
        (["quantize", checkpoint("gpt2"), out, "--type", "int8"], "GGUF cannot hold"),
        (["quantize", checkpoint("gpt2"), out, "--method", "slow"], "'slow'"),
        (["quantize", tmp_path / "a\x1b[2J\nb", out], r"a\x1b[2J\nb"),
        (
            ["quantize", checkpoint("gpt2"), out, "--tokens", 512],
            "--tokens has no effect without --calibrate or --size",
        ),
        (["compare", checkpoint("gpt2"), model, "--tokens", 512], "--tokens has no effect without --text"),
        (["compare", checkpoint("gpt2"), model, "--activations", "int8"], "--activations has no effect without --text"),
        (["inspect", tmp_path / "absent.gguf"], "absent.gguf"),
        (["inspect", checkpoint("gpt2") / "config.json", "--json"], "config.json"),
        (["run", tmp_path / "absent.gguf", "hello"], "absent.gguf"),
        (["run", model, "hello", "--max-tokens", "0"], "'0' is not a positive integer"),
        (["run", model, ""], "the prompt is empty"),
        (["run", model, "a\udcff"], "expected UTF-8"),
        (["run", model, PROSE * 5], "context of 256"),
        (["run", failing_template, "hello"], "--raw"),
    ):
        status, output, errors = nybble(*arguments)
        assert status != 0
        assert output == ""
        assert re.fullmatch(f"nybble.*: error: .*{re.escape(cause)}.*\n", errors)
    assert not out.exists()


def test_run_without_the_extra_says_what_to_install(converted):
    script = "import sys; sys.modules['torch'] = None; from nybble._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "run", converted("gpt2", "q8_0"), "hello"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr == "nybble: error: running a model needs torch: pip install 'nybble[models]'\n"


@pytest.mark.parametrize(
    "arguments", [["inspect"], ["inspect", "--json"], pytest.param(["run", "hello"], marks=pytest.mark.slow)]
)
def test_a_closed_pipe_is_silent(converted, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*COMMAND, arguments[0], converted("gpt2", "q8_0"), *arguments[1:]]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")
