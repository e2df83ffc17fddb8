load("@tensorflow//:version.bzl", "VERSION")
load("//tf_ops/bazel:joined.bzl", "joined_library")

joined_library(
    name = "ops",
    srcs = [
        "built_for.cc",
        "optimizer_ops.cc",
        "tensor_ops.cc",
    ],
    hdrs = ["docs.h"],
    local_defines = ['FUSEDOPT_TENSORFLOW_VERSION=\\"%s\\"' % VERSION],
    visibility = ["//:__pkg__"],
    deps = ["//tf_ops/kernels:kernel"],
    alwayslink = True,
)
