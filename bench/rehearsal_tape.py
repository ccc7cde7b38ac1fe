"""what the record pass costs in time and memory, against the same job run eagerly without Preheat"""

import json
import os
import re
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from measure import SOURCE, Report, run_checked, run_preheat

ROUNDS = int(os.environ.get("PREHEAT_BENCH_ROUNDS", "3"))
SIZES = ["--width", "256", "--blocks", "2", "--micro-batch", "8", "--seq-len", "256"]

# Runs a script, and says before each optimizer step what time it is and what the rank holds. It ends the plain job
# where the record pass ends, and takes no part in the later passes.
METER = """
import glob, os, runpy, sys, time
if os.environ.get("PREHEAT_REHEARSAL", "record") != "record":
    sys.exit(1)
import torch
from torch.optim import optimizer
steps = []

def measure(*_):
    peak = 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    folder = os.environ.get("PREHEAT_AGENT_FOLDER")
    files = sum(map(os.path.getsize, glob.glob(glob.escape(folder) + "/*.*"))) if folder else 0
    steps.append(time.time())
    print("meter", steps[-1], time.process_time(), peak + files, flush=True)

def end(*_):
    if len(steps) == 4:
        torch.distributed.barrier()
        os._exit(0)

optimizer.register_optimizer_step_pre_hook(measure)
optimizer.register_optimizer_step_post_hook(end)
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""

# A gigabyte of integers, which the tape keeps for as long as it can.
FLOOD = """
import torch
torch.distributed.init_process_group("gloo")
optimizer, counts = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]), torch.zeros(1 << 21, dtype=torch.int64)
while True:
    for _ in range(16):
        torch.distributed.all_reduce(counts)
    optimizer.step()
"""


@dataclass
class Cost:
    seconds: float
    step_seconds: float  # from the first step to the last, so without the start
    cpu_seconds: float  # of both ranks up to the last step, which other load on the machine hardly changes
    bytes: int  # of the largest rank: its peak memory and the agent's files


def cost_of(seconds: float, logs: list[str]) -> Cost:
    ranks = [re.findall(r"^meter (\S+) (\S+) (\d+)$", log, re.MULTILINE) for log in logs]
    if [len(steps) for steps in ranks] != [4, 4]:
        raise RuntimeError(f"the job did not take 4 steps: {logs}")
    step_seconds = float(ranks[0][-1][0]) - float(ranks[0][0][0])
    last = [steps[-1] for steps in ranks]
    return Cost(seconds, step_seconds, sum(float(each[1]) for each in last), max(int(each[2]) for each in last))


def plain(job: list[str]) -> Cost:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    variables = {**os.environ, **meeting, "OMP_NUM_THREADS": "1", "TORCH_COMPILE_DISABLE": "1"}

    def rank(number: str) -> str:
        # In a session of its own, as under Preheat, since Linux shares the cores out by session.
        own = {**variables, "RANK": number, "LOCAL_RANK": number}
        return run_checked(["python", "-c", METER, *job], env=own, start_new_session=True)

    start = time.perf_counter()
    logs = list(ThreadPoolExecutor(2).map(rank, "01"))
    return cost_of(time.perf_counter() - start, logs)


def recorded(job: list[str]) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        run = run_preheat(2, Path(folder), ["python", "-c", METER, *job], may_fail=True)
        seconds = json.loads((run / "report.json").read_text())["compile"]["passes"][0]["seconds"]
        return cost_of(seconds, [(run / f"ranks/{rank}/record.log").read_text() for rank in (0, 1)])


def run(report: Report) -> None:
    for axis in ("pp", "tp"):
        job = [str(SOURCE / "examples/train.py"), f"--{axis}", "2", *SIZES]
        pairs = [(plain(job), recorded(job)) for _ in range(ROUNDS)]
        report.figure(f"{axis} 2: a plain eager run of 4 steps", statistics.median(a.seconds for a, _ in pairs), "s")
        whole = statistics.median(b.seconds / a.seconds for a, b in pairs)
        report.at_most(f"{axis} 2: the record pass / that run", whole, 1.15)
        steps = statistics.median(b.step_seconds / a.step_seconds for a, b in pairs)
        report.at_most(f"{axis} 2: the same for steps 2 to 4 alone", steps, 1.15)
        cpu = statistics.median(b.cpu_seconds / a.cpu_seconds for a, b in pairs)
        report.at_most(f"{axis} 2: the same in CPU time, from the start", cpu, 1.15)
        added = statistics.median(b.bytes - a.bytes for a, b in pairs)
        report.at_most(f"{axis} 2: tape and memory added to a rank", added / 1e6, 256, "MB")
    with tempfile.TemporaryDirectory() as folder:
        (flood := Path(folder, "flood.py")).write_text(FLOOD)
        added = recorded([str(flood)]).bytes - plain([str(flood)]).bytes
        report.at_most("1 GB received: tape and memory added to a rank", added / 1e6, 256, "MB")
