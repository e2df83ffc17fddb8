"""Exposes the TensorFlow package that ./configure.sh found as `@tensorflow`."""

_LIBRARY = "libtensorflow_framework.so.2"

_BUILD = """
cc_library(
    name = "tensorflow",
    srcs = ["{library}"],
    hdrs = glob(["include/**"], exclude = ["include/external/**"]),
    defines = {defines},
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _installed_tensorflow_impl(ctx):
    root = ctx.os.environ.get("TF_ROOT")
    if not root or not ctx.path(root).exists:
        fail("TensorFlow's location is unknown or out of date: run ./configure.sh.")
    for entry in ["include", _LIBRARY]:
        ctx.symlink(root + "/" + entry, entry)
    defines = ctx.os.environ["TF_DEFINES"].split(",")
    ctx.file("BUILD", _BUILD.format(library = _LIBRARY, defines = defines))

installed_tensorflow = repository_rule(
    _installed_tensorflow_impl,
    # TF_VERSION is not read: listing it reruns this rule after an upgrade in place.
    environ = ["TF_DEFINES", "TF_ROOT", "TF_VERSION"],
    local = True,
)
