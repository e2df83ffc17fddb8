"""RMSprop."""

import keras

from fusedopt.adapters.keras3 import Keras3Optimizer, optimizer


@optimizer
class RMSprop(Keras3Optimizer, keras.optimizers.RMSprop):
    """A fused drop-in for `keras.optimizers.RMSprop`, with its arguments and defaults.

    >>> w = keras.Variable([1.0, 2.0])
    >>> RMSprop(0.25, rho=0.75).apply([[4.0, -4.0]], [w])
    >>> print(w.numpy())
    [0.5 2.5]

    `rho`, `momentum`, `epsilon` and `weight_decay` also take a schedule or a variable. The new
    arguments are those of `fusedopt.Adam`, but for `use_nesterov` and `epsilon_mode`.

    Reference:
        [Graves, 2013](https://arxiv.org/abs/1308.0850), section 4.2
    """

    RULE = "rmsprop"
