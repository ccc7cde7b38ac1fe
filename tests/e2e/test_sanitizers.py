"""The core under the compiler's sanitizers. The builds stay beside the main one, so a second run is quick."""

import os

import pytest

from support.builds import BUILD, build_options, call
from support.workspace import SOURCE

pytestmark = pytest.mark.slow


def sanitized(sanitizers, *targets):
    folder = BUILD.with_name(f"{BUILD.name}-{sanitizers.replace(',', '-')}")
    call(
        "cmake", "-S", SOURCE, "-B", folder, *build_options(), "-DPREHEAT_TORCH=OFF", f"-DPREHEAT_SANITIZE={sanitizers}"
    )
    call("cmake", "--build", folder, "--parallel", os.cpu_count(), "--target", *targets)
    return folder


def test_the_unit_tests_under_asan_and_ubsan():
    call(sanitized("address,undefined", "unit_tests") / "tests/unit_tests", "--gtest_brief=1")


def test_the_watch_thread_under_tsan(workspace):
    program = sanitized("thread", "preheat_cli") / "bin/preheat"
    # Open MPI is not instrumented, so its own locks and atomics cannot be seen.
    options = {"TSAN_OPTIONS": "ignore_noninstrumented_modules=1 report_mutex_bugs=0 detect_deadlocks=0"}
    for code, command in [(0, []), (1, ["sh", "-c", "sleep 1; exit $RANK"])]:
        words = workspace.preheat("run", settings={"cache.store": workspace.store}, command=command)[1:]
        result = workspace.run(["setarch", "--addr-no-randomize", "mpirun", "-n", 2, program, *words], env=options)
        assert "ThreadSanitizer" not in result.output, result.output
        workspace.gate().expect(code)
