"""Finds the steps of a job that updates its parameters by hand, with no torch.optim optimizer.

A step lies between two backward passes if what the first one gave gradients to has other values at the second.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from preheat_agent import communication, gradients, names, steps

_SAMPLE_SIZE = 1024


def _leaves(outputs: Any) -> Iterator[torch.Tensor]:
    waiting = [getattr(output, "grad_fn", None) or getattr(output, "node", None) for output in outputs]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
            yield leaf
        waiting += (following for following, _ in node.next_functions)


def _parameters(outputs: Any) -> list[torch.Tensor]:
    leaves = list(_leaves(outputs))
    # A pipeline stage's input also takes a gradient and changes, but with every microbatch.
    declared = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
    return declared or [leaf for leaf in leaves if not communication.was_received(leaf)]


def _sample(parameter: torch.Tensor | None) -> torch.Tensor | None:
    """Of the values, since a write through `.data` leaves the version counter as it was."""
    values = gradients.local_values(parameter)
    return None if values is None else values[:: max(1, len(values) // _SAMPLE_SIZE) | 1].clone()


class _HandWrittenOptimizer:
    def __init__(self) -> None:
        self._samples: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []
        self._gradients: list[gradients.Gradient] = []

    def _has_stepped(self) -> bool:
        pairs = ((_sample(parameter()), before) for parameter, before in self._samples)
        return any(now is not None and not torch.equal(now, before) for now, before in pairs)

    @torch._disable_dynamo
    def before_backward(self, outputs: Any) -> list[torch.Tensor]:
        if self._has_stepped():
            steps.count(self, self._gradients)
        parameters = _parameters(outputs)
        samples = ((weakref.ref(each), _sample(each)) for each in parameters)
        self._samples = [(each, sample) for each, sample in samples if sample is not None]
        return parameters

    @torch._disable_dynamo
    def after_backward(self, parameters: list[torch.Tensor]) -> None:
        # By name, since a compiled graph has them in another order.
        self._gradients = gradients.measure((names.of(each), each) for each in parameters)


def install() -> None:
    run = torch.autograd._engine_run_backward
    optimizer = _HandWrittenOptimizer()

    @functools.wraps(run)
    def run_and_look(outputs: Any, *args: Any, **options: Any) -> Any:
        if steps.has_optimizer or torch._guards.TracingContext.try_get() is not None:
            return run(outputs, *args, **options)
        parameters = optimizer.before_backward(outputs)
        result = run(outputs, *args, **options)
        optimizer.after_backward(parameters)
        return result

    torch.autograd._engine_run_backward = run_and_look
