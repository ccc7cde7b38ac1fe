"""The part of Preheat that runs inside the user's Python: in a rehearsal, and in a real job that is watched.

It starts in every Python process of the job, compile workers and data loaders too, so it imports nothing heavy
itself: each piece is installed once the job has imported the module that the piece is about. It must never change
what PyTorch puts in a cache key.
"""

import atexit
from types import ModuleType

from preheat_agent import (
    builds,
    distress,
    events,
    garbage,
    imports,
    inputs,
    probes,
    refusals,
    seeds,
    settings,
    trackers,
)


def start() -> None:
    imports.after("subprocess", builds.install)
    imports.after("torch._inductor.compile_fx", _join_inductor)
    imports.after("torch._dynamo", _join_dynamo)
    if settings.MODE == "watch":
        return
    distress.install()
    events.emit("start")
    imports.after("torch", _join_torch)
    imports.after("torch.distributed.launcher.api", refusals.refuse_launches)
    imports.after("triton.runtime.cache", builds.note_triton_hits)
    if not settings.TRACKERS:
        trackers.install()
    if settings.KEEPS_GRADIENTS or settings.COMPARES_GRADIENTS:
        seeds.install()
    if settings.MODE == "record":
        inputs.watch()
    if settings.MODE == "replay":
        imports.after("torch._inductor.cpu_vec_isa", probes.install)


def _join_torch(torch: ModuleType) -> None:
    refusals.refuse_old_version(torch)
    from preheat_agent import collectives, steps, updates
    from preheat_step_hook import after_step

    events.emit("torch", version=torch.__version__)
    collectives.install()
    steps.install(after_step)
    updates.install()


def _join_dynamo(dynamo: ModuleType) -> None:
    dynamo.trace_rules.add(__name__)  # or Dynamo would trace the agent's own functions
    if settings.MODE == "watch":
        return
    from preheat_agent import calls
    from preheat_step_hook import after_step

    dynamo.eval_frame.skip_code(after_step.__code__)  # traced as part of its caller, but never by itself
    calls.install(dynamo.eval_frame)
    garbage.pause_while_compiling(dynamo)
    atexit.register(inputs.note_modules)  # for a job that ends before it is paused
    if settings.MODE == "record":
        dynamo.set_stance("force_eager")


def _join_inductor(compile_fx: ModuleType) -> None:
    from preheat_agent import graphs

    graphs.install(compile_fx)
