"""Reports each real run of a compiler. A graph can hit PyTorch's cache and still have its kernels built."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from preheat_agent import events, settings, turns

_COMPILER = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|icx|icpx|nvcc|ptxas|hipcc)(-[\w.]+)?")


def built_file(words: list[str]) -> str | None:
    """What the command builds. None if it is no compiler, or only asks for a version or preprocesses."""
    if not words or "-E" in words or "-o" not in words[:-1]:
        return None
    if not _COMPILER.fullmatch(os.path.basename(words[0])) and words[0] not in os.environ.get("CXX", "").split():
        return None
    return os.path.basename(words[words.index("-o") + 1])


def _start_in_turn(start: Callable[[], int], fields: dict[str, str]) -> None:
    import threading

    asked = time.monotonic()
    turn = turns.Turn()
    started = time.monotonic()
    try:
        process = start()
    except BaseException:
        turn.end()
        raise
    turn.give_to(process)
    events.emit("build", **fields, waited=started - asked)

    def see_it_end() -> None:
        with contextlib.suppress(ChildProcessError):  # its starter has seen it first
            os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
        try:
            events.emit("built", **fields, seconds=time.monotonic() - started)
        finally:
            turn.end()

    threading.Thread(target=see_it_end, name="preheat-build", daemon=True).start()


def install(subprocess: ModuleType) -> None:
    construct = subprocess.Popen.__init__

    @functools.wraps(construct)
    def construct_and_report(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        is_line = isinstance(args, str | bytes | os.PathLike)
        args = args if is_line else list(args)
        words = os.fsdecode(args).split() if is_line else [os.fsdecode(word) for word in args]

        def start() -> int:
            construct(self, args, *rest, **options)
            return self.pid

        if (output := built_file(words)) is None:
            start()
        elif settings.MODE == "watch":
            start()
            events.emit("build", compiler=os.path.basename(words[0]), output=output)
        else:
            _start_in_turn(start, {"compiler": os.path.basename(words[0]), "output": output})

    subprocess.Popen.__init__ = construct_and_report


def note_triton_hits(cache: ModuleType) -> None:
    """A job's own Triton kernels are built in the record pass already, and may be all that it compiles."""
    get_group = cache.FileCacheManager.get_group

    @functools.wraps(get_group)
    def get_and_note(*args: Any, **options: Any) -> Any:
        if group := get_group(*args, **options):
            events.emit_once("triton_hit")
        return group

    cache.FileCacheManager.get_group = get_and_note
