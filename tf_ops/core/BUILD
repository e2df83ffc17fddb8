# Rules, formats and a step's description. Free of TensorFlow and of any device.
cc_library(
    name = "core",
    srcs = ["validate.cc"],
    hdrs = glob(["*.h"]),
    visibility = [
        "//tf_ops/cpu:__pkg__",
        "//tf_ops/kernels:__pkg__",
        "//tf_ops/ops:__pkg__",
    ],
)
