"""Adagrad."""

from collections.abc import Mapping
from typing import ClassVar

import keras

from fusedopt.adapters.keras3 import Keras3Optimizer, optimizer


@optimizer
class Adagrad(Keras3Optimizer, keras.optimizers.Adagrad):
    """A fused drop-in for `keras.optimizers.Adagrad`, with its arguments and defaults.

    >>> w = keras.Variable([1.0, 2.0])
    >>> Adagrad(0.5, initial_accumulator_value=16).apply([[3.0, 0.0]], [w])
    >>> print(w.numpy().round(4))
    [0.7 2. ]

    `epsilon` and `weight_decay` also take a schedule or a variable. The new arguments are those of
    `fusedopt.SGD`.

    Reference:
        [Duchi, Hazan and Singer, 2011](https://jmlr.org/papers/v12/duchi11a.html)
    """

    RULE = "adagrad"
    SLOT_STARTS: ClassVar[Mapping[str, str]] = {"accumulator": "initial_accumulator_value"}
