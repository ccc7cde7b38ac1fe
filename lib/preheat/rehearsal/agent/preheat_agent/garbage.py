"""Keeps Python's cycle collector from walking PyTorch's million objects while it imports and compiles.

Outside those two, collection is as the job has it, but a cycle among objects that are older than such an import stays.
"""

import gc
from types import ModuleType

from preheat_agent import settings

_COMPILING_THRESHOLD = 200_000


class importing:
    """A context in which nothing is collected, and whose survivors are never looked at again."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled() and settings.MODE != "watch"  # the real job's collector is left alone
        if self._was_enabled:
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            gc.freeze()
            gc.enable()


def pause_while_compiling(dynamo: ModuleType) -> None:
    saved: list[tuple[int, ...]] = []

    def begin(*_: object) -> None:
        saved.append(gc.get_threshold())
        if saved[-1][0]:
            gc.set_threshold(_COMPILING_THRESHOLD)

    def end(*_: object) -> None:
        if saved:
            gc.set_threshold(*saved.pop())

    dynamo.on_compile_start(begin)
    dynamo.on_compile_end(end)
