"""Gives a slot or a remainder another's values, where either may be in 8 bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from fusedopt.ops import checks, dispatch, scalars
from fusedopt.ops.checks import Variable
from fusedopt.ops.rules import RULES
from fusedopt.step import distribution
from fusedopt.step.parameter import zero_gradient


def kinds_of(rule: str) -> dict[str, str]:
    """For all state that may be in 8 bits: the descriptor's word for a slot, or "remainder"."""
    return RULES[rule].kinds | {"remainder": "remainder"}


def assign(target: Variable, source: Any, kind: str | None) -> None:
    """Sets every copy of `target`.

    Args:
        target: Any variable of an optimizer.
        source: A variable or an array. From a variable to or from 8 bits, it takes no more room.
        kind: What `kinds_of` has for `target`, if anything.
    """
    target, source = checks.held(target), checks.held(source)
    decodes = bool(source.dtype == np.int8)
    if kind is None or decodes == (target.dtype == tf.int8):
        is_variable = isinstance(source, tf.Variable)
        distribution.assign_everywhere(
            target, tf.convert_to_tensor(source) if is_variable else source
        )
        return
    with tf.init_scope():
        for i, copy in enumerate(_copies(target)):
            with tf.device(copy.device):
                if kind == "remainder":
                    _assign_other_width(copy, tf.convert_to_tensor(source))
                    continue
                given = _copies(source)[i] if isinstance(source, tf.Variable) else None
                if given is None or given.device != copy.device or given.dtype == tf.float64:
                    given = _temporary(np.asarray(source if given is None else given), decodes)
                plain, coded = (copy, given) if decodes else (given, copy)
                if plain.dtype == tf.float64:
                    plain = _temporary(np.zeros(plain.shape), False)
                operand = dispatch.Operand(plain, zero_gradient(plain), {kind: coded})
                dispatch.run(
                    "recode", [operand], {"lr": scalars.tensor(np.zeros([]))}, {"decodes": decodes}
                )
                if decodes and plain is not copy:
                    copy.assign(tf.cast(plain, copy.dtype))


def _assign_other_width(target: tf.Variable, remainder: tf.Tensor) -> None:
    """One of 8 bits is the upper byte of one of 16. The old value is freed to make room."""
    tf.raw_ops.AssignVariableOp(resource=target.handle, value=tf.zeros([0], target.dtype))
    if remainder.dtype == tf.int8:
        other = tf.bitcast(tf.pad(tf.reshape(remainder, [-1, 1]), [[0, 0], [1, 0]]), tf.int16)
    else:
        other = tf.bitcast(tf.reshape(remainder, [-1]), tf.int8)[:, 1]
    tf.raw_ops.AssignVariableOp(resource=target.handle, value=tf.reshape(other, target.shape))


def _copies(variable: tf.Variable) -> Sequence[tf.Variable]:
    return getattr(variable, "values", [variable])


def _temporary(value: Any, is_coded: bool) -> tf.Variable:
    """A plain variable, even in a strategy's scope."""
    return ResourceVariable(value if is_coded else value.astype(np.float32), trainable=False)
