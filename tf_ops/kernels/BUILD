cc_library(
    name = "kernels",
    srcs = [
        "cpu_kernels.cc",
        "step_kernel.cc",
        "step_kernel.h",
        "variables.cc",
        "variables.h",
    ],
    visibility = ["//:__pkg__"],
    deps = [
        "//tf_ops/core",
        "//tf_ops/cpu",
        "@tensorflow",
    ],
    alwayslink = True,
)
