"""What the fused optimizers share. Every use of a private Keras hook is in this file."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from fusedopt.ops import lists, scalars
from fusedopt.ops.lists import Variable
from fusedopt.optimizers import hyperparameters
from fusedopt.optimizers.hyperparameters import Hyperparameter
from fusedopt.optimizers.selections import Selection, Selections, path_of

# Each replica applies the summed gradient to its own copy of the variables. Where replicas share
# one copy, that would apply it several times.
_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


@dataclasses.dataclass
class _State:
    """Kept in a plain object, so that neither Keras nor a checkpoint tracks what it holds."""

    selections: Selections = dataclasses.field(default_factory=Selections)
    # By name, then by the variable's key.
    slots: dict[str, dict[Any, tf.Variable]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Update:
    """One step's arguments, for a subclass to hand to its op."""

    weights: list[tf.Variable]
    grads: list[tf.Tensor]
    slots: dict[str, list[tf.Variable]]
    values: dict[str, scalars.Converted]  # Each hyperparameter, and the learning rate.
    positions: list[int]  # Of the weights in the built list.
    selections: Selections

    def factors(self, method: str) -> scalars.Converted:
        """Returns, per weight, the factor that calls of `method` gave it: 0 if it excluded it."""
        return self.selections.factors(method)[self.positions]


