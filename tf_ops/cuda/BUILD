load("//tf_ops/bazel:nvcc.bzl", "cuda_library")

_KERNELS = glob(["*.cuh"])

cuda_library(
    name = "cuda",
    src = "engine.cu",
    hdrs = ["engine.h"],
    includes = _KERNELS + ["//tf_ops/core:headers"],
    options = "nvcc.options",
    visibility = [
        "//tf_ops/kernels:__pkg__",
        "//tf_ops/xla:__pkg__",
    ],
    deps = ["//tf_ops/core"],
)

# The same source, for the host. It needs no CUDA.
cc_library(
    name = "emulated",
    testonly = True,
    srcs = ["engine.cu"],
    hdrs = ["engine.h"],
    copts = [
        "-xc++",
        "-Wno-unknown-pragmas",
    ],
    textual_hdrs = _KERNELS,
    visibility = [
        "//tf_ops/kernels:__pkg__",
        "//tf_ops/xla:__pkg__",
    ],
    deps = [
        "//tf_ops/core",
        "//tf_ops/cuda/emulator",
    ],
)

[cc_test(
    name = name,
    srcs = [
        name + ".cc",
        "device_memory.h",
    ],
    linkstatic = True,
    deps = [
        ":emulated",
        "//tf_ops/cpu",
        "//tf_ops/testing",
    ],
) for name in [
    "engine_test",
    "launch_test",
]]
