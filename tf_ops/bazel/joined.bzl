"""Compiles several files as one, since reading TensorFlow's headers is most of each one's time."""

def joined_library(name, srcs, **kwargs):
    """A cc_library whose `srcs` are one translation unit."""
    lines = ["'#include \"%s/%s\"'" % (native.package_name(), src) for src in srcs]
    native.genrule(
        name = name + "_source",
        outs = [name + "_joined.cc"],
        cmd = "printf '%s\\n' " + " ".join(lines) + " > $@",
    )
    native.cc_library(name = name, srcs = [name + "_joined.cc"], textual_hdrs = srcs, **kwargs)
