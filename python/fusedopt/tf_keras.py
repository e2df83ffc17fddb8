"""The same optimizers for tf-keras, which is `tf.keras` under `TF_USE_LEGACY_KERAS=1`.

Every use of its private hooks is in this file. Loss scaling and EMA stay its own.
"""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.mixed_precision.loss_scale_optimizer import LossScaleOptimizerV3

from fusedopt._interrupts import uninterrupted
from fusedopt.ops import lists, scalars, sparse
from fusedopt.ops.adam_ops import EpsilonMode
from fusedopt.optimizers import clipping, distribution, fused, hyperparameters, settings
from fusedopt.optimizers.adam import ADAMW_OPTIONS, AdamRule
from fusedopt.optimizers.lars import LarsRule
from fusedopt.optimizers.precision import Precision
from fusedopt.optimizers.state import State

__all__ = ["LARS", "Adam", "AdamW"]

# tf-keras's names for slots, and the rules'.
_SLOT_NAMES = {"m": "momentum", "v": "velocity", "vhat": "velocity_hat"}


def _register(cls: type) -> type:
    """An `.h5` file may hold only a class's bare name, so that must not be a stock optimizer's."""
    tf_keras.saving.get_custom_objects()[cls.__name__] = cls
    tf_keras.saving.register_keras_serializable(package="fusedopt")(cls)
    return cls


class _Adapter(fused.Fused, tf_keras.optimizers.Optimizer):
    SCHEDULES = tf_keras.optimizers.schedules
    LOADS_BEFORE_WEIGHTS = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        precision = Precision.take(kwargs)
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        arguments |= arguments.pop("kwargs", {})
        super().__init__(**self._checked_arguments(arguments))
        self._fused = State(precision)

    def _build_learning_rate(self, learning_rate: Any) -> Any:
        rate = hyperparameters.checked("learning_rate", learning_rate, scalars.NON_NEGATIVE)
        return super()._build_learning_rate(rate)

    def build(self, var_list: Iterable[tf.Variable]) -> None:
        """Creates the slots, and settles which variables each exclusion and factor holds."""
        if not self._fused.is_built:
            variables = lists.as_list("var_list", var_list)
            if self.use_ema and any(variable.dtype.size == 2 for variable in variables):
                raise ValueError(
                    "`use_ema` is refused for 16-bit variables: tf-keras averages in 16 bits."
                )
            variables = self._begin_build(variables)
            super().build(variables)
            self._add_remainders(variables)
            # Its first step blends with the average, and the weights may change before that.
            self._fused.unstarted = 0, []

    def add_variable_from_reference(
        self, model_variable: tf.Variable, variable_name: str, *args: Any, **kwargs: Any
    ) -> tf.Variable:
        """As in tf-keras, except that slots have `state_dtype`, by default at least float32."""
        if variable_name not in _SLOT_NAMES:
            made = super().add_variable_from_reference(
                model_variable, variable_name, *args, **kwargs
            )
            if variable_name == "average":
                self._keep("average", model_variable, made)
            return made
        dtype = self._fused.precision.slot_dtype(model_variable)
        slot = self._add_like(model_variable, variable_name, dtype)
        self._keep(_SLOT_NAMES[variable_name], model_variable, slot)
        return slot

    def _add_like(self, variable: tf.Variable, name: str, dtype: str) -> tf.Variable:
        shape = lists.shape_of(variable)
        with (
            tf.init_scope(),
            tf.distribute.get_strategy().extended.colocate_vars_with(variable),
            distribution.local_zeros(shape, dtype),
        ):
            return self.add_variable(shape, dtype, name=f"{name}/{variable._shared_name}")

    @tf.autograph.experimental.do_not_convert
    @uninterrupted()
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, tf.Variable]], *args: Any, **kwargs: Any
    ) -> Any:
        """Applies `(gradient, variable)` pairs, and returns the iteration count."""
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]
        grads = fused.checked_gradients([grad for grad, _ in pairs], variables, "variables")
        return super().apply_gradients(list(zip(grads, variables, strict=True)), *args, **kwargs)

    def aggregate_gradients(self, grads_and_vars: Iterable[tuple[Any, tf.Variable]]) -> Any:
        """Sums the gradients over the replicas, whatever their dtypes."""
        pairs = list(grads_and_vars)
        sums = iter(distribution.summed([grad for grad, _ in pairs if grad is not None]))
        return [(grad if grad is None else next(sums), variable) for grad, variable in pairs]

    def _clip_gradients(self, grads: Iterable[Any]) -> Any:
        # The sum over replicas has joined their slices.
        grads = [
            sparse.coalesce(i, g, g.dense_shape) if isinstance(g, tf.IndexedSlices) else g
            for i, g in enumerate(grads)
        ]
        return clipping.plan(self, grads, None, unscaled=True).applied_to(grads)

    def _deduplicate_sparse_grad(self, grads: Any) -> Any:
        return grads

    def update_step(self, gradient: Any, variable: tf.Variable) -> None:
        """Updates one variable, weight decay included. `apply_gradients` does not call this."""
        self._update(fused.checked_gradients([gradient], [variable], "variable"), [variable])

    def _internal_apply_gradients(self, grads_and_vars: list[tuple[Any, tf.Variable]]) -> Any:
        applied = self._update(*zip(*grads_and_vars, strict=True))
        # What is left to tf-keras is EMA and the count, and it counts only after this read.
        with tf.control_dependencies([applied]):
            self._iterations.value()
        return super()._internal_apply_gradients(grads_and_vars)

    def _take_averages(self, positions: Sequence[int]) -> None:
        self._overwrite_model_variables_with_average_value(
            [self._fused.weights[i] for i in positions]
        )

    def _done_by_the_op(self, *args: Any) -> None:
        pass

    _apply_weight_decay = _update_step = _update_step_xla = _done_by_the_op

    def _use_weight_decay(self, variable: tf.Variable) -> bool:
        return self._is_decayed(self._position(variable))

    def _position(self, variable: tf.Variable) -> int:
        key = self._var_key(variable)
        if key not in self._index_dict:
            raise KeyError(f"The optimizer was not built on `{variable.name}`.")
        return int(self._index_dict[key])

    def _update(self, grads: Any, variables: Any) -> tf.Tensor:
        positions = list(map(self._position, variables))
        decayed = list(map(self._use_weight_decay, variables))
        return self._call_op(
            grads, variables, positions, decayed, self.learning_rate, self._iterations
        )


