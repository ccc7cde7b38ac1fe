"""Counts the calls of compiled functions, which is how a job without steps is limited."""

import collections
import sys
from types import FrameType, ModuleType
from typing import Any

from preheat_agent import ending, events, settings, steps

_WRAPPER = "compile_wrapper"  # Dynamo's function around each compiled one
_calls: collections.Counter[Any] = collections.Counter()


def _is_outermost(wrapper: FrameType) -> bool:
    """A compiled function inside another is a call of its own only in the eager pass, so it counts in none."""
    frame = wrapper.f_back
    while frame is not None and frame.f_code.co_name != _WRAPPER:
        frame = frame.f_back
    return frame is None


def _count(wrapper: FrameType) -> None:
    events.emit_once("call")
    steps.count_marked_steps()
    if not settings.CALLS or not _is_outermost(wrapper):
        return
    events.become_trainer()
    # By the function's code and not its wrapper, which a job may make anew for each call.
    function = wrapper.f_locals["fn"]
    function = getattr(function, "__wrapped__", function)
    which = id(getattr(function, "__self__", None)), getattr(function, "__code__", None) or id(function)
    _calls[which] += 1
    if _calls[which] > settings.CALLS:
        ending.pause()


def install(eval_frame: ModuleType) -> None:
    choose = eval_frame._callback_from_stance  # asked at every call, eager or compiled, while nothing is traced

    def count_and_choose(callback: Any) -> Any:
        if callback and (caller := sys._getframe(1)).f_code.co_name == _WRAPPER:
            _count(caller)
        return choose(callback)

    vars(eval_frame)["_callback_from_stance"] = count_and_choose
