"""SGD, and Lion, which follows the sign of its momentum."""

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
    **shared: Any,
) -> tf.Tensor:
    """Applies one step of `fusedopt.SGD` in place, and returns whether it was taken.

    `momentums` holds the velocities, which a `momentum` of 0 does not need. The lists are as in
    `apply_lars`, `**shared` is described in `ops.SharedArguments`, and the other arguments are the
    class's.

    >>> w, velocity = tf.Variable([1.0]), tf.Variable([-0.5])
    >>> _ = apply_sgd([w], [tf.constant([2.0])], [velocity], lr=0.125, momentum=0.5)
    >>> print(w.numpy(), velocity.numpy())
    [0.5] [-0.5]
    """
    slots = dict(momentums=momentums)
    arguments = dict(lr=lr, momentum=momentum, nesterov=nesterov)
    return operands.apply_rule("sgd", params, grads, slots, arguments, shared)


@tf.autograph.experimental.do_not_convert
def apply_lion(
    params: Variables,
    grads: Gradients,
    momentums: Variables,
    *,
    lr: PerTensor,
    beta_1: PerTensor = 0.9,
    beta_2: PerTensor = 0.99,
    **shared: Any,
) -> tf.Tensor:
    """Applies one step of `fusedopt.Lion` in place, and returns whether it was taken.

    The lists are as in `apply_lars`, `**shared` is described in `ops.SharedArguments`, and the
    other arguments are the class's.

    >>> w, m = tf.Variable([1.0]), tf.Variable([0.0])
    >>> _ = apply_lion([w], [tf.constant([8.0])], [m], lr=0.25, beta_2=0.75)
    >>> print(w.numpy(), m.numpy())
    [0.75] [2.]
    """
    slots = dict(momentums=momentums)
    arguments = dict(lr=lr, beta_1=beta_1, beta_2=beta_2)
    return operands.apply_rule("lion", params, grads, slots, arguments, shared)
