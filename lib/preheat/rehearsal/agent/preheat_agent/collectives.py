"""Stands between the job and its process groups.

Every way to communicate (torch.distributed's functions, pipelines, DTensor, DDP, FSDP2, compiled collectives) ends in
an operator of the c10d namespace. Overriding those leaves the real groups in place, so cache keys are the job's own.

NCCL differs from gloo in two ways here. A synchronous collective runs on the current stream and returns no Work. And
between the start and the end of coalescing, calls are only collected: the Work that the end returns is that of all.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from preheat_agent import ending, events, holding, settings, streams, tape, works
from preheat_agent.communication import BARRIERS, RECEIVES, Call

_NOTE_BYTES = 200

_library: Any = None  # the overrides last as long as this object
_recorder = functools.cache(tape.Recorder)
_player = functools.cache(tape.Player)


@dataclass
class _Batch:
    """Calls that complete together."""

    calls: list[Call] = field(default_factory=list)
    slots: list[tuple[tape.Slot, torch.Tensor]] = field(default_factory=list)
    holds: bool = False  # in replay: waiting for it ends the pass


_coalescing: dict[str, _Batch] = {}  # by group


def _tape(batch: _Batch, source: int | None) -> None:
    copies = [(slot, streams.host_copy(tensor) if slot.offset is not None else None) for slot, tensor in batch.slots]

    def write() -> None:
        for slot, values in copies:
            _recorder().fill(slot, values, source)

    streams.when_reached(batch.calls, write)


def _followed(batch: _Batch, real: Any) -> Any:
    """The Work to give the job in place of the real one."""
    if real is not None:
        return works.Work(batch.calls, real, functools.partial(_tape, batch))
    _tape(batch, None)
    return None


def _follow(call: Call, boxed_work: Any) -> Any:
    batch = _coalescing.get(call.group.group_name) or _Batch()
    batch.calls.append(call)
    if settings.MODE == "record":
        batch.slots += [(_recorder().reserve(call.key(tensor), tensor), tensor) for tensor in call.received]
    real = None if boxed_work is None else dist.Work.unbox(boxed_work)
    # A receive has no Work only while it is coalesced. If C++ began that, its end cannot be seen, and it is not taped.
    if call.group.group_name in _coalescing or (real is None and call.name in RECEIVES):
        return boxed_work
    work = _followed(batch, real)
    return boxed_work if work is None else work.boxed()


def _replayed(batch: _Batch, source: int | None = None) -> Any:
    if batch.holds or source is not None:
        return works.Work(batch.calls, None, (lambda _: ending.pause(held=True)) if batch.holds else None, source)
    return works.finished([tensor for call in batch.calls for tensor in call.first])


def _replay(call: Call) -> Any:
    source = None
    for tensor in [] if call.is_captured() else call.received:
        answer = _player().answer(call.key(tensor), tensor)
        source = answer.source
        if not answer.filled and not call.keeps_own_values():
            tensor.zero_()
    own = _Batch([call], holds=holding.holds_in_replay(call))
    if batch := _coalescing.get(call.group.group_name):
        batch.calls.append(call)
        batch.holds |= own.holds
    return _replayed(own, source).boxed()


def _kernel(name: str, operator: Any, note_file: int) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]
    returns = len(operator._schema.returns)  # nothing, a Work, or the tensors and a Work

    @torch._disable_dynamo
    def kernel(keys: Any, *values: Any) -> Any:
        # redispatch lets go of the GIL, which the back end's threads may need before the call can return.
        real = functools.partial(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), *values)
        if keys.has(torch._C.DispatchKey.Meta):  # a compiler is tracing
            return real()
        events.become_trainer()
        ending.stop_if_paused()
        call = Call(name, dict(zip(names, values, strict=False)))
        holding.calls_made += 1
        # A note that the runner can read even when this process is stopped.
        os.pwrite(note_file, f"{call.describe()}, its number {holding.calls_made}\n".encode().ljust(_NOTE_BYTES), 0)
        if settings.MODE == "replay":
            if name not in BARRIERS:
                return (values[0], _replay(call)) if returns == 2 else _replay(call)
            # Barriers stay real: a job may use one to order its ranks' file accesses.
            return ending.pause(held=True) if holding.holds_in_replay(call) else real()
        if not holding.needs_waits() or call.is_captured():
            return real()
        with holding.waiting_for([call]):  # a back end may wait here, as NCCL does when it first connects
            result = real()
        if returns == 2:
            return result[0], _follow(call, result[1])
        return _follow(call, result) if returns else result

    return kernel


def _follow_coalescing() -> None:
    start, end = dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing

    def start_batch(group: Any, device: Any) -> None:
        _coalescing[group.group_name] = _Batch()
        if settings.MODE != "replay":
            start(group, device)

    def end_batch(group: Any, device: Any) -> Any:
        batch = _coalescing.pop(group.group_name, _Batch())
        if settings.MODE == "replay":
            return _replayed(batch)
        if not batch.calls:
            return end(group, device)
        with holding.waiting_for(batch.calls):
            real = end(group, device)
        return _followed(batch, real)

    dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing = start_batch, end_batch


def install() -> None:
    global _library
    if not dist.is_available():
        return
    _library = torch.library.Library("c10d", "IMPL")
    note_file = settings.open_in_pass("collective", 0)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "c10d" or "." in name:
            continue
        operator = getattr(torch.ops.c10d, name).default
        if any(argument.name == "process_group" for argument in operator._schema.arguments):
            _library.impl(operator, _kernel(name, operator, note_file), "BackendSelect", with_keyset=True)
    _follow_coalescing()
