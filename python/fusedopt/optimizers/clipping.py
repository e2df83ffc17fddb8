"""Turns Keras's unscaling, clipping and finite check into a few numbers for the op.

Together they read the gradients at most once, for their norms. Finite gradients lead to no NaN or
infinity, even in a branch that is not taken: `tf.debugging.enable_check_numerics` would stop there.
"""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from fusedopt import ops
from fusedopt.ops import lists, scalars, sparse


@dataclasses.dataclass
class Clipping:
    """Each member is the op's argument of that name."""

    grad_scale: Any = None
    clip_factor: tf.Tensor | None = None
    clip_value: scalars.Converted | None = None
    found_inf: tf.Tensor | None = None

    def applied_to(self, grads: list[Any]) -> list[Any]:
        """Returns the gradients that the op would make of these, in the dtype it computes in."""
        if self.grad_scale is None and self.clip_factor is None and self.clip_value is None:
            return grads
        factors = []
        if self.grad_scale is not None or self.clip_factor is not None:
            factor = tf.ones([len(grads)], tf.float64)
            factor *= 1 if self.clip_factor is None else self.clip_factor
            factor /= 1 if self.grad_scale is None else scalars.tensor(self.grad_scale)
            # A factor too small for a float32 is applied in two steps.
            first = tf.where(factor < 1e-30, tf.sqrt(factor), tf.ones_like(factor))
            factors = [tf.unstack(first), tf.unstack(tf.math.divide_no_nan(factor, first))]
        results = []
        for i, grad in enumerate(grads):
            real = lists.real_dtype(grad.dtype)
            values = tf.cast(sparse.values_of(grad), real)
            for shares in factors:
                values *= tf.cast(shares[i], real)
            if self.clip_value is not None:
                bound = tf.cast(tf.minimum(scalars.tensor(self.clip_value), float(real.max)), real)
                values = tf.clip_by_value(values, -bound, bound)
            results.append(sparse.with_values(grad, values))
        return results


def plan(
    optimizer: Any, grads: list[Any], loss_scale: tf.Tensor | None, unscaled: bool = False
) -> Clipping:
    """Returns what `optimizer`'s settings ask for.

    With a dynamic `loss_scale`, the gradients are also checked for infinities and NaN. With
    `unscaled`, they have already been divided by `loss_scale_factor`.
    """
    scale: Any = loss_scale
    if not unscaled and optimizer.loss_scale_factor is not None:
        factor = scalars.real(
            "loss_scale_factor", optimizer.loss_scale_factor, 1, scalars.GRAD_SCALE
        )
        scale = factor if scale is None else scalars.product(scale, factor)
    per_tensor, overall, by_value = (
        _limit(optimizer, name) for name in ("clipnorm", "global_clipnorm", "clipvalue")
    )
    by_norm = per_tensor is not None or overall is not None
    if by_value is not None and tf.is_tensor(by_value):
        by_value = tf.where(by_value > 0, by_value, tf.float64.max)
    clipping = Clipping(scale, clip_value=None if by_norm else by_value)
    if not by_norm and loss_scale is None:
        return clipping

    norms = _norms(grads)
    total = ops.vector_norm(norms)
    if loss_scale is not None:
        clipping.found_inf = ~tf.math.is_finite(total)
    if per_tensor is not None:
        clipping.clip_factor = _factor(norms, per_tensor, scale)
    elif overall is not None:
        # As in stock Keras, one infinity makes every gradient NaN.
        clipping.clip_factor = _factor(total + (total - total), overall, scale)
    return clipping


def any_not_finite(grads: list[Any]) -> tf.Tensor:
    return ~tf.math.is_finite(ops.vector_norm(_norms(grads)))


def _norms(grads: list[Any]) -> tf.Tensor:
    return ops.foreach_norm(map(sparse.values_of, grads), dtype=tf.float64)


def _limit(optimizer: Any, name: str) -> scalars.Converted | None:
    """Keras takes a limit that is not positive for none."""
    value = getattr(optimizer, name)
    if value is None:
        return None
    limit = scalars.real(name, value, 1, None)
    return limit if tf.is_tensor(limit) or 0 < limit < math.inf else None


def _factor(norm: tf.Tensor, limit: Any, scale: Any) -> tf.Tensor:
    limit = scalars.tensor(limit if scale is None else scalars.product(limit, scale))
    one = tf.ones_like(norm)
    clips = ~(norm <= limit) & (limit > 0)  # So a NaN spreads.
    return tf.where(clips, limit / tf.where(clips, norm, one), one)
