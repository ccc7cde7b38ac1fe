"""Reports what becomes of each graph: a hit in Inductor's cache, or a compile and its reason."""

import collections
import functools
import os
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch._dynamo.utils import get_metrics_context
from torch._guards import CompileContext, TracingContext

from preheat_agent import ending, events, imports, keys, settings

_REASON_LENGTH = 200

_functions: dict[int | None, str] = {}  # by Dynamo's frame number, since a backward graph has no frame of its own
_pieces: dict[str, list[object]] = collections.defaultdict(list)  # by graph name, the keys that it has had
_lookup = threading.local()  # what the last lookup found, for the compile that follows it


def _graph_name(is_backward: bool) -> str:
    """Such as "backward graph 0/0 of forward (model.py:12)"."""
    index = CompileContext.current_compile_id()
    frame = getattr(index, "frame_id", None)
    traced = getattr(TracingContext.try_get(), "traced_code", [])
    if traced and frame not in _functions:
        # Compiling a module starts in a wrapper of PyTorch's. The user knows the graph by the code inside it.
        code = min(traced, key=lambda code: ("/torch/" in code.co_filename, "/_dynamo/" in code.co_filename))
        _functions[frame] = f" of {code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
    number = "" if index is None else f" {index}"
    return f"{'backward ' if is_backward else ''}graph{number}{_functions.get(frame, '')}"


def _identify(is_backward: bool, key: str | None) -> dict[str, Any]:
    """The fields of each event of a graph. A back end, such as DDP's, may cut one of Dynamo's into several pieces."""
    if settings.MODE == "watch":
        events.emit_once("watching")
    name = _graph_name(is_backward)
    piece = key or object()
    if piece not in _pieces[name]:
        _pieces[name].append(piece)
    index = str(CompileContext.current_compile_id() or "")
    return {"graph": name, "index": index, "backward": is_backward, "piece": _pieces[name].index(piece), "key": key}


def _why_traced_again() -> str:
    """The guard that the function's earlier graphs failed, if it has any."""
    guard = getattr(get_metrics_context(), "_metrics", {}).get("recompile_reason")
    if not guard or not get_metrics_context().in_progress():
        return ""
    return "; traced anew since " + " ".join(guard.split(": ", 1)[-1].partition("\n")[0].split())[:_REASON_LENGTH]


def _wrap_static(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, staticmethod(functools.partial(wrapper, getattr(owner, name))))


def _prepare_key(
    prepare: Callable[..., Any], graph: Any, inputs: Any, graph_options: Any, *rest: Any, **more: Any
) -> Any:
    start = time.monotonic()
    key, info = prepare(graph, inputs, graph_options, *rest, **more)
    if key is None:
        fields = _identify(bool(graph_options.get("is_backward")), None)
        reason = f"PyTorch cannot cache it: {info.get('cache_bypass_reason')}"
        _lookup.failed = fields, reason
        events.emit("bypass", **fields, reason=reason, seconds=time.monotonic() - start)
    return key, info


def _load_with_key(load: Callable[..., Any], key: str, *args: Any, **options: Any) -> Any:
    fields = _identify(bool(options.get("is_backward")), key)
    with ending.compiling():  # a load can build kernels too
        events.emit("load", **fields)
        start = time.monotonic()
        try:
            graph, info = load(key, *args, **options)
        except Exception as error:
            events.emit("load_failed", **fields, seconds=time.monotonic() - start, error=_summary(error))
            raise
    if settings.MODE != "watch":
        keys.keep(fields["graph"], key, info.get("components") or [], missed=graph is None)
    seconds = time.monotonic() - start
    if graph is None:
        guarded = info.get("cache_status_detailed") == "guard_miss"
        reason = ("cached only for other input sizes" if guarded else "not in the cache") + _why_traced_again()
        _lookup.failed = fields, reason
        events.emit("miss", **fields, reason=reason, seconds=seconds)
    else:
        events.emit("hit", **fields, seconds=seconds, compile_seconds=info.get("time_saved_ns", 0) / 1e9)
    return graph, info


def _try_load(load: Callable[..., Any], *args: Any, **options: Any) -> Any:
    result = load(*args, **options)
    if (result[0] if isinstance(result, tuple) else result) is None:
        events.emit("retrace", graph=_graph_name(False), index=str(CompileContext.current_compile_id() or ""))
    return result


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:_REASON_LENGTH]


def _compile(compile_graph: Callable[..., Any], *args: Any, **options: Any) -> Any:
    fields, reason = vars(_lookup).pop("failed", (None, "Inductor's graph cache is turned off"))
    if fields is None:
        fields = _identify(bool(options.get("is_backward")), None)
        events.emit("bypass", **fields, reason=reason, seconds=0.0)
    with ending.compiling():
        events.emit("compile", **fields, reason=reason)
        start = time.monotonic()
        try:
            graph = compile_graph(*args, **options)
        except Exception as error:
            events.emit("compile_failed", **fields, seconds=time.monotonic() - start, error=_summary(error))
            raise
    events.emit("compiled", **fields, seconds=time.monotonic() - start)
    return graph


def install(compile_fx: ModuleType) -> None:
    _wrap_static(compile_fx.FxGraphCache, "prepare_key", _prepare_key)
    _wrap_static(compile_fx.FxGraphCache, "load_with_key", _load_with_key)
    vars(compile_fx)["fx_codegen_and_compile"] = functools.partial(_compile, compile_fx.fx_codegen_and_compile)
    imports.after(
        "torch._functorch._aot_autograd.autograd_cache",
        lambda module: _wrap_static(module.AOTAutogradCache, "try_load", _try_load),
    )
