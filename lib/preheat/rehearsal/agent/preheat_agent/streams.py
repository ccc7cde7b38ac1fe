"""Reads what a GPU has received without making the host wait for it.

With NCCL, waiting for a Work only makes the current stream wait. The host runs on, and may have to: it can be about to
send, on another stream, what the peer needs first. So the values are copied in stream order, before the job can
overwrite them, and a thread takes them once the stream has got that far.
"""

import atexit
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

from preheat_agent import ending, holding
from preheat_agent.communication import Call

_queue: "queue.Queue[tuple[Any, list[Call], Callable[[], None]]]" = queue.Queue()


def _serve() -> None:
    while True:
        event, calls, action = _queue.get()
        try:
            with holding.waiting_for(calls):
                event.synchronize()
            action()
        except Exception as error:  # the job meets a failed GPU by itself, and a gap in the tape only costs time
            print(f"preheat: a receive is missing from the tape: {error}")
        finally:
            del event, calls, action
            _queue.task_done()


@functools.cache
def _start_serving() -> None:
    threading.Thread(target=_serve, name="preheat-streams", daemon=True).start()
    ending.before_pause.append(_queue.join)
    atexit.register(_queue.join)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous. For a GPU's tensor, it has its values only in an action that is given to `when_reached` later."""
    if not tensor.is_cuda:
        return tensor.cpu().contiguous()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return copy.copy_(tensor, non_blocking=True)


def when_reached(calls: list[Call], action: Callable[[], None]) -> None:
    """Runs the action once the current stream has got past its wait for these calls; at once if they use no GPU."""
    gpu = next((call.gpu for call in calls if call.gpu is not None), None)
    if gpu is None:
        action()
        return
    _start_serving()
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(gpu))
    for call in calls:
        call.forget_tensors()
    _queue.put((event, calls, action))
