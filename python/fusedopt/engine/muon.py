"""Muon: which weights are matrices, and the step that orthogonalizes their momentum."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from fusedopt import _gpu, ops
from fusedopt._library import instruction_set, raw_ops
from fusedopt.engine.table import AVERAGE, REMAINDER, Row
from fusedopt.ops import checks, dispatch, gradient, scalars
from fusedopt.ops.checks import Variable
from fusedopt.ops.rules import PASSES, Rule

# Equal matrices go through the products together, up to so many elements, which bounds the memory.
_BATCH_ELEMENTS = 1 << 20
_EPSILON = 1e-7  # Keras adds it to a direction's norm.
# Those of the rule's hyperparameters that the weights' step takes too.
_FOR_WEIGHTS = ("step", "lr", "weight_decay", "seed", "left_out", "ema_momentum")
# Multiplies each matrix of a stack by the transpose of another's, where that gives a symmetric one.
Product: TypeAlias = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Iteration(NamedTuple):
    """Each Newton-Schulz step is `X = (a + bA + cAA) X`, where `A = XX'`."""

    a: float
    b: float
    c: float
    steps: int
    rms_rate: float | None


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """A convolution's outputs are its last axis. Attention's heads may be on either side."""
    splits = [(math.prod(shape[:k]), math.prod(shape[k:])) for k in range(1, len(shape))]
    return min(reversed(splits), key=max) if len(shape) == 3 else splits[-1]


def is_matrix(
    variable: Variable, excluded: Sequence[str], excludes_embeddings: bool, flattens: bool
) -> bool:
    """Returns whether it takes Muon's step. Any other variable takes Adam's."""
    path, shape = checks.path_of(variable), checks.shape_of(variable)
    if any(re.search(x, path) for x in excluded):
        return False
    if excludes_embeddings and "embedding" in path.lower():
        return False
    name = path.rpartition("/")[2]
    if flattens and len(shape) > 2:
        return "kernel" in name and min(matrix_shape(shape)) > 1
    return len(shape) == 2 and not (flattens and "bias" in name)


def apply(
    rule: Rule,
    rows: Sequence[Row],
    operands: Sequence[dispatch.Operand],
    hyperparameters: dispatch.Hyperparameters,
    options: dispatch.Options,
    iteration: Iteration,
) -> tf.Tensor:
    """Updates the matrices that have a gradient, and returns whether the step was taken.

    Each batch waits for the one before it, so that only one holds its products' memory.
    """
    accumulated, after = hyperparameters["accumulated"], hyperparameters["after"]
    only_adds = isinstance(accumulated, np.ndarray) and accumulated == 0
    accepted, idle = [], [dataclasses.replace(x, grad=None) for x in operands]
    for batch in _batches(operands):
        own = idle.copy()  # The whole list, as a position decides a weight's own hyperparameters.
        for i in batch:
            own[i] = operands[i]
        values = {**hyperparameters, "ema_momentum": None, "after": after}
        applied, directions = dispatch.directions(rule, own, values, options)
        accepted.append(applied)
        if not only_adds:
            moves = applied if accumulated is None else applied & (scalars.tensor(accumulated) > 0)
            after = tf.cast(
                _move_weights(rows, directions, iteration, hyperparameters, moves), tf.float64
            )
    return tf.reduce_all(accepted)


def _move_weights(
    rows: Sequence[Row],
    directions: Mapping[int, tf.Tensor],
    iteration: Iteration,
    hyperparameters: dispatch.Hyperparameters,
    moves: tf.Tensor,
) -> tf.Tensor:
    """If it `moves`, decays one batch's weights and steps along the orthogonalized directions."""
    values = {name: hyperparameters.get(name) for name in _FOR_WEIGHTS} | {"found_inf": ~moves}
    options = {"decoupled_weight_decay": True, "negative_is_zero": True, "counts_from_zero": True}
    kinds = [AVERAGE] * (values["ema_momentum"] is not None) + [REMAINDER]
    operands = [dispatch.Operand(row.weight, None, row.state_named(kinds)) for row in rows]
    first = rows[min(directions)].weight
    shape = matrix_shape(checks.shape_of(first))
    with tf.device(first.handle.device):
        x = tf.stack([tf.reshape(direction, shape) for direction in directions.values()])
        work = functools.partial(_orthogonalized, x, iteration, _product_for(first))
        accumulates = hyperparameters["accumulated"] is not None
        x = tf.cond(moves, work, functools.partial(tf.identity, x)) if accumulates else work()
        for i, matrix in zip(directions, tf.unstack(x), strict=True):
            weight = rows[i].weight
            step = gradient.Dense(tf.reshape(matrix, checks.shape_of(weight)))
            operands[i].grad = step.cast(weight.dtype)
    return dispatch.run(PASSES["descent"], operands, values, options)


def _orthogonalized(x: tf.Tensor, iteration: Iteration, product: Product) -> tf.Tensor:
    """Brings the singular values of each matrix in a stack near 1, and scales it by `rms_rate`."""
    short, long = x.shape[1:]
    if short > long:
        transposed = tf.linalg.matrix_transpose
        return transposed(_orthogonalized(transposed(x), iteration, product))
    scale = 1.0 if iteration.rms_rate is None else iteration.rms_rate * math.sqrt(long)
    norms = ops.vector_norm(x, axis=[1, 2], keepdims=True, dtype=tf.float64)
    x *= tf.cast((scale if iteration.steps == 0 else 1) / (norms + _EPSILON), x.dtype)
    # A run of steps can be taken on the small square alone, which saves work on a long matrix. Its
    # errors grow with the run, and most at the start (Dao-AILab's Gram Newton-Schulz).
    is_long, left = 4 * long > 5 * short, iteration.steps
    while left:
        count = min(left, 1 if not is_long else 2 if left == iteration.steps else 3)
        left -= count
        x = _run(x, iteration, count, 1.0 if left else scale, product)
    return x


def _run(
    x: tf.Tensor, iteration: Iteration, count: int, scale: float, product: Product
) -> tf.Tensor:
    """Takes so many steps on wide matrices, and multiplies the result by `scale`."""
    gram, identity, total = product(x, x), tf.eye(x.shape[1], dtype=x.dtype), None
    for left in reversed(range(count)):
        a, b, c = (tf.constant(k * (1.0 if left else scale), x.dtype) for k in iteration[:3])
        # These are all polynomials of one matrix, so their products are symmetric.
        factor = product(gram, c * gram + b * identity) + a * identity
        total = factor if total is None else product(factor, total)
        if left:
            gram = product(product(factor, gram), factor)
    return total @ x


def _product_for(weight: tf.Variable) -> Product:
    """Ours does half the work, but only in float32 and with fused multiply-adds on a CPU."""
    if (
        _gpu.is_gpu(weight.handle.device)
        or weight.dtype == tf.float64
        or instruction_set() == "sse2"
    ):
        return functools.partial(tf.matmul, transpose_b=True)
    return raw_ops.fusedopt_symmetric_product  # type: ignore[no-any-return]


def _batches(operands: Sequence[dispatch.Operand]) -> list[list[int]]:
    alike = collections.defaultdict(list)
    for i, operand in enumerate(operands):
        if operand.grad is not None:
            weight = operand.weight
            shape, dtype = matrix_shape(checks.shape_of(weight)), checks.real_dtype(weight.dtype)
            alike[shape, dtype, weight.handle.device].append(i)
    batches = []
    for (shape, *_), positions in alike.items():
        size = max(_BATCH_ELEMENTS // max(math.prod(shape), 1), 1)
        batches += [positions[k : k + size] for k in range(0, len(positions), size)]
    return batches
