"""Builds into dist/ a manylinux wheel, with the GPU kernels, for each supported TensorFlow."""

import argparse
import os
import pathlib
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from typing import Any

import users_tensorflow

ROOT = pathlib.Path(__file__).resolve().parents[1]
CACHE = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache", "fusedopt")
HOST = platform.machine()
GLIBC = "2.28"
CUDA = "12.9"  # TensorFlow's own major version, so that any driver which runs it runs ours.
# The libstdc++ of the oldest systems that have that glibc.
OLD_LIBSTDCXX = "7.5"
OLD_CROSS_LIBSTDCXX = "8.5"  # That of Red Hat 8, which is one of them.


def run(*command: Any, **variables: str) -> None:
    if subprocess.call(command, cwd=ROOT, env=os.environ | variables):
        sys.exit(f"wheels.py: {pathlib.Path(command[0]).name} failed. The reason is above.")


def from_conda_forge(name: str, *packages: str) -> pathlib.Path:
    """Returns a prefix that holds the packages, which are installed only once."""
    prefix = CACHE / name
    if not (prefix / "complete").exists():
        conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
        if not conda:
            sys.exit("wheels.py: install micromamba or conda, which fetches the compilers.")
        channel = ["--override-channels", "--channel", "conda-forge"]
        run(conda, "create", "--yes", "--quiet", "--prefix", prefix, *channel, *packages)
        (prefix / "complete").touch()
    return prefix


def compilers(name: str, machine: str, gcc: int, *more: str) -> pathlib.Path:
    """Returns a prefix that holds a GCC for `machine`, with the old C library, and `more`."""
    target = "linux-64" if machine == "x86_64" else f"linux-{machine}"
    prefix = from_conda_forge(name, f"gxx_{target}={gcc}", f"sysroot_{target}={GLIBC}", *more)
    # This GCC would write its own folder into the library's search path.
    [specs] = prefix.glob(f"lib/gcc/{machine}-*/*/specs")
    specs.write_text(re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text()))
    return prefix


def link_libraries(old_libstdcxx: pathlib.Path) -> str:
    # TensorFlow passes us streams and strings, so we must share its libstdc++. Only the few
    # functions that the old one lacks come from the archive. The % escapes a colon.
    return f"{old_libstdcxx}/lib/libstdc++.so.6:-l%:libstdc++.a:-lm"


def native_toolchain() -> dict[str, str]:
    """Returns the environment in which the build uses nothing of this machine's C library."""
    cuda = [f"cuda-nvcc-impl={CUDA}", f"cuda-cudart-static={CUDA}"]
    tools = compilers(f"glibc-{GLIBC}-cuda-{CUDA}", HOST, 12, *cuda)
    old = from_conda_forge(f"libstdcxx-{OLD_LIBSTDCXX}", f"libstdcxx-ng={OLD_LIBSTDCXX}")
    compiler = tools / f"bin/{HOST}-conda-linux-gnu"
    return {
        "CC": f"{compiler}-gcc",
        "CUDA_HOME": str(tools),
        "NVCC_PREPEND_FLAGS": f"-ccbin {compiler}-g++",
        "BAZEL_LINKLIBS": link_libraries(old),
        "FUSEDOPT_CONFIGURE": os.environ.get("FUSEDOPT_CONFIGURE") or "--cuda-architectures all",
    }


def cross_toolchain(machine: str) -> dict[str, str]:
    """Returns the environment in which the build is for another kind of machine, without CUDA."""
    tools = compilers(f"glibc-{GLIBC}-cross-{machine}", machine, 14)
    old = from_conda_forge(
        f"libstdcxx-{OLD_CROSS_LIBSTDCXX}-{machine}",
        f"libstdcxx-devel_linux-{machine}={OLD_CROSS_LIBSTDCXX}",
    )
    triple = f"{machine}-conda-linux-gnu"
    # From GCC 13 on, <iostream> names this function but never calls it. The old libstdc++ lacks
    # it, so the archive would add it, along with a second copy of the standard streams.
    shared_streams = "-Wl,--defsym=_ZSt21ios_base_library_initv=0"
    return {
        "CC": f"{tools}/bin/{triple}-gcc",
        "BAZEL_LINKLIBS": f"{shared_streams}:{link_libraries(old / triple)}",
        "FUSEDOPT_CONFIGURE": f"--cross {machine} --no-cuda",
        "_PYTHON_HOST_PLATFORM": f"linux-{machine}",  # From which setuptools takes the tag.
    }


def install_tensorflow(venv: pathlib.Path, minor: str, machine: str) -> None:
    pip_install = [venv / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    if machine == HOST:
        run(*pip_install, f"tensorflow=={minor}.*", *users_tensorflow.needs(minor))
        return
    # It will not be imported, so it needs no dependencies. pip does not infer the older tags.
    tags = [f"--platform=manylinux_{glibc}_{machine}" for glibc in ["2_17", "2_27", "2_28"]]
    [site] = venv.glob("lib/*/site-packages")
    run(*pip_install, "--no-deps", *tags, "--target", site, f"tensorflow=={minor}.*")


def build(minor: str, machine: str, environment: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "venv", folder)
        install_tensorflow(pathlib.Path(folder), minor, machine)
        run(
            *[sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"],
            *["--wheel-dir", folder, "."],
            FUSEDOPT_PYTHON=f"{folder}/bin/python",
            FUSEDOPT_PIN="1",
            **environment,
        )
        # It refuses a library that needs more of the system than the tag promises. It cannot be
        # given another machine's tag, and then chooses the oldest one that the library fits.
        tag = f"manylinux_{GLIBC.replace('.', '_')}_{HOST}" if machine == HOST else "auto"
        run(
            *["auditwheel", "repair", "--plat", tag],
            *["--only-plat", "--exclude", "libtensorflow_*", "--wheel-dir", "dist"],
            *pathlib.Path(folder).glob("*.whl"),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", help="such as 2.20. By default, all")
    parser.add_argument(
        "--machine",
        choices=sorted({HOST, "aarch64"}),
        default=HOST,
        help="by default, this one. A wheel for another is cross-compiled, without GPU kernels",
    )
    arguments = parser.parse_args()
    versions, machine = arguments.versions or users_tensorflow.SUPPORTED, arguments.machine
    if unknown := set(versions) - set(users_tensorflow.SUPPORTED):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(users_tensorflow.SUPPORTED)}")
    environment = native_toolchain() if machine == HOST else cross_toolchain(machine)
    for minor in versions:
        build(minor, machine, environment)


if __name__ == "__main__":
    main()
