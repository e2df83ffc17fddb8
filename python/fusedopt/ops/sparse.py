"""Sparse gradients, as the ops take them."""

from typing import Any

import tensorflow as tf

from fusedopt._library import raw_ops

tf.no_gradient("Fusedopt>Coalesce")


class Coalesced(tf.IndexedSlices):
    """Slices in order of index, whose first row for each index is the sum, and the others zero.

    Its values therefore have the norms, the infinities and the clipping of the dense gradient.
    """

    # Keras's `apply` and a subclass's clipping scale gradients so, which plain slices do not allow.
    def __mul__(self, factor: Any) -> Any:
        is_scalar = tf.convert_to_tensor(factor).shape.rank == 0
        return with_values(self, self.values * factor) if is_scalar else dense(self) * factor

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        is_scalar = tf.convert_to_tensor(divisor).shape.rank == 0
        return with_values(self, self.values / divisor) if is_scalar else dense(self) / divisor


def coalesce(position: int, slices: tf.IndexedSlices, shape: tf.Tensor) -> Coalesced:
    """`shape` is the variable's. An error names `position` as the gradient's."""
    if isinstance(slices, Coalesced):
        return slices
    indices, values = tf.cast(slices.indices, tf.int64), tf.convert_to_tensor(slices.values)
    shape, count = tf.cast(shape, tf.int64), tf.size(indices, tf.int64)
    if indices.shape.rank != 1:
        row = tf.shape(values, tf.int64)[tf.rank(indices) :]
        indices, values = (
            tf.reshape(indices, [-1]),
            tf.reshape(values, tf.concat([[count], row], 0)),
        )
    indices, sums = raw_ops.fusedopt_coalesce(indices, values, shape[0], count, position=position)
    return Coalesced(sums, indices, shape)


def coalesced(position: int, grad: Any) -> Any:
    """As `coalesce`, for any gradient that knows its dense shape."""
    return (
        coalesce(position, grad, grad.dense_shape) if isinstance(grad, tf.IndexedSlices) else grad
    )


def values_of(grad: Any) -> tf.Tensor:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad


def with_values(grad: Any, values: tf.Tensor) -> Any:
    """Returns a gradient like `grad`. Its rows that are zero must still be so in `values`."""
    is_sparse = isinstance(grad, tf.IndexedSlices)
    return type(grad)(values, grad.indices, grad.dense_shape) if is_sparse else values


def cast(grad: Any, dtype: Any) -> Any:
    return grad if grad.dtype == dtype else with_values(grad, tf.cast(values_of(grad), dtype))


def dense(grad: tf.Tensor | Coalesced) -> tf.Tensor:
    if not isinstance(grad, Coalesced):
        return grad
    # A GPU lets an index past the end through. Only for a negative one is dropping it specified.
    rows = grad.dense_shape[0]
    indices = tf.where(grad.indices < rows, grad.indices, tf.constant(-1, tf.int64))
    return tf.math.unsorted_segment_sum(grad.values, indices, rows)
