import os
from pathlib import Path

import pytest

from support.observer import Observer
from support.workspace import Workspace, wait_until


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="session")
def observer(tmp_path_factory):
    return Observer(tmp_path_factory.mktemp("observer"))


@pytest.fixture
def memory_group():
    """A control group with 600 MB, inside the one that the tests run in."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    version_1 = "memory" in groups
    parent = Path(f"/sys/fs/cgroup/memory{groups['memory']}" if version_1 else f"/sys/fs/cgroup{groups.get('', '')}")
    group = parent / f"preheat-test-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"needs a memory control group of its own: {error}")
    try:
        try:
            (group / ("memory.limit_in_bytes" if version_1 else "memory.max")).write_text(str(600 << 20))
        except OSError as error:
            pytest.skip(f"needs a memory control group of its own: {error}")
        yield group
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text(), "the group to empty")
        group.rmdir()