@_register
class FusedAdam(AdamRule, _Adapter, tf_keras.optimizers.Adam):
    """A fused drop-in for tf-keras's Adam. Its new arguments are those of `fusedopt.Adam`."""

    def __init__(
        self,
        *args: Any,
        use_nesterov: bool = False,
        maximize: bool = False,
        epsilon_mode: EpsilonMode = "keras",
        lazy: bool = False,
        decoupled_weight_decay: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        is_adaptive = self.adaptive_epsilon
        self._set_options(use_nesterov, maximize, epsilon_mode, lazy, decoupled_weight_decay)
        if is_adaptive:
            self.adaptive_epsilon = True

    @property
    def adaptive_epsilon(self) -> bool:
        """tf-keras's name for `epsilon_mode="torch"`."""
        return self.epsilon_mode == "torch"

    @adaptive_epsilon.setter
    def adaptive_epsilon(self, value: Any) -> None:
        self.epsilon_mode = "torch" if settings.switch("adaptive_epsilon", value) else "keras"


@_register
class FusedAdamW(AdamRule, _Adapter, tf_keras.optimizers.AdamW):
    """A fused drop-in for tf-keras's AdamW. Its new arguments are those of `fusedopt.AdamW`."""

    OPTIONS = ADAMW_OPTIONS

    def __init__(
        self,
        *args: Any,
        use_nesterov: bool = False,
        maximize: bool = False,
        epsilon_mode: EpsilonMode = "keras",
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_options(use_nesterov, maximize, epsilon_mode, lazy, decoupled_weight_decay=True)


class _Momentum(tf_keras.optimizers.Optimizer):
    """The stock optimizer that tf-keras lacks for LARS: a rate, and one slot."""

    def __init__(self, learning_rate: Any, name: str = "LARS", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self._learning_rate = self._build_learning_rate(learning_rate)

    def build(self, var_list: list[tf.Variable]) -> None:
        super().build(var_list)
        self._built = True
        self.momentums = [self.add_variable_from_reference(variable, "m") for variable in var_list]

    def get_config(self) -> dict[str, Any]:
        rate = self._serialize_hyperparameter(self._learning_rate)
        return {**super().get_config(), "learning_rate": rate}


@_register
class FusedLARS(LarsRule, _Adapter, _Momentum):
    """`fusedopt.LARS` for tf-keras. Model Garden's classic LARS is `variant="optax"`."""


def _pass_on(method: str) -> None:
    """Has tf-keras's loss scaling wrapper hand a call to the optimizer inside, if that is ours.

    `compile` adds the wrapper unasked. It would keep a setting to itself, and fail to load state
    before the build.
    """
    own = getattr(LossScaleOptimizerV3, method)

    def passing(wrapper: Any, first: Any, *rest: Any) -> None:
        inner = vars(wrapper).get("_optimizer")
        if isinstance(inner, _Adapter) and (method != "__setattr__" or inner._is_setting(first)):
            getattr(inner, method)(first, *rest)
        else:
            own(wrapper, first, *rest)

    setattr(LossScaleOptimizerV3, method, passing)


for _method in ("__setattr__", "save_own_variables", "load_own_variables"):
    _pass_on(_method)

Adam, AdamW, LARS = FusedAdam, FusedAdamW, FusedLARS
