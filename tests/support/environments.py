"""Further Python environments for slow tests. Each is made on first use, beside those of ./dev."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

TRAINERS = Path(__file__).resolve().parents[1] / "data/trainers.txt"
OLDEST_PYTORCH = ["python=3.13", "pytorch=2.10.0=cpu*", "numpy=2"]


def _run(*words):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    done = subprocess.run([str(word) for word in words], env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise unittest.SkipTest(f"its environment cannot be made: {(done.stdout + done.stderr).strip()[-400:]}")


def _made_once(name, pins, make):
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "preheat-dev"
    state = Path(os.environ.get("PREHEAT_DEV_DIR", default))
    prefix = state / f"{name}-{hashlib.sha256(pins.encode()).hexdigest()[:10]}"
    state.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / ".complete").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            make(prefix)
            (prefix / ".complete").touch()
    return prefix


def with_trainers():
    """The folder of an environment that adds torchtitan and transformers to the tests' own PyTorch."""

    def make(prefix):
        python = prefix / "bin/python"
        _run(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", prefix)
        _run(python, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--requirement", TRAINERS)
        (prefix / "bin/torchrun").write_text('#!/bin/sh\nexec "${0%/*}/python" -m torch.distributed.run "$@"\n')
        (prefix / "bin/torchrun").chmod(0o755)
        # Only what the trainers load is byte-compiled.
        _run(python, "-c", "import torchtitan.train, torchtitan.models.llama3; from transformers import Trainer")

    return _made_once("trainers", sys.prefix + TRAINERS.read_text(), make)


def with_oldest_pytorch():
    """The folder of an environment with the oldest PyTorch that the agent supports."""
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        raise unittest.SkipTest("needs micromamba, mamba or conda, to install PyTorch 2.10")

    def make(prefix):
        _run(conda, "create", "-qy", "--prefix", prefix, "--override-channels", "-c", "conda-forge", *OLDEST_PYTORCH)

    return _made_once("pytorch", " ".join(OLDEST_PYTORCH), make)


def use(workspace, prefix):
    """Makes `python` and `torchrun` that environment's."""
    workspace.environment["PATH"] = f"{prefix / 'bin'}:{workspace.environment['PATH']}"
