"""Keras callbacks."""

import math
from typing import Any

import keras
import numpy as np

from fusedopt._warnings import some, warn
from fusedopt.ops.checks import path_of
from fusedopt.optimizers.base import RuleOptimizer
from fusedopt.optimizers.state import held_by
from fusedopt.step import statistics


class Monitor(keras.callbacks.Callback):
    """Adds `grad_norm` and `skipped_steps` to the logs of `fit`, under Keras 3 or tf-keras.

    It turns the optimizer's `statistics` on. When a gradient is not finite, it warns and names the
    variables that had it. An epoch's `grad_norm` is that of its last step.

    >>> import fusedopt
    >>> model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
    >>> model.compile(fusedopt.SGD(), "mse")
    >>> x, y = np.full([1, 1], 0.75), np.full([1, 1], 2.0)
    >>> model.fit(x, y, callbacks=[Monitor()], verbose=0).history
    {'grad_norm': [5.0], 'loss': [4.0], 'skipped_steps': [0.0]}

    Attributes:
        nonfinite: For each variable's path, at how many steps of this `fit` its gradient was not
            finite. Those that always were are left out.
    """

    def __init__(self) -> None:
        super().__init__()
        self.nonfinite: dict[str, int] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        self._epoch, self._skipped, self.nonfinite = 0, 0.0, {}
        self._named: list[str] = []
        self._restore()  # If an error ended the last `fit`.
        self._attach()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not isinstance(self.model.train_function, _WithStatistics):  # As after `fuse`.
            self._attach()

    def _attach(self) -> None:
        model = self.model
        self._optimizers = held_by(model.optimizer)
        for optimizer in self._optimizers:
            if not isinstance(optimizer, RuleOptimizer):
                raise TypeError(
                    f"Monitor needs a fused optimizer, but the model has {type(optimizer).__name__}"
                    ". Call `fusedopt.fuse(model)` first."
                )
        if off := [x for x in self._optimizers if not x.statistics]:
            for optimizer in off:
                optimizer._fused.is_traced = False  # It is traced again below.
                optimizer.statistics = True
            model.make_train_function(force=True)
        self._before = self._counts()
        # Added here, they reach every callback, wherever this one stands in the list.
        model.train_function = _WithStatistics(model.train_function, self._optimizers)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._named = epoch, []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if math.isfinite(logs["grad_norm"]) and logs["skipped_steps"] == self._skipped:
            return
        self._skipped, names = logs["skipped_steps"], []
        for (key, path), count in self._counts().items():
            if new := count - self._before.get((key, path), 0):
                names.append(path)
                self.nonfinite[path] = self.nonfinite.get(path, 0) + new
                self._before[key, path] = count
        if names and names != self._named:
            self._named = names
            warn(
                f"At batch {batch + 1} of epoch {self._epoch + 1}, the gradient was not finite for "
                f"{some(names, 10)}."
            )

    def on_train_end(self, logs: Any = None) -> None:
        self._restore()

    def _restore(self) -> None:
        if isinstance(self.model.train_function, _WithStatistics):
            self.model.train_function = self.model.train_function.function

    def _counts(self) -> dict[tuple[int, str], int]:
        return {
            (id(variable), path_of(variable)): int(count)
            for optimizer in self._optimizers
            if optimizer._fused.is_built
            for variable, count in zip(
                optimizer._fused.weights, optimizer.last_step.nonfinite_steps.numpy(), strict=True
            )
        }

    # tf-keras asks these of every callback.
    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


class _WithStatistics:
    """A model's `train_function`, with more in its logs."""

    def __init__(self, function: Any, optimizers: list[RuleOptimizer]) -> None:
        self.function, self._optimizers = function, optimizers

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        logs = self.function(*args, **kwargs)
        records = [x._fused.record for x in self._optimizers if x._fused.is_built]
        norms, skips = np.transpose([statistics.summary(record) for record in records])
        return {**logs, "grad_norm": math.hypot(*norms), "skipped_steps": float(max(skips))}
