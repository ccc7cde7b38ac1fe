"""the example trainer at pp2, four distinct blocks a stage, with Preheat and without"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measure import SOURCE, Report, interleaved, run_checked, seconds

JOB = ["train.py", "--pp", "2", "--blocks", "4"]
ROUNDS = int(os.environ.get("PREHEAT_BENCH_ROUNDS", "1"))


class Trial:
    """Every measurement starts from empty caches, the precompiled header's too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.passes: dict[str, float] = {}
        self.prelude = 0.0
        first, second = sorted(os.sched_getaffinity(0))[:2]
        pin = f'exec taskset -c "$((LOCAL_RANK ? {second} : {first}))" python "$@"'
        self.one_core_each = ["sh", "-c", pin, "sh", *JOB]
        self.both_cores = ["taskset", "-c", f"{first},{second}", "python", *JOB]

    def _empty(self) -> None:
        shutil.rmtree(self.folder)
        (self.folder / "cache").mkdir(parents=True, mode=0o700)

    def _preheat(self, command: list[str]) -> float:
        cache = json.dumps({"local": str(self.folder / "cache"), "store": str(self.folder / "store")})
        options = ["--out", self.folder / "run", "--set", "parallel.pp=2", "--set", f"cache={cache}"]
        return seconds(["mpirun", "-n", 2, "preheat", "run", *options, "--", *command], cwd=SOURCE / "examples")

    def _compiled(self) -> Any:
        return json.loads((self.folder / "run/report.json").read_text())["compile"]

    def cold_job(self, command: list[str]) -> float:
        self._empty()
        variables = {**os.environ, "TMPDIR": str(self.folder), "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache")}
        launch = ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--no-python"]
        output = run_checked([*launch, *command], cwd=SOURCE / "examples", env=variables)
        return float(re.findall(r"first step after (\S+) s", output)[0])

    def rehearsal(self, command: list[str]) -> float:
        self._empty()
        self.prelude = self._preheat(command)
        self.passes = {each["name"]: each["seconds"] for each in self._compiled()["passes"]}
        return sum(self.passes.values())

    def warm_prelude(self, command: list[str]) -> float:
        """After a rehearsal: its store, and an empty disk."""
        shutil.rmtree(self.folder / "cache")
        taken = self._preheat(command)
        if (compiled := self._compiled())["rehearsed"]:
            raise RuntimeError(f"the warm prelude rehearsed: {compiled}")
        return taken


def run(report: Report) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        report.skip("stages compile at the same time", "needs two cores")
        return
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(Path(folder))
        cases: dict[str, Callable[[], float]] = {
            "cold job, both cores": lambda: trial.cold_job(trial.both_cores),
            "cold job, one core a rank": lambda: trial.cold_job(trial.one_core_each),
            "rehearsal, one core a rank": lambda: trial.rehearsal(trial.one_core_each),
            "whole prelude, nothing cached": lambda: trial.prelude,
            "whole prelude, store warm and disk empty": lambda: trial.warm_prelude(trial.one_core_each),
        }
        times = interleaved(cases, ROUNDS)
    for name, value in times.items():
        report.figure(name, value, "s")
    for name, value in trial.passes.items():
        report.figure(f"{name} pass, one core a rank", value, "s")
    pinned = times["rehearsal, one core a rank"]
    report.at_most("rehearsal / cold job, one core a rank", pinned / times["cold job, one core a rank"], 0.8)
    report.figure("rehearsal on one core a rank / cold job on both cores", pinned / times["cold job, both cores"])
    warm, cold = times["whole prelude, store warm and disk empty"], times["whole prelude, nothing cached"]
    report.at_most("warm prelude / cold prelude", warm / cold, 0.05)
