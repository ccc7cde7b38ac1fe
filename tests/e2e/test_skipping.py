"""A run rehearses again exactly when something that the job depends on has changed."""

import os
import shutil
import signal

import pytest

from support.jobs import write_tiny_job
from support.workspace import Workspace, wait_until

DEPENDENCIES = """
    import glob, layers
    width = layers.WIDTH
    open("config.json").read()
    os.path.exists("override.json")
    glob.glob("shards/*")
    open("corpus.bin", "rb").close()
    os.environ.get("MODEL_SIZE"), os.environ.get("SLURM_JOB_ID"), os.environ.get("MASTER_PORT")
    try:
        import speedups
    except ImportError:
        pass
    os.makedirs("logs", exist_ok=True)
    open("logs/train.log", "a").write("started")
"""

# Any start of the job's Python fails the run at once, and leaves a mark.
TRIPWIRE = """#!/bin/sh
if [ -e {root}/armed ]; then touch {root}/started; exit 9; fi
exec python "$@"
"""


class Warmed(Workspace):
    def rerun(self, *options, env=None, job_id="4100"):
        """Why it would rehearse, or None if it does not."""
        settings = {"cache.store": self.store, "job.writable": [self.root / "marks"]}
        command = ["./run.sh", "tiny.py", f"--log=logs/{job_id}.txt"]
        result = self.launch(
            1, "run", *options, settings=settings, command=command, env={"SLURM_JOB_ID": job_id, **(env or {})}
        )
        compiled = self.report()["compile"]
        if not compiled["rehearsed"]:
            result.expect(0)
            assert not (self.root / "marks/started").exists()
        (self.root / "marks/started").unlink(missing_ok=True)
        return compiled.get("reason")


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    workspace = Warmed(tmp_path_factory.mktemp("skipping"))
    beside = f'    os.path.exists("{workspace.out}/own.json"), os.path.exists("{workspace.cache}/own.json")\n'
    write_tiny_job(workspace, before=DEPENDENCIES + beside)
    (workspace.root / "marks").mkdir()
    workspace.write("run.sh", TRIPWIRE.format(root=workspace.root / "marks") + '# "$WRAPPER_FLAGS"\n').chmod(0o755)
    for name, text in {
        "layers.py": "WIDTH = 8\n",
        "config.json": "{}",
        "shards/0": "",
        "corpus.bin": "x" * (5 << 20),
    }.items():
        workspace.write(name, text)
    (workspace.root / "packages/kernels-1.0.dist-info").mkdir(parents=True)
    workspace.environment["PYTHONPATH"] = str(workspace.root / "packages")
    assert "no rehearsal" in workspace.rerun()
    workspace.gate().expect(0)
    (workspace.root / "marks/armed").touch()
    return workspace


@pytest.fixture
def job(warmed):
    """The warmed workspace, whose files are put back afterwards."""
    shutil.copytree(warmed.folder, warmed.root / "saved")
    yield warmed
    shutil.rmtree(warmed.folder)
    (warmed.root / "saved").rename(warmed.folder)


def test_what_a_job_and_its_scheduler_leave_behind_forces_nothing(job):
    job.write("slurm-4100.out", "output")
    job.write("logs/train.log", "a whole run")
    job.write("notes.txt", "unrelated")
    job.write("layers.py", "WIDTH = 8\n")  # the same bytes, written later
    shutil.rmtree(job.cache)
    assert job.rerun(job_id="4177", env={"MASTER_PORT": "1234", "HOSTNAME": "n9", "UNREAD": "1"}) is None


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("tiny.py", "tiny.py changed"),
        ("layers.py", "layers.py changed"),
        ("run.sh", "run.sh changed"),
        ("config.json", "config.json changed"),
        ("corpus.bin", "corpus.bin changed"),
        ("override.json", "override.json has appeared"),
        ("speedups.py", "speedups.py has appeared"),
        ("torch.py", "torch.py has appeared"),
        ("shards/1", "shards lists other names"),
    ],
)
def test_a_changed_file_forces_a_rehearsal(job, name, reason):
    with open(job.folder / name, "a") as file:
        file.write("\n")
    assert reason in job.rerun()


@pytest.mark.parametrize("folder", ["out", "cache"])
def test_a_file_of_the_job_counts_beside_those_of_preheat(job, folder):
    file = getattr(job, folder) / "own.json"
    file.write_text("{}")
    try:
        assert f"{file} has appeared" in job.rerun()
    finally:
        file.unlink()


