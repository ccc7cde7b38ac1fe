"""Each check of the health phase fails on the host that has the fault, and on no other. Also how a run ends."""

import os
import shlex
import shutil
import signal
import subprocess
import time

import pytest

from support.faults import ENDLESS, expect_verdict, is_running, mounted, wait_for_collectives
from support.hosts import Hosts
from support.workspace import wait_until

THREE_NODES = ["n1", "n2", "n3"]


@pytest.fixture(scope="module")
def hosts():
    with Hosts(4) as hosts:
        yield hosts


@pytest.fixture
def check(hosts, workspace):
    """Runs the health phase. `first` maps a host to a shell command that its ranks run before they become Preheat."""
    workspace.cache = hosts.local / "cache"

    def run(first=None, settings=None, placement=THREE_NODES):
        cases = "".join(f"{host}) {command} ;; " for host, command in (first or {}).items())
        words = workspace.preheat("check", "--phases", "health", settings=settings)
        wrapped = ["sh", "-c", f'case $(hostname) in {cases} esac; exec "$@"', "sh", shutil.which("preheat")]
        return workspace.run(hosts.mpirun(placement, [*wrapped, *words[1:]]), timeout=120)

    return run


@pytest.fixture
def check_gpus(check, stand_in):
    """Runs the health phase against the stand-in for NVML. Each host has two sound GPUs unless it is named."""
    folder = stand_in("nvml.cpp", "libnvidia-ml.so.1").parent

    def run(placement=THREE_NODES, visible="", **gpus):
        lists = {host: f"GPU-{host}a:sound GPU-{host}b:consumer" for host in placement} | gpus
        library = f"LD_LIBRARY_PATH={shlex.quote(str(folder))}"
        first = {host: f"export {library} {visible} STAND_IN_GPUS={shlex.quote(text)}" for host, text in lists.items()}
        return check(first, placement=placement)

    return run


def checks_of(report, rank):
    return {check["name"]: check for check in report["ranks"][rank]["checks"]}


def test_a_sound_cluster_passes_every_check(check, workspace):
    check(settings={"parallel.tp": 2, "parallel.pp": 2}, placement=sorted(["n1", "n2", "n3", "n4"] * 2)).expect(0)
    report = expect_verdict(workspace, 0, {})
    passed = {name for name, check in checks_of(report, 2).items() if check["status"] == "pass"}
    assert passed >= {"cache folder", "memory", "shared memory", "limits", "versions", "clock", "compute", "link"}
    assert passed >= {"tp collectives", "dp collectives", "pp collectives"}
    assert not any(check.get("warning") for rank in report["ranks"] for check in rank["checks"])
    figures = report["ranks"][0]["dp_collectives"]
    assert set(figures) == {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "sends"}
    assert all(figure["bus_bandwidth"] > 0 and figure["latency"] > 0 for figure in figures.values())
    assert report["cluster"] == {"healthy": True, "bad_hosts": []}


def test_each_short_resource_is_named_on_its_own_host(check, hosts, workspace):
    meminfo = workspace.write("meminfo", "MemTotal: 9000000 kB\nMemAvailable: 1024 kB\n")
    with (
        mounted(hosts, "n1", "/dev/shm", "-t", "tmpfs", "-o", "size=8m", "shm"),
        mounted(hosts, "n2", "/proc/meminfo", "--bind", meminfo),
        mounted(hosts, "n3", hosts.local, "-t", "tmpfs", "-o", "size=100m", "disk"),
    ):
        check({"n4": "ulimit -n 500"}, placement=hosts.names).expect(1)
    report = expect_verdict(workspace, 1, dict(enumerate(hosts.names)))
    keys = ["min_free_shm", "min_free_memory", "min_free_disk", "min_open_files"]
    assert all(key in culprit["reason"] for key, culprit in zip(keys, report["culprits"], strict=True))


def test_a_read_only_cache_folder_and_a_low_limit_on_locked_memory(check, hosts, workspace):
    with mounted(hosts, "n3", hosts.local, "-t", "tmpfs", "-o", "ro", "disk"):
        check({"n2": "ulimit -l 0"}, {"health.min_locked_memory": "16KiB"}).expect(1)
    locked, read_only = expect_verdict(workspace, 1, {1: "n2", 2: "n3"})["culprits"]
    assert "ulimit -l" in locked["reason"]
    assert "Read-only file system" in read_only["reason"]


def test_a_wrong_clock_even_on_rank_0(check, stand_in, workspace):
    check({"n1": f"export LD_PRELOAD={stand_in('fast_clock.cpp', 'fast_clock.so')}"}).expect(1)
    expect_verdict(workspace, 1, {0: "n1"}, "s ahead of the other nodes")


def test_a_slow_core(check, stand_in, workspace):
    check({"n2": f"export LD_PRELOAD={stand_in('slow_core.cpp', 'slow_core.so')}"}).expect(1)
    expect_verdict(workspace, 1, {1: "n2"}, "a matrix product takes")


