"""The build under test, and further builds like it."""

import os
import re
import subprocess
from pathlib import Path

BUILD = Path(os.environ["PREHEAT_BUILD_DIR"])


def call(*words, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_options():
    """The compiler and libraries of the build under test."""
    cache = (BUILD / "CMakeCache.txt").read_text()
    return ["-GNinja", *(f"-D{line}" for line in re.findall(r"^CMAKE_(?:CXX_COMPILER|PREFIX_PATH):.*", cache, re.M))]
