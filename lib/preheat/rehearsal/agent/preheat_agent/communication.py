"""One use of a c10d operator."""

import collections
import functools
from typing import Any

import torch
import torch.distributed as dist

BARRIERS = {"barrier", "monitored_barrier_"}
RECEIVES = {"recv_", "recv_any_source_"}

_counts: collections.Counter[str] = collections.Counter()
_receive_buffers: set[int] = set()


def _tensors(value: Any) -> list[torch.Tensor]:
    return [value] if isinstance(value, torch.Tensor) else [tensor for item in value for tensor in _tensors(item)]


def was_received(tensor: torch.Tensor) -> bool:
    """Whether another rank has sent something into this tensor's memory."""
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.data_ptr() in _receive_buffers


class Call:
    """All but sends and barriers receive into their first argument."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.name = name
        self.group = dist.ProcessGroup.unbox(arguments["process_group"])
        self.peer = arguments.get("src", arguments.get("dst", arguments.get("root_rank")))
        self.first = _tensors(next(iter(arguments.values())))
        self.kind = f"{self.group.group_name} {name} {self.peer} {arguments.get('tag')}"
        _counts[self.kind] += 1
        self.identity = f"{self.kind} {_counts[self.kind]}"  # the same in every pass
        if name in RECEIVES:
            _receive_buffers.update(tensor.data_ptr() for tensor in self.received)

    @functools.cached_property
    def received(self) -> list[torch.Tensor]:
        receives = self.name != "send" and self.name not in BARRIERS
        return [tensor.data for tensor in self.first if receives and tensor.layout == torch.strided]

    @property
    def gpu(self) -> torch.device | None:
        return next((tensor.device for tensor in self.first if tensor.is_cuda), None)

    def is_captured(self) -> bool:
        """Whether it goes into a CUDA graph of the job's own, so that nothing is received now."""
        return self.gpu is not None and torch.cuda.is_current_stream_capturing()

    def forget_tensors(self) -> None:
        """So that a GPU's memory is freed when the job lets go of it, however far the host runs ahead."""
        self.first, self.received = [], []

    def key(self, tensor: torch.Tensor) -> str:
        return f"{self.kind} {tensor.dtype} {tensor.numel()}"

    def keeps_own_values(self) -> bool:
        """Whether the buffer already holds something like the result."""
        is_root = self.name == "broadcast_" and self.peer == self.group.rank()
        return is_root or self.name in ("allreduce_", "allreduce_coalesced_", "reduce_")

    def partners(self) -> list[int]:
        """The ranks of the world that it needs. Empty for a group that torch.distributed does not know."""
        try:
            ranks = dist.get_process_group_ranks(self.group)
        except (KeyError, ValueError):
            return []
        return [ranks[self.peer]] if self.name in ("send", "recv_") else ranks

    def describe(self) -> str:
        peer = "" if self.peer is None else f", peer {self.peer}"
        size = "" if self.name in BARRIERS else f" of {sum(tensor.numel() for tensor in self.first)} elements"
        return f"{self.name.strip('_')}{size} in group {self.group.group_name} ({self.group.size()} ranks{peer})"
