"""Delivery from the store to three hosts, against tar with sbcast, rsync and a bare MPI loop.

The hosts are network namespaces with disks in memory. Every time is that of the copy alone: Preheat is already
running when it restores, sbcast is inside its allocation, and rsync pays for no encryption or login.
"""

import json
import os
import random
import shlex
import shutil
import tempfile
import unittest
from collections.abc import Callable, Sequence
from pathlib import Path

from measure import Report, interleaved, run_checked
from support.hosts import HEAD, Hosts, require
from support.slurm import Slurm

SMALL_FILES = 10_000
LARGE_BYTES = 2_000_000_000
ROUNDS = 5


def write_small_files(folder: Path, count: int) -> None:
    """Like Inductor's: 1 to 8 KB of code each, in about a thousand folders."""
    source = random.Random(count)
    words = [f"tmp{number}" for number in range(200)] + ["auto", "=", "+", "*", "at::vec::Vectorized<float>", ";\n"]
    text = " ".join(source.choices(words, k=1_000_000))
    for number in range(count):
        path = folder / f"{number % 1024:03x}" / f"c{source.getrandbits(200):050x}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        start = source.randrange(len(text) - 8000)
        path.write_text(text[start : start + source.randrange(1000, 8000)])


class Bench:
    def __init__(self, hosts: Hosts, shared: Path) -> None:
        self.hosts = hosts
        self.shared = shared
        self.program = Path(os.environ["PREHEAT_BUILD_DIR"]) / "bench" / "store_delivery"

    def files(self, name: str) -> Path:
        return self.shared / name / "listed" / "FILES"

    def wipe(self) -> None:
        for host in self.hosts.names:
            self.hosts.run(host, "find", self.hosts.local, "-mindepth", "1", "-delete")

    def step(self, step: str, local: Path, source: Path, placement: Sequence[str]) -> dict[str, float]:
        output = run_checked(self.hosts.mpirun(placement, [str(self.program), step, local, source]))
        return json.loads(output.splitlines()[-1])

    def publish(self, name: str) -> dict[str, float]:
        return self.step("publish", self.shared / name, self.shared / f"{name}.store", self.hosts.names[:1])

    def restore(self, name: str, files: int, host_count: int = 3) -> dict[str, float]:
        self.wipe()
        placement = self.hosts.names[:host_count]
        figures = self.step("restore", self.hosts.local / "cache", self.shared / f"{name}.store", placement)
        self.expect(files, "cache/listed", placement)
        return figures

    def expect(self, files: int, folder: str, placement: Sequence[str]) -> None:
        for host in placement:
            found = len(self.hosts.run(host, "find", self.hosts.local / folder, "-type", "f", "-printf", "."))
            if found != files:
                raise RuntimeError(f"{host} has {found} files, not {files}")

    def shell(self, script: str, start: Callable[[list[str]], list[str]]) -> float:
        """The time that a script takes to copy the small files to `copy` on every host."""
        self.wipe()
        timed = f"set -e; before=$EPOCHREALTIME; {script}; echo $before $EPOCHREALTIME"
        before, after = run_checked(start(["bash", "-c", timed])).split()[-2:]
        self.expect(SMALL_FILES, "copy", self.hosts.names)
        return float(after.replace(",", ".")) - float(before.replace(",", "."))


def small_files(bench: Bench, slurm: Slurm, report: Report) -> None:
    hosts = bench.hosts
    for name, count in (("small", SMALL_FILES), ("many", 10 * SMALL_FILES)):
        write_small_files(bench.files(name), count)
        report.figure(f"publish {count:,} small files", bench.publish(name)["seconds"], "s")
    archive = bench.shared / "small.tar"
    run_checked(["tar", "-cf", archive, "-C", bench.files("small"), "."])

    source, copy, sent, ssh = (
        shlex.quote(str(path))
        for path in (bench.files("small"), hosts.local / "copy", hosts.local / "sent.tar", hosts.folder / "ssh")
    )
    unpack = shlex.quote(f"mkdir {copy} && tar -xf {sent} -C {copy}")
    sbcast = f"sbcast {shlex.quote(str(archive))} {sent}; srun --mpi=none sh -c {unpack}"
    rsync = "".join(f"rsync -a -e {ssh} {source}/ {host}:{copy} & " for host in hosts.names) + "wait"
    times = interleaved(
        {
            "restore": lambda: bench.restore("small", SMALL_FILES)["seconds"],
            "tar with sbcast": lambda: bench.shell(sbcast, lambda argv: slurm.command(["salloc", "--nodes=3", *argv])),
            "rsync to all at once": lambda: bench.shell(rsync, lambda argv: hosts.command(HEAD, argv)),
            "ten times": lambda: bench.restore("many", 10 * SMALL_FILES)["seconds"],
        },
        ROUNDS,
    )
    ten_times = times.pop("ten times")
    for name, time in times.items():
        report.figure(f"{SMALL_FILES:,} small files to 3 hosts: {name}", time, "s")
    restore = times.pop("restore")
    report.at_least("the quicker of the two others / restore", min(times.values()) / restore, 2)
    report.at_most("restore of ten times the files / restore", ten_times / restore, 12)

    one, three = (bench.restore("small", SMALL_FILES, count)["store_bytes_read"] for count in (1, 3))
    report.at_most("bytes read from the store: 3 hosts / 1 host", three / one, 1)


def large_file(bench: Bench, report: Report) -> None:
    hosts = bench.hosts
    source = bench.files("large") / "noise"
    source.parent.mkdir(parents=True)
    with source.open("wb") as file:
        for _ in range(LARGE_BYTES // 1_000_000):
            file.write(os.urandom(1_000_000))
    peaks = [bench.publish("large")["peak_bytes"]]

    def restore() -> float:
        figures = bench.restore("large", 1)
        peaks.append(figures["peak_bytes"])
        return figures["seconds"]

    def bare() -> float:
        bench.wipe()
        return bench.step("bare", hosts.local, source, hosts.names)["seconds"]

    times = interleaved({"restore": restore, "a bare loop": bare}, ROUNDS)
    for name, time in times.items():
        report.figure(f"{LARGE_BYTES / 1e9:g} GB of noise to 3 hosts: {name}", LARGE_BYTES / 1e6 / time, "MB/s")
    report.at_least("speed of restore / speed of the bare loop", times["a bare loop"] / times["restore"], 0.8)
    report.at_most("most memory of any rank, in publish or restore", max(peaks) / 1e6, 256, "MB")


def run(report: Report) -> None:
    shared = Path(tempfile.mkdtemp(prefix="store-bench-"))
    try:
        require("rsync", "sbcast")
        with Hosts(3) as hosts:
            bench = Bench(hosts, shared)
            with Slurm(hosts) as slurm:
                small_files(bench, slurm, report)
            large_file(bench, report)
    except unittest.SkipTest as reason:
        report.skip("delivery", str(reason))
    finally:
        shutil.rmtree(shared)
