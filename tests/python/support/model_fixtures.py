"""Fixtures for the tests of conversion, the command line and running models.

Every run loads this file, so it imports a package only in the fixture that needs it. A run without models then does not
wait for torch, and `make gpu-check` needs fewer packages.
"""

import functools
import hashlib
import http.client
import json
import re
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress
from fnmatch import fnmatch
from types import SimpleNamespace

import numpy as np
import pytest

import nybble as nb


@pytest.fixture(scope="session")
def tiny_models(require):
    """The module of that name, for a test that needs torch and transformers."""
    import tiny_models

    require(tiny_models.torch is not None, "torch and transformers are not installed (the models extra)")
    return tiny_models


@pytest.fixture(scope="session")
def checkpoint(tiny_models, tmp_path_factory):
    """The folder of one of FAMILIES or MODELS. It is shared: use `editable` to change one."""
    return functools.cache(lambda name: tiny_models.save_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def editable(checkpoint, tmp_path):
    return lambda name="llama": shutil.copytree(checkpoint(name), tmp_path / "model")


@pytest.fixture(scope="session")
def converted(tiny_models, checkpoint, tmp_path_factory):
    """The GGUF file of a tiny model, by name, or of a real one, by Hugging Face id."""

    @functools.cache
    def convert(name, type):
        source = checkpoint(name) if "/" not in name else name
        return nb.convert(source, tmp_path_factory.mktemp("converted") / "model.gguf", type=type).path

    return convert


@pytest.fixture
def nybble(capsys):
    """Runs the command in this process, and gives its status, its output and its errors."""
    from nybble._cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def text(tiny_models, tmp_path_factory):
    return tiny_models.save_text(tmp_path_factory.mktemp("text") / "text.txt", seed=0)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub: a table of folders by ID or ID@REVISION, of which only the files asked for arrive."""
    folders = {}

    def download(model, allow_patterns, revision=None):
        by_commit = {hashlib.sha1(key.encode()).hexdigest(): key for key in folders}
        key = by_commit.get(revision, f"{model}@{revision}" if revision else model)
        (snapshot := tmp_path / "cache" / model / hashlib.sha1(key.encode()).hexdigest()).mkdir(0o777, True, True)
        for path in (path for path in folders[key].rglob("*") if path.is_file()):
            name = path.relative_to(folders[key])
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, snapshot / name)
        return snapshot

    def download_one(model, name, revision):
        return download(model, [name], revision) / name

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_one)
    return folders


def _downloaded(model, otherwise):
    import huggingface_hub

    try:
        files = ["*config.json", "tokenizer.json", "model.safetensors"]
        huggingface_hub.snapshot_download(model, allow_patterns=files, ignore_patterns="*/*")
    except OSError as error:
        otherwise(f"{model} cannot be downloaded: {error}")
    return model


@pytest.fixture(scope="session")
def smollm():
    """SmolLM2's id. The model is optional even in CI, because some mirrors of the hub lack it."""
    return _downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", pytest.skip)


@pytest.fixture(scope="session")
def from_hub(require):
    """Gives a model's id back, once its files are at hand."""
    return lambda model: _downloaded(model, functools.partial(require, False))


@pytest.fixture(scope="session")
def gpt2(from_hub):
    return from_hub("openai-community/gpt2")


@pytest.fixture(params=["smollm", "gpt2"])
def real_model(request):
    return request.getfixturevalue(request.param)


def _post(address, route, request):
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(address)
        connection.request("POST", route, json.dumps(request))
        response = connection.getresponse()
        return response.status, json.load(response)


class LlamaCpp:
    """llama.cpp's own programs."""

    PROGRAMS = ("completion", "debug", "gguf-split", "imatrix", "perplexity", "quantize", "server", "tokenize")

    def __init__(self, tmp_path_factory):
        self._folders = tmp_path_factory

    def _run(self, *command):
        result = subprocess.run(
            [str(part) for part in command], stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        assert result.returncode == 0, result.stderr.decode(errors="replace")[-600:]
        return result.stdout.decode(errors="replace")

    def tokenize(self, path, text):
        file = self._folders.mktemp("text") / "text"
        file.write_bytes(text.encode())
        return json.loads(self._run("llama-tokenize", "-m", path, "-f", file, "--ids", "--no-escape", "--log-disable"))

    def read(self, path, text):
        """The text's `ids`, the `text` that their pieces spell, and the `ends` at which generation stops."""
        command = ("llama-tokenize", "-m", path, "--stdin", "--no-escape")
        result = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        found = re.findall(rb" *(\d+) -> '(.*?)'\n(?= *\d+ -> '|\Z)", result.stdout, re.DOTALL)
        return SimpleNamespace(
            ids=[int(index) for index, _ in found],
            text=b"".join(piece for _, piece in found).decode(errors="replace"),
            ends={int(index) for index in re.findall(rb"EOG token += (\d+)", result.stderr)},
        )

    def last_logits(self, path, prompt):
        """The prompt's tokens and the logits after the last, or an encoder's vector for it, with an f32 cache."""
        folder = self._folders.mktemp("logits")
        options = ("-c", 256, "-t", 2, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup")
        if is_encoder := nb.load(path).metadata["general.architecture"] == "bert":
            options += ("--embedding", "--pooling", "last", "--embd-normalize", -1)
        self._run("llama-debug", "-m", path, "-p", prompt, "--save-logits", "--logits-output-dir", folder, *options)
        stem = folder / f"llamacpp-{path.stem}{'-embeddings' if is_encoder else ''}"
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)

    def generate(self, path, prompt, *options):
        greedy = ("-n", 16, "-c", 256, "-t", 2, "--temp", 0, "--no-display-prompt", "--no-warmup")
        return self._run("llama-completion", "-m", path, "-p", prompt, *greedy, *options)

    def embed(self, path, texts, **options):
        """The vectors that llama-server answers with, over a socket in a folder of its own."""
        address = str(self._folders.mktemp("s") / "s.sock")
        command = ["llama-server", "-m", path, "--embedding", "--host", address, "-t", "1", "--no-warmup"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                for _ in range(1200):
                    assert server.poll() is None, "llama-server ended"
                    with suppress(FileNotFoundError, ConnectionError):
                        status, answer = _post(address, "/v1/embeddings", {"input": texts, **options})
                        if status != http.HTTPStatus.SERVICE_UNAVAILABLE:
                            assert status == http.HTTPStatus.OK, answer
                            return [row["embedding"] for row in answer["data"]]
                    time.sleep(0.05)
                pytest.fail("llama-server did not load the model within a minute")
            finally:
                server.kill()

    def quantize(self, path, type, *options):
        out = self._folders.mktemp("quantized") / "model.gguf"
        self._run("llama-quantize", *options, path, out, type, 2)
        return out

    def importance(self, path, text, kind):
        out = self._folders.mktemp("importance") / f"importance.{kind}"
        options = ("-c", 256, "-t", 2, "--chunks", 4, "--no-ppl", "--process-output", "--output-format", kind)
        self._run("llama-imatrix", "-m", path, "-f", text, "-o", out, *options)
        return out

    def judge(self, original, path, text, window, windows):
        """Each figure of llama-perplexity's report, with its uncertainty."""
        base = self._folders.mktemp("judge") / "logits"
        options = ("-f", text, "--no-escape", "-c", window, "--chunks", windows, "-t", 2, "--kl-divergence-base", base)
        self._run("llama-perplexity", "-m", original, *options)
        report = self._run("llama-perplexity", "-m", path, *options, "--kl-divergence")
        figures = re.findall(r"^(.+?) *: +([0-9.]+) ± +([0-9.]+)", report, re.MULTILINE)
        return {" ".join(name.split()): (float(value), float(spread)) for name, value, spread in figures}

    def split(self, path, tensors_per_shard):
        folder = self._folders.mktemp("split")
        self._run("llama-gguf-split", "--split-max-tensors", tensors_per_shard, path, folder / "model")
        return sorted(folder.iterdir())


@pytest.fixture(scope="session")
def llama_cpp(require, tmp_path_factory):
    for program in LlamaCpp.PROGRAMS:
        require(shutil.which(f"llama-{program}"), f"llama-{program} is not on PATH")
    return LlamaCpp(tmp_path_factory)
