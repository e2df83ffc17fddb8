"""The rules that divide by a moving average of squares: RMSprop, Adadelta and Adafactor."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from fusedopt.ops import operands
from fusedopt.ops.checks import Gradients, Variable, Variables
from fusedopt.ops.scalars import PerTensor


@tf.autograph.experimental.do_not_convert
def apply_rmsprop(
    params: Variables,
    grads: Gradients,
    velocities: Variables,
    momentums: Variables = (),
    average_gradients: Variables = (),
    *,
    lr: PerTensor,
    rho: PerTensor = 0.9,
    momentum: PerTensor = 0.0,
    epsilon: PerTensor = 1e-7,
    **shared: Any,
) -> tf.Tensor:
    """Applies one step of `fusedopt.RMSprop` in place, and returns whether it was taken.

    `velocities` holds the averages of the squared gradients. A `momentum` of 0 needs no
    `momentums`, and giving `average_gradients` means `centered`. The lists are as in `apply_lars`,
    `**shared` is described in `ops.SharedArguments`, and the other arguments are the class's.

    >>> w, velocity = tf.Variable([1.0]), tf.Variable([0.0])
    >>> _ = apply_rmsprop([w], [tf.constant([4.0])], [velocity], lr=0.25, rho=0.75, epsilon=0)
    >>> print(w.numpy(), velocity.numpy())
    [0.5] [4.]
    """
    slots = dict(velocities=velocities, momentums=momentums, average_gradients=average_gradients)
    arguments = dict(lr=lr, rho=rho, momentum=momentum, epsilon=epsilon)
    return operands.apply_rule("rmsprop", params, grads, slots, arguments, shared)


@tf.autograph.experimental.do_not_convert
def apply_adadelta(
    params: Variables,
    grads: Gradients,
    grad_squares: Variables,
    delta_squares: Variables,
    *,
    lr: PerTensor,
    rho: PerTensor = 0.95,
    epsilon: PerTensor = 1e-7,
    **shared: Any,
) -> tf.Tensor:
    """Applies one step of `fusedopt.Adadelta` in place, and returns whether it was taken.

    The slots hold the averages of the squared gradients and of the squared updates. The lists are
    as in `apply_lars`, `**shared` is described in `ops.SharedArguments`, and the other arguments
    are the class's.

    >>> w, a, d = tf.Variable([1.0]), tf.Variable([0.0]), tf.Variable([1.0])
    >>> _ = apply_adadelta([w], [tf.constant([4.0])], [a], [d], lr=0.25, rho=0.75, epsilon=0)
    >>> print(w.numpy(), a.numpy(), d.numpy())
    [0.5] [4.] [1.75]
    """
    slots = dict(grad_squares=grad_squares, delta_squares=delta_squares)
    arguments = dict(lr=lr, rho=rho, epsilon=epsilon)
    return operands.apply_rule("adadelta", params, grads, slots, arguments, shared)


@tf.autograph.experimental.do_not_convert
def apply_adafactor(
    params: Variables,
    grads: Gradients,
    rows: Variables,
    columns: Variable | Iterable[Variable | None] = (),
    *,
    step: PerTensor,
    lr: PerTensor,
    beta_2_decay: PerTensor = -0.8,
    epsilon_1: PerTensor = 1e-30,
    epsilon_2: PerTensor = 1e-3,
    clip_threshold: PerTensor = 1.0,
    relative_step: bool = True,
    **shared: Any,
) -> tf.Tensor:
    """Applies one step of `fusedopt.Adafactor` in place, and returns whether it was taken.

    Each of `rows` has its variable's shape without the last axis, and each of `columns` without the
    one before. Below rank 2, the first has the variable's own shape and the second is None. They
    are float64 for float64, and otherwise float32. The lists are as in `apply_lars`, `**shared` is
    described in `ops.SharedArguments`, and the other arguments are the class's.

    >>> w, r, c = tf.Variable(tf.ones([2, 1])), tf.Variable([0.0, 0.0]), tf.Variable([0.0])
    >>> _ = apply_adafactor([w], [tf.constant([[1.0], [-3.0]])], [r], [c], step=1, lr=0.25)
    >>> print(w.numpy().T.round(4), r.numpy(), c.numpy())
    [[0.75 1.25]] [1. 9.] [5.]
    """
    slots = dict(rows=rows, columns=columns)
    arguments = dict(
        lr=lr,
        step=step,
        beta_2_decay=beta_2_decay,
        epsilon_1=epsilon_1,
        epsilon_2=epsilon_2,
        clip_threshold=clip_threshold,
        relative_step=relative_step,
    )
    return operands.apply_rule("adafactor", params, grads, slots, arguments, shared)
