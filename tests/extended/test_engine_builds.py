"""The engines in other builds: for Arm, under sanitizers, and emulated."""

import functools
import re

from support import ROOT, bazel, run_python


@functools.cache
def run_engine_test(*flags):
    """Returns the instruction sets that ran, and the digest of their results."""
    printed = bazel("test", "//tf_ops/cpu:engine_test", "--test_output=all", *flags)
    return re.findall(r"ran (\w+)", printed), re.search(r"digest (\w+)", printed)[1]


def test_neon_gives_the_same_bits():
    assert run_engine_test("--config=neon") == (["neon"], run_engine_test()[1])


def test_address_and_undefined_behavior_sanitizers_find_nothing():
    assert run_engine_test("--config=asan") == run_engine_test()


def test_the_emulated_cuda_engine_gives_the_cpus_bits_under_those_sanitizers():
    printed = bazel(
        "test",
        "//tf_ops/cuda:all",
        "//tf_ops/xla:gpu_handler_test",
        "--build_tests_only",
        "--test_output=all",
        "--config=asan",
    )
    assert "same bits as the CPU engine" in printed


def test_thread_sanitizer_finds_nothing():
    assert run_engine_test("--config=tsan") == run_engine_test()


def test_the_op_tests_pass_on_the_emulated_gpu_kernels():
    bazel("build", "//tf_ops/kernels:libemulated_gpu.so")
    library = ROOT / "bazel-bin/tf_ops/kernels/libemulated_gpu.so"
    # The long ones add nothing to equal bits, and XLA does not use these kernels.
    chosen = ["-k", "GPU and not (follow or many_equal or xla)", f"--emulated-gpu={library}"]
    printed = run_python("-m", "pytest", ROOT / "tests", *chosen)
    assert int(re.search(r"(\d+) passed", printed)[1]) > 250
