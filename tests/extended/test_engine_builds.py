"""tf_ops/cpu/engine_test.cc in other builds, each of which must print the native build's digest."""

import functools
import re
import subprocess

from support import ROOT


@functools.cache
def run_engine_test(*flags):
    """Returns the instruction sets that ran, and the digest of their results."""
    command = [ROOT / "scripts/bazel.sh", "test", "//tf_ops/cpu:engine_test", "--test_output=all"]
    # Leaves bazel-bin pointing at the ordinary build.
    command += ["--experimental_convenience_symlinks=ignore", "--test_timeout=900", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return re.findall(r"ran (\w+)", result.stdout), re.search(r"digest (\w+)", result.stdout)[1]


def test_neon_gives_the_same_bits():
    assert run_engine_test("--config=neon") == (["neon"], run_engine_test()[1])


def test_address_and_undefined_behavior_sanitizers_find_nothing():
    assert run_engine_test("--config=asan") == run_engine_test()


def test_thread_sanitizer_finds_nothing():
    assert run_engine_test("--config=tsan") == run_engine_test()
