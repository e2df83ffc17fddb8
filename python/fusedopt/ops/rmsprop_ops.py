"""RMSprop."""

from typing import Any

import tensorflow as tf

from fusedopt.ops import operands
from fusedopt.ops.checks import Gradients, Variables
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
    weight_decay: PerTensor = 0.0,
    decoupled_weight_decay: bool = True,
    maximize: bool = False,
    lazy: bool = False,
    step: PerTensor | None = None,
    **shared: Any,
) -> tf.Tensor:
    """Applies one step of `fusedopt.RMSprop` in place, and returns whether it was taken.

    `velocities` holds the averages of the squared gradients. A `momentum` of 0 needs no
    `momentums`, and giving `average_gradients` means `centered`. The lists, `step` and `**shared`
    are as in `apply_lars`, and the other arguments are the class's.

    >>> w, velocity = tf.Variable([1.0]), tf.Variable([0.0])
    >>> _ = apply_rmsprop([w], [tf.constant([4.0])], [velocity], lr=0.25, rho=0.75, epsilon=0)
    >>> print(w.numpy(), velocity.numpy())
    [0.5] [4.]
    """
    arguments = dict(
        lr=lr, rho=rho, momentum=momentum, epsilon=epsilon, **operands.given(step=step)
    )
    arguments |= dict(weight_decay=weight_decay, decoupled_weight_decay=decoupled_weight_decay)
    arguments |= dict(maximize=maximize, lazy=lazy)
    slots = dict(velocities=velocities, momentums=momentums, average_gradients=average_gradients)
    variables, rest = {"params": params, **slots}, operands.SharedArguments(**shared)
    return operands.apply("rmsprop", variables, ("grads", grads), arguments, rest)
