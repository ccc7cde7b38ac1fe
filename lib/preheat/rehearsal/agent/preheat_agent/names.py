"""Finds what the user calls a parameter. An optimizer knows it only by its place."""

import functools
import gc
import re
import sys
from types import FrameType

import torch

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@functools.cache
def _names_in_modules() -> dict[int, str]:
    gc.unfreeze()  # or the objects that were made before PyTorch's last import would not be listed
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    gc.freeze()
    modules = [each for each in modules if "_modules" in vars(each) and not isinstance(each, torch.fx.GraphModule)]
    inner = {id(child) for each in modules for child in each._modules.values()}
    names: dict[int, str] = {}
    for root in (each for each in modules if id(each) not in inner):
        for name, parameter in torch.nn.Module.named_parameters(root):
            names[id(parameter)] = max(names.get(id(parameter), ""), _WRAPPERS.sub("", name), key=len)
    return names


def _name_in_variables(parameter: torch.Tensor) -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "preheat_agent")):
            for name, value in [*frame.f_globals.items(), *frame.f_locals.items()]:
                if value is parameter:
                    return name
                items = value.items() if type(value) is dict else enumerate(value) if type(value) is list else ()
                if found := next((f"{name}[{key!r}]" for key, item in items if item is parameter), None):
                    return found
        frame = frame.f_back
    return None


_known: dict[int, str] = {}


def of(parameter: torch.Tensor) -> str:
    if not isinstance(parameter, torch.nn.Parameter) or id(parameter) not in _names_in_modules():
        if id(parameter) not in _known:
            _known[id(parameter)] = _name_in_variables(parameter) or f"a parameter of shape {list(parameter.shape)}"
        return _known[id(parameter)]
    return _names_in_modules()[id(parameter)]
