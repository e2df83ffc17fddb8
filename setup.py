"""What pyproject.toml cannot say: a wheel holds the library, which fits one TensorFlow."""

import os
import shlex
import subprocess
import sys

import setuptools
import users_tensorflow  # In scripts/, which the backend puts on the path.
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FOUND = users_tensorflow.find()
# Set by make, whose wheels are for other machines.
PINNED = bool(os.environ.get("FUSEDOPT_PIN"))


def required_tensorflow() -> list[str]:
    if FOUND and PINNED:
        return [f"{FOUND.distribution}=={FOUND.minor}.*", *users_tensorflow.needs(FOUND.minor)]
    # pip may cache this wheel and reuse it elsewhere, where a pin would make it replace the
    # user's TensorFlow without a word. Unpinned, it fails on import, and says how to rebuild.
    return [] if FOUND else [users_tensorflow.ANY_SUPPORTED]


class BuildLibrary(build_ext):
    def run(self) -> None:
        if self.editable_mode:  # `make build` keeps that library up to date.
            return
        environment = FOUND.environment if FOUND else os.environ | {"PYTHON": sys.executable}
        environment["FUSEDOPT_SAY_ON_TERMINAL"] = "1"
        flags = shlex.split(os.environ.get("FUSEDOPT_CONFIGURE", ""))
        folder = os.path.join(self.build_lib, "fusedopt")
        keep_outputs = PINNED or os.path.exists("bazel-out")
        failed = subprocess.call(["scripts/build.sh", folder, *flags], env=environment)
        # pip deletes its copy of the source, which would orphan a server and its outputs.
        if not keep_outputs and os.path.exists("bazel-out"):
            subprocess.call(["scripts/bazel.sh", "clean", "--expunge"], env=environment)
        if failed:
            sys.exit("The library could not be built. The reason is above.")


class WithLibrary(setuptools.Distribution):
    def has_ext_modules(self) -> bool:
        return True


class ForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setuptools.setup(
    install_requires=["keras>=3.12", "numpy", "packaging", *required_tensorflow()],
    options={
        # Where case does not count, the usual `build` is the file BUILD.
        "build": {"build_base": ".build"},
        "egg_info": {"tag_build": f"+tf{FOUND.minor}" if FOUND and PINNED else ""},
    },
    distclass=WithLibrary,
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": ForAnyPython},
)
