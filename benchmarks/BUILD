cc_binary(
    name = "libmemory_floor.so",
    srcs = ["memory_floor.cc"],
    copts = [
        "-O3",
        "-march=native",
    ],
    linkopts = ["-pthread"],
    linkshared = True,
)

cc_binary(
    name = "libempty_op.so",
    srcs = ["empty_op.cc"],
    linkshared = True,
    deps = ["@tensorflow"],
)
