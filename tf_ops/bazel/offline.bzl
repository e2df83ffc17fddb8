"""Keeps Bazel from downloading rule sets that this build does not use.

Bazel's own BUILD files load rules_cc, bazel_skylib and rules_python, and it fetches them unless the
workspace already has repositories of those names. The native C++ rules are all we need.
"""

def _files_impl(ctx):
    for path, text in ctx.attr.files.items():
        ctx.file(path, text)

_files = repository_rule(_files_impl, attrs = {"files": attr.string_dict()})

def _macros(body, names):
    return "".join(["def {}(**kwargs):\n    {}\n".format(name, body.format(name)) for name in names])

def offline_builtin_rules():
    """Declares stand-ins for the three repositories."""
    _files(name = "rules_cc", files = {
        "cc/BUILD": "",
        "cc/defs.bzl": _macros(
            "native.{}(**kwargs)",
            ["cc_library", "cc_toolchain", "cc_toolchain_suite"],
        ),
    })
    _files(name = "bazel_skylib", files = {
        "BUILD": "",
        "bzl_library.bzl": _macros("pass", ["bzl_library"]),
    })
    _files(name = "rules_python", files = {
        "python/BUILD": "",
        "python/defs.bzl": _macros("pass", ["py_binary", "py_test"]),
    })
