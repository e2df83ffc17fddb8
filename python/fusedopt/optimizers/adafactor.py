"""Adafactor."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import tensorflow as tf

from fusedopt.adapters.keras3 import Keras3Optimizer, optimizer
from fusedopt.ops import checks


class OnlyFactors:
    """Takes the place of the stock build, under either Keras.

    Checkpoints go by position, so each stock variable keeps its place. Stock overwrites a matrix's
    full-size slot at every step before it reads it, and an empty variable stands in for that.
    """

    STOCK_BASE: ClassVar[Any]
    UNUSED: ClassVar[Callable[[], Any]]  # Makes what stock has for a vector's factors.

    def build(self: Any, var_list: list[checks.Variable]) -> None:
        self.STOCK_BASE.build(self, var_list)
        self._built = True
        for name in ("_r", "_c", "_v"):
            setattr(self, name, [])
        for variable in var_list:
            is_matrix = len(checks.shape_of(variable)) > 1
            is_updated = not getattr(variable, "overwrite_with_gradient", False)
            for held, slot in [(self._r, "r"), (self._c, "c")]:
                if is_matrix:
                    held.append(
                        self.add_variable_from_reference(variable, slot) if is_updated else None
                    )
                else:
                    with tf.init_scope():
                        held.append(type(self).UNUSED())
            if not is_updated:
                self._v.append(None)
            else:
                self._v.append(
                    self._add_stand_in(variable)
                    if is_matrix
                    else self.add_variable_from_reference(variable, "r")
                )


@optimizer
class Adafactor(Keras3Optimizer, OnlyFactors, keras.optimizers.Adafactor):
    """A fused drop-in for `keras.optimizers.Adafactor`, with its arguments and defaults.

    >>> w = keras.Variable([[1.0, 1.0]])
    >>> Adafactor(0.25).apply([[[1.0, -3.0]]], [w])
    >>> print(w.numpy().round(4))
    [[0.75 1.25]]

    For a matrix it keeps only the two factors. Each number also takes a schedule or a variable. The
    new arguments are those of `fusedopt.SGD`, but for `lazy`.

    Reference:
        [Shazeer and Stern, 2018](https://arxiv.org/abs/1804.04235)
    """

    RULE = "adafactor"
    STOCK_BASE, UNUSED = (
        keras.optimizers.Optimizer,
        functools.partial(keras.Variable, 0, trainable=False),
    )
