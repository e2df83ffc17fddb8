load("@tensorflow//:version.bzl", "VERSION")

cc_library(
    name = "versions",
    hdrs = ["versions.h"],
    defines = ["FUSEDOPT_TENSORFLOW_MINOR=" + VERSION.split(".")[1]],
    visibility = ["//tf_ops:__subpackages__"],
    deps = ["@tensorflow//:xla_ffi"],
)
