"""Keeps a script's own arguments from undoing the variables by which the runner switches trackers off."""

import functools
from types import ModuleType
from typing import Any

from preheat_agent import imports


def _disable_runs(wandb: ModuleType) -> None:
    if not hasattr(wandb, "init"):
        return  # a folder of its logs, which Python takes for a package
    init = wandb.init

    @functools.wraps(init)
    def init_disabled(*args: Any, **options: Any) -> Any:
        return init(*args, **{**options, "mode": "disabled"})

    vars(wandb)["init"] = init_disabled


def install() -> None:
    imports.after("wandb", _disable_runs)
