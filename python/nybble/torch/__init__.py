"""PyTorch models whose weights stay quantized. Needs the `models` extra."""

from importlib.util import find_spec as _find_spec

for _package in ("torch", "transformers"):
    if _find_spec(_package) is None:
        raise ModuleNotFoundError(f"running a model needs {_package}: pip install 'nybble[models]'", name=_package)

from nybble.torch import _handlers, _resizing, _stored  # noqa: E402, F401  (They register what weights can do.)
from nybble.torch._config import NybbleConfig  # noqa: E402
from nybble.torch._filling.load import load_gguf_  # noqa: E402
from nybble.torch._pretrained import from_pretrained  # noqa: E402
from nybble.torch._quantize import quantize_  # noqa: E402
from nybble.torch._report import LayerReport, QuantizationReport  # noqa: E402
from nybble.torch._tokenizer import load_tokenizer  # noqa: E402
from nybble.torch._weight import QuantizedWeight  # noqa: E402

__all__ = [
    "LayerReport",
    "NybbleConfig",
    "QuantizationReport",
    "QuantizedWeight",
    "from_pretrained",
    "load_gguf_",
    "load_tokenizer",
    "quantize_",
]
