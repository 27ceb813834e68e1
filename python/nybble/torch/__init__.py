"""Runs GGUF models in PyTorch with their weights kept quantized. Needs the `models` extra."""

from importlib.util import find_spec

for _package in ("torch", "transformers"):
    if find_spec(_package) is None:
        raise ModuleNotFoundError(f"running a model needs {_package}: pip install 'nybble[models]'", name=_package)

from nybble.torch._model import from_pretrained  # noqa: E402
from nybble.torch._tokenizer import load_tokenizer  # noqa: E402
from nybble.torch._weight import QuantizedWeight  # noqa: E402

__all__ = ["QuantizedWeight", "from_pretrained", "load_tokenizer"]
