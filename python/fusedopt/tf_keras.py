"""The same optimizers for tf-keras, which is `tf.keras` under `TF_USE_LEGACY_KERAS=1`."""

from typing import Any

import tf_keras

from fusedopt import optimizers
from fusedopt.adapters.tf_keras import OneSlot, TfKerasOptimizer, optimizer
from fusedopt.optimizers import settings
from fusedopt.optimizers.lars import LarsSettings


class _AdaptiveEpsilon:
    def __init__(self, adaptive_epsilon: Any, **arguments: Any) -> None:
        if settings.switch("adaptive_epsilon", adaptive_epsilon):
            arguments["epsilon_mode"] = "torch"
        super().__init__(**arguments)

    @property
    def adaptive_epsilon(self) -> bool:
        """tf-keras's name for `epsilon_mode="torch"`."""
        return self.epsilon_mode == "torch"

    @adaptive_epsilon.setter
    def adaptive_epsilon(self, value: Any) -> None:
        self.epsilon_mode = "torch" if settings.switch("adaptive_epsilon", value) else "keras"


@optimizer
class FusedAdam(_AdaptiveEpsilon, TfKerasOptimizer, tf_keras.optimizers.Adam):
    """A fused drop-in for tf-keras's Adam. Its new arguments are those of `fusedopt.Adam`."""

    RULE, RENAMED = optimizers.Adam.RULE, optimizers.Adam.RENAMED


@optimizer
class FusedLARS(LarsSettings, TfKerasOptimizer, OneSlot):
    """`fusedopt.LARS` for tf-keras. Model Garden's classic LARS is `variant="optax"`."""

    decoupled_weight_decay = False


def _twin(name: str) -> Any:
    """Returns a class like ours of that name, over the stock one of tf-keras."""
    members = {
        key: value
        for key, value in vars(getattr(optimizers, name)).items()
        if key in ("RULE", "RENAMED", "SLOT_STARTS", "decoupled_weight_decay")
    }
    members["__module__"] = __name__
    members["__doc__"] = f"A fused drop-in for tf-keras's {name}. See `fusedopt.{name}`."
    stock = getattr(tf_keras.optimizers, name)
    return optimizer(type(stock)(f"Fused{name}", (TfKerasOptimizer, stock), members))


__all__ = [name for name in optimizers.__all__ if name != "LossScaleOptimizer"]
for _name in __all__:
    globals()[_name] = globals()[f"Fused{_name}"] = globals().get(f"Fused{_name}") or _twin(_name)
