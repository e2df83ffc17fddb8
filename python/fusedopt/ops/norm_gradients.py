"""Registers the gradients of the norm ops. They are PyTorch's, and 0 wherever an element is 0."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fusedopt._library import raw_ops
from fusedopt.ops.checks import real_dtype


@tf.RegisterGradient("Fusedopt>VectorNorm")
def _vector_norm_gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor | None]:
    x, order = op.inputs
    return [_gradient(x, order, list(op.get_attr("axis")), upstream), None]


@tf.RegisterGradient("Fusedopt>ForeachNorm")
def _foreach_norm_gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor | None]:
    *tensors, order = op.inputs
    shares = zip(tensors, tf.unstack(upstream, len(tensors)), strict=True)
    return [*(_gradient(x, order, [], share) for x, share in shares), None]


def _gradient(
    given: tf.Tensor, order: tf.Tensor, axis: list[int], upstream: tf.Tensor
) -> tf.Tensor:
    if len(axis) > 2:
        return _gradient_by_rows(given, order, axis, upstream)
    # The op's own result may have been rounded to 16 bits, or have overflowed.
    x = tf.cast(given, real_dtype(given.dtype))
    known = tf.get_static_value(order)
    p = order if known is None else float(known)

    def norm(of: tf.Tensor = x, order: Any = order) -> tf.Tensor:
        return raw_ops.fusedopt_vector_norm(of, order, dtype=x.dtype, axis=axis, keepdims=True)

    def shared_among_extremes() -> tf.Tensor:
        is_extreme = tf.cast(tf.equal(tf.abs(x), norm()), x.dtype)
        return tf.stop_gradient(tf.sign(x) * is_extreme / norm(is_extreme, 0.0))

    def power() -> tf.Tensor:
        ratio = tf.math.divide_no_nan(tf.abs(x), norm())
        zero = tf.equal(ratio, 0)
        # The inner `where` keeps an infinite power out of the second derivative too.
        powers = tf.where(zero, tf.ones_like(x), ratio) ** tf.cast(order - 1, x.dtype)
        return tf.where(zero, tf.zeros_like(x), tf.sign(x) * powers)

    cases = [
        (p == 2, lambda: tf.math.divide_no_nan(x, norm())),
        (p == 1, lambda: tf.sign(x)),
        (p == 0, lambda: tf.zeros_like(x)),
        (abs(p) == np.inf, shared_among_extremes),
    ]
    slope = _first_that_holds(cases, power)
    upstream = tf.reshape(tf.cast(upstream, x.dtype), _kept_shape(x, axis))
    return tf.cast(upstream * slope, given.dtype)


def _gradient_by_rows(
    given: tf.Tensor, order: tf.Tensor, axis: list[int], upstream: tf.Tensor
) -> tf.Tensor:
    """Moves each vector into a row. TensorFlow cannot broadcast over six alternating axes."""
    reduced = tf.constant(axis) % tf.rank(given)
    is_reduced = tf.reduce_any(tf.equal(tf.range(tf.rank(given))[:, None], reduced), 1)
    order_of_axes = tf.argsort(tf.cast(is_reduced, tf.int32), stable=True)
    moved = tf.transpose(given, order_of_axes)
    shape = tf.shape(moved, tf.int64)
    sizes = [tf.reduce_prod(shape[: -len(axis)]), tf.reduce_prod(shape[-len(axis) :])]
    rows = _gradient(tf.reshape(moved, sizes), order, [1], upstream)
    return tf.transpose(tf.reshape(rows, shape), tf.math.invert_permutation(order_of_axes))


def _first_that_holds(
    cases: list[tuple[Any, Callable[[], tf.Tensor]]], default: Callable[[], tf.Tensor]
) -> tf.Tensor:
    if tf.is_tensor(cases[0][0]):
        return tf.case(cases, default)
    return next((case for holds, case in cases if holds), default)()


def _kept_shape(x: tf.Tensor, axis: list[int]) -> tf.Tensor:
    """Returns the shape of the norm with `keepdims`."""
    shape, rank = tf.shape(x, tf.int64), tf.rank(x)
    if not axis:
        return tf.ones_like(shape)
    reduced = tf.reduce_any(
        tf.equal(tf.range(rank)[:, None], tf.constant(axis) % tf.maximum(rank, 1)), 1
    )
    return tf.where(reduced, tf.ones_like(shape), shape)
