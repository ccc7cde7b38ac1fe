"""Tells what happens, as JSON lines that all of a rank's processes append to one file."""

import contextlib
import functools
import json
import os
import time

from preheat_agent import settings

_PATH = os.path.join(settings.PASS_FOLDER, "events")
_WATCHED = {"watching", "compile", "compile_failed", "build"}
_trainer = 0


def _append(path: str, event: dict[str, object]) -> None:
    line = json.dumps(event, ensure_ascii=False, default=str) + "\n"
    # Opened each time, since a job or a worker may close every descriptor that it does not know.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, line.encode(errors="replace"))
    finally:
        os.close(descriptor)


def _rank() -> int:
    values = (os.environ.get(name, "") for name in ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"))
    return next((int(value) for value in values if value.isdecimal()), 0)


def emit(kind: str, **fields: object) -> None:
    event = {"event": kind, "pass": settings.PASS, "time": time.time(), "pid": os.getpid(), **fields}
    if settings.MODE != "watch":
        _append(_PATH, event)
    elif kind in _WATCHED:
        with contextlib.suppress(OSError):  # a full disk is no reason to end the real job
            os.makedirs(settings.WATCH_FOLDER, exist_ok=True)
            # A file for each host too, since appends from two hosts can overwrite each other.
            name = f"{_rank()}.{os.uname().nodename}.watch.jsonl"
            _append(os.path.join(settings.WATCH_FOLDER, name), {**event, "rank": _rank()})


@functools.cache
def emit_once(kind: str) -> None:
    emit(kind)


def is_trainer() -> bool:
    return _trainer == os.getpid()


def become_trainer() -> None:
    """Marks this process, among the rank's, as the one that communicates and steps."""
    global _trainer
    if not is_trainer():
        _trainer = os.getpid()
        emit("trainer", program=settings.program_number())
