"""Faults that a test applies to a running cluster from outside, and what it then expects of every run."""

import contextlib
import json
import os
import shutil
from pathlib import Path

from support.workspace import wait_until

HEARTBEAT = 4
# A run that stays in its collectives until something ends it.
ENDLESS = {"health.iterations": 100_000, "timeouts.heartbeat": HEARTBEAT, "timeouts.health": 300}


def wait_for_collectives(workspace, ranks):
    """Returns the ranks' process ids, once they are all in the collectives of the health phase."""

    def arrived(rank):
        return any("collectives" in event.get("activity", "") for event in workspace.events(rank))

    wait_until(lambda: all(map(arrived, ranks)), "the ranks to reach their collectives")
    return [workspace.events(rank)[0]["pid"] for rank in ranks]


def is_running(pid):
    """False for a process that has ended, even if its parent has yet to notice."""
    return os.path.exists(f"/proc/{pid}/exe")


def preheat_processes(hosts):
    """The live processes on the hosts that run one of Preheat's programs."""
    tree = Path(shutil.which("preheat")).resolve().parents[1]
    found = []
    for pid in (pid for host in hosts.names for pid in hosts.processes(host)):
        with contextlib.suppress(OSError):
            if Path(os.readlink(f"/proc/{pid}/exe")).is_relative_to(tree):
                found.append(pid)
    return found


def expect_verdict(workspace, code, culprits, reason=""):
    """Checks the gate's exit code, and that exactly `culprits`, a map from rank to host, are named."""
    gate = workspace.gate().expect(code)
    report = workspace.report()
    assert {culprit["rank"]: culprit["host"] for culprit in report["culprits"]} == culprits, gate.output
    assert all(reason in culprit["reason"] for culprit in report["culprits"]), gate.output
    if not culprits:
        assert reason in json.dumps(report["notes"]), gate.output
    return report


@contextlib.contextmanager
def mounted(hosts, host, target, *how):
    """Mounts something over `target` on one host alone. `how` is the start of mount's arguments."""
    hosts.run(host, "mount", *how, target)
    try:
        yield
    finally:
        hosts.run(host, "umount", "--lazy", target)
