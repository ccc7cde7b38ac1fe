"""Lets a node's other ranks get on while one tests the compiler.

Before its first CPU kernel, Inductor builds a test program for each instruction set, and then a precompiled header,
while every other rank of the node waits on a lock. In replay the others take the test as passed, so one of them builds
the header in the meantime. Only the sets that any working compiler has are trusted so, and the proof takes nothing on
trust.
"""

import os
from types import ModuleType
from typing import Any

from preheat_agent import settings

_DEPENDABLE = ("VecAVX2", "VecAVX512")


def install(instruction_sets: ModuleType) -> None:
    check_build = instruction_sets.VecISA.check_build

    def check_unless_another_does(self: Any, code: str) -> bool:
        name = type(self).__name__
        if name in _DEPENDABLE and code == self._avx_code:
            try:
                os.mkdir(os.path.join(settings.NODE_FOLDER, f"probe.{name}"))
            except FileExistsError:
                return True
        return check_build(self, code)

    instruction_sets.VecISA.check_build = check_unless_another_does
