"""Fixtures for the tests of conversion, the command line and running models."""

import functools
import json
import shutil
import subprocess

import huggingface_hub
import numpy as np
import pytest
import tiny_models

import nybble as nb


@pytest.fixture(scope="session", autouse=True)
def _models_extra(require):
    require(tiny_models.torch is not None, "torch and transformers are not installed (the models extra)")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of one of `tiny_models.MODELS`. It is shared: use `editable` to change one."""
    return functools.cache(lambda name: tiny_models.save_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def editable(checkpoint, tmp_path):
    return lambda name="llama": shutil.copytree(checkpoint(name), tmp_path / "model")


@pytest.fixture(scope="session")
def converted(checkpoint, tmp_path_factory):
    """The GGUF file of a tiny model, by name, or of a real one, by Hugging Face id."""

    @functools.cache
    def convert(name, type):
        source = checkpoint(name) if name in tiny_models.MODELS else name
        return nb.convert(source, tmp_path_factory.mktemp("converted") / "model.gguf", type=type).path

    return convert


def _downloaded(require, model):
    try:
        files = ["*config.json", "tokenizer.json", "model.safetensors"]
        huggingface_hub.snapshot_download(model, allow_patterns=files, ignore_patterns="*/*")
    except OSError as error:
        require(False, f"{model} cannot be downloaded: {error}")
    return model


@pytest.fixture(scope="session")
def smollm(require):
    return _downloaded(require, "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2(require):
    return _downloaded(require, "openai-community/gpt2")


class LlamaCpp:
    """llama.cpp's own programs."""

    PROGRAMS = ("llama-completion", "llama-debug", "llama-gguf-split", "llama-quantize", "llama-tokenize")

    def __init__(self, tmp_path_factory):
        self._folders = tmp_path_factory

    def _run(self, *command):
        result = subprocess.run(
            [str(part) for part in command], stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        assert result.returncode == 0, result.stderr.decode(errors="replace")[-600:]
        return result.stdout.decode()

    def tokenize(self, path, text):
        file = self._folders.mktemp("text") / "text"
        file.write_bytes(text.encode())
        return json.loads(self._run("llama-tokenize", "-m", path, "-f", file, "--ids", "--no-escape", "--log-disable"))

    def last_logits(self, path, prompt):
        """The prompt's tokens and the logits after the last, with an f32 cache."""
        folder = self._folders.mktemp("logits")
        options = ("-c", 256, "-t", 2, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup")
        self._run("llama-debug", "-m", path, "-p", prompt, "--save-logits", "--logits-output-dir", folder, *options)
        stem = folder / f"llamacpp-{path.stem}"
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)

    def generate(self, path, prompt, *options):
        greedy = ("-n", 16, "-c", 256, "-t", 2, "--temp", 0, "--no-display-prompt", "--no-warmup")
        return self._run("llama-completion", "-m", path, "-p", prompt, *greedy, *options)

    def quantize(self, path, type):
        out = self._folders.mktemp("quantized") / "model.gguf"
        self._run("llama-quantize", path, out, type, 2)
        return out

    def split(self, path, tensors_per_shard):
        folder = self._folders.mktemp("split")
        self._run("llama-gguf-split", "--split-max-tensors", tensors_per_shard, path, folder / "model")
        return sorted(folder.iterdir())


@pytest.fixture(scope="session")
def llama_cpp(require, tmp_path_factory):
    for program in LlamaCpp.PROGRAMS:
        require(shutil.which(program), f"{program} is not on PATH")
    return LlamaCpp(tmp_path_factory)
