"""tf-keras's loss scaling wrapper, as it has to be around our optimizers."""

from typing import Any

import tensorflow as tf

from fusedopt.engine import replicas, statistics
from fusedopt.keras.wrapper import PassesSelectionsOn
from fusedopt.saving import files, loading
from fusedopt.tf_keras import private
from fusedopt.tf_keras.optimizer import Pairs, TfKerasOptimizer, checked_pairs, serializable

# tf-keras leaves the scale out of its files, so ours keep it in this attribute.
_SCALE = "fusedopt_loss_scale"


@serializable
class FusedLossScaleOptimizer(PassesSelectionsOn, private.StockLossScaleOptimizer):
    """tf-keras's own would keep a setting to itself, and fail to load state before the build."""

    def __setattr__(self, name: str, value: object) -> None:
        inner = private.inner_of(self)
        if isinstance(inner, TfKerasOptimizer) and name in inner.SCHEMA.names:
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Pairs, *args: Any, **kwargs: Any) -> Any:
        """Notes a skipped step in the statistics, as the inner optimizer is not called for it."""
        inner = self.inner_optimizer
        if self.dynamic and inner._present_settings()["statistics"]:
            grads, variables = checked_pairs(grads_and_vars)
            given = list(zip(grads, variables, strict=True))
            grads_and_vars = [(grad and grad.as_tf(), x) for grad, x in given]
            if given:
                with tf.init_scope():
                    inner.build([x for grad, x in given if grad])
                statistics.write_if_skipped([inner._engine.table], grads, variables, None)
        return super().apply_gradients(grads_and_vars, *args, **kwargs)

    def save_own_variables(self, store: files.Store) -> None:
        self.inner_optimizer.save_own_variables(store)
        if self.dynamic:
            values = [float(x.numpy()) for x in private.scale_variables(self)]
            files.attributes_of(store)[_SCALE] = values

    def load_own_variables(self, store: files.Store) -> None:
        self.inner_optimizer.load_own_variables(store)
        if self.dynamic and loading.current_file().taken.get(id(self.inner_optimizer)):
            values = files.attributes_of(store).get(_SCALE, ())
            for variable, value in zip(private.scale_variables(self), values, strict=False):
                replicas.assign_everywhere(variable, value)


def class_around(inner: object) -> type:
    """Returns the wrapper that suits an optimizer."""
    is_ours = isinstance(inner, TfKerasOptimizer)
    return FusedLossScaleOptimizer if is_ours else private.StockLossScaleOptimizer
