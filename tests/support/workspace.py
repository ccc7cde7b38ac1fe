"""A folder in which a test runs the real programs, with caches of its own."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]


def wait_until(condition, what, timeout=120):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


class Result:
    def __init__(self, process):
        self.code = process.returncode
        self.stdout = process.stdout
        self.output = process.stdout + process.stderr

    def expect(self, code):
        assert self.code == code, f"exit {self.code}, not {code}:\n{self.output}"
        return self


class Workspace:
    def __init__(self, root):
        self.root = root
        self.folder = root / "job"  # where commands run
        self.out = root / "run"
        self.cache = root / "cache"
        self.store = root / "store"
        self.folder.mkdir()
        # HOME holds the default store, which a test must not touch.
        (root / "home").mkdir()
        self.environment = {**os.environ, "HOME": str(root / "home"), "HF_HUB_OFFLINE": "1"}
        for name in ("OMP_NUM_THREADS", "PYTHONHASHSEED", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME"):
            self.environment.pop(name, None)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def run(self, argv, timeout=900, env=None):
        process = subprocess.run(
            [str(word) for word in argv],
            cwd=self.folder,
            env={**self.environment, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )
        # mpirun now and then crashes while it tears down a job that failed. The verdict is whole by then.
        if process.returncode == -signal.SIGSEGV and "prterun detected" in process.stderr:
            process.returncode = self.gate().code
        return Result(process)

    def start(self, argv):
        """A process that the caller must end. Its output goes to started.log."""
        with open(self.root / "started.log", "w") as log:
            return subprocess.Popen(
                [str(word) for word in argv],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def preheat(self, verb, *arguments, settings=None, command=()):
        """The words of `preheat VERB` with this workspace's run folder and cache. `settings` become --set options."""
        words = ["preheat", verb, "--out", self.out, *arguments]
        for key, value in {"cache.local": self.cache, **(settings or {})}.items():
            words += ["--set", f"{key}={json.dumps(value, default=str)}"]
        return [str(word) for word in words + (["--", *command] if command else [])]

    def launch(self, ranks, verb, *arguments, env=None, **options):
        return self.run(["mpirun", "-n", ranks, *self.preheat(verb, *arguments, **options)], env=env)

    def gate(self):
        return self.run(["preheat", "report", self.out])

    def report(self):
        """The verdict as `preheat report --json` gives it, which works without a report.json too."""
        return json.loads(self.run(["preheat", "report", self.out, "--json"]).stdout)

    def culprits(self):
        return [culprit["rank"] for culprit in self.report()["culprits"]]

    def events(self, rank, name="journal.jsonl"):
        path = self.out / "ranks" / str(rank) / name
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines if line]
