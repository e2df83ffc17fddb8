"""Row-wise Adagrad."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from fusedopt.adapters.keras3 import Keras3Optimizer, optimizer
from fusedopt.ops.checks import Variable, as_list
from fusedopt.optimizers.base import RuleOptimizer
from fusedopt.optimizers.hyperparameters import Hyperparameter


class RowwiseAdagradSettings(RuleOptimizer):
    """What it has under either Keras, neither of which has a stock one."""

    RULE = "rowwise_adagrad"
    SLOT_STARTS: ClassVar[Mapping[str, str]] = {"accumulator": "initial_accumulator_value"}

    def _arguments(
        self,
        learning_rate: Hyperparameter = 0.01,
        initial_accumulator_value: float = 0.0,
        epsilon: Hyperparameter = 1e-8,
        **kwargs: Any,
    ) -> None:
        """Lists the constructor's."""


@optimizer
class RowwiseAdagrad(RowwiseAdagradSettings, Keras3Optimizer):
    """Adagrad with one accumulator for each row of an embedding table, as in FBGEMM.

    A row's accumulator grows by the mean of its squared gradient. The row then moves by
    `learning_rate * gradient / (sqrt(accumulator) + epsilon)`. A row lies along the last axis, and
    each element of a vector is a row of its own.

    >>> import keras
    >>> table = keras.Variable([[1.0, 1.0], [1.0, 1.0]])
    >>> RowwiseAdagrad(0.5).apply([[[1.0, 7.0], [0.0, 0.0]]], [table])
    >>> print(table.numpy().round(4))
    [[0.9 0.3]
     [1.  1. ]]

    Args:
        learning_rate: A number, a schedule or a variable.
        initial_accumulator_value: Where each accumulator starts.
        epsilon: Added to the accumulator's root. A number, a schedule or a variable.
        **kwargs: The new arguments of `fusedopt.SGD`, and those of every Keras optimizer.
    """

    def build(self, var_list: Iterable[Variable]) -> None:
        if self.built:
            return
        variables = as_list("var_list", var_list)
        super().build(variables)
        self.accumulators = self.add_optimizer_variables(variables, "accumulator")
