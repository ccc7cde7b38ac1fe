"""Stand-ins for the Work objects by which a job waits for its communication."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from preheat_agent import holding
from preheat_agent.communication import Call

_works: list[Any] = []  # PyTorch holds only the C++ half of a Work that is written in Python
_open_sends: list["Work"] = []


def finished(results: list[torch.Tensor]) -> Any:
    """A Work whose wait makes the waiting stream follow all that the current one has been given so far."""
    future = torch.futures.Future(devices=list({tensor.device for tensor in results if tensor.is_cuda}))
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future)


class Work(dist.Work if dist.is_available() else object):  # type: ignore[misc]
    """Stands in for a real Work, or for none. `when_done` gets the sender of a receive from any rank.

    Once done it keeps no tensor alive.
    """

    def __init__(
        self,
        calls: list[Call],
        real: Any = None,
        when_done: Callable[[int | None], None] | None = None,
        source: int | None = None,
    ) -> None:
        super().__init__()
        self._results = [weakref.ref(tensor) for call in calls for tensor in call.first]
        self._calls, self._real, self._when_done, self._source = calls, real, when_done, source
        _works.append(self)
        if real is not None and all(call.name == "send" for call in calls):
            # With NCCL a job need never wait for a send.
            _open_sends[:] = [each for each in _open_sends if not each.is_completed()]
            _open_sends.append(self)

    def wait(self, *timeout: Any, **options: Any) -> bool:
        calls, real, when_done = self._calls, self._real, self._when_done
        if real is not None:
            with holding.waiting_for(calls):
                real.wait(*timeout, **options)
            self._source = real._source_rank() if calls[0].name == "recv_any_source_" else None
        self._calls, self._real, self._when_done = [], None, None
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
        return finished(self.result()).get_future() if real is None else real.get_future()

    def _source_rank(self) -> int:
        return self._source or 0

    source_rank = _source_rank
