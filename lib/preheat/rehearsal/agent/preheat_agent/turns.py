"""Makes a node's compilers take turns where they would not all fit in its memory.

All stages compile at once in replay, which the job itself never does. A compiler needs a numbered turn, a locked file
in the node's folder, and turn n is given only while n times job.compile_memory is free. The first is always given.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from preheat_agent import settings

_POLL_SECONDS = 0.05
# For each version of control groups: the mount, the limit, the use, and the part of the use that can be dropped.
_UNIFIED = ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_LEGACY = ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def _words(path: str) -> list[str]:
    with open(path) as file:
        return file.read().split()


def _number_after(label: str, path: str) -> int:
    words = _words(path)
    return int(words[words.index(label) + 1])


def _room_in_control_groups() -> Iterator[int]:
    for line in _words("/proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, use, droppable = _LEGACY if controllers else _UNIFIED
        parts = group.split("/")
        for depth in range(len(parts), 0, -1):
            folder = mount + "/".join(parts[:depth])
            with contextlib.suppress(OSError, ValueError):  # there is no limit here
                room = int(_words(f"{folder}/{limit}")[0]) - int(_words(f"{folder}/{use}")[0])
                yield room + _number_after(droppable, f"{folder}/memory.stat")


def _free_memory() -> int:
    return min([1024 * _number_after("MemAvailable:", "/proc/meminfo"), *_room_in_control_groups()])


def _ancestry() -> Iterator[int]:
    process = os.getpid()
    while process > 1:
        yield process
        try:
            process = _number_after("PPid:", f"/proc/{process}/status")
        except OSError:
            return


class Turn:
    """Making one waits for it."""

    def __init__(self) -> None:
        self._file: int | None = None
        while not self._take():
            time.sleep(_POLL_SECONDS)

    def _take(self) -> bool:
        holders = set()
        for number in range(max(1, _free_memory() // settings.COMPILE_MEMORY)):
            file = os.open(os.path.join(settings.NODE_FOLDER, f"turn.{number}"), os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holders.add(int(os.read(file, 32).strip() or 0))
                os.close(file)
                continue
            self._file = file
            return True
        return not holders.isdisjoint(_ancestry())  # a compiler's wrapper that is Python has a turn already

    def give_to(self, process: int) -> None:
        if self._file is not None:
            os.pwrite(self._file, str(process).encode().ljust(16), 0)

    def end(self) -> None:
        if self._file is not None:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # closing is not enough: a forked worker may have it open too
            os.close(self._file)