def test_a_slow_link_between_only_two_nodes_fails_the_minimum_and_blames_neither(check, hosts, workspace):
    hosts.slow_link("n2", "20mbit")
    try:
        check(settings={"health.min_bandwidth.link": "10MB/s", "health.message_size": "256KiB"}, placement=["n1", "n2"])
    finally:
        hosts.restore_link("n2")
    report = expect_verdict(workspace, 1, {}, "no test could tell which end is at fault")
    assert report["cluster"] == {"healthy": False, "bad_hosts": []}


def test_sound_gpus_pass_and_ecc_that_is_off_only_warns(check_gpus, workspace):
    output = check_gpus(n2="GPU-x:ecc-off GPU-y:sound").expect(0).output
    assert checks_of(workspace.report(), 0)["gpus"]["detail"] == "2 distinct, with no uncorrected ECC errors"
    assert "rank 1 on n2: ECC is off on 1 of 2 GPUs" in output


def test_each_bad_gpu_is_named(check_gpus, workspace):
    check_gpus(n2="GPU-a:ecc-errors GPU-b:remap-pending GPU-c:remap-failed GPU-d:lost", n3="broken").expect(1)
    memory, driver = (culprit["reason"] for culprit in expect_verdict(workspace, 1, {1: "n2", 2: "n3"})["culprits"])
    assert "GPU 0 (GPU-a) has had 3 uncorrected ECC errors" in memory
    assert "GPU 1 (GPU-b) has bad memory" in memory
    assert "GPU 2 (GPU-c) could not remap" in memory
    assert "GPU 3 does not answer" in memory
    assert "version mismatch" in driver


def test_a_gpu_that_is_listed_twice_and_one_that_is_missing(check_gpus, workspace):
    check_gpus([*THREE_NODES, "n3"], n2="GPU-n1a:sound GPU-z:sound", n3="GPU-only:sound").expect(1)
    twice, missing = expect_verdict(workspace, 1, {1: "n2", 2: "n3"})["culprits"]
    assert "GPU-n1a is listed twice, here and on n1" in twice["reason"]
    assert "the node has 1 GPU, and 2 of 3 nodes have 2" in missing["reason"]


def test_another_driver_fails_and_another_architecture_only_warns(check_gpus, workspace):
    check_gpus(n2="GPU-a:old-driver GPU-b:sound", n3="GPU-c:ampere GPU-d:ampere").expect(1)
    report = expect_verdict(workspace, 1, {1: "n2"}, "driver is 535.54 here, but 570.86 on 2 of 3 nodes")
    assert "gpu is sm_80 here" in checks_of(report, 2)["versions"]["detail"]


def test_a_bad_gpu_that_the_job_cannot_see_is_ignored(check_gpus):
    check_gpus(visible="CUDA_VISIBLE_DEVICES=0", n2="GPU-a:sound GPU-b:ecc-errors").expect(0)


def test_a_rank_0_that_stalls_while_it_waits_in_mpi_init_still_gives_the_verdict(workspace):
    words = workspace.preheat("check", settings={"timeouts.setup": 4, "timeouts.heartbeat": 2})
    absent = ["sh", "-c", '[ "$OMPI_COMM_WORLD_RANK" = 0 ] || exec sleep 60; exec "$@"', "sh"]
    launcher = workspace.start(["mpirun", "-n", 2, *absent, *words])
    try:
        pid = wait_until(lambda: workspace.events(0), "rank 0 to start")[0]["pid"]
        os.kill(pid, signal.SIGSTOP)
        time.sleep(1.5)
        os.kill(pid, signal.SIGCONT)
        wait_until((workspace.out / "report.json").exists, "the verdict", 20)
    finally:
        launcher.terminate()
        launcher.wait()
    workspace.gate().expect(3)
    assert workspace.culprits() == [1]


def test_an_empty_name_for_the_run_folder_is_refused_once(workspace):
    output = workspace.run(["mpirun", "-n", 2, "sh", "-c", 'exec preheat check --out ""']).expect(2).output
    assert output.count("--out is empty") == 1


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_hup_and_usr1_end_a_run_as_term_does(workspace, number):
    launcher = workspace.start(["mpirun", "-n", 2, *workspace.preheat("check", "--phases", "health", settings=ENDLESS)])
    try:
        pids = wait_for_collectives(workspace, range(2))
        os.kill(pids[1], number)
        wait_until(lambda: not any(map(is_running, pids)), "the ranks to end", 5)
    finally:
        launcher.kill()
        launcher.wait()
    expect_verdict(workspace, 3, {}, f"by {number.name} to rank 1")


@pytest.mark.slow
def test_fifty_healthy_runs_on_a_loaded_machine_all_pass(check, hosts):
    hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2 * len(os.sched_getaffinity(0)))]
    try:
        for _ in range(50):
            settings = {"parallel.tp": 2, "parallel.pp": 2, "timeouts.heartbeat": 5}
            check(settings=settings, placement=sorted(hosts.names * 2)).expect(0)
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
