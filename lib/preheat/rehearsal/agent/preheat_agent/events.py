"""Tells the runner what happens, as JSON lines that all of a rank's processes append to one file."""

import json
import os
import time

from preheat_agent import settings

_PATH = os.path.join(settings.PASS_FOLDER, "events")
_trainer = 0


def emit(kind: str, **fields: object) -> None:
    event = {"event": kind, "pass": settings.PASS, "time": time.time(), "pid": os.getpid(), **fields}
    line = json.dumps(event, ensure_ascii=False, default=str) + "\n"
    # Opened each time, since a job or a worker may close every descriptor that it does not know.
    descriptor = os.open(_PATH, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, line.encode(errors="replace"))
    finally:
        os.close(descriptor)


def is_trainer() -> bool:
    return _trainer == os.getpid()


def become_trainer() -> None:
    """Marks this process, among the rank's, as the one that communicates and steps."""
    global _trainer
    if not is_trainer():
        _trainer = os.getpid()
        emit("trainer")
