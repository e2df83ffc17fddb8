"""A user's own environment, outside the checkout."""

import json
import os
import sys

import manual
from support import ROOT, run

_TENSORFLOWS = ["tensorflow", "tensorflow-cpu", "tensorflow_cpu"]
# These look at the clone's own build.
_OF_THE_CLONE = ["test_gpu_build.py", "test_packaging.py", "test_setup.py"]


class Environment:
    def __init__(self, folder):
        run(sys.executable, "-m", "venv", folder / "env")
        self.folder, self.python = folder, folder / "env/bin/python"

    def run(self, *command, cwd=None, **variables):
        """As with the environment active."""
        path = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        return run(*command, cwd=cwd or self.folder, PATH=path, **{"PYTHONPATH": ""} | variables)

    def install(self, *arguments, **variables):
        return self.run("pip", "install", "--no-compile", *arguments, **variables)

    def tensorflows(self):
        listed = json.loads(self.run("pip", "list", "--format=json"))
        return {x["name"]: x["version"] for x in listed if x["name"] in _TENSORFLOWS}

    def assert_trains(self):
        """Runs the README's example."""
        check = (
            "first, *_, last = model.history.history['loss']\n"
            "assert last < first / 2, (first, last)\n"
            f"assert fusedopt.library_path().startswith({str(self.folder.resolve())!r})\n"
        )
        self.run("python", "-c", "\n".join([*manual.blocks(manual.README), check]))

    def assert_passes_the_core_tests(self, *more):
        """Those of `make test`, those for tf-keras and XLA, and `more` of the extended ones."""
        [version] = self.tensorflows().values()
        self.install("pytest", "pytest-xdist")
        self.install("--no-deps", f"tf-keras=={version.rpartition('.')[0]}.*")
        files = [
            ROOT / f"tests/extended/test_{name}.py" for name in ["tf_keras", "xla_programs", *more]
        ]
        files += [x for x in sorted(ROOT.glob("tests/test_*.py")) if x.name not in _OF_THE_CLONE]
        flags = [
            "--numprocesses=2",
            "--dist=loadfile",
            "-k",
            "not another_backend",
        ]  # It needs JAX.
        print(self.run("python", "-m", "pytest", *flags, *files))
