"""The wheels that `make wheels` built, one for each supported TensorFlow, and one for Arm."""

import os
import platform
import re
import runpy
import sys

import pytest
from installing import Environment
from support import ROOT, run, run_python

pytestmark = pytest.mark.long

SUPPORTED = runpy.run_path(str(ROOT / "scripts/users_tensorflow.py"))["SUPPORTED"]
BESIDE_STOCK = """
import fusedopt, keras, numpy as np, tensorflow as tf
assert fusedopt.instruction_set() == "neon"
x, y, grad = np.split(np.random.default_rng(0).standard_normal((320, 1024), "float32"), [32, 64])

def fitted(package):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(1024, "tanh") for _ in range(3)]
    model = keras.Sequential([keras.Input([1024]), *layers])
    model.compile(package.AdamW(epsilon=1e-5), "mse", jit_compile=False)
    model.fit(x, y, batch_size=16, shuffle=False, verbose=0)
    return model.get_weights()

def after_muon(package):
    weight = keras.Variable(np.zeros_like(grad), name="kernel")
    package.Muon(0.1).apply([tf.constant(grad)], [weight])
    return [weight.numpy()]

for program in [fitted, after_muon]:
    pairs = zip(program(fusedopt), program(keras.optimizers), strict=True)
    error = np.max([np.abs(ours - stock).max() for ours, stock in pairs])
    print(program.__name__, error)
    assert error < 1e-5
assert fusedopt.one_pass_count() == 2 * 3
"""


@pytest.mark.parametrize("minor", SUPPORTED)
def test_a_wheel_works_with_no_build_tool_and_passes_the_core_tests(minor, tmp_path):
    tag = f"py3-none-manylinux_2_28_{platform.machine()}"
    [wheel] = ROOT.glob(f"dist/fusedopt-*+tf{minor}-{tag}.whl")
    environment = Environment(tmp_path)
    bare = {"PATH": str(environment.python.parent), "PYTHONPATH": ""}
    run(environment.python, "-m", "pip", "install", "--no-compile", wheel, **bare)
    printed = run(environment.python, "-m", "fusedopt", **bare)
    assert f"TensorFlow: {minor}." in printed
    assert re.search(r"CUDA: +12\.\d for sm_70, sm_80, sm_90, sm_100, sm_120", printed)

    [library] = tmp_path.glob("env/lib/*/site-packages/fusedopt/libfusedopt.so")
    needs = run("readelf", "--wide", "--dynamic", "--version-info", library)
    for name, newest in {r"GLIBC_2": 28, r"GLIBCXX_3\.4": 24, r"CXXABI_1\.3": 11}.items():
        assert max(map(int, re.findall(rf"Name: {name}\.(\d+)", needs))) <= newest
    assert not re.search(r"[\[:]/", "".join(re.findall("R(?:UN)?PATH.*", needs)))

    environment.assert_trains()
    environment.assert_passes_the_core_tests()


def test_a_cross_compiled_wheel_trains_as_stock_keras_does_under_qemu(tmp_path):
    # In a clone, since the build leaves its tree configured for Arm.
    clone, prefix = tmp_path / "clone", tmp_path / "python"
    run("git", "clone", ROOT, clone)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    run_python(clone / "scripts/wheels.py", "2.20", "--machine=aarch64", PATH=path)
    run(clone / "scripts/bazel.sh", "clean", "--expunge")
    [wheel] = clone.glob("dist/*-manylinux_2_2[4-8]_aarch64.whl")

    run(
        *["micromamba", "create", "--yes", "--prefix", prefix, "--platform=linux-aarch64"],
        *["--override-channels", "--channel=conda-forge", "python=3.13", "libstdcxx"],
        "sysroot_linux-aarch64=2.28",
    )
    run_python(
        *["-m", "pip", "install", "--no-compile", "--only-binary=:all:", "--python-version=3.13"],
        *[f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 29)],
        *["--platform=manylinux2014_aarch64", "--target", tmp_path / "site", wheel],
    )
    qemu = "qemu-aarch64", "-cpu", "neoverse-n1", "-L", prefix / "aarch64-conda-linux-gnu/sysroot"
    variables = {"PYTHONPATH": str(tmp_path / "site"), "FUSEDOPT_ONE_PASS": "always"}
    print(run(*qemu, prefix / "bin/python", "-c", BESIDE_STOCK, **variables))