class FusedOptimizer(keras.optimizers.Optimizer):
    """A Keras optimizer whose whole update, decay included, is one op per device and dtype.

    A subclass lists its `SLOTS`, `HYPERPARAMETERS` and `OPTIONS`, and implements `fused_update`.
    """

    SLOTS: ClassVar[Sequence[str]]  # The names under which `build` adds them.
    HYPERPARAMETERS: ClassVar[Mapping[str, scalars.Range]]  # Attributes, checked when set.
    OPTIONS: ClassVar[Sequence[str]]  # Further attributes that belong in the config.

    _learning_rate: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.update_step is not FusedOptimizer.update_step:
            raise TypeError(
                f"{cls.__name__} overrides `update_step`, which a fused optimizer never calls. "
                "Override `apply` to change the gradients, or subclass the stock optimizer."
            )

    def __init__(self, learning_rate: Hyperparameter, **kwargs: Any) -> None:
        rate = hyperparameters.checked("learning_rate", learning_rate, scalars.NON_NEGATIVE)
        super().__init__(learning_rate=0.0 if isinstance(rate, Variable) else rate, **kwargs)
        if isinstance(rate, Variable):
            # The caller's variable takes the place of the one Keras made, in saved state too.
            self._untrack_variable(self._learning_rate)
            self._learning_rate = keras.Variable(
                lists.unwrap("learning_rate", rate), trainable=False, name="learning_rate"
            )
        self._fused = _State()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.HYPERPARAMETERS and not (name == "weight_decay" and value is None):
            value = hyperparameters.checked(name, value, self.HYPERPARAMETERS[name])
            # Keras would add its own kind of variable to the state, which is saved by position and
            # would then fit neither the stock optimizer nor one made from our config.
            value = value.value if isinstance(value, keras.Variable) else value
        super().__setattr__(name, value)

    def fused_update(self, update: Update) -> None:
        """Calls the op."""
        raise NotImplementedError

    def exclude_from_weight_decay(
        self, var_list: Iterable[Variable] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Exempts variables from weight decay. Call it before the optimizer is built.

        As in stock Keras, a second call replaces the first.

        Args:
            var_list: Variables to exempt.
            var_names: Regular expressions, searched for in each variable's name and path.
        """
        self._select(Selection.of("exclude_from_weight_decay", var_list, var_names, 0.0))

    def scale_learning_rate(
        self,
        factor: float,
        var_list: Iterable[Variable] | None = None,
        var_names: Iterable[str] | None = None,
    ) -> None:
        """Multiplies some variables' learning rate. Call it before the optimizer is built.

        It may be called many times: a variable that several calls select gets their product.

        Args:
            factor: A number, at least 0. Decoupled weight decay scales with it.
            var_list: Variables to scale it for.
            var_names: Regular expressions, searched for in each variable's name and path.
        """
        constant = hyperparameters.checked("factor", factor, scalars.NON_NEGATIVE)
        if not isinstance(constant, float):
            raise TypeError(f"`factor` must be a constant. Received: {type(factor).__name__}")
        if var_list is None and var_names is None:
            raise ValueError("`scale_learning_rate` needs `var_list` or `var_names`.")
        selection = Selection.of("scale_learning_rate", var_list, var_names, constant)
        self._select(selection, replace=False)

    def _select(self, selection: Selection, replace: bool = True) -> None:
        if self.built:
            raise ValueError(
                f"`{selection.method}()` can only be configured before the optimizer is built."
            )
        self._fused.selections.add(selection, replace)

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Variable]) -> None:
        """Creates the slots, and settles which variables each exclusion and factor holds."""
        if self.built:
            return
        variables = lists.as_list("var_list", var_list)
        lists.distinct_variables({"var_list": variables})
        self._fused.selections.resolve(variables)
        super().build(variables)

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """As in Keras, except that the slots of a 16-bit variable are float32.

        In 16 bits a second moment would underflow, or be rounded back to its last value.
        """
        if name is None or name not in self.SLOTS:
            return super().add_variable_from_reference(reference_variable, name, initializer)
        weight = lists.unwrap("reference_variable", reference_variable)
        prefix = path_of(reference_variable).replace("/", "_").replace(":", "_")
        dtype = "float64" if weight.dtype == tf.float64 else "float32"
        with (
            self._distribution_strategy.extended.colocate_vars_with(weight),
            tf.init_scope(),
            # TensorFlow builds and keeps a kernel for each new name that a tf.Variable gets, which
            # takes longer than the rest of making one. The Keras variable keeps its full name.
            tf.variable_creator_scope(lambda create, **kwargs: create(**kwargs | {"name": name})),
        ):
            slot = self.add_variable(weight.shape, initializer, dtype, name=f"{prefix}_{name}")
        self._fused.slots.setdefault(name, {})[self._var_key(weight)] = slot.value
        return slot

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Variable]]) -> keras.Variable:
        """Applies `(gradient, variable)` pairs, and returns the iteration count."""
        pairs = list(grads_and_vars)
        self.apply([grad for grad, _ in pairs], [variable for _, variable in pairs])
        return self._iterations

    @tf.autograph.experimental.do_not_convert
    def apply(
        self, grads: Iterable[Any], trainable_variables: Iterable[Variable] | None = None
    ) -> None:
        """Applies one gradient, or None, to each variable; by default to those it was built on."""
        # Checked here because Keras drops what one list has too many, and writes accumulators and
        # `overwrite_with_gradient` variables before the op sees anything.
        grads = lists.as_list("grads", grads)
        if trainable_variables is None and not (grads and self.built):
            super().apply(grads)
            return
        name = "trainable_variables"
        given = self._trainable_variables if trainable_variables is None else trainable_variables
        variables = lists.as_list(name, given)
        lists.check_same_length("grads", grads, name, variables)
        weights = lists.distinct_variables({name: variables})[name]
        _check_strategy()
        for i, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            if grad is not None:
                path = path_of(variables[i])
                grads[i] = lists.dense_gradient(f"grads[{i}]", grad, path, weight, cast=True)
        super().apply(grads, variables)

    def update_step(self, gradient: Any, variable: Variable, learning_rate: Any) -> None:
        """Updates one variable, weight decay included. `apply` does not go through this."""
        self._update([gradient], [variable], learning_rate)

    def _apply_weight_decay(self, variables: Sequence[Variable]) -> None:
        """Does nothing: decay is part of the op."""

    def _backend_update_step(
        self, grads: list[tf.Tensor], trainable_variables: list[Variable], learning_rate: Any
    ) -> None:
        replica = tf.distribute.get_replica_context()
        if replica.num_replicas_in_sync > 1:
            grads = replica.all_reduce(tf.distribute.ReduceOp.SUM, list(grads))
        self._update(grads, trainable_variables, learning_rate)
        if tf.inside_function():
            # A function keeps the order of accesses to each variable, but not across variables.
            # This chain of reads keeps Keras from counting a step that the op refused, and from
            # dropping its accumulated gradients.
            slot = self._fused.slots[self.SLOTS[0]][self._var_key(trainable_variables[0])]
            with tf.control_dependencies([slot.value()]):
                for variable in [self._iterations, *getattr(self, "_accumulated_gradients", [])]:
                    variable.value.value()

    def _update(
        self, grads: Sequence[Any], variables: Sequence[Variable], learning_rate: Any
    ) -> None:
        keys = [self._var_key(variable) for variable in variables]
        settings = {name: getattr(self, name) for name in self.HYPERPARAMETERS}
        values = {
            name: hyperparameters.current(name, 0 if value is None else value, self._iterations)
            for name, value in {**settings, "learning_rate": learning_rate}.items()
        }
        update = Update(
            list(variables),
            list(grads),
            {name: [slots[key] for key in keys] for name, slots in self._fused.slots.items()},
            values,
            [self._trainable_variables_indices[key] for key in keys],
            self._fused.selections,
        )
        for name, method in [
            ("learning_rate", "scale_learning_rate"),
            ("weight_decay", "exclude_from_weight_decay"),
        ]:
            if update.selections.has(method):
                values[name] = values[name] * update.factors(method)
        self.fused_update(update)

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        for name in self.HYPERPARAMETERS:
            config[name] = hyperparameters.serialize(getattr(self, name))
        config.update({name: getattr(self, name) for name in self.OPTIONS})
        if selections := self._fused.selections.get_config():
            config["selections"] = selections
        return config

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "FusedOptimizer":
        arguments = dict(config)
        selections = Selections.from_config(arguments.pop("selections", None))
        for name in cls.HYPERPARAMETERS.keys() & arguments.keys():
            arguments[name] = hyperparameters.deserialize(arguments[name], custom_objects)
        optimizer: FusedOptimizer = super().from_config(arguments, custom_objects)
        optimizer._fused.selections = selections
        return optimizer


def _check_strategy() -> None:
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, _STRATEGIES):
        raise NotImplementedError(f"fusedopt does not support {type(strategy).__name__}.")
    if tf.distribute.in_cross_replica_context():
        raise RuntimeError("Under a strategy, call `apply` inside `strategy.run`.")
