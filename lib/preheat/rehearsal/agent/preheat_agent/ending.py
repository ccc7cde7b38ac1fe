"""Holds the job still once it has gone far enough.

The process stays until the runner ends it, so that its peers can finish what they have under way with it.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from preheat_agent import events, inputs

before_pause: list[Callable[[], None]] = []  # each finishes something that the next pass needs
_paused = False
_compiles: list[object] = []


def _stand_still() -> NoReturn:
    while True:
        time.sleep(3600)


def pause(held: bool = False) -> NoReturn:
    """`held`: the job is short of its own limit, but needs a rank that has paused. Any thread may call this."""
    global _paused
    if not held:
        for finish in before_pause:
            finish()
    _paused = True
    while held and _compiles:  # or its kernels would be cut off half-written
        time.sleep(0.05)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # it may be closed, or any object of the job's own
            stream.flush()
    inputs.note_modules()
    events.emit("pause", held=held)
    _stand_still()


def stop_if_paused() -> None:
    """For the job's other threads."""
    if _paused and not _compiles:
        _stand_still()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    stop_if_paused()
    _compiles.append(None)
    try:
        yield
    finally:
        _compiles.pop()
