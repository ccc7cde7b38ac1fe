"""The part of a rehearsal that runs inside the user's Python.

It starts in every Python process of the job, compile workers and data loaders too, so it imports nothing heavy
itself: each piece is installed once the job has imported the module that the piece is about. It must never change
what PyTorch puts in a cache key.
"""

from types import ModuleType

from preheat_agent import builds, distress, events, garbage, imports, inputs, probes, settings


def start() -> None:
    distress.install()
    events.emit("start")
    imports.after("subprocess", builds.install)
    imports.after("torch", _join_torch)
    imports.after("torch._dynamo", _join_dynamo)
    imports.after("torch._inductor.compile_fx", _join_inductor)
    if settings.MODE == "record":
        inputs.watch()
    if settings.MODE == "replay":
        imports.after("torch._inductor.cpu_vec_isa", probes.install)


def _join_torch(_torch: ModuleType) -> None:
    from preheat_agent import collectives, steps

    events.emit("torch")
    collectives.install()
    steps.install()


def _join_dynamo(dynamo: ModuleType) -> None:
    dynamo.trace_rules.add(__name__)  # or Dynamo would trace the agent's own functions
    garbage.pause_while_compiling(dynamo)
    if settings.MODE == "record":
        dynamo.set_stance("force_eager")


def _join_inductor(compile_fx: ModuleType) -> None:
    from preheat_agent import graphs

    graphs.install(compile_fx)
