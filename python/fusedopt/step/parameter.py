"""One variable's part in a step."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from fusedopt.ops import checks, sparse
from fusedopt.ops.dispatch import Operand

Gradient: TypeAlias = tf.Tensor | sparse.Coalesced


@dataclasses.dataclass
class Parameter:
    weight: tf.Variable
    position: int  # In the list that the optimizer was built on.
    is_trainable: bool
    slots: dict[str, tf.Variable]
    average: tf.Variable | None
    remainder: tf.Variable | None
    accumulator: tf.Variable | None
    # Returns the weight's value under its constraint, if it has one.
    constrained: Callable[[], Any] | None

    def operand(
        self, grad: Gradient, with_slots: bool, with_average: bool, with_accumulator: bool = False
    ) -> Operand:
        rest = {
            "average": self.average if with_average else None,
            "remainder": self.remainder,
            "gradient_accumulator": self.accumulator if with_accumulator else None,
        }
        state = {name: x for name, x in rest.items() if x is not None}
        return Operand(self.weight, grad, self.slots | state if with_slots else state)


def zero_gradient(weight: tf.Variable) -> Gradient:
    """It takes no memory."""
    shape = checks.shape_of(weight)
    if not shape:
        return tf.zeros([], weight.dtype)
    return sparse.Coalesced(tf.zeros([0, *shape[1:]], weight.dtype), tf.zeros([0], tf.int64))
