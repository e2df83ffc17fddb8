"""What nvcc makes of the CUDA engine, for each architecture that the build has."""

import re
import subprocess

import pytest
from support import ROOT, SETTINGS

BUILT = ROOT / "bazel-bin/tf_ops/cuda"
BYTES = {"float": 4, "double": 8, "Float16": 2, "Bfloat16": 2}
FORMATS = [(name, name) for name in BYTES] + [("Float16", "float"), ("Bfloat16", "float")]
FORMATS += [("float", "Bfloat16"), ("Float16", "Bfloat16")]


@pytest.fixture(scope="module")
def compiled():
    """Each kernel's name and PTX, once for each architecture."""
    plain = subprocess.check_output(["c++filt"], input=(BUILT / "cuda.ptx").read_bytes()).decode()
    plain = re.sub(r"fusedopt::(cuda::)?", "", plain)
    return re.findall(r"(?s)\.entry (?:void )?([^(]+)(.*?)\n}\n(?=\s*(?://|\.|$))", plain)


def kernels(compiled, pattern):
    found = [ptx for name, ptx in compiled if re.match(pattern, name)]
    assert len(found) >= len(SETTINGS["CUDA_ARCHITECTURES"].split(","))
    return found


def wide_accesses(kind, ptx):
    # A gradient's load names no space, as a sparse one is in shared memory.
    return len(
        re.findall(rf"\b{kind}(?:\.global)?(?:\.nc|\.wb)?\.(?:v4\.[buf]32|v2\.[buf]64)\b", ptx)
    )


def test_no_kernel_spills_or_has_a_stack(compiled):
    report = (BUILT / "cuda.txt").read_text()
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", report)
    assert len(frames) >= len(compiled)
    assert set(frames) == {("0", "0", "0")}


@pytest.mark.parametrize(("rule", "slots"), [("Adam", 3), ("Lars", 1)])
@pytest.mark.parametrize(("weight", "slot"), FORMATS)
def test_every_stream_is_read_and_written_16_bytes_at_a_time(compiled, rule, slots, weight, slot):
    average, remainder = max(BYTES[weight], 4), 2 * (weight == "Bfloat16")
    written, least = (
        BYTES[weight] + slots * BYTES[slot] + average + remainder,
        min(BYTES[weight], BYTES[slot]),
    )
    for ptx in kernels(compiled, f"Update<{rule}, {weight}, {slot}>"):
        assert wide_accesses("ld", ptx) == (written + BYTES[weight]) / least
        assert wide_accesses("st", ptx) == written / least
    for ptx in kernels(compiled, rf"(Measure<Lars\w*, |RowNorms<){weight}>"):
        assert wide_accesses("ld", ptx) >= 2


def test_only_float64_updates_use_double(compiled):
    assert not any(".f64" in ptx for ptx in kernels(compiled, r"Update<\w+, (?!double)"))
    assert all(".f64" in ptx for ptx in kernels(compiled, r"Update<\w+, double"))


def test_arithmetic_is_rounded_and_flushed_as_on_the_cpu(compiled):
    # The emulator cannot see this. Without `.rn`, ptxas would be free to fuse operations.
    arithmetic = r"\b(?:add|sub|mul|fma|mad|div|rcp|sqrt|rsqrt)(\.[a-z.]*)f(32|64)\b"
    for ptx in kernels(compiled, "(?!.*Norms)"):  # Those hold the math library's `pow`.
        assert set(re.findall(arithmetic, ptx)) <= {(".rn.ftz.", "32"), (".rn.", "64")}
    # Measure fuses only squares that are exact.
    assert not any(
        "fma." in ptx for ptx in kernels(compiled, r"(?!Measure|.*Norms)|Measure<\w+, double")
    )


def test_the_engine_calls_nothing_that_allocates_on_the_device_or_waits():
    command = ["nm", "--undefined-only", "--just-symbols", BUILT / "cuda.pic.o"]
    calls = {
        name
        for name in subprocess.check_output(command, text=True).split()
        if name.startswith("cu")
    }
    assert "cudaLaunchKernelExC" in calls
    assert calls <= {
        "cudaLaunchKernel",
        "cudaLaunchKernelExC",
        "cudaMemcpyAsync",
        "cudaHostAlloc",  # Once, for the alarm.
        "cudaThreadExchangeStreamCaptureMode",
        "cudaGetErrorName",
        "cudaGetErrorString",
    }
