"""Each contender makes float32 tensors of its own, and returns a function that takes one step."""

import ctypes
import os
import pathlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.shapes import Shapes

Step = Callable[[], Any]

THREADS = len(os.sched_getaffinity(0))
_BUILT = pathlib.Path(__file__).parent.parent / "bazel-bin" / "benchmarks"


def random_arrays(shapes: Shapes, seed: int) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    return [0.02 * random.standard_normal(shape, np.float32) for shape in shapes]


def weights_and_grads(shapes: Shapes) -> tuple[list[keras.Variable], list[tf.Tensor]]:
    # Results of an op, as in training. A converted array may stay in NumPy's memory.
    weights = [keras.Variable(tf.negative(array)) for array in random_arrays(shapes, seed=0)]
    return weights, [tf.negative(array) for array in random_arrays(shapes, seed=1)]


def _zeros(shapes: Shapes) -> list[tf.Variable]:
    return [tf.Variable(tf.zeros(shape)) for shape in shapes]


def keras_step(
    optimizer: keras.optimizers.Optimizer, weights: list[keras.Variable], grads: list[tf.Tensor]
) -> Step:
    """Returns the untraced step."""
    optimizer.build(weights)
    return lambda: optimizer.apply(grads, weights)


def in_function(step: Step) -> Step:
    return tf.function(step, autograph=False)


def in_while_loop(step: Step, steps: int) -> Step:
    def body(i: tf.Tensor) -> list[tf.Tensor]:
        step()
        return [i + 1]

    return in_function(lambda: tf.while_loop(lambda i: i < steps, body, [0]))


def resource_apply_adam(shapes: Shapes) -> Step:
    weights, grads = weights_and_grads(shapes)
    lists = list(zip(weights, _zeros(shapes), _zeros(shapes), grads, strict=True))
    scalars = {"beta1_power": 0.9, "beta2_power": 0.999, "lr": 1e-3, "beta1": 0.9, "beta2": 0.999}

    def step() -> None:
        inputs = {name: tf.constant(value) for name, value in {**scalars, "epsilon": 1e-7}.items()}
        for w, m, v, grad in lists:
            tf.raw_ops.ResourceApplyAdam(
                var=w.handle, m=m.handle, v=v.handle, grad=grad, use_nesterov=True, **inputs
            )

    return step


def empty_op(shapes: Shapes) -> Step:
    op = tf.load_op_library(str(_BUILT / "libempty_op.so")).benchmark_empty
    weights, grads = weights_and_grads(shapes)
    variables = weights + _zeros(shapes) + _zeros(shapes)

    def step() -> None:
        op([variable.handle for variable in variables], grads)

    return step


def torch_fused(shapes: Shapes) -> Step:
    import torch  # Here, so that measuring a fresh process does not load it.

    torch.set_num_threads(THREADS)
    weights = [torch.tensor(array, requires_grad=True) for array in random_arrays(shapes, seed=0)]
    for weight, array in zip(weights, random_arrays(shapes, seed=1), strict=True):
        weight.grad = torch.tensor(array)
    return torch.optim.AdamW(weights, lr=1e-3, weight_decay=0.004, fused=True).step


def memory_floor(shapes: Shapes) -> Step:
    """Runs on TensorFlow's buffers, so with the same alignment and page size as the others."""
    loop = ctypes.CDLL(str(_BUILT / "libmemory_floor.so")).memory_floor
    loop.argtypes = [np.ctypeslib.ndpointer()] * 2 + [ctypes.c_int64] * 2
    weights, grads = weights_and_grads(shapes)
    lists = zip(grads, weights, _zeros(shapes), _zeros(shapes), strict=True)
    views = [np.asarray(memoryview(tf.convert_to_tensor(x))) for four in lists for x in four]
    pointers = np.array([view.ctypes.data for view in views], np.uintp)
    sizes = np.array([view.size for view in views[::4]], np.int64)

    def step(keep_alive: Any = views) -> None:
        loop(pointers, sizes, len(sizes), THREADS)

    return step
