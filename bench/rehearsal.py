"""the example trainer at pp2, four distinct blocks a stage, with Preheat and without"""

import json
import os
import re
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measure import SOURCE, Report, run_checked, seconds, take_turns

JOB = ["train.py", "--pp", "2", "--blocks", "4"]
TINY_JOB = ["train.py", "--pp", "2", "--blocks", "1"]
ROUNDS = int(os.environ.get("PREHEAT_BENCH_ROUNDS", "3"))

# PyTorch's own way to carry caches to a new node. The first start saves each rank's, and later ones load them.
WITH_ARTIFACTS = """
import os, pathlib, runpy, sys
import torch
saved = pathlib.Path(sys.argv[1], os.environ["RANK"])
if saved.exists():
    torch.compiler.load_cache_artifacts(saved.read_bytes())
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
if not saved.exists():
    saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
"""


def one_core_each(arguments: list[str]) -> list[str]:
    first, second = sorted(os.sched_getaffinity(0))[:2]
    return ["sh", "-c", f'exec taskset -c "$((LOCAL_RANK ? {second} : {first}))" python "$@"', "sh", *arguments]


def both_cores(arguments: list[str]) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2])), "python", *arguments]


class Trial:
    """Every measurement starts from empty caches, the precompiled header's too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "trial"
        self.artifacts = folder / "artifacts"
        self.artifacts.mkdir()
        self.passes: dict[str, float] = {}

    def _empty(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / "cache").mkdir(parents=True, mode=0o700)

    def _preheat(self, command: list[str]) -> float:
        cache = json.dumps({"local": str(self.folder / "cache"), "store": str(self.folder / "store")})
        options = ["--out", self.folder / "run", "--set", "parallel.pp=2", "--set", f"cache={cache}"]
        return seconds(["mpirun", "-n", 2, "preheat", "run", *options, "--", *command], cwd=SOURCE / "examples")

    def _compiled(self) -> Any:
        return json.loads((self.folder / "run/report.json").read_text())["compile"]

    def _first_step(self, command: list[str], script: object, variables: dict[str, str], warm: bool) -> float:
        launch = ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--no-python", *command]
        words = ["sh", "-c", '. "$0" && exec "$@"', script, *launch]
        output = run_checked(words, cwd=SOURCE / "examples", env={**os.environ, **variables})
        if (output.count(", 0 compiled") == 2) != warm:
            raise RuntimeError(f"the job was not {'warm' if warm else 'cold'}: {output}")
        return float(re.findall(r"first step after (\S+) s", output)[0])

    def cold_job(self, command: list[str], graphs_hit: bool = False) -> float:
        self._empty()
        variables = {"TMPDIR": str(self.folder), "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache")}
        return self._first_step(command, "/dev/null", variables, graphs_hit)

    def job_with_artifacts(self) -> float:
        command = one_core_each(["-c", WITH_ARTIFACTS, str(self.artifacts), *JOB])
        if not any(self.artifacts.iterdir()):
            self.cold_job(command)
        return self.cold_job(command, graphs_hit=True)

    def warm_job(self, command: list[str]) -> float:
        """After a prelude."""
        return self._first_step(command, self.folder / "run/env.sh", {}, True)

    def cold_prelude(self, command: list[str]) -> float:
        self._empty()
        taken = self._preheat(command)
        self.passes = {each["name"]: each["seconds"] for each in self._compiled()["passes"]}
        return taken

    def warm_prelude(self, command: list[str]) -> float:
        """After a rehearsal: its store, and an empty disk."""
        shutil.rmtree(self.folder / "cache")
        taken = self._preheat(command)
        if (compiled := self._compiled())["rehearsed"]:
            raise RuntimeError(f"the warm prelude rehearsed: {compiled}")
        return taken


def report_break_even(report: Report, tiny: tuple[float, float], large: tuple[float, float]) -> None:
    """Each pair is the cold job's time, and that of the prelude and the job's start. Both grow with the compiling."""
    name = "break-even: the cold job's time, on the line through both models"
    tiny_loss, large_loss = tiny[1] - tiny[0], large[1] - large[0]
    if tiny_loss <= large_loss:
        report.skip(name, "the larger model gained no more than the tiny one")
    else:
        report.figure(name, tiny[0] + (large[0] - tiny[0]) * tiny_loss / (tiny_loss - large_loss), "s")


def run(report: Report) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        report.skip("stages compile at the same time", "needs two cores")
        return
    job, tiny = one_core_each(JOB), one_core_each(TINY_JOB)
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(Path(folder))
        # In this order: a case may use what the one before it left.
        cases: dict[str, Callable[[], float]] = {
            "tiny: cold job": lambda: trial.cold_job(tiny),
            "tiny: prelude and job start": lambda: trial.cold_prelude(tiny) + trial.warm_job(tiny),
            "cold job, both cores": lambda: trial.cold_job(both_cores(JOB)),
            "cold job": lambda: trial.cold_job(job),
            "job with load_cache_artifacts": trial.job_with_artifacts,
            "prelude, nothing cached": lambda: trial.cold_prelude(job),
            "its record pass": lambda: trial.passes["record"],
            "its replay pass": lambda: trial.passes["replay"],
            "its prove pass": lambda: trial.passes["prove"],
            "its three passes": lambda: sum(trial.passes.values()),
            "job start after it": lambda: trial.warm_job(job),
            "prelude, store warm and disk empty": lambda: trial.warm_prelude(job),
            "job start after that": lambda: trial.warm_job(job),
        }
        samples = take_turns(cases, ROUNDS)
    times = {name: statistics.median(values) for name, values in samples.items()}
    for name, values in samples.items():
        report.figure(name, times[name], f"s ({min(values):.1f} to {max(values):.1f})")
    cold = times["cold job"]
    report.at_most("the three passes / cold job", times["its three passes"] / cold, 0.8)
    report.figure(
        "the three passes / cold job on both cores", times["its three passes"] / times["cold job, both cores"]
    )
    cold_prelude, warm_prelude = times["prelude, nothing cached"], times["prelude, store warm and disk empty"]
    report.at_most("warm prelude / cold prelude", warm_prelude / cold_prelude, 0.05)
    uncached, stored = cold_prelude + times["job start after it"], warm_prelude + times["job start after that"]
    report.at_most("nothing cached: prelude and job start / cold job", uncached / cold, 0.8)
    report.at_most("store warm: prelude and job start / cold job", stored / cold, 0.12)
    with_artifacts = times["job with load_cache_artifacts"]
    report.at_most("store warm: prelude and job start / job with load_cache_artifacts", stored / with_artifacts, 0.4)
    small = times["tiny: cold job"], times["tiny: prelude and job start"]
    report.figure("tiny: prelude and job start / cold job", small[1] / small[0])
    report_break_even(report, small, (cold, uncached))
