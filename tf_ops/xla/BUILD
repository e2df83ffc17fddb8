load("//tf_ops/bazel:nvcc.bzl", "if_cuda")

cc_library(
    name = "call",
    srcs = ["call.cc"],
    hdrs = ["call.h"],
    deps = [
        "//tf_ops:versions",
        "//tf_ops/core",
        "@tensorflow//:xla_ffi",
    ],
)

cc_library(
    name = "lowering",
    srcs = ["lowering.cc"],
    hdrs = ["lowering.h"],
    copts = ["-O0"],  # It runs once for each compilation, and would be the build's longest file.
    deps = [
        ":call",
        "//tf_ops/core",
        "//tf_ops/kernels:kernel",
        "@tensorflow//:tf2xla",
    ],
)

cc_library(
    name = "xla",
    srcs = [
        "cpu_handler.cc",
        "register_cpu.cc",
    ] + if_cuda([
        "gpu_handler.cc",
        "register_gpu.cc",
    ]),
    visibility = ["//:__pkg__"],
    deps = [
        ":call",
        ":lowering",
        "//tf_ops/cpu",
    ] + if_cuda(["//tf_ops/cuda"]),
    alwayslink = True,
)

cc_test(
    name = "gpu_handler_test",
    srcs = [
        "gpu_handler.cc",
        "gpu_handler_test.cc",
    ],
    linkstatic = True,
    deps = [
        ":call",
        "//tf_ops/cuda:emulated",
        "//tf_ops/testing",
    ],
)
