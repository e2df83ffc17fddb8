"""An optimizer that has every gradient computed in full and then drops it: a step's limit."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from benchmarks import contenders


class NoUpdate(keras.optimizers.Optimizer):
    """Reads and writes no gradient, and lets each die as soon as it is made.

    An unused gradient would be pruned, one that is returned would be allocated afresh and kept to
    the end of the step, and XLA fuses slices of them all into one last loop, which keeps them too.
    So in a graph each goes to an empty op of its own, which is stateful. Under XLA each goes to a
    conditional that would sum it, on a flag that is false at run time. Eager code prunes nothing.
    """

    def __init__(self, mode: str) -> None:
        super().__init__(learning_rate=0.0)
        self._mode = mode
        self._never, self._total = tf.Variable(False), tf.Variable(0.0)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, keras.Variable]]) -> None:
        if self._mode == "eager":
            return
        pairs = [(getattr(grad, "values", grad), weight) for grad, weight in grads_and_vars]
        if self._mode == "graph":
            for grad, weight in pairs:
                contenders.empty_op([weight], [grad])
            return
        never = self._never.read_value()
        self._total.assign(tf.add_n([_sum_if(never, grad) for grad, _ in pairs]))


def _sum_if(flag: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
    def total() -> tf.Tensor:
        # Without the running sum, XLA thinks the branch cheap, and takes it at every step.
        return tf.reduce_sum(tf.cumsum(tf.fill([2], tf.reduce_sum(grad))))

    return tf.cond(flag, total, lambda: 0.0)
