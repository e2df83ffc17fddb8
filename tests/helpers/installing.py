"""A user's own environment, outside the checkout."""

import json
import os
import sys

import manual
from support import ROOT, run

_TENSORFLOWS = ["tensorflow", "tensorflow-cpu", "tensorflow_cpu"]
# These look at the clone's own build.
_OF_THE_CLONE = ["library/test_gpu_build.py", "project/test_packaging.py", "project/test_setup.py"]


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
        """Those of `make test`, and the extended ones for tf-keras, XLA and `more`."""
        [version] = self.tensorflows().values()
        self.install("pytest", "pytest-xdist", "scikit-learn")
        self.install("--no-deps", f"tf-keras=={version.rpartition('.')[0]}.*")
        names = ["tf_keras", "xla_programs", *more]
        extended = [x for name in names for x in ROOT.glob(f"tests/*/test_{name}.py")]
        assert len(extended) == len(names)
        pytest = "python", "-m", "pytest", "--numprocesses=2", "--dist=loadfile"
        ignored = [f"--ignore={ROOT}/tests/{name}" for name in _OF_THE_CLONE]
        print(self.run(*pytest, *ignored, ROOT / "tests"))
        print(self.run(*pytest, "-k", "not another_backend", *extended))  # That one needs JAX.
