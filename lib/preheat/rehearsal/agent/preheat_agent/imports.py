"""Calls back once the job has imported a module, so that whatever the job sets before the import still counts."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from preheat_agent import garbage

Callback = Callable[[ModuleType], None]

_callbacks: dict[str, list[Callback]] = {}


class _Finder:
    """Stays installed after a first find, since libraries look a module up without importing it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                _call_back_after_loading(spec)
                return spec
        return None


def _call_back_after_loading(spec: ModuleSpec) -> None:
    if spec.loader is None:
        return
    execute = spec.loader.exec_module

    def exec_module(module: ModuleType) -> None:
        with garbage.importing():
            execute(module)
        for callback in _callbacks.pop(module.__name__, []):
            callback(module)

    spec.loader.exec_module = exec_module  # type: ignore[method-assign]


_finder = _Finder()


def after(name: str, callback: Callback) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _callbacks.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
