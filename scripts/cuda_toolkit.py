"""Finds the GPUs of this machine, and an nvcc that suits them."""

import dataclasses
import glob
import os
import pathlib
import re
import shutil
import subprocess
import tempfile

# Kernel arguments hold 32 KB from this release and this architecture on.
OLDEST_CUDA = (12, 1)
OLDEST_ARCHITECTURE = 70
# The oldest driver that runs the kernels of each major version of CUDA.
DRIVERS = {12: 530, 13: 580}


class NoCudaError(Exception):
    """Says why the GPU kernels cannot be built."""


@dataclasses.dataclass
class Gpus:
    architectures: set[int]
    driver: int


@dataclasses.dataclass
class Toolkit:
    nvcc: str
    version: str
    runtime: pathlib.Path
    architectures: list[int]  # All that it knows, from OLDEST_ARCHITECTURE on.

    def architectures_for(self, gpus: Gpus) -> list[int]:
        """Code runs on the later GPUs of its generation, and the newest's PTX on any later."""
        return sorted(
            {
                max(number for number in self.architectures if number <= gpu)
                for gpu in gpus.architectures
                if gpu >= self.architectures[0]
            }
        )


def present_gpus() -> Gpus | None:
    command = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    if not shutil.which(command[0]):
        return None
    printed = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    rows = re.findall(r"^(\d+)\.(\d), *(\d+)", printed, re.MULTILINE)
    if not rows:
        return None
    return Gpus({int(major + minor) for major, minor, _ in rows}, int(rows[0][2]))


def find(preferred_major: int, gpus: Gpus | None) -> Toolkit:
    """Returns the first that works, and runs on `gpus`. The preferred version is tried first."""
    home = os.environ.get("CUDA_HOME")
    usual = ["/usr/local/cuda/bin", *sorted(glob.glob("/usr/local/cuda-*/bin"), reverse=True)]
    folders = [f"{home}/bin"] if home else [*os.get_exec_path(), *usual]
    found = filter(None, (shutil.which("nvcc", path=folder) for folder in folders))
    releases, reasons = {}, []
    for nvcc in dict.fromkeys(map(os.path.abspath, found)):
        try:
            releases[nvcc] = _release(nvcc)
        except NoCudaError as reason:
            reasons.append(str(reason))
    for nvcc in sorted(releases, key=lambda nvcc: releases[nvcc][0] != preferred_major):
        try:
            return _examine(nvcc, releases[nvcc], gpus)
        except NoCudaError as reason:
            reasons.append(str(reason))
    where = folders[0] if home else "PATH or /usr/local/cuda*/bin"
    raise NoCudaError("\n".join(reasons) or f"no nvcc in {where}")


def _ask(nvcc: str, *arguments: str) -> str:
    result = subprocess.run([nvcc, *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise NoCudaError(f"{nvcc} does not work:\n{result.stderr.strip()}")
    return result.stdout + result.stderr


def _release(nvcc: str) -> tuple[int, int]:
    found = re.search(r"release (\d+)\.(\d+)", _ask(nvcc, "--version"))
    if not found or (int(found[1]), int(found[2])) < OLDEST_CUDA:
        raise NoCudaError(f"{nvcc} is older than CUDA {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]}")
    return int(found[1]), int(found[2])


def _examine(nvcc: str, release: tuple[int, int], gpus: Gpus | None) -> Toolkit:
    known = sorted(map(int, re.findall(r"sm_(\d+)\b", _ask(nvcc, "--list-gpu-code"))))
    known = [number for number in known if number >= OLDEST_ARCHITECTURE]
    if gpus:
        _check_runs_on(gpus, nvcc, release[0], known[0])

    # A trial, because nvcc refuses host compilers newer than itself. It also prints its folders.
    with tempfile.TemporaryDirectory() as folder:
        source = pathlib.Path(folder, "trial.cu")
        source.write_text("#include <cuda_fp16.h>\n#include <string>\n")
        log = _ask(nvcc, "-std=c++17", "--verbose", "-c", str(source), "-o", f"{source}.o")
    libraries = re.findall(r'"-L([^"]+)"', log) + re.findall(r"LIBRARIES=.* -L(\S+)", log)
    libraries += [f"{top}/lib" for top in re.findall(r"\$ TOP=(.+)", log)]
    archives = [pathlib.Path(library, "libcudart_static.a") for library in libraries]
    runtime = next((archive.resolve() for archive in archives if archive.exists()), None)
    if not runtime:
        raise NoCudaError(f"{nvcc} has no libcudart_static.a")
    return Toolkit(nvcc, f"{release[0]}.{release[1]}", runtime, known)


def _check_runs_on(gpus: Gpus, nvcc: str, major: int, oldest: int) -> None:
    newest = max(gpus.architectures)
    if newest < OLDEST_ARCHITECTURE:
        raise NoCudaError(f"the GPU is sm_{newest}, and the kernels need sm_{OLDEST_ARCHITECTURE}")
    if newest < oldest:
        raise NoCudaError(f"{nvcc} cannot build for this sm_{newest} GPU. Install an nvcc 12.")
    needed = DRIVERS.get(major, max(DRIVERS.values()))
    if gpus.driver < needed:
        other = ", or install an nvcc 12" if major > 12 else ""
        raise NoCudaError(
            f"what {nvcc} builds needs driver {needed}, but this is {gpus.driver}. "
            f"Update the driver{other}."
        )
