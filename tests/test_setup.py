"""configure.sh and scripts/bazel.sh, on made-up machines: a PATH of stand-in programs."""

import shutil
import subprocess
import sys

import pytest
import tensorflow as tf
from support import ROOT


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def fake_bazel(path, version="7.7.1"):
    answer = f'[ "$1" = --version ] && echo "bazel {version}" || echo "{path.name} ran $*"'
    return script(path, answer)


@pytest.fixture
def machine(tmp_path):
    """Returns a function that runs a script with only basic tools, and no way to the network."""
    (tmp_path / "bin").mkdir()
    for tool in ["bash", "cat", "chmod", "cp", "dirname", "mkdir", "sed", "tail", "uname"]:
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))

    def run(*command, **extra):
        environment = {
            "PATH": str(tmp_path / "bin"),
            "HOME": str(tmp_path / "my home"),
            "PYTHON": sys.executable,
            "FUSEDOPT_BAZELISK_URL": (tmp_path / "release").as_uri(),
        }
        return subprocess.run(command, env=environment | extra, capture_output=True, text=True)

    return run


def test_a_working_bazel_7_is_used_and_others_are_passed_over(machine, tmp_path):
    script(tmp_path / "bin/bazelisk", "exit 1")
    fake_bazel(tmp_path / "bin/bazel")
    eight = str(fake_bazel(tmp_path / "eight", "8.0.0"))
    assert machine(ROOT / "scripts/bazel.sh", "info", BAZEL=eight).stdout == "bazel ran info\n"


def test_conda_installs_bazel_once(machine, tmp_path):
    packaged = fake_bazel(tmp_path / "packaged")
    conda = script(tmp_path / "bin/conda", f'mkdir -p "$5/bin" && cp {packaged} "$5/bin/bazel"')
    assert machine(ROOT / "scripts/bazel.sh", "info").stdout == "packaged ran info\n"
    conda.unlink()
    assert machine(ROOT / "scripts/bazel.sh", "info").stdout == "packaged ran info\n"


def test_without_conda_bazelisk_is_fetched(machine, tmp_path):
    for cpu in ["amd64", "arm64"]:
        fake_bazel(tmp_path / f"release/bazelisk-linux-{cpu}")
    assert machine(ROOT / "scripts/bazel.sh", "info").stdout.startswith("bazelisk-linux-")


def test_with_no_way_to_get_bazel_it_says_how(machine):
    result = machine(ROOT / "scripts/bazel.sh", "info")
    assert result.returncode == 1
    assert "put bazelisk on PATH" in result.stderr


def test_configure_says_what_it_found(machine, tmp_path):
    script(tmp_path / "cuda/bin/nvcc", "echo 'Cuda compilation tools, release 12.9, V12.9.86'")
    result = machine(shutil.copy(ROOT / "configure.sh", tmp_path), CUDA_HOME=str(tmp_path / "cuda"))
    assert f"TensorFlow: {tf.__version__} at {tf.sysconfig.get_lib()}" in result.stdout
    assert f"CUDA:       12.9 at {tmp_path}/cuda/bin/nvcc" in result.stdout
    assert f"TF_ROOT={tf.sysconfig.get_lib()}" in (tmp_path / ".configure.bazelrc").read_text()


def test_configure_without_tensorflow_says_how_to_get_it(machine, tmp_path):
    bare = script(tmp_path / "bare", f'exec {sys.executable} -S "$@"')
    result = machine(shutil.copy(ROOT / "configure.sh", tmp_path), PYTHON=str(bare))
    assert result.returncode == 1
    assert "pip install tensorflow" in result.stderr
