"""Adadelta."""

import keras

from fusedopt.adapters.keras3 import Keras3Optimizer, optimizer


@optimizer
class Adadelta(Keras3Optimizer, keras.optimizers.Adadelta):
    """A fused drop-in for `keras.optimizers.Adadelta`, with its arguments and defaults.

    >>> w = keras.Variable([1.0, 2.0])
    >>> Adadelta(1.0, rho=0.75, epsilon=1.0).apply([[0.0, 6.0]], [w])
    >>> print(w.numpy().round(4))
    [1.     0.1026]

    Each number also takes a schedule or a variable. The new arguments are those of `fusedopt.SGD`.

    Reference:
        [Zeiler, 2012](https://arxiv.org/abs/1212.5701)
    """

    RULE = "adadelta"
