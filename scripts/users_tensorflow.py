"""Finds the TensorFlow that a wheel is to be built for, from inside an isolated build."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

SUPPORTED = ["2.18", "2.19", "2.20", "2.21", "2.22"]
# For an environment that has no TensorFlow yet: what to build with, and what to require. pip
# resolves the range to the same release, but keeps an older one that it meets later.
NEWEST = f"tensorflow=={SUPPORTED[-1]}.*"
ANY_SUPPORTED = f"tensorflow>={SUPPORTED[0]},<={SUPPORTED[-1]}.999"

# How pip hides the environment from a build.
_ISOLATION = ["PYTHONPATH", "PYTHONNOUSERSITE"]
# Reads metadata, as importing TensorFlow takes seconds and each step of a build asks again.
_PROBE = """
import importlib.metadata as metadata, importlib.util, json
owners = metadata.packages_distributions().get("tensorflow", [])
versions = {name: metadata.version(name) for name in owners}
print(json.dumps([versions, importlib.util.find_spec("pip") is not None]))
"""


@dataclasses.dataclass
class TensorFlow:
    distribution: str
    minor: str  # Such as "2.20".
    environment: dict[str, str]  # In which `$PYTHON` imports it.


def needs(minor: str) -> list[str]:
    """Returns what that TensorFlow needs in order to be imported, but does not ask pip for."""
    return ["numpy<2.6"] if minor == "2.20" else []


def find() -> TensorFlow | None:
    """Exits if there is one that cannot be used."""
    # Any other PYTHONPATH is the user's own, and may be where TensorFlow is.
    hiding = _ISOLATION if "pip-build-env-" in os.environ.get("PYTHONPATH", "") else []
    outside = {name: value for name, value in os.environ.items() if name not in hiding}
    chosen = os.environ.get("FUSEDOPT_PYTHON")
    python = shutil.which(chosen) if chosen else sys.executable
    if not python:
        sys.exit(f"FUSEDOPT_PYTHON is {chosen!r}, but must name a Python interpreter.")
    versions, has_pip = _ask(python, outside)
    if not (versions or has_pip or chosen):
        # uv and `python -m build` make an environment of their own, and put it before the user's.
        folders = [f for f in os.get_exec_path() if f != os.path.dirname(sys.executable)]
        python = shutil.which("python3", path=os.pathsep.join(folders)) or python
        versions, _ = _ask(python, outside)
    if not versions:
        if chosen:
            sys.exit(f"FUSEDOPT_PYTHON is {chosen!r}, which has no TensorFlow.")
        return None
    return TensorFlow(min(versions), _minor(python, versions), outside | {"PYTHON": python})


def _ask(python: str, environment: dict[str, str]) -> tuple[dict[str, str], bool]:
    printed = subprocess.check_output([python, "-c", _PROBE], env=environment)
    versions, has_pip = json.loads(printed.splitlines()[-1])
    return versions, has_pip


def _minor(python: str, versions: dict[str, str]) -> str:
    found = " and ".join(f"{name} {version}" for name, version in sorted(versions.items()))
    minors = {tuple(map(int, version.split(".")[:2])) for version in versions.values()}
    if len(minors) > 1:
        sys.exit(f"{python} has {found}, which overwrite each other. Keep only one.")
    major, minor = minors.pop()
    if (major, minor) < tuple(map(int, SUPPORTED[0].split("."))):
        sys.exit(f"{python} has {found}, but fusedopt needs {SUPPORTED[0]} or later.")
    return f"{major}.{minor}"
