"""Lion."""

import keras

from fusedopt.adapters.keras3 import Keras3Optimizer, optimizer


@optimizer
class Lion(Keras3Optimizer, keras.optimizers.Lion):
    """A fused drop-in for `keras.optimizers.Lion`, with its arguments and defaults.

    >>> w = keras.Variable([1.0, 2.0])
    >>> Lion(0.25).apply([[4.0, 0.0]], [w])
    >>> print(w.numpy().round(4))
    [0.75 2.  ]

    Each number also takes a schedule or a variable. The new arguments are those of `fusedopt.SGD`.

    Reference:
        [Chen et al., 2023](https://arxiv.org/abs/2302.06675)
    """

    RULE = "lion"
