"""Ends the pass for a rank that never reaches its own limit, such as a frozen stage, because its peers have paused.

With real communication, a thread looks whether the rank has long been waiting for one that the runner lists as paused.
In replay nothing waits, so the rank pauses at the call that held it in the record pass.
"""

import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import Iterator

from preheat_agent import ending, settings
from preheat_agent.communication import Call

_LOOK_SECONDS = 0.25
# What a rank sent before it paused may still be on its way.
_LEAST_WAIT_SECONDS = 2.0
_LEAST_LOOKS = 4

_waits: dict[object, tuple[float, list[Call]]] = {}
calls_made = 0


@functools.cache
def _recorded() -> tuple[list[str], int] | None:
    """The calls that held the rank in the record pass, and how many it had made by then."""
    try:
        with open(settings.program_file("held")) as file:
            return json.load(file)
    except FileNotFoundError:
        return None


def needs_waits() -> bool:
    """Whether waits must be reported. In a proof that is only so for a rank that will be held."""
    return settings.MODE == "record" or _recorded() is not None


def holds_in_replay(call: Call) -> bool:
    if (recorded := _recorded()) is None:
        return False
    identities, count = recorded
    return call.identity in identities or calls_made > 2 * count  # the compiled job may communicate differently


def _paused_ranks() -> set[int]:
    try:
        descriptor = os.open(os.path.join(settings.PASS_FOLDER, "paused"), os.O_RDONLY)
    except FileNotFoundError:
        return set()
    with open(descriptor) as file:
        return set(map(int, file.read().split()))


def _look() -> None:
    looks: dict[object, int] = {}
    while True:
        time.sleep(_LOOK_SECONDS)
        if not _waits or not (paused := _paused_ranks()):
            continue
        for wait, (start, calls) in list(_waits.items()):
            if all(paused.isdisjoint(call.partners()) for call in calls):
                continue
            looks[wait] = looks.get(wait, 0) + 1
            if looks[wait] >= _LEAST_LOOKS and time.monotonic() - start >= _LEAST_WAIT_SECONDS:
                if settings.MODE == "record":
                    with open(settings.program_file("held"), "w") as file:
                        json.dump([[call.identity for call in calls], calls_made], file)
                ending.pause(held=True)


@functools.cache
def _start_looking() -> None:
    threading.Thread(target=_look, name="preheat-holding", daemon=True).start()


@contextlib.contextmanager
def waiting_for(calls: list[Call]) -> Iterator[None]:
    _start_looking()
    wait = object()
    _waits[wait] = (time.monotonic(), calls)
    try:
        yield
    finally:
        del _waits[wait]
        ending.stop_if_paused()
