"""What the runner asks of the agent. A watched job has no runner, and only the folder for its log."""

import functools
import itertools
import os


def _given(name: str, otherwise: str = "0") -> str:
    return os.environ.get(f"PREHEAT_AGENT_{name}", otherwise)


MODE = _given("MODE", "watch")  # or record, replay or live
PASS = "job" if MODE == "watch" else os.environ["PREHEAT_REHEARSAL"]
WATCH_FOLDER = os.environ.get("PREHEAT_WATCH_FOLDER", "")

STEPS = int(_given("STEPS"))  # 0: no limit
CALLS = int(_given("CALLS"))  # 0: no limit
TAPE_BUDGET = int(_given("TAPE_BUDGET"))
COMPILE_MEMORY = int(_given("COMPILE_MEMORY"))
TRACKERS = _given("TRACKERS") == "on"
STACK_SIGNAL = int(_given("SIGNAL"))

# Not in replay, where a reduced gradient comes from the tape and so would agree whatever was compiled.
KEEPS_GRADIENTS = MODE == "record"
COMPARES_GRADIENTS = PASS == "prove"

RANK_FOLDER = _given("FOLDER", "")  # lasts through all passes
NODE_FOLDER = os.path.dirname(RANK_FOLDER)
PASS_FOLDER = os.path.join(RANK_FOLDER, PASS)


def open_in_pass(name: str, flags: int) -> int:
    return os.open(os.path.join(PASS_FOLDER, name), os.O_WRONLY | os.O_CREAT | flags, 0o600)


@functools.cache
def program_number() -> int:
    """A wrapper can run several programs in turn. Each takes a number when it first communicates or steps."""
    for number in itertools.count():
        try:
            os.mkdir(os.path.join(PASS_FOLDER, f"program.{number}"))
        except FileExistsError:
            continue
        return number
    raise AssertionError


def program_file(name: str) -> str:
    """A path that is this program's own, and the same in each pass."""
    return os.path.join(RANK_FOLDER, f"{name}.{program_number()}")
