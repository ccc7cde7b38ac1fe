"""Planning a run, and replaying its graphs on the CPU against eager."""

import json
import os
import statistics
import tempfile
from pathlib import Path

from measure import Report, run_checked

PROGRAMS = Path(os.environ["PREHEAT_BUILD_DIR"], "bench")
SETTLING_STEPS = 10


def train(mode: str, ranks: int, width: int, tokens: int, steps: int) -> list[list[float]]:
    """What capture_replay prints for each step after the first few, with 2 microbatches, 2 keys and FP8."""
    keys = [{"tokens": tokens, "ws_short": window, "ws_long": 2 * window} for window in (tokens // 8, tokens // 4)]
    config = {
        "device": "cpu",
        "parallel": {"pp": ranks},
        "model": {"hidden_size": width, "layers": 2},
        "batch": {"micro_batch": 1, "seq_len": tokens, "total_tokens": 2 * tokens},
        "capture": {
            "base_steps": [2, 3],
            "fp8_exact_scale_calls": 3,
            "segments": [{"steps": (steps + SETTLING_STEPS) // 2, "key": key} for key in keys],
        },
    }
    with tempfile.TemporaryDirectory(prefix="preheat-bench-") as work:
        path = Path(work, "run.json")
        path.write_text(json.dumps(config))
        output = run_checked(["mpirun", "-n", ranks, PROGRAMS / "capture_replay", mode, path])
    return [[float(word) for word in line.split()] for line in output.splitlines()][SETTLING_STEPS:]


def replay_time(report: Report, width: int, tokens: int) -> None:
    pairs = train("time", 1, width, tokens, 40)
    report.figure(f"an eager step, width {width}", 1e3 * statistics.median(eager for eager, _ in pairs), "ms")
    ratio = statistics.median(replayed / eager for eager, replayed in pairs)
    report.at_most(f"a replayed step against that, width {width}", ratio, 1.1, "x")


def replay_memory(report: Report) -> None:
    """A leak of one allocation a step would be at least 32 kB."""
    samples = train("memory", 2, 32, 16, 1000)
    early, late = ([min(column) for column in zip(*part, strict=True)] for part in (samples[:10], samples[-10:]))
    report.at_most("growth of the heap in use over 1,000 replayed steps, pp2", (late[0] - early[0]) / 1e3, 16, "kB")
    report.figure("growth of resident memory over the same", (late[1] - early[1]) / 1e3, "kB")


def run(report: Report) -> None:
    planning = statistics.median(float(run_checked([PROGRAMS / "capture_planning"])) for _ in range(5))
    report.at_most("planning a million steps", 1e3 * planning, 50, "ms")
    for width, tokens in ((64, 32), (256, 256)):
        replay_time(report, width, tokens)
    replay_memory(report)
