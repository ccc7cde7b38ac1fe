"""The core under the compiler's sanitizers. The builds stay beside the main one, so a second run is quick."""

import os

import pytest

from support.builds import BUILD, build_options, call
from support.workspace import SOURCE

pytestmark = pytest.mark.slow

# Open MPI is not instrumented, so its own locks and atomics cannot be seen.
TSAN = {"TSAN_OPTIONS": "ignore_noninstrumented_modules=1 report_mutex_bugs=0 detect_deadlocks=0"}
TSAN["PMIX_MCA_gds"] = "hash"  # its shared memory wants an address that TSan has taken
TSAN["OMPI_MCA_memory"] = "^patcher"  # it would overwrite TSan's own mmap
MPIRUN = ["setarch", "--addr-no-randomize", "mpirun", "-n", 2]


def sanitized(sanitizers, *targets, cuda="OFF"):
    folder = BUILD.with_name(f"{BUILD.name}-{sanitizers.replace(',', '-')}")
    options = ["-DPREHEAT_TORCH=OFF", f"-DPREHEAT_CUDA={cuda}", f"-DPREHEAT_SANITIZE={sanitizers}"]
    call("cmake", "-S", SOURCE, "-B", folder, *build_options(), *options)
    call("cmake", "--build", folder, "--parallel", os.cpu_count(), "--target", *targets)
    return folder


def test_the_unit_tests_under_asan_and_ubsan():
    call(sanitized("address,undefined", "unit_tests") / "tests/unit_tests", "--gtest_brief=1")


def test_tsan_with_these_options_reports_a_race(workspace):
    racing = "int count; int main() { std::jthread first([] { ++count; }), second([] { ++count; }); }"
    source = workspace.write("race.cpp", f"#include <thread>\n{racing}\n")
    call("g++", "-std=c++20", "-fsanitize=thread", source, "-o", workspace.folder / "race")
    assert "ThreadSanitizer: data race" in workspace.run([*MPIRUN, "./race"], env=TSAN).output


@pytest.mark.parametrize(
    ("code", "words", "command", "settings"),
    [
        (0, "PASS", [], {}),
        (1, "exited with status 7", ["sh", "-c", "sleep 1; exit $((RANK * 7))"], {}),
        (3, "in compile", ["sleep", "60"], {"timeouts.compile": 3}),
        (3, "after timeouts.health", [], {"health.iterations": 100_000, "timeouts.health": 3}),
    ],
    ids=["passes", "the job fails", "the job overruns", "a phase overruns"],
)
def test_the_watch_thread_under_tsan(workspace, code, words, command, settings):
    program = sanitized("thread", "preheat_cli") / "bin/preheat"
    # TSan adds a thread to the keeper, and a process with two cannot join the sandbox's namespaces.
    settings = {"cache.store": workspace.store, "job.sandbox": False, **settings}
    arguments = workspace.preheat("run", settings=settings, command=command)[1:]
    result = workspace.run([*MPIRUN, program, *arguments], env=TSAN)
    assert "ThreadSanitizer" not in result.output, result.output
    assert words in workspace.gate().expect(code).stdout


@pytest.mark.cuda_env
def test_the_threads_that_end_communicators_under_tsan(workspace):
    program = sanitized("thread", "nccl_tests", cuda="ON") / "tests/nccl_tests"
    workspace.run([*MPIRUN, program, "--gtest_brief=1"], env=TSAN).expect(0)
