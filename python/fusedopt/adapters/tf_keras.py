"""The adapter to tf-keras. Every use of its private hooks is in this file."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.mixed_precision.loss_scale_optimizer import LossScaleOptimizerV3
from tf_keras.src.optimizers.utils import filter_empty_gradients

from fusedopt._interrupts import uninterrupted
from fusedopt.ops import checks, scalars
from fusedopt.ops.rules import RULES, SHARED
from fusedopt.optimizers import arguments, base, hyperparameters
from fusedopt.step import distribution, path
from fusedopt.step.averaging import Averaging

# tf-keras's names for slots, where they are not the rules'.
_SLOT_NAMES = {"m": "momentum", "v": "velocity", "vhat": "velocity_hat"}


def optimizer(cls: arguments.Optimizer) -> arguments.Optimizer:
    """Completes a class from its rule's descriptor, and lets tf-keras's files name it.

    An `.h5` file may hold only a class's bare name, so that must not be a stock optimizer's.
    """
    tf_keras.saving.get_custom_objects()[cls.__name__] = cls
    tf_keras.saving.register_keras_serializable(package="fusedopt")(cls)
    return arguments.from_descriptor(cls)


class TfKerasOptimizer(base.RuleOptimizer, tf_keras.optimizers.Optimizer):
    """Loss scaling stays tf-keras's own. It clips after the sum over the replicas."""

    SCHEDULES = tf_keras.optimizers.schedules
    LOADS_BEFORE_WEIGHTS = True

    def _build_learning_rate(self, learning_rate: Any) -> Any:
        rate = hyperparameters.checked("learning_rate", learning_rate, SHARED["lr"])
        return super()._build_learning_rate(rate)

    def build(self, var_list: Iterable[tf.Variable]) -> None:
        """Creates the slots, and settles which variables each exclusion and factor holds."""
        if not self._fused.is_built:
            variables = checks.as_list("var_list", var_list)
            if self.use_ema and any(variable.dtype.size == 2 for variable in variables):
                raise ValueError(
                    "`use_ema` is refused for 16-bit variables: tf-keras averages in 16 bits."
                )
            with self._building(variables):
                super().build(variables)
            # Its first step blends with the average, and the weights may change before that.
            self._fused.unstarted = 0, []

    def add_variable_from_reference(
        self, model_variable: tf.Variable, variable_name: str, *args: Any, **kwargs: Any
    ) -> tf.Variable:
        """As in tf-keras, except that slots have `state_dtype`, by default at least float32."""
        kind = _SLOT_NAMES.get(variable_name, variable_name)
        # A subclass's own state may have a slot's name.
        if kind not in RULES[self.RULE].slots or not self._fused.is_in_stock_build:
            made = super().add_variable_from_reference(
                model_variable, variable_name, *args, **kwargs
            )
            if variable_name == "average":
                self._keep("average", model_variable, made)
            return made
        dtype = self._fused.precision.slot_dtype(model_variable)
        slot = self._add_like(model_variable, variable_name, dtype)
        self._keep(kind, model_variable, slot)
        return slot

    def _add_like(self, variable: tf.Variable, name: str, dtype: str) -> tf.Variable:
        shape, start = checks.shape_of(variable), self._start_of(_SLOT_NAMES.get(name, name))
        with (
            tf.init_scope(),
            tf.distribute.get_strategy().extended.colocate_vars_with(variable),
            distribution.filled_locally(shape, dtype, start),
        ):
            return self.add_variable(
                shape,
                dtype,
                tf_keras.initializers.Constant(start) if start else "zeros",
                f"{name}/{variable._shared_name}",
            )

    @tf.autograph.experimental.do_not_convert
    @uninterrupted()
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, tf.Variable]],
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Applies `(gradient, variable)` pairs, and returns the iteration count."""
        pairs = self._checked(grads_and_vars)
        if not skip_gradients_aggregation and kwargs.get("experimental_aggregate_gradients", True):
            pairs = self._checked(self.aggregate_gradients(pairs))
        self._compute_current_learning_rate()
        if not pairs:
            return self._iterations
        with tf.name_scope(name or self.name or "optimizer"):
            with tf.init_scope():
                self.build([variable for _, variable in pairs])
            grads, variables = zip(*filter_empty_gradients(pairs), strict=True)
            step = self._describe_step(grads, variables, self.learning_rate)
            step.is_summed = True
            if self.use_ema:
                momentum = scalars.real(
                    "ema_momentum", self.ema_momentum, 1, SHARED["ema_momentum"]
                )
                step.averages = Averaging(
                    scalars.tensor(momentum), [], self._overwrites_with_averages()
                )
            outcome = path.take(step, list(grads))
            return self.iterations.assign_add(tf.cast(outcome.counts, tf.int64))

    def _checked(
        self, grads_and_vars: Iterable[tuple[Any, tf.Variable]]
    ) -> list[tuple[Any, tf.Variable]]:
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]
        grads = base.checked_gradients([grad for grad, _ in pairs], variables, "variables")
        return list(zip(grads, variables, strict=True))

    def aggregate_gradients(self, grads_and_vars: Iterable[tuple[Any, tf.Variable]]) -> Any:
        """Sums the gradients over the replicas, whatever their dtypes."""
        pairs = list(grads_and_vars)
        sums = iter(distribution.summed([grad for grad, _ in pairs if grad is not None]))
        return [(grad if grad is None else next(sums), variable) for grad, variable in pairs]

    def update_step(self, gradient: Any, variable: tf.Variable) -> None:
        """Updates one variable, weight decay included. `apply_gradients` does not call this."""
        self._update_one(gradient, variable, self.learning_rate)

    def _position(self, variable: tf.Variable) -> int:
        key = self._var_key(variable)
        if key not in self._index_dict:
            raise KeyError(f"The optimizer was not built on `{variable.name}`.")
        return int(self._index_dict[key])


class OneSlot(tf_keras.optimizers.Optimizer):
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


def _pass_on(method: str) -> None:
    """Has tf-keras's loss scaling wrapper hand a call to the optimizer inside, if that is ours.

    `compile` adds the wrapper unasked. It would keep a setting to itself, and fail to load state
    before the build.
    """
    own = getattr(LossScaleOptimizerV3, method)

    def passing(wrapper: Any, first: Any, *rest: Any) -> None:
        inner = vars(wrapper).get("_optimizer")
        if isinstance(inner, TfKerasOptimizer) and (
            method != "__setattr__" or inner._is_setting(first)
        ):
            getattr(inner, method)(first, *rest)
        else:
            own(wrapper, first, *rest)

    setattr(LossScaleOptimizerV3, method, passing)


for _method in ("__setattr__", "save_own_variables", "load_own_variables"):
    _pass_on(_method)
