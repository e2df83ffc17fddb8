"""Compiles one source file once per instruction set."""

# tf_ops/cpu/instruction_set.cc holds the matching run-time checks.
_FLAGS = {
    "x86_64": {
        # Few processors still have only this, and -O3 would take twice as long to compile.
        "sse2": ["-O1"],
        "avx2": ["-mavx2", "-mf16c", "-mfma"],
        # GCC 12 warns about its own AVX-512 header.
        "avx512": ["-mavx512bw", "-Wno-uninitialized"],
    },
    "aarch64": {"neon": []},
}

# GCC's `flatten` gives up on nested lambdas at its usual limits, and a call inside a loop makes it
# three times as slow.
_INLINE_ALL = ["--param=early-inlining-insns=100000", "--param=max-early-inliner-iterations=10"]

def per_instruction_set_library(name, copts, **kwargs):
    """A cc_library of one copy of `srcs` per instruction set, with FUSEDOPT_ISA set to its name."""
    copies = {}
    for cpu, instruction_sets in _FLAGS.items():
        constraint = "@platforms//cpu:" + cpu
        copies[constraint] = [name + "_" + isa for isa in instruction_sets]
        for isa, flags in instruction_sets.items():
            native.cc_library(
                name = name + "_" + isa,
                copts = ["-O3", "-DFUSEDOPT_ISA=" + isa] + _INLINE_ALL + flags + copts,
                linkstatic = True,
                target_compatible_with = [constraint],
                **kwargs
            )
    native.cc_library(
        name = name,
        deps = select(copies, no_match_error = "fusedopt builds for x86-64 and AArch64."),
    )
