"""Lamb."""

import keras

from fusedopt.adapters.keras3 import Keras3Optimizer, optimizer


@optimizer
class Lamb(Keras3Optimizer, keras.optimizers.Lamb):
    """A fused drop-in for `keras.optimizers.Lamb`, with its arguments and defaults.

    >>> w = keras.Variable([3.0, 4.0])
    >>> Lamb(0.1).apply([[0.0, 9.0]], [w])
    >>> print(w.numpy().round(4))
    [3.  3.5]

    Each number also takes a schedule or a variable. The new arguments are those of `fusedopt.SGD`,
    but for `lazy`.

    Reference:
        [You et al., 2020](https://arxiv.org/abs/1904.00962)
    """

    RULE = "lamb"
