"""What the benchmarks share: timing side by side, and a report of ratios against their targets."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).resolve().parents[1]


class Report:
    """Prints each figure as it is measured, and remembers the targets that were missed."""

    def __init__(self) -> None:
        self.missed: list[str] = []

    def figure(self, name: str, value: float, unit: str = "") -> None:
        print(f"  {name:<72} {value:10.3f} {unit}".rstrip(), flush=True)

    def at_most(self, name: str, value: float, target: float, unit: str = "") -> None:
        self._judge(name, value, unit, f"at most {target:g}", value <= target)

    def at_least(self, name: str, value: float, target: float, unit: str = "") -> None:
        self._judge(name, value, unit, f"at least {target:g}", value >= target)

    def skip(self, name: str, reason: str) -> None:
        print(f"  {name:<72}    skipped: {reason}", flush=True)

    def _judge(self, name: str, value: float, unit: str, target: str, met: bool) -> None:
        self.figure(name, value, f"{unit} (target: {target}; {'met' if met else 'MISSED'})".strip())
        if not met:
            self.missed.append(name)


def run_checked(argv: Sequence[object], **options: Any) -> str:
    """The command's output. A failure raises, so that a broken run is never timed as a quick one."""
    words = [str(word) for word in argv]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, **options)
    if done.returncode != 0:
        raise RuntimeError(f"{words} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def seconds(argv: Sequence[object], **options: Any) -> float:
    start = time.perf_counter()
    run_checked(argv, **options)
    return time.perf_counter() - start


def run_preheat(
    ranks: int,
    folder: Path,
    command: Sequence[str],
    settings: Mapping[str, object] | None = None,
    may_fail: bool = False,
    **options: Any,
) -> Path:
    """Rehearses the command with a cache in `folder` and no store, and returns the run folder."""
    words = ["mpirun", "-n", str(ranks), "preheat", "run", "--out", str(folder / "run")]
    for key, value in {"cache.local": str(folder / "cache"), "cache.store": "none", **(settings or {})}.items():
        words += ["--set", f"{key}={json.dumps(value)}"]
    try:
        run_checked([*words, "--", *command], **options)
    except RuntimeError:
        if not may_fail:
            raise
    return folder / "run"


def take_turns(cases: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each case's results. They take turns, so that a change in the machine's load falls on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            samples[name].append(case())
    return samples


def interleaved(cases: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each case, as they take turns."""
    return {name: statistics.median(values) for name, values in take_turns(cases, rounds).items()}
