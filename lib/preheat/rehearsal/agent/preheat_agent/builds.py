"""Reports each real run of a compiler. A graph can hit PyTorch's cache and still have its kernels built."""

import functools
import os
import re
from types import ModuleType
from typing import Any

from preheat_agent import events

_COMPILER = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|icx|icpx|nvcc|ptxas|hipcc)(-[\w.]+)?")


def built_file(words: list[str]) -> str | None:
    """What the command builds. None if it is no compiler, or only asks for a version or preprocesses."""
    if not words or "-E" in words or "-o" not in words[:-1]:
        return None
    if not _COMPILER.fullmatch(os.path.basename(words[0])) and words[0] not in os.environ.get("CXX", "").split():
        return None
    return os.path.basename(words[words.index("-o") + 1])


def install(subprocess: ModuleType) -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_report(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        is_line = isinstance(args, str | bytes | os.PathLike)
        args = args if is_line else list(args)
        start(self, args, *rest, **options)
        words = os.fsdecode(args).split() if is_line else [os.fsdecode(word) for word in args]
        if output := built_file(words):
            events.emit("build", compiler=os.path.basename(words[0]), output=output)

    subprocess.Popen.__init__ = start_and_report
