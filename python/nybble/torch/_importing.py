"""Acts on another package when the user imports it, so that nobody else pays for importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, act: Callable[[ModuleType], object]) -> None:
    """Calls `act` with a module, now or as soon as its code has run."""
    if (module := sys.modules.get(name)) is not None:
        act(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, act))


class _Watcher:
    """A finder that leaves the finding to the others, and adds a step to the loader that they give."""

    def __init__(self, name: str, act: Callable[[ModuleType], object]) -> None:
        self._name, self._act, self._is_asking = name, act, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is None:
            return None
        run = spec.loader.exec_module

        def run_and_act(module: ModuleType) -> None:
            run(module)
            if module.__name__ == name:  # A loader of a frozen program serves many modules.
                self._act(module)

        spec.loader.exec_module = run_and_act
        return spec  # type: ignore[no-any-return]
