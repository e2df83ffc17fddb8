"""SGD."""

import keras

from fusedopt.adapters.keras3 import Keras3Optimizer, optimizer


@optimizer
class SGD(Keras3Optimizer, keras.optimizers.SGD):
    """A fused drop-in for `keras.optimizers.SGD`, with its arguments and defaults.

    >>> w = keras.Variable([1.0, 2.0])
    >>> SGD(0.25, momentum=0.5, nesterov=True).apply([[2.0, -2.0]], [w])
    >>> print(w.numpy())
    [0.25 2.75]

    `momentum` and `weight_decay` also take a schedule or a variable. The new arguments are those of
    `fusedopt.Adam`, but for `use_nesterov` and `epsilon_mode`.

    Reference:
        [Sutskever et al., 2013](https://proceedings.mlr.press/v28/sutskever13.html)
    """

    RULE = "sgd"
