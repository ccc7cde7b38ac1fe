"""Reports what becomes of each graph: a hit in Inductor's cache, or a compile and its reason."""

import functools
import os
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch._guards import CompileContext, TracingContext

from preheat_agent import events, imports, keys

_functions: dict[int | None, str] = {}  # by Dynamo's frame number, since a backward graph has no frame of its own
_lookup = threading.local()


def _graph_name(is_backward: bool) -> str:
    """Such as "backward graph 0/0 of forward (model.py:12)"."""
    index = CompileContext.current_compile_id()
    frame = getattr(index, "frame_id", None)
    traced = getattr(TracingContext.try_get(), "traced_code", [])
    if traced and frame not in _functions:
        # Compiling a module starts in a wrapper of PyTorch's. The user knows the graph by the code inside it.
        code = next((code for code in traced if "/torch/" not in code.co_filename), traced[0])
        _functions[frame] = f" of {code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
    number = "" if index is None else f" {index}"
    return f"{'backward ' if is_backward else ''}graph{number}{_functions.get(frame, '')}"


def _wrap_static(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, staticmethod(functools.partial(wrapper, getattr(owner, name))))


def _prepare_key(prepare: Callable[..., Any], *args: Any, **options: Any) -> Any:
    key, info = prepare(*args, **options)
    if key is None:
        _lookup.reason = f"PyTorch cannot cache it: {info.get('cache_bypass_reason')}"
    return key, info


def _load_with_key(load: Callable[..., Any], *args: Any, **options: Any) -> Any:
    start = time.monotonic()
    graph, info = load(*args, **options)
    fields = {"graph": _graph_name(options.get("is_backward", False)), "key": info["key"]}
    keys.keep(fields["graph"], info["key"], info.get("components") or [], missed=graph is None)
    if graph is None:
        guarded = info.get("cache_status_detailed") == "guard_miss"
        _lookup.reason = "cached only for other input sizes" if guarded else "not in the cache"
        events.emit("miss", **fields, reason=_lookup.reason)
    else:
        events.emit("hit", **fields, seconds=time.monotonic() - start)
    return graph, info


def _try_load(load: Callable[..., Any], *args: Any, **options: Any) -> Any:
    result = load(*args, **options)
    if (result[0] if isinstance(result, tuple) else result) is None:
        events.emit("retrace", graph=_graph_name(False))
    return result


def _compile(compile_graph: Callable[..., Any], *args: Any, **options: Any) -> Any:
    name = _graph_name(options.get("is_backward", False))
    events.emit("compile", graph=name, reason=vars(_lookup).pop("reason", "Inductor's graph cache is turned off"))
    start = time.monotonic()
    try:
        graph = compile_graph(*args, **options)
    except Exception as error:
        events.emit("compile_failed", graph=name, seconds=time.monotonic() - start, error=type(error).__name__)
        raise
    events.emit("compiled", graph=name, seconds=time.monotonic() - start)
    return graph


def install(compile_fx: ModuleType) -> None:
    _wrap_static(compile_fx.FxGraphCache, "prepare_key", _prepare_key)
    _wrap_static(compile_fx.FxGraphCache, "load_with_key", _load_with_key)
    vars(compile_fx)["fx_codegen_and_compile"] = functools.partial(_compile, compile_fx.fx_codegen_and_compile)
    imports.after(
        "torch._functorch._aot_autograd.autograd_cache",
        lambda module: _wrap_static(module.AOTAutogradCache, "try_load", _try_load),
    )
