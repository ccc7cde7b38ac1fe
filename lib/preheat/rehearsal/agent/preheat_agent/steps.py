"""Counts optimizer steps, and holds the job still once it has taken enough."""

import sys
import time
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from preheat_agent import events, inputs, settings

_steps: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


@torch._disable_dynamo
def _after_step(optimizer: Any, *_: object) -> None:
    events.become_trainer()
    furthest = max(_steps.values(), default=0)
    _steps[optimizer] = count = _steps.get(optimizer, 0) + 1
    if count > furthest:
        events.emit("step", step=count)
    # With several optimizers, the step is over when the last has stepped. One that steps rarely is not waited for.
    if settings.STEPS and (count > settings.STEPS or min(_steps.values()) >= settings.STEPS):
        _pause()


def _pause() -> None:
    """The process stays until the runner ends it, so that its peers can finish what they have under way with it."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    inputs.note_modules()
    events.emit("pause")
    while True:
        time.sleep(3600)


def install() -> None:
    register_optimizer_step_post_hook(_after_step)
