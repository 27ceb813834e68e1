"""What a host's `save_pretrained` must do for a model with quantized weights, and has no hook for."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from nybble._system.files import remove
from nybble.torch._weight import has_quantized_weights


def extend_saving(host: Any, prepare: Callable[[nn.Module], None]) -> None:
    """Wraps the method of a host's base class. Float models pass through.

    `prepare` is called first, since a model may have come by its weights through one of its parts, or be a part itself.
    """
    original = host.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: nn.Module, *args: Any, **options: Any) -> Any:
        if not has_quantized_weights(self):
            return original(self, *args, **options)
        prepare(self)
        given = inspect.signature(original).bind(self, *args, **options).arguments
        folder, variant = Path(given["save_directory"]), f".{given['variant']}" if given.get("variant") else ""
        before = _stamp(index := folder / f"model.safetensors.index{variant}.json")
        result = original(self, *args, **options)
        # transformers leaves an earlier save's single file, and prefers it to the shards that it has just written.
        if _stamp(index) not in (before, None):
            remove(folder / f"model{variant}.safetensors")
        return result

    host.save_pretrained = save_pretrained


def _stamp(path: Path) -> tuple[int, int] | None:
    """What changes when a file is written."""
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None
