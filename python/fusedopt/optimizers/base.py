"""The adapter to Keras 3. Every use of its private hooks is in this file."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from fusedopt._interrupts import uninterrupted
from fusedopt.ops import lists, scalars, sparse
from fusedopt.ops.lists import Variable, path_of
from fusedopt.optimizers import clipping, distribution, fused, hyperparameters, precision
from fusedopt.optimizers.hyperparameters import Hyperparameter
from fusedopt.optimizers.state import State


class FusedOptimizer(fused.Fused, keras.optimizers.Optimizer):
    """A Keras optimizer whose whole update is one op per device and dtype."""

    SCHEDULES = keras.optimizers.schedules

    def __init__(self, learning_rate: Hyperparameter, **kwargs: Any) -> None:
        if (backend := keras.config.backend()) != "tensorflow":
            raise RuntimeError(
                f"fusedopt needs Keras's TensorFlow backend, but the backend is {backend!r}. Set "
                "KERAS_BACKEND=tensorflow before importing Keras."
            )
        chosen = precision.Precision.take(kwargs)
        kwargs = self._checked_arguments(kwargs)
        rate = hyperparameters.checked("learning_rate", learning_rate, scalars.NON_NEGATIVE)
        # Keras makes no variable for a rate that is a function, so the caller's can take its place.
        given = isinstance(rate, tf.Variable)
        super().__init__(learning_rate=(lambda: rate) if given else rate, **kwargs)
        if given:
            self._learning_rate = keras.Variable(rate, trainable=False, name="learning_rate")
        self._fused = State(chosen)

    def build(self, var_list: Iterable[Variable]) -> None:
        """Creates the slots, and settles which variables each exclusion and factor holds."""
        if not self.built:
            variables = self._begin_build(var_list)
            super().build(variables)
            self._add_remainders(variables)

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """As in Keras, except that slots have `state_dtype`, and other state is never 16-bit."""
        if name is None or name not in (*self.SLOTS, "average", "gradient_accumulator"):
            return super().add_variable_from_reference(reference_variable, name, initializer)
        weight = lists.unwrap("reference_variable", reference_variable)
        direct = self._overwrite_variable_with_gradient(reference_variable)
        dtype = (weight.dtype if direct else lists.real_dtype(weight.dtype)).name
        if name in self.SLOTS:
            dtype = self._fused.precision.slot_dtype(weight)

        def copy_of_weight(shape: Any, dtype: str) -> tf.Tensor:
            return tf.cast(weight, dtype)

        start = copy_of_weight if name == "average" else initializer
        variable = self._add(reference_variable, name, dtype, start)
        self._keep(name, reference_variable, variable)
        return variable

    def _add_like(self, variable: Variable, name: str, dtype: str) -> tf.Variable:
        return self._add(variable, name, dtype, "zeros").value

    def _add(self, like: Variable, name: str, dtype: str, initializer: Any) -> keras.Variable:
        weight, shape = lists.unwrap("reference_variable", like), lists.shape_of(like)
        prefix = path_of(like).replace("/", "_").replace(":", "_")
        with (
            tf.init_scope(),
            self._distribution_strategy.extended.colocate_vars_with(weight),
            distribution.local_zeros(shape, dtype),
            # TensorFlow builds and keeps a kernel for each new name that a tf.Variable gets, which
            # takes longer than the rest of making one. The Keras variable keeps its full name.
            tf.variable_creator_scope(lambda create, **kwargs: create(**kwargs | {"name": name})),
        ):
            return self.add_variable(shape, initializer, dtype, name=f"{prefix}_{name}")

    @property
    def _model_variables_moving_average(self) -> Any:
        """The `SwapEMAWeights` callback reads this, and puts what it finds in the model."""
        if "_model_variables_moving_average" not in vars(self):
            raise AttributeError("_model_variables_moving_average")
        self._start_averages()
        return vars(self)["_model_variables_moving_average"]

    @_model_variables_moving_average.setter
    def _model_variables_moving_average(self, averages: Any) -> None:
        self.__dict__["_model_variables_moving_average"] = averages

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Variable]]) -> keras.Variable:
        """Applies `(gradient, variable)` pairs, and returns the iteration count."""
        pairs = list(grads_and_vars)
        self.apply([grad for grad, _ in pairs], [variable for _, variable in pairs])
        return self._iterations

    @tf.autograph.experimental.do_not_convert
    @uninterrupted()
    def apply(
        self, grads: Iterable[Any], trainable_variables: Iterable[Variable] | None = None
    ) -> None:
        """Applies one gradient, or None, to each variable; by default to those it was built on."""
        grads, variables = self._checked(grads, trainable_variables)
        if grads and self._needs_keras_apply():
            self._apply_through_keras(grads, variables)
        elif grads:
            self._step(grads, variables)

    def _needs_keras_apply(self) -> bool:
        own_clipping = type(self)._clip_gradients is not FusedOptimizer._clip_gradients
        return bool(self.gradient_accumulation_steps or own_clipping)

    def _can_skip(self) -> bool:
        """Whether `_apply_scaled` does all that `apply` would."""
        overridden = getattr(self.apply, "__func__", None) is not FusedOptimizer.apply
        return not (overridden or self._needs_keras_apply())

    def _densified(self, grads: list[Any], variables: list[Variable] | None) -> list[Any]:
        """Returns `apply`'s gradients, checked and dense."""
        given = self._trainable_variables if variables is None else variables
        return list(map(sparse.dense, fused.checked_gradients(grads, given, "trainable_variables")))

    def _apply_scaled(
        self, grads: Iterable[Any], variables: Iterable[Variable] | None, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes a step for `fusedopt.LossScaleOptimizer`, unless a gradient is not finite.

        Returns:
            Whether the step was taken, and whether it overflowed.
        """
        return self._step(*self._checked(grads, variables), loss_scale)

    def _checked(
        self, grads: Iterable[Any], given: Iterable[Variable] | None
    ) -> tuple[list[Any], list[Variable]]:
        """Returns `apply`'s two lists, and builds the optimizer on them if it is not built."""
        grads, name = lists.as_list("grads", grads), "trainable_variables"
        if given is None and not (grads and self.built):
            super().apply(grads)  # For its error.
            return [], []
        variables = lists.as_list(name, self._trainable_variables if given is None else given)
        grads = fused.checked_gradients(grads, variables, name)
        if grads:
            with keras.name_scope(self.name, caller=self):
                if not self.built:
                    self.build(variables)
            self._check_variables_are_known(variables)
            self._settle_loaded_state()
        return grads, variables

    def _step(
        self, grads: list[Any], variables: list[Variable], loss_scale: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Does what Keras's `apply` does without accumulation, and returns as `_apply_scaled` does.

        Every later write takes the op's result as an input, since XLA orders work by data alone.
        """
        with keras.name_scope(self.name, caller=self):
            grads, variables = self._filter_empty_gradients(grads, variables)
            (grads, variables), (values, overwritten) = self._split(grads, variables)
            plan = clipping.plan(self, grads, loss_scale)
            overflowed = plan.found_inf
            if loss_scale is not None:
                if values:
                    overflowed |= clipping.any_not_finite(values)
                # Halving, as after an overflow, brings a scale back into the op's range.
                overflowed = distribution.on_any_replica(
                    overflowed | (loss_scale > scalars.GRAD_SCALE.most)
                )
            if grads and distribution.is_replicated():
                grads, plan = distribution.summed(plan.applied_to(grads)), clipping.Clipping()
            extras = vars(plan) | {"found_inf": overflowed}

            if variables:
                applied = self._update_and_average(grads, variables, **extras)
            else:
                applied = tf.constant(True) if overflowed is None else ~overflowed
            for variable, value in zip(overwritten, values, strict=True):
                old = tf.convert_to_tensor(variable)
                # This one may combine the replicas' values, and so change even equal ones.
                variable.assign(tf.where(applied, tf.cast(sparse.dense(value), old.dtype), old))
                distribution.assign_here(variable, tf.where(applied, variable, old))
            for variable in variables:
                if variable.constraint is not None:
                    value = tf.cast(variable.constraint(variable), variable.dtype)
                    distribution.assign_here(variable, tf.where(applied, value, variable))
        self._count(applied)
        return applied, overflowed

    def _count(self, applied: tf.Tensor) -> None:
        """Keras's `assign_add` reads and then writes, and would lose other threads' steps."""
        self._iterations.value.assign_add(tf.cast(applied, tf.int64), read_value=False)

    def _split(
        self, grads: list[Any], variables: list[Variable]
    ) -> list[tuple[list[Any], list[Variable]]]:
        """Returns those that the op updates, and those with `overwrite_with_gradient`."""
        parts: list[tuple[list[Any], list[Variable]]] = [([], []), ([], [])]
        for grad, variable in zip(grads, variables, strict=True):
            if grad is not None:
                part = parts[bool(self._overwrite_variable_with_gradient(variable))]
                part[0].append(grad)
                part[1].append(variable)
        return parts

    def _update_and_average(
        self, grads: list[tf.Tensor], variables: list[Variable], **extras: Any
    ) -> tf.Tensor:
        if not self.use_ema:
            return self._update(grads, variables, self.learning_rate, **extras)
        positions = set(map(self._get_variable_index, variables))
        applied = self._update(
            grads, variables, self.learning_rate, **extras, ema_momentum=self._ema_momentum()
        )
        self._move_averages(applied, skip=positions)
        if self.ema_overwrite_frequency:
            due = applied & tf.equal((self.iterations + 1) % self.ema_overwrite_frequency, 0)
            tf.cond(due, lambda: self._overwrite_trained(positions), lambda: None)
        return applied

    def _ema_momentum(self) -> tf.Tensor:
        """The averages start at zero, so the first step replaces them."""
        momentum = scalars.real("ema_momentum", self.ema_momentum, 1, scalars.UP_TO_ONE)
        return tf.cast(tf.not_equal(self.iterations, 0), tf.float64) * scalars.tensor(momentum)

    def _move_averages(self, applied: Any, skip: Container[int]) -> None:
        mix = 1 - self._ema_momentum()
        for position, average in self._fused.kept.get("average", {}).items():
            if position not in skip:
                weight = tf.cast(self._fused.weights[position], average.dtype)
                share = tf.cast(mix, average.dtype)
                average.assign(
                    tf.where(applied, average - share * average + share * weight, average)
                )

    def _overwrite_trained(self, updated: Container[int] = ()) -> None:
        """Writes this replica's averages over its weights, but for those that are now frozen."""
        for position in self._fused.kept.get("average", {}):
            if position in updated or self._fused.weights[position].trainable:
                self._overwrite(position, distribution.assign_here)

    def _take_averages(self, positions: Sequence[int]) -> None:
        for position in positions:
            self._overwrite(position, lambda target, value: target.assign(value))

    def _overwrite(self, position: int, assign: Callable[..., Any]) -> None:
        variable, average = self._fused.weights[position], self._fused.kept["average"][position]
        remainder = self._fused.kept.get("remainder", {}).get(position)
        if remainder is None:
            assign(variable, tf.cast(average, variable.dtype))
        else:
            for target, part in zip((variable, remainder), precision.split(average), strict=True):
                assign(target, part)

    def _apply_through_keras(self, grads: list[Any], variables: list[Variable]) -> None:
        # With `found_inf`, the op checks the step before Keras accumulates it, and changes nothing.
        updated, _ = self._split(grads, variables)
        if updated[0]:
            applied = self._update(*updated, self.learning_rate, found_inf=True)
            # Adds 0. Whatever Keras writes depends on this count, and so now on the op.
            self._count(applied)
        # Only a subclass's clipping can have brought a lazy step here.
        keeps_rows = getattr(self, "lazy", False)

        def as_accumulator(grad: Any, variable: Variable) -> Any:
            if grad is None:
                return None
            dtype = tf.as_dtype(variable.dtype)
            if self._overwrite_variable_with_gradient(variable):
                return tf.cast(sparse.dense(grad), dtype)
            return sparse.cast(grad if keeps_rows else sparse.dense(grad), lists.real_dtype(dtype))

        super().apply(list(map(as_accumulator, grads, variables)), variables)

    def update_step(self, gradient: Any, variable: Variable, learning_rate: Any) -> None:
        """Updates one variable, weight decay included. `apply` does not go through this."""
        self._update(
            fused.checked_gradients([gradient], [variable], "variable"), [variable], learning_rate
        )

    def _update(
        self, grads: Sequence[Any], variables: Sequence[Variable], learning_rate: Any, **extras: Any
    ) -> tf.Tensor:
        positions = [self._get_variable_index(variable) for variable in variables]
        decayed = [self._use_weight_decay(variable) for variable in variables]
        if "ema_momentum" in extras:
            extras["averages"] = [self._fused.kept["average"][i] for i in positions]
        return self._call_op(
            grads, variables, positions, decayed, learning_rate, self._iterations, **extras
        )

    def _use_weight_decay(self, variable: Variable) -> bool:
        return self._is_decayed(self._get_variable_index(variable))

    # Keras's own `apply`, for accumulation or a subclass's clipping, calls the rest.

    def _apply_weight_decay(self, variables: Sequence[Variable]) -> None:
        """Does nothing: decay is part of the op."""

    def _backend_update_step(
        self, grads: list[tf.Tensor], trainable_variables: list[Variable], learning_rate: Any
    ) -> None:
        self._update(distribution.summed(list(grads)), trainable_variables, learning_rate)

    def _clip_gradients(self, grads: list[tf.Tensor]) -> list[tf.Tensor]:
        return clipping.plan(self, grads, None, unscaled=True).applied_to(grads)

    def _update_model_variables_moving_average(self, variables: Sequence[Variable]) -> None:
        self._move_averages(applied=True, skip=())

    def _overwrite_model_variables_with_average_value(self, variables: Sequence[Variable]) -> None:
        positions = [self._fused.position_of(x) for x in variables if x.trainable]
        self._take_averages([i for i in positions if i in self._fused.kept["average"]])
