"""The health phase on the CUDA back end, against the stand-in for CUDA and NCCL in tests/cuda."""

import shlex

import pytest

from support.builds import BUILD

pytestmark = pytest.mark.cuda_env

SETTINGS = {"parallel.tp": 2, "health.message_size": "16KiB", "health.iterations": 2, "cache.store": "none"}


@pytest.fixture
def launch(workspace):
    """Runs 4 ranks that see 4 GPUs. Rank 2's variables can be changed."""
    library = BUILD / "tests/cuda/libstand_in_gpu.so"
    folder = workspace.root / "stand-in"
    folder.mkdir()

    def run(verb="check", phases="health", uuids="abcd", command=(), rank_2=()):
        changes = shlex.join(f"STAND_IN_GPU_{change}" for change in rank_2)
        script = f'[ "$OMPI_COMM_WORLD_RANK" != 2 ] || set -- {changes} "$@"; exec env LD_PRELOAD="$0" "$@"'
        words = workspace.preheat(verb, "--phases", phases, settings=SETTINGS, command=command)
        variables = {"STAND_IN_GPU_UUIDS": uuids, "STAND_IN_GPU_FOLDER": str(folder)}
        result = workspace.run(["mpirun", "-n", 4, "sh", "-c", script, library, *words], timeout=120, env=variables)
        result.calls = [log.read_text().splitlines() for log in folder.glob("calls-*.log")]
        assert not [call for calls in result.calls for call in calls if call.startswith("VIOLATION")]
        return result

    return run


def test_health_passes_on_a_gpu_for_each_rank(launch, workspace):
    result = launch().expect(0)
    assert [rank["device"] for rank in workspace.report()["ranks"]] == [f"cuda:{index}" for index in range(4)]
    for calls in result.calls:
        assert calls.count("ncclCommSplit") == 2
        assert calls.count("ncclCommDestroy") == 3
    assert len(result.calls) == 4


def test_the_context_is_given_up_before_the_job_starts(launch, workspace):
    logs = workspace.root / "stand-in"
    script = f"echo resets: $(cat {shlex.quote(str(logs))}/calls-*.log | grep -c cudaDeviceReset); exit 1"
    assert "resets: 4" in launch("run", "health,compile", command=["sh", "-c", script]).expect(1).output


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("UUIDS=", "it sees no GPU, though 3 of 4 ranks do"),
        ("FAULT=wrong product", "differs from the one that 3 of 4 ranks agree on"),
        ("FAULT=slow", "a matrix product takes 20"),
        ("FAULT=no memory", "out of memory"),
        ("FAULT=network error", "failed in NCCL"),
    ],
)
def test_the_rank_with_the_bad_gpu_is_named(launch, workspace, fault, reason):
    launch(rank_2=[fault])
    workspace.gate().expect(1)
    (culprit,) = workspace.report()["culprits"]
    assert culprit["rank"] == 2
    assert reason in culprit["reason"]


def test_ranks_that_would_share_a_gpu_are_refused(launch):
    assert "have 2 GPUs between them, and each needs its own" in launch(uuids="ab").expect(2).output


def test_the_real_runtime_with_no_gpu_to_see(workspace):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    result = workspace.launch(2, "check", "--phases", "setup", settings={"device": "cuda"}, env=hidden).expect(2)
    assert "device is cuda, but no rank sees a GPU: " in result.output
    assert "driver" in result.output
    workspace.launch(2, "check", env=hidden).expect(0)
    assert {rank["device"] for rank in workspace.report()["ranks"]} == {"cpu"}
