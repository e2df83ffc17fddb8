"""SGD."""

from typing import Any

import tensorflow as tf

from fusedopt.ops import operands
from fusedopt.ops.checks import Gradients, Variables
from fusedopt.ops.scalars import PerTensor


@tf.autograph.experimental.do_not_convert
def apply_sgd(
    params: Variables,
    grads: Gradients,
    momentums: Variables = (),
    *,
    lr: PerTensor,
    momentum: PerTensor = 0.0,
    nesterov: bool = False,
    weight_decay: PerTensor = 0.0,
    decoupled_weight_decay: bool = True,
    maximize: bool = False,
    lazy: bool = False,
    step: PerTensor | None = None,
    **shared: Any,
) -> tf.Tensor:
    """Applies one step of `fusedopt.SGD` in place, and returns whether it was taken.

    `momentums` holds the velocities, which a `momentum` of 0 does not need. The lists, `step` and
    `**shared` are as in `apply_lars`, and the other arguments are the class's.

    >>> w, velocity = tf.Variable([1.0]), tf.Variable([-0.5])
    >>> _ = apply_sgd([w], [tf.constant([2.0])], [velocity], lr=0.125, momentum=0.5)
    >>> print(w.numpy(), velocity.numpy())
    [0.5] [-0.5]
    """
    arguments = dict(lr=lr, momentum=momentum, nesterov=nesterov, **operands.given(step=step))
    arguments |= dict(weight_decay=weight_decay, decoupled_weight_decay=decoupled_weight_decay)
    arguments |= dict(maximize=maximize, lazy=lazy)
    variables, rest = {"params": params, "momentums": momentums}, operands.SharedArguments(**shared)
    return operands.apply("sgd", variables, ("grads", grads), arguments, rest)
