"""The one function of the agent that Dynamo traces, and so the one outside its package.

A call into the agent ends the graph. If an optimizer's step is compiled as part of a larger graph, the rehearsal would
then compile two graphs where the job has one. There the hook only leaves a mark, which Dynamo sets after the graph has
run and which is in no cache key.
"""

from typing import Any

import torch

from preheat_agent import steps


def after_step(optimizer: Any, _args: object, _options: object) -> None:
    if torch.compiler.is_dynamo_compiling() and hasattr(optimizer, "_preheat_mark"):
        optimizer._preheat_mark.stepped = True
    else:
        steps.after_step(optimizer)
