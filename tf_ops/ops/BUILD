load("@tensorflow//:version.bzl", "VERSION")

cc_library(
    name = "ops",
    srcs = [
        "built_for.cc",
        "docs.h",
        "optimizer_ops.cc",
        "tensor_ops.cc",
    ],
    local_defines = ['FUSEDOPT_TENSORFLOW_VERSION=\\"%s\\"' % VERSION],
    visibility = ["//:__pkg__"],
    deps = ["//tf_ops/kernels:node"],
    alwayslink = True,
)
