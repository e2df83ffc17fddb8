"""How an optimizer stores its state and rounds its results."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from fusedopt import ops
from fusedopt.ops import checks, scalars, sparse
from fusedopt.ops.rules import Rule


@dataclasses.dataclass(frozen=True)
class Precision:
    """Each member is the optimizers' argument of that name."""

    state_dtype: str | None
    master_weights: bool
    seed: int

    @classmethod
    def take(cls, arguments: dict[str, Any]) -> "Precision":
        """Removes its own from a constructor's keyword arguments."""
        seed = arguments.pop("seed", None)
        return cls(
            _state_dtype(arguments.pop("state_dtype", None)),
            scalars.flag("master_weights", arguments.pop("master_weights", False)),
            0 if seed is None else scalars.constant("seed", seed, scalars.SEED),
        )

    def check(self, name: str, weight: tf.Variable) -> None:
        if self.state_dtype == "bfloat16" and weight.dtype == tf.float64:
            raise TypeError(f'`state_dtype` is "bfloat16", but `{name}` is float64.')

    def slot_dtype(self, rule: Rule, weight: tf.Variable) -> str:
        """In float16 a second moment would underflow. Factors are too small to be worth it."""
        narrows = self.state_dtype == "bfloat16" and not rule.is_factored
        return "bfloat16" if narrows else str(checks.real_dtype(weight.dtype).name)

    def has_master(self, weight: tf.Variable) -> bool:
        return self.master_weights and bool(weight.dtype == tf.bfloat16)


def split(master: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns float32 weights as bfloat16 ones and remainders (tf_ops/core/codecs/rounding.h)."""
    bits = tf.bitcast(master, tf.int32)
    nearest = tf.bitcast((bits + 0x8000) & -0x10000, tf.float32)
    visible = tf.cast(tf.where(tf.math.is_nan(master), master, nearest), tf.bfloat16)
    return visible, tf.cast(((bits & 0xFFFF) ^ 0x8000) - 0x8000, tf.int16)


def narrowed(grads: list[Any], weights: list[tf.Variable], scale: Any) -> tuple[list[Any], Any]:
    """Returns gradients in their variables' dtypes, and the `grad_scale` that now goes with them.

    One that has been unscaled, accumulated or summed need not be within float16's range, so it is
    first moved there by a power of two.
    """
    moved = [
        g is not None and w.dtype == tf.float16 and g.dtype != w.dtype
        for g, w in zip(grads, weights, strict=True)
    ]
    if any(moved):
        is_moved = scalars.tensor(moved)
        values = list(map(sparse.values_of, grads))
        norms = ops.foreach_norm(values, dtype=tf.float64)
        usable = (norms > 0) & tf.math.is_finite(norms) & is_moved
        sizes = tf.math.log(tf.where(usable, norms, 1)) / math.log(2)
        powers = tf.where(usable, 14 - tf.floor(sizes), 0)
        old = tf.ones_like(norms) * (1.0 if scale is None else scalars.tensor(scale))
        scale = tf.clip_by_value(
            old * 2 ** tf.clip_by_value(powers, -100, 100), 2.0**-120, 2.0**120
        )
        grads = [
            sparse.with_values(grad, x * tf.cast(factor, x.dtype)) if move else grad
            for grad, x, factor, move in zip(
                grads, values, tf.unstack(scale / old), moved, strict=True
            )
        ]
        scale = tf.where(is_moved, scale, old)
    return [
        g if g is None else sparse.cast(g, w.dtype) for g, w in zip(grads, weights, strict=True)
    ], scale


def _state_dtype(value: Any) -> str | None:
    if value is None:
        return None
    try:
        name = str(tf.as_dtype(value).name)
    except TypeError:
        name = ""
    if name not in ("float32", "bfloat16"):
        raise ValueError(
            f'`state_dtype` must be None, "float32" or "bfloat16". Received: state_dtype={value!r}'
        )
    return name
