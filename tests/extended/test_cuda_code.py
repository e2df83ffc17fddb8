"""What nvcc makes of the CUDA engine, for each architecture that the build has."""

import re
import subprocess

import pytest
from fusedopt.ops import RULES
from support import ROOT, SETTINGS

BUILT = ROOT / "bazel-bin/tf_ops/cuda"
UNITS = ["engine", *RULES]
BYTES = {"float": 4, "double": 8, "Bfloat16": 2, "Master": 2}
# The pairs of codecs that have code of their own.
WIDE = [("float", "float"), ("double", "double")]
NARROW = [("float", "Bfloat16"), ("Master", "float"), ("Bfloat16", "float"), ("Bfloat16",) * 2]
# These two leave some streams unread or unwritten.
CASES = [
    (rule, *pair) for rule in RULES if rule not in ("lars_gradient", "recode") for pair in WIDE
]
CASES += [(rule, *pair) for rule in ("adam", "lars", "sgd") for pair in NARROW]


def built(suffix):
    return "".join((BUILT / f"{unit}.{suffix}").read_text() for unit in UNITS)


@pytest.fixture(scope="module")
def compiled():
    """Each kernel's name and PTX, once for each architecture."""
    plain = subprocess.check_output(["c++filt"], input=built("ptx").encode()).decode()
    plain = re.sub(r"fusedopt::(cuda::)?", "", plain)
    plain = re.sub(r"Plain<(\w+)> ?", r"\1", plain)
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
    report = built("txt")
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", report)
    assert len(frames) >= len(compiled)
    assert set(frames) == {("0", "0", "0")}


@pytest.mark.parametrize(("rule", "weight", "slot"), CASES)
def test_every_stream_is_read_and_written_16_bytes_at_a_time(compiled, rule, weight, slot):
    least, average = min(BYTES[weight], BYTES[slot]), max(BYTES[weight], 4)
    slots = 1 if RULES[rule].is_factored else len(RULES[rule].slots)  # A vector's.
    own = BYTES[weight] * (2 if weight == "Master" else 1) + slots * BYTES[slot]
    formula = rf"Formula<{rule}::Rule, \w+>"
    for ptx in kernels(compiled, f"Update<{formula}, {weight}, {slot}>"):
        # A call that only accumulates has loads and stores of its own, and so may stochastic
        # rounding. An accumulator is as wide as an average.
        loads, stores = own + 3 * average + BYTES[weight], own + 3 * average
        assert loads / least <= wide_accesses("ld", ptx) <= (loads + BYTES[weight]) / least
        assert stores / least <= wide_accesses("st", ptx) <= (stores + own) / least
    for ptx in kernels(compiled, f"Update<{formula}, AnyCodec"):
        assert wide_accesses("ld", ptx) >= 8 and wide_accesses("st", ptx) >= 6
    for ptx in kernels(compiled, rf"Measure<Formula<[^>]+>, {weight}|RowNorms<"):
        assert wide_accesses("ld", ptx) >= 2


def test_a_24_bit_weights_remainders_are_read_and_written_8_at_a_time(compiled):
    for ptx in kernels(compiled, r"Update<Formula<(adam|lars|sgd)::Rule, float>, ShortMaster"):
        for kind in ("ld", "st"):
            assert re.search(rf"\b{kind}(?:\.global)?\.(?:v2\.[bu]32|[bu]64)\b", ptx)
            assert wide_accesses(kind, ptx) >= 3


def test_only_float64_updates_use_double(compiled):
    assert not any(".f64" in ptx for ptx in kernels(compiled, r"Update<Formula<[\w:]+, float"))
    assert all(".f64" in ptx for ptx in kernels(compiled, r"Update<Formula<[\w:]+, double"))


def test_arithmetic_is_rounded_and_flushed_as_on_the_cpu(compiled):
    # The emulator cannot see this. Without `.rn`, ptxas would be free to fuse operations.
    arithmetic = r"\b(?:add|sub|mul|fma|mad|div|rcp|sqrt|rsqrt)(\.[a-z.]*)f(32|64)\b"
    for ptx in kernels(compiled, "(?!(Row|Column)Norms)"):  # Those hold the math library's `pow`.
        assert set(re.findall(arithmetic, ptx)) <= {(".rn.ftz.", "32"), (".rn.", "64")}
    # The kernels that sum squares fuse only those that are exact.
    sums = "Measure|MoveRows|SumChunks"
    assert not any(
        "fma." in ptx
        for ptx in kernels(
            compiled, rf"(?!{sums}|(Row|Column)Norms)|({sums})<Formula<[\w:]+, double"
        )
    )


def test_the_engine_calls_nothing_that_allocates_on_the_device_or_waits():
    command = [
        "nm",
        "--undefined-only",
        "--just-symbols",
        *(BUILT / f"{unit}.pic.o" for unit in UNITS),
    ]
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
        "cudaFuncSetAttribute",
        "cudaHostAlloc",  # Once, for the alarm.
        "cudaThreadExchangeStreamCaptureMode",
        "cudaGetErrorName",
        "cudaGetErrorString",
    }
