"""Adam and AdamW."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, get_args

import keras
import tensorflow as tf

from fusedopt import ops
from fusedopt.ops import scalars
from fusedopt.ops.adam_ops import EpsilonMode
from fusedopt.optimizers import settings
from fusedopt.optimizers.base import FusedOptimizer
from fusedopt.optimizers.fused import Fused, Update
from fusedopt.optimizers.hyperparameters import Hyperparameter

ADAMW_OPTIONS: Mapping[str, settings.Check] = {
    "amsgrad": settings.switch,
    "use_nesterov": scalars.flag,
    "maximize": scalars.flag,
    "epsilon_mode": functools.partial(scalars.choice, choices=get_args(EpsilonMode)),
    "lazy": scalars.flag,
}


class AdamRule(Fused):
    """Adam and AdamW, under either Keras."""

    RULE = "adam"
    SLOTS = ("momentum", "velocity", "velocity_hat")
    HYPERPARAMETERS: ClassVar[Mapping[str, scalars.Range]] = {
        "beta_1": scalars.BELOW_ONE,
        "beta_2": scalars.BELOW_ONE,
        "epsilon": scalars.NON_NEGATIVE,
        "weight_decay": scalars.NON_NEGATIVE,
    }
    OPTIONS: ClassVar[Mapping[str, settings.Check]] = {
        **ADAMW_OPTIONS,
        "decoupled_weight_decay": scalars.flag,
    }

    weight_decay: Hyperparameter | None
    amsgrad: bool

    def _set_options(
        self,
        use_nesterov: bool,
        maximize: bool,
        epsilon_mode: EpsilonMode,
        lazy: bool,
        decoupled_weight_decay: bool,
    ) -> None:
        self.lazy = lazy
        self.use_nesterov = use_nesterov
        self.maximize = maximize
        self.epsilon_mode = epsilon_mode
        self.decoupled_weight_decay = decoupled_weight_decay

    def _allows_change(self, name: str, value: Any) -> bool:
        for other in ("use_ema", "gradient_accumulation_steps"):
            if all(value if x == name else getattr(self, x, None) for x in ("lazy", other)):
                raise ValueError(f"`lazy` cannot be used with `{other}`, which touches every row.")
        return super()._allows_change(name, value)

    def fused_update(self, update: Update) -> tf.Tensor:
        m, v = update.slots["momentum"], update.slots["velocity"]
        vhat = update.slots.get("velocity_hat", []) if self.amsgrad else []
        shared = {
            "step": self.iterations + 1,
            "lr": update.values["learning_rate"],
            "beta1": update.values["beta_1"],
            "beta2": update.values["beta_2"],
            "weight_decay": update.values["weight_decay"],
            "use_nesterov": self.use_nesterov,
            "maximize": self.maximize,
            "lazy": self.lazy,
            "epsilon_mode": self.epsilon_mode,
            **update.extras,
        }
        weights, grads, epsilon = update.weights, update.grads, update.values["epsilon"]
        if self.decoupled_weight_decay and self.weight_decay is not None:
            return ops.fused_adamw(weights, grads, m, v, vhat, eps=epsilon, **shared)
        return ops.apply_adam(
            weights, m, v, None, None, epsilon=epsilon, grad=grads, vhat=vhat, **shared
        )


@keras.saving.register_keras_serializable(package="fusedopt")
class Adam(AdamRule, FusedOptimizer, keras.optimizers.Adam):
    """A fused drop-in for `keras.optimizers.Adam`, with its arguments, defaults and results.

    >>> import tensorflow as tf
    >>> w = keras.Variable([1.0, 2.0])
    >>> Adam(0.1, use_nesterov=True).apply([tf.constant([3.0, -3.0])], [w])
    >>> print(w.numpy().round(4))
    [0.81 2.19]

    `beta_1`, `beta_2`, `epsilon` and `weight_decay` also take a schedule or a variable, as
    `learning_rate` does. These arguments are new:

    Args:
        use_nesterov: Whether to step along `beta_1 * m + (1 - beta_1) * gradient`, as
            `tf.raw_ops.ResourceApplyAdam` can. This is not Nadam.
        maximize: Whether to follow the gradient up.
        epsilon_mode: `"keras"` adds `epsilon` to the second moment's root before its bias
            correction, `"torch"` after.
        lazy: Whether to update only the rows that a sparse gradient has, as TensorFlow Addons'
            LazyAdam did.
        decoupled_weight_decay: If True, `weight_decay` shrinks the weights directly, as in Keras
            and AdamW. If False it is L2, added to the gradient, as in PyTorch's Adam.
        state_dtype: `"bfloat16"` halves the moments' memory.
        master_weights: Whether bfloat16 variables keep 16 more bits, and so train as float32.
        seed: For the stochastic rounding of whatever is 16-bit. A whole number in [0, 2**32).

    Reference:
        [Kingma and Ba, 2015](https://arxiv.org/abs/1412.6980)
    """

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.999,
        epsilon: Hyperparameter = 1e-7,
        amsgrad: bool = False,
        weight_decay: Hyperparameter | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        use_nesterov: bool = False,
        maximize: bool = False,
        epsilon_mode: EpsilonMode = "keras",
        lazy: bool = False,
        decoupled_weight_decay: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
            weight_decay=weight_decay,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
            ema_overwrite_frequency=ema_overwrite_frequency,
            loss_scale_factor=loss_scale_factor,
            gradient_accumulation_steps=gradient_accumulation_steps,
            name=name,
            **kwargs,
        )
        self._set_options(use_nesterov, maximize, epsilon_mode, lazy, decoupled_weight_decay)


@keras.saving.register_keras_serializable(package="fusedopt")
class AdamW(Adam, keras.optimizers.AdamW):
    """A fused drop-in for `keras.optimizers.AdamW`, with its arguments, defaults and results.

    >>> import tensorflow as tf
    >>> w = keras.Variable([1.0, 2.0])
    >>> AdamW(0.1, weight_decay=0.01).apply([tf.constant([3.0, -3.0])], [w])
    >>> print(w.numpy().round(4))
    [0.899 2.098]

    `weight_decay`, `beta_1`, `beta_2` and `epsilon` also take a schedule or a variable, as
    `learning_rate` does. The new arguments are those of `fusedopt.Adam`, but for
    `decoupled_weight_decay`.

    Reference:
        [Loshchilov and Hutter, 2019](https://arxiv.org/abs/1711.05101)
    """

    OPTIONS = ADAMW_OPTIONS

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        weight_decay: Hyperparameter = 0.004,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.999,
        epsilon: Hyperparameter = 1e-7,
        amsgrad: bool = False,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        use_nesterov: bool = False,
        maximize: bool = False,
        epsilon_mode: EpsilonMode = "keras",
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        if "decoupled_weight_decay" in kwargs:
            raise ValueError("`decoupled_weight_decay` is an argument of Adam, not of AdamW.")
        super().__init__(
            learning_rate,
            beta_1,
            beta_2,
            epsilon,
            amsgrad,
            weight_decay,
            clipnorm,
            clipvalue,
            global_clipnorm,
            use_ema,
            ema_momentum,
            ema_overwrite_frequency,
            loss_scale_factor,
            gradient_accumulation_steps,
            name,
            use_nesterov=use_nesterov,
            maximize=maximize,
            epsilon_mode=epsilon_mode,
            lazy=lazy,
            **kwargs,
        )
