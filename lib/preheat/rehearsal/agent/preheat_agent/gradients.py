"""Compares each step's gradients in the proof with those of the eager pass, and finds values that are not finite.

A gradient is kept as a sketch: each value gets a random sign, and is added to one of 256 sums. The distance between two
sketches is, within about a tenth, that between their gradients, whatever structure those have.
"""

import functools
import marshal
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from preheat_agent import events, names, settings

_WIDTH = 256
_BLOCK = 1 << 20
_MOST_STEPS_COMPARED = 64
# A gradient that is zero in theory, such as that of an attention key's bias, is all rounding. So none is measured
# against less than this share of what a typical gradient of its size has.
_LEAST_SHARE = 0.01
_ZEROS = [0.0] * _WIDTH


@dataclass
class Gradient:
    key: int | str  # the same in every pass
    parameter: torch.Tensor
    size: int
    sketch: list[float]


def local_values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """This rank's part, flat and real. None for a tensor that has no values of its own to look at."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
        return None
    values = tensor.detach()
    if values.layout == torch.sparse_coo:
        values = values.coalesce().values()
    if values.layout != torch.strided or values.untyped_storage().size() == 0:  # FSDP frees a parameter so
        return None
    return (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(-1)


@functools.cache
def _signs(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return (2 * torch.randint(2, (_BLOCK,), generator=generator, device="cpu") - 1).to(device, dtype)


def _sketch(values: torch.Tensor) -> list[float]:
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    sums = torch.zeros(_WIDTH, dtype=dtype, device=values.device)
    for number, block in enumerate(values.split(_BLOCK)):
        signed = block.to(dtype) * _signs(values.device, dtype)[: len(block)]
        if missing := -len(block) % _WIDTH:
            signed = torch.nn.functional.pad(signed, (0, missing))
        # Blocks share their signs, so each is turned, or equal blocks would add up as if they were one.
        sums += signed.view(len(signed) // _WIDTH, _WIDTH).sum(0).roll(number)
    sketch: list[float] = sums.tolist()
    only_the_sums_overflowed = not math.isfinite(sum(sketch)) and bool(values.to(dtype).isfinite().all())
    return _ZEROS if only_the_sums_overflowed else sketch


def measure(parameters: Iterable[tuple[int | str, torch.Tensor]]) -> list[Gradient]:
    """Parameters with one key count as one."""
    if settings.MODE == "replay" or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return []
    measured: dict[int | str, Gradient] = {}
    for key, parameter in parameters:
        if parameter.grad is None:  # as zero, since it may have one in the other pass
            measured.setdefault(key, Gradient(key, parameter, 0, _ZEROS))
        elif (values := local_values(parameter.grad)) is not None:
            gradient = measured.setdefault(key, Gradient(key, parameter, 0, _ZEROS))
            sketch = _sketch(values)
            gradient.sketch = list(map(sum, zip(gradient.sketch, sketch, strict=True))) if gradient.size else sketch
            gradient.size += len(values)
    return list(measured.values())


def _compare(step: int, measured: list[Gradient], eager: dict[int | str, list[float]]) -> None:
    norms = {key: math.hypot(*sketch) for key, sketch in eager.items()}
    typical = math.hypot(*norms.values()) / math.sqrt(sum(each.size for each in measured) or 1)

    def difference(gradient: Gradient) -> float:
        distance = math.dist(gradient.sketch, eager.get(gradient.key, _ZEROS))
        scale = max(
            norms.get(gradient.key, 0), _LEAST_SHARE * typical * math.sqrt(gradient.size or gradient.parameter.numel())
        )
        return min(distance / scale, 1e30) if scale else float(distance > 0)

    worst = max(measured, key=difference)
    size = difference(worst)
    if size or any(each.size for each in measured):
        events.emit("gradients", step=step, difference=size, parameter=_name(worst) if size else "")


def _name(gradient: Gradient) -> str:
    return gradient.key if isinstance(gradient.key, str) else names.of(gradient.parameter)


def check(stepper: int, step: int, measured: list[Gradient]) -> None:
    if not measured:
        return
    if bad := next((each for each in measured if not all(map(math.isfinite, each.sketch))), None):
        events.emit("non_finite", step=step, parameter=_name(bad))
        return
    path = settings.program_file(f"gradients.{stepper}.{step}")
    if settings.KEEPS_GRADIENTS and step <= _MOST_STEPS_COMPARED:
        with open(path, "wb") as kept:
            marshal.dump({each.key: each.sketch for each in measured}, kept)
    if settings.COMPARES_GRADIENTS and os.path.exists(path):
        with open(path, "rb") as file:
            _compare(step, measured, marshal.load(file))
