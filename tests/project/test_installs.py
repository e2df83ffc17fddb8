"""Builds from the last commit, as users' installs do. Each starts with nothing built."""

import subprocess

import manual
import pytest
from installing import Environment
from support import ROOT, run, run_python

pytestmark = pytest.mark.long

OLDEST = ["tensorflow-cpu==2.18.*", "keras==3.12.0"]
KERAS_TESTS = "averages distribution features resuming saved_state settings unusual_runs"


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def test_from_git_into_an_empty_environment_and_then_under_another_tensorflow(clone, tmp_path):
    environment = Environment(tmp_path)
    # pip reuses what it built only if both the commit, in full, and the package are named.
    source = f"git+{clone.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=clone).strip()}"
    source += "#egg=fusedopt"
    cache = {"PIP_CACHE_DIR": str(tmp_path / "cache")}
    environment.install(source, **cache)
    [(name, version)] = environment.tensorflows().items()
    assert (name, version[:5]) == ("tensorflow", "2.22.")
    environment.assert_trains()

    environment.run("pip", "uninstall", "--yes", "tensorflow", "fusedopt")
    environment.install("tensorflow==2.20.*", "numpy<2.6")
    assert "Using cached fusedopt" in environment.install(source, **cache)
    assert environment.tensorflows()["tensorflow"].startswith("2.20.")
    result = subprocess.run(
        [environment.python, "-c", "import fusedopt"], capture_output=True, text=True
    )
    *_, error, command = result.stderr.splitlines()
    assert f"built for TensorFlow {version}, but this is TensorFlow 2.20." in error
    environment.run("sh", "-c", command)
    environment.assert_trains()


def test_the_readmes_commands_in_an_sdist_keep_the_oldest_tensorflow(clone, tmp_path):
    run_python("-m", "build", "--sdist", "--outdir", tmp_path, clone)
    run("tar", "xf", *tmp_path.glob("*.tar.gz"), cwd=tmp_path)
    [source] = tmp_path.glob("fusedopt-*/")
    environment = Environment(tmp_path)
    environment.install(*OLDEST)
    before = environment.tensorflows()

    commands = manual.blocks(manual.README, "sh")[0]
    printed = environment.run("sh", "-ec", commands, cwd=source)
    assert "CUDA:       not in this build" in printed
    assert environment.tensorflows() == before
    environment.assert_trains()
    environment.assert_passes_the_core_tests(*KERAS_TESTS.split())
