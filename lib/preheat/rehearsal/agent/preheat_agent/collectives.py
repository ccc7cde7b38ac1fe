"""Stands between the job and its process groups.

Every way to communicate (torch.distributed's functions, pipelines, DTensor, DDP, FSDP2, compiled collectives) ends in
an operator of the c10d namespace. Overriding those leaves the real groups in place, so cache keys are the job's own.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from preheat_agent import events, settings, tape

# Barriers stay real in replay: a job may use one to order its ranks' file accesses.
_BARRIERS = {"barrier", "monitored_barrier_"}
_NOTE_BYTES = 200

_library: Any = None  # the overrides last as long as this object
_works: list[Any] = []  # PyTorch holds only the C++ half of a Work that is written in Python


def _tensors(value: Any) -> list[torch.Tensor]:
    return [value] if isinstance(value, torch.Tensor) else [tensor for item in value for tensor in _tensors(item)]


class _Call:
    """One use of an operator. All but sends and barriers receive into their first argument."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.name = name
        self.group = dist.ProcessGroup.unbox(arguments["process_group"])
        self.peer = arguments.get("src", arguments.get("dst", arguments.get("root_rank")))
        self.tag = arguments.get("tag")
        self.first = _tensors(next(iter(arguments.values())))
        receives = name != "send" and name not in _BARRIERS
        self.received = [tensor.data for tensor in self.first if receives and tensor.layout == torch.strided]

    def key(self, tensor: torch.Tensor) -> str:
        return f"{self.group.group_name} {self.name} {self.peer} {self.tag} {tensor.dtype} {tensor.numel()}"

    def keeps_own_values(self) -> bool:
        """Whether the buffer already holds something like the result."""
        is_root = self.name == "broadcast_" and self.peer == self.group.rank()
        return is_root or self.name in ("allreduce_", "allreduce_coalesced_", "reduce_")

    def describe(self) -> str:
        peer = "" if self.peer is None else f", peer {self.peer}"
        size = "" if self.name in _BARRIERS else f" of {sum(tensor.numel() for tensor in self.first)} elements"
        return f"{self.name.strip('_')}{size} in group {self.group.group_name} ({self.group.size()} ranks{peer})"


class _Work(dist.Work if dist.is_available() else object):  # type: ignore[misc]
    """Stands in for a real Work, or for none. Once done it keeps no tensor alive."""

    def __init__(
        self, call: _Call, real: Any, when_done: Callable[[int | None], None] | None, source: int | None
    ) -> None:
        super().__init__()
        self._results = [weakref.ref(tensor) for tensor in call.first]
        self._from_any = call.name == "recv_any_source_"
        self._real, self._when_done, self._source = real, when_done, source
        _works.append(self)

    def wait(self, *timeout: Any, **options: Any) -> bool:
        real, when_done = self._real, self._when_done
        if real is not None:
            real.wait(*timeout, **options)
            self._source = real._source_rank() if self._from_any else None
        self._real = self._when_done = None
        if when_done is not None:
            when_done(self._source)
        return True

    def is_completed(self) -> bool:
        return (self._real is None or self._real.is_completed()) and self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return [tensor for reference in self._results if (tensor := reference()) is not None]

    def get_future(self) -> Any:
        real = self._real
        self.wait()
        return _finished(self.result()).get_future() if real is None else real.get_future()

    def _source_rank(self) -> int:
        return self._source or 0

    source_rank = _source_rank


def _finished(results: list[torch.Tensor]) -> Any:
    future = torch.futures.Future()
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future)


@functools.cache
def _recorder() -> tape.Recorder:
    return tape.Recorder()


@functools.cache
def _player() -> tape.Player:
    return tape.Player()


def _record(call: _Call, boxed_work: Any) -> Any:
    slots = [(_recorder().reserve(call.key(tensor)), tensor) for tensor in call.received]

    def fill(source: int | None) -> None:
        for slot, tensor in slots:
            _recorder().fill(slot, tensor, source)

    real = None if boxed_work is None else dist.Work.unbox(boxed_work)
    if real is None:  # a call that was synchronous
        fill(None)
        return boxed_work
    return _Work(call, real, fill, None).boxed()


def _replay(call: _Call) -> Any:
    source = None
    for tensor in call.received:
        answer = _player().answer(call.key(tensor), tensor)
        source = answer.source
        if not answer.filled and not call.keeps_own_values():
            tensor.zero_()
    return (_finished(call.first) if source is None else _Work(call, None, None, source)).boxed()


class _LastCollective:
    """A note that the runner can read even when this process is stopped."""

    def __init__(self) -> None:
        self._file = settings.open_in_pass("collective", 0)
        self._count = 0

    def note(self, call: _Call) -> None:
        self._count += 1
        os.pwrite(self._file, f"{call.describe()}, its number {self._count}\n".encode().ljust(_NOTE_BYTES), 0)


def _kernel(name: str, operator: Any, last: _LastCollective) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]
    returns_tensors = len(operator._schema.returns) == 2

    @torch._disable_dynamo
    def kernel(keys: Any, *values: Any) -> Any:
        # redispatch lets go of the GIL, which the back end's threads may need before the call can return.
        real = functools.partial(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), *values)
        if keys.has(torch._C.DispatchKey.Meta):  # a compiler is tracing
            return real()
        events.become_trainer()
        call = _Call(name, dict(zip(names, values, strict=False)))
        last.note(call)
        if settings.MODE == "replay" and name not in _BARRIERS:
            return (values[0], _replay(call)) if returns_tensors else _replay(call)
        result = real()
        if settings.MODE != "record" or not call.received:
            return result
        return (result[0], _record(call, result[1])) if returns_tensors else _record(call, result)

    return kernel


def install() -> None:
    global _library
    if not dist.is_available():
        return
    _library = torch.library.Library("c10d", "IMPL")
    last = _LastCollective()
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "c10d" or "." in name:
            continue
        operator = getattr(torch.ops.c10d, name).default
        if any(argument.name == "process_group" for argument in operator._schema.arguments):
            _library.impl(operator, _kernel(name, operator, last), "BackendSelect", with_keyset=True)
