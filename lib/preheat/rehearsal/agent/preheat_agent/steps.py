"""Counts optimizer steps, and ends the job's pass once it has taken enough."""

import functools
import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from preheat_agent import ending, events, gradients, settings


@dataclass
class Stepper:
    """An optimizer, or whatever else updates parameters. They are numbered in the order of their first steps."""

    number: int = field(default_factory=itertools.count().__next__)
    steps: int = 0


class _Mark:
    """An object of its own, since Dynamo drops what is written to an optimizer's attributes."""

    stepped = False


_steppers: "weakref.WeakKeyDictionary[Any, Stepper]" = weakref.WeakKeyDictionary()
_traceable: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the optimizers whose step can be part of a larger graph
_made: "weakref.WeakSet[Any]" = weakref.WeakSet()
has_optimizer = False


def count(owner: object, measured: list[gradients.Gradient]) -> None:
    """Does not return from the last step of the pass."""
    events.become_trainer()
    furthest = max((each.steps for each in _steppers.values()), default=0)
    if owner not in _steppers:
        _steppers[owner] = Stepper()
    stepper = _steppers[owner]
    stepper.steps += 1
    gradients.check(stepper.number, stepper.steps, measured)
    if stepper.steps > furthest:
        events.emit("step", step=stepper.steps)
    # With several optimizers, the step is over when the last has stepped. One that steps rarely is not waited for.
    slowest = min(each.steps for each in _steppers.values()) if all(each in _steppers for each in _made) else 0
    if settings.STEPS and (stepper.steps > settings.STEPS or slowest >= settings.STEPS):
        ending.pause()


@torch._disable_dynamo
def after_step(optimizer: Any) -> None:
    # With loss scaling, a fused optimizer is called for a step that overflowed too, and leaves it out by itself.
    overflowed = getattr(optimizer, "found_inf", None)
    parameters = [each for group in getattr(optimizer, "param_groups", []) for each in group["params"]]
    left_out = isinstance(overflowed, torch.Tensor) and bool(overflowed)
    count(optimizer, [] if left_out else gradients.measure(enumerate(parameters)))


def count_marked_steps() -> None:
    """Those that ran inside a graph since the last call. Their gradients may be gone by now, and are not checked."""
    for optimizer in list(_traceable) if _traceable else ():
        if optimizer._preheat_mark.stepped:
            optimizer._preheat_mark.stepped = False
            count(optimizer, [])


def _ends_graphs(step: Any) -> bool:
    """Most of PyTorch's own optimizers have a wrapper that breaks the graph on both sides of the step."""
    return step is not None and (
        getattr(getattr(step, "__code__", None), "co_name", "") == "_use_grad"
        or _ends_graphs(getattr(step, "__wrapped__", None))
    )


def install(hook: Any) -> None:
    register_optimizer_step_post_hook(hook)
    add_group = Optimizer.add_param_group

    @torch._disable_dynamo
    @functools.wraps(add_group)
    def add_group_and_note(optimizer: Any, *args: Any, **options: Any) -> None:
        global has_optimizer
        has_optimizer = True
        _made.add(optimizer)
        events.emit_once("optimizer")
        if not _ends_graphs(type(optimizer).step):
            optimizer._preheat_mark = _Mark()
            _traceable.add(optimizer)
        add_group(optimizer, *args, **options)

    Optimizer.add_param_group = add_group_and_note
