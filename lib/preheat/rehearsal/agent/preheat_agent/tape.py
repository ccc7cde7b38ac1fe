"""What a rank received in the record pass, for the replay pass to receive again.

Receives of the same kind (the key) are answered in the order in which they were asked for. The values go straight to
a file, so a tape costs no memory.
"""

import collections
import ctypes
import itertools
import json
import os
import threading
from dataclasses import dataclass
from typing import Any

import torch

from preheat_agent import settings

# Integers and small tensors steer a job (sizes, pickled objects, flags), so they are kept long after the rest is not.
_SMALL_BYTES = 4096
_BULK_BUDGET = 64 << 20
_BUDGET = 240 << 20


def _claim_tape() -> str:
    """A wrapper script can run several distributed programs in turn. The n-th of each pass gets the n-th tape."""
    for number in itertools.count():
        try:
            os.mkdir(os.path.join(settings.PASS_FOLDER, f"tape.{number}"))
        except FileExistsError:
            continue
        return os.path.join(settings.RANK_FOLDER, f"tape.{number}")
    raise AssertionError


def _memory_of(tensor: torch.Tensor) -> Any:
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


@dataclass
class Slot:
    key: str
    position: int


class Recorder:
    def __init__(self) -> None:
        path = _claim_tape()
        self._index = os.open(path + ".index", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._values = open(path + ".values", "wb")  # noqa: SIM115  (open until the process is ended)
        self._counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def reserve(self, key: str) -> Slot:
        """Takes a place when the receive is asked for. It is filled later, once the job has waited for it."""
        with self._lock:
            self._counts[key] += 1
            return Slot(key, self._counts[key] - 1)

    def fill(self, slot: Slot, tensor: torch.Tensor, source: int | None) -> None:
        with self._lock:
            offset = self._values.tell()
            steers = tensor.nbytes <= _SMALL_BYTES or not (tensor.is_floating_point() or tensor.is_complex())
            kept = offset + tensor.nbytes <= (_BUDGET if steers else _BULK_BUDGET)
            if kept and tensor.nbytes:
                values = tensor.detach().cpu().contiguous()
                self._values.write(_memory_of(values))
                self._values.flush()
            entry = [slot.key, slot.position, offset if kept else None, source]
            os.write(self._index, json.dumps(entry).encode() + b"\n")


@dataclass
class Answer:
    filled: bool = False  # the record pass had this receive, and its values were kept
    source: int | None = None


class Player:
    def __init__(self) -> None:
        path = _claim_tape()
        self._entries: dict[tuple[str, int], tuple[int | None, int | None]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()
        if not os.path.exists(path + ".index"):
            return
        self._values = open(path + ".values", "rb")  # noqa: SIM115  (open until the process is ended)
        with open(path + ".index", "rb") as index:
            for key, position, offset, source in map(json.loads, index):
                self._entries[key, position] = (offset, source)

    def answer(self, key: str, tensor: torch.Tensor) -> Answer:
        """Copies the next receive of this kind into `tensor`, if the tape has its values."""
        with self._lock:
            self._counts[key] += 1
            entry = self._entries.get((key, self._counts[key] - 1))
            if entry is None:
                return Answer()
            offset, source = entry
            if offset is not None and tensor.nbytes:
                values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                self._values.seek(offset)
                self._values.readinto(_memory_of(values))
                tensor.copy_(values)
            return Answer(offset is not None, source)
