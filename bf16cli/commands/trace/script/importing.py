"""Calls back once the script has imported a module. It loads nothing heavy itself."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _AfterImport:
    """An import finder that calls back once, when its module has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._is_looking = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        # The search asks every finder, this one included.
        self._is_looking = True
        spec: Any = find_spec(name)
        self._is_looking = False
        load = spec.loader.exec_module

        def load_and_call(module: ModuleType) -> None:
            load(module)
            self.remove()
            self._then()

        spec.loader.exec_module = load_and_call
        return spec  # type: ignore[no-any-return]

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


def once_imported(name: str, then: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that ends the wait."""
    finder = _AfterImport(name, then)
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, finder)
    return finder.remove