def test_an_edit_that_keeps_size_and_time_is_seen(job):
    before = (job.folder / "config.json").stat()
    job.write("config.json", "[]")
    os.utime(job.folder / "config.json", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "config.json changed" in job.rerun()


@pytest.mark.parametrize("name", ["MODEL_SIZE", "WRAPPER_FLAGS", "TORCHINDUCTOR_MAX_AUTOTUNE", "OMP_NUM_THREADS"])
def test_a_changed_variable_forces_a_rehearsal(job, name):
    assert job.rerun(env={name: "977"}) == f"variable {name} changed"


def test_the_value_of_a_variable_is_never_written_down(job):
    job.rerun(env={"MODEL_SIZE": "a-secret-token"})
    manifest = (job.out / "manifest.json").read_text()
    assert "MODEL_SIZE" in manifest
    assert "a-secret-token" not in manifest


def test_a_new_package_forces_a_rehearsal(job):
    added = job.root / "packages/flash_attn-2.8.dist-info"
    added.mkdir()
    try:
        assert "+flash_attn-2.8" in job.rerun()
    finally:
        added.rmdir()


def test_force_and_more_steps_rehearse(job):
    assert job.rerun("--force") == "--force was given"
    assert "no rehearsal" in job.rerun("--set", "job.steps=5")


def test_a_newly_listed_cache_folder_forces_a_rehearsal(job):
    assert "no rehearsal" in job.rerun("--set", 'cache.folders=["TOOL"]')


def test_a_store_that_lost_its_entries_forces_a_rehearsal(job):
    shutil.copytree(job.store, job.root / "saved-store")
    try:
        packs = list(job.store.rglob("*.pack"))
        assert packs
        for pack in packs:
            pack.unlink()
        shutil.rmtree(job.cache)
        assert "lacks" in job.rerun()
    finally:
        shutil.rmtree(job.store)
        (job.root / "saved-store").rename(job.store)


@pytest.mark.slow
def test_a_job_that_is_copied_for_each_job_id_and_shares_a_file_between_ranks(workspace):
    shared_file = f"""
        if rank == 0:
            with open("{workspace.root}/index", "w") as file:
                file.write(str(time.time()))
        dist.barrier()
        open("{workspace.root}/index").read()
    """
    write_tiny_job(workspace, before=shared_file)
    source = (workspace.folder / "tiny.py").read_text()

    def reason(job_id, text):
        script = workspace.write(f"copies/{job_id}/tiny.py", text)
        settings = {"cache.store": workspace.store, "job.writable": [workspace.root]}
        workspace.launch(2, "run", settings=settings, command=["python", script], env={"SLURM_JOB_ID": job_id})
        return workspace.report()["compile"].get("reason")

    assert "no rehearsal" in reason("70001", source)
    assert reason("70002", source) is None
    assert "copies/70003/tiny.py changed" in reason("70003", "raise SystemExit(1)")


STAGES = """
    import first_stage, second_stage
    for stage in (first_stage, second_stage):
        torch.compile(stage.forward)(torch.ones(4, 4))
"""


@pytest.mark.slow
def test_an_edit_to_one_byte_compiled_stage_compiles_only_its_graph(workspace, observer):
    observer.equip(workspace)
    job = write_tiny_job(workspace, before=STAGES)
    workspace.write("first_stage.py", "def forward(x):\n    return x @ x\n")
    workspace.write("second_stage.py", "def forward(x):\n    return x @ x @ x\n")
    workspace.run(["python", "-m", "compileall", "-q", "."]).expect(0)
    settings = {"cache.store": workspace.store}
    workspace.launch(1, "run", settings=settings, command=job).expect(0)
    assert workspace.report()["compile"]["graphs_compiled"] == 4
    first = workspace.out.rename(workspace.root / "first")

    workspace.write("second_stage.py", "def forward(x):\n    return x @ x @ x @ x\n")
    shutil.rmtree(workspace.cache)
    workspace.launch(1, "run", settings=settings, command=job).expect(0)
    compiled = workspace.report()["compile"]
    assert (compiled["rehearsed"], compiled["graphs_compiled"]) == (True, 1)
    assert workspace.run(["preheat", "explain", first, workspace.out]).expect(0).stdout.splitlines() == [
        f"file {workspace.folder}/second_stage.py changed",
        "rank 0 missed graph 1/0 of forward (second_stage.py:1): its key differs in gm (the graph's code)",
    ]
    observer.torchrun(workspace, 1, job[1:]).assert_warm()


@pytest.mark.slow
def test_a_kill_in_mid_compile_and_a_truncated_kernel_both_end_in_a_warm_job(workspace, observer):
    observer.equip(workspace)
    job = write_tiny_job(workspace, before="torch.compile(lambda x: x.sin() * 2)(torch.ones(64))")
    launch = ["mpirun", "-n", 1, *workspace.preheat("run", settings={"cache.store": workspace.store}, command=job)]
    launcher = workspace.start(launch)
    try:
        wait_until(
            lambda: any(each.get("output", "").endswith(".main.so") for each in workspace.events(0, "timeline.jsonl")),
            "g++",
        )
        os.kill(workspace.events(0)[0]["pid"], signal.SIGKILL)
        launcher.wait(timeout=60)
    finally:
        launcher.kill()
    workspace.gate().expect(3)
    assert not list(workspace.cache.glob("inductor/**/*.so"))
    workspace.run(launch).expect(0)

    (kernel,) = workspace.cache.glob("inductor/*/*.main.so")
    os.truncate(kernel, kernel.stat().st_size // 2)
    workspace.run(launch).expect(0)
    assert not workspace.report()["compile"]["rehearsed"]
    observer.torchrun(workspace, 1, job[1:]).assert_warm()
    workspace.run(["preheat", "cache", "verify", "--store", workspace.store]).expect(0)
