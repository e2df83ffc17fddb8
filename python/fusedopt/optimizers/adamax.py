"""Adamax."""

import keras

from fusedopt.adapters.keras3 import Keras3Optimizer, optimizer


@optimizer
class Adamax(Keras3Optimizer, keras.optimizers.Adamax):
    """A fused drop-in for `keras.optimizers.Adamax`, with its arguments and defaults.

    >>> w = keras.Variable([1.0, 2.0])
    >>> Adamax(0.25).apply([[4.0, -1.0]], [w])
    >>> print(w.numpy().round(4))
    [0.75 2.25]

    Each number also takes a schedule or a variable. The new arguments are those of `fusedopt.SGD`.

    Reference:
        [Kingma and Ba, 2015](https://arxiv.org/abs/1412.6980), section 7.1
    """

    RULE = "adamax"
