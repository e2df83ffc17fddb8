cc_library(
    name = "versions",
    hdrs = ["versions.h"],
    visibility = ["//tf_ops:__subpackages__"],
    deps = ["@tensorflow//:xla_ffi"],
)
