"""Helpers that several test files use."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import re
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusedopt import _notices

ROOT = pathlib.Path(__file__).parents[2]
SETTINGS = dict(re.findall(r"env=(\w+)=([^'\n]*)", (ROOT / ".configure.bazelrc").read_text()))
_PATH = filter(None, [str(ROOT / "tests/helpers"), os.environ.get("PYTHONPATH")])
_FOR_CHILDREN = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "PYTHONPATH": os.pathsep.join(_PATH)}
SHAPES = [(7, 5), (33,), (), (2, 3, 4), (0, 3)]
# A few units in the last place, or half of one after float32 arithmetic.
ROUNDING = {"float64": 1e-14, "float32": 2e-6, "float16": 2**-11 + 2e-6, "bfloat16": 2**-8 + 2e-6}
STEPS = 300
# After STEPS steps that each move a weight by about 1e-2.
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
needs_multi = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="It came in Keras 3.15."
)


@dataclasses.dataclass
class Device:
    name: str
    is_gpu: bool
    skips: bool = False  # Whether a bad value skips the step, where it would be an error.


def arrays(seed, dtype="float32", shapes=SHAPES, scale=1.0):
    random = np.random.default_rng(seed)
    dtypes = [dtype] * len(shapes) if isinstance(dtype, str) else dtype
    return [
        np.asarray(scale * random.standard_normal(shape)).astype(tf.as_dtype(d).as_numpy_dtype)
        for shape, d in zip(shapes, dtypes, strict=True)
    ]


def gradient_stream(dtype="float32", shapes=SHAPES, steps=STEPS):
    """Yields (step, gradients). Their size swings, so that epsilon and AMSGrad both matter."""
    for step in range(1, steps + 1):
        yield step, arrays(1000 + step, dtype, shapes, scale=10.0 ** -(step // 40 % 3))


def variables(values):
    return [tf.Variable(value) for value in values]


def zeros_like(values, dtype=None):
    return [tf.Variable(tf.zeros(value.shape, dtype or value.dtype)) for value in values]


def snapshot(*lists):
    return [np.asarray(variable.numpy()).tobytes() for values in lists for variable in values]


def assert_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        if getattr(ours, "is_stand_in", False):  # For the slot that stock Adafactor has no use for.
            continue
        ours, theirs = (np.asarray(x).astype(np.float64) for x in (ours, theirs))
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=False)


@functools.cache
def mirrored():
    """One for the whole process: two would use the same keys for their collectives."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@contextlib.contextmanager
def refused_or_skipped(device, message, on_a_gpu=""):
    """A bad value in a tensor is an error on the CPU. Under XLA or on a GPU, a warning follows.

    A GPU's words must match `on_a_gpu`. With None, it gives no warning.
    """
    if not device.skips:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            yield
        return
    _notices.WATCHER.end_rest()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
        tf.test.experimental.sync_devices()
        _notices.WATCHER.look()
    wanted = on_a_gpu if device.is_gpu else message
    found = [
        x for x in caught if x.category is UserWarning and re.search(wanted or "", str(x.message))
    ]
    assert len(found) == (wanted is not None), [str(x.message) for x in caught]


def run(*command, cwd=None, **environment):
    """Returns what a program that succeeds prints."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | _FOR_CHILDREN | environment,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(*arguments, **options):
    return run(sys.executable, *map(str, arguments), **options)


def bazel(command, *arguments):
    # Leaves bazel-bin pointing at the ordinary build.
    flags = ["--experimental_convenience_symlinks=ignore", "--test_timeout=900"]
    return run(ROOT / "scripts/bazel.sh", command, *flags, *arguments)


@functools.cache
def run_engine_test(*flags):
    """Returns the instruction sets that ran, and the digest of their results."""
    printed = bazel("test", "//tf_ops/cpu:engine_test", "--test_output=all", *flags)
    return re.findall(r"ran (\w+)", printed), re.search(r"digest (\w+)", printed)[1]
