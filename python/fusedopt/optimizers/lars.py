"""LARS."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, get_args

import keras
import tensorflow as tf

from fusedopt import ops
from fusedopt.ops import scalars
from fusedopt.ops.lars_ops import Variant
from fusedopt.ops.lists import Variable, as_list
from fusedopt.optimizers.base import FusedOptimizer
from fusedopt.optimizers.fused import Fused, Update
from fusedopt.optimizers.hyperparameters import Hyperparameter
from fusedopt.optimizers.selections import Selection, VarList
from fusedopt.optimizers.settings import Check


class LarsRule(Fused):
    """LARS, under either Keras."""

    RULE = "lars"
    SLOTS = ("momentum",)
    HYPERPARAMETERS: ClassVar[Mapping[str, scalars.Range]] = {
        "momentum": scalars.UP_TO_ONE,
        "weight_decay": scalars.NON_NEGATIVE,
        "trust_coefficient": scalars.NON_NEGATIVE,
        "epsilon": scalars.NON_NEGATIVE,
    }
    OPTIONS: ClassVar[Mapping[str, Check]] = {
        "nesterov": scalars.flag,
        "variant": functools.partial(scalars.choice, choices=get_args(Variant)),
        "clip_trust": scalars.flag,
    }

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        momentum: Hyperparameter = 0.9,
        weight_decay: Hyperparameter | None = None,
        trust_coefficient: Hyperparameter = 0.001,
        epsilon: Hyperparameter = 0.0,
        nesterov: bool = False,
        variant: Variant = "paper",
        clip_trust: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, weight_decay=weight_decay, **kwargs)  # type: ignore[call-arg]
        self.momentum = momentum
        self.trust_coefficient = trust_coefficient
        self.epsilon = epsilon
        self.nesterov = nesterov
        self.variant = variant
        self.clip_trust = clip_trust

    def exclude_from_layer_adaptation(
        self, var_list: VarList = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Gives variables a trust ratio of 1. Call it before the optimizer is built.

        Until it is called, that holds for the variables excluded from weight decay. A call with no
        arguments adapts every variable. A second call replaces the first.

        Args:
            var_list: Variables to exempt, or layers.
            var_names: Regular expressions, searched for in each variable's name and path.
        """
        self._select(Selection.of("exclude_from_layer_adaptation", var_list, var_names, 0.0))

    def fused_update(self, update: Update) -> tf.Tensor:
        method = "exclude_from_layer_adaptation"
        if not update.selections.has(method):
            method = "exclude_from_weight_decay"
        return ops.apply_lars(
            update.weights,
            update.grads,
            update.slots["momentum"],
            lr=update.values["learning_rate"],
            **{name: update.values[name] for name in self.HYPERPARAMETERS},
            step=self.iterations + 1 if "seed" in update.extras else None,
            nesterov=self.nesterov,
            variant=self.variant,
            clip_trust=self.clip_trust,
            adapt=update.factors(method),
            **update.extras,
        )


@keras.saving.register_keras_serializable(package="fusedopt")
class LARS(LarsRule, FusedOptimizer):
    """Layer-wise adaptive rate scaling: momentum SGD for large batches.

    Each tensor's step is scaled by a trust ratio, its weights' norm over its gradient's. Where
    either norm is zero the ratio is 1, so a tensor that starts at zero still learns.

    >>> import tensorflow as tf
    >>> w = keras.Variable([3.0, 4.0])
    >>> LARS(1.0, trust_coefficient=0.1).apply([tf.constant([0.0, 100.0])], [w])
    >>> print(w.numpy().round(4))
    [3.  3.5]

    Each of the first five arguments is a number, a schedule or a variable.

    Args:
        learning_rate: The global learning rate.
        momentum: The velocity's decay rate, in [0, 1].
        weight_decay: L2 decay: `weight_decay * weight` is added to the gradient. Unlike in Keras's
            other optimizers, it is not decoupled.
        trust_coefficient: Scales the trust ratio.
        epsilon: Added to the trust ratio's denominator.
        nesterov: Whether to use Nesterov momentum.
        variant: `"paper"` divides by `|gradient| + weight_decay * |weight|`. `"optax"`, which is
            also Model Garden's classic LARS, divides by `|gradient + weight_decay * weight|`.
            `"timm"` divides as the paper does, but applies the learning rate after the momentum.
        clip_trust: Whether to replace the ratio with `min(ratio / learning_rate, 1)`, as in LARC.
        **kwargs: `state_dtype`, `master_weights` and `seed`, as in `fusedopt.Adam`, and the
            arguments of every Keras optimizer: `global_clipnorm`, `use_ema` and so on.

    Reference:
        [You, Gitman and Ginsburg, 2017](https://arxiv.org/abs/1708.03888)
    """

    def build(self, var_list: Iterable[Variable]) -> None:
        if self.built:
            return
        variables = as_list("var_list", var_list)
        super().build(variables)
        self.momentums = self.add_optimizer_variables(variables, "momentum")
