"""Ends a job that cannot be rehearsed, and says what to do instead."""

import re
import sys
from types import ModuleType
from typing import Any, NoReturn

from preheat_agent import events

_OLDEST = (2, 10)


def _refuse(reason: str) -> NoReturn:
    events.emit("refusal", reason=reason)
    sys.exit(f"preheat: {reason}")


def refuse_old_version(torch: ModuleType) -> None:
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        _refuse(f"the job has PyTorch {torch.__version__}, which cannot be rehearsed; use {oldest} or later")


def refuse_launches(launcher: ModuleType) -> None:
    """For torchrun behind a wrapper, where the runner cannot see it. Every rank would start all the ranks again."""

    def launch_agent(_config: Any, entrypoint: Any, args: list[Any], *_rest: Any, **_options: Any) -> NoReturn:
        import shlex

        worker = "python train.py"
        if isinstance(entrypoint, str):
            words = [entrypoint, *map(str, args)]
            worker = shlex.join(["python", *words[2:]] if words[:2] == [sys.executable, "-u"] else words)
        _refuse(f"the command starts torchrun, but Preheat starts each rank itself; use: -- {worker}")

    vars(launcher)["launch_agent"] = launch_agent
