"""What a fused optimizer adds to a stock one, under either Keras."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fusedopt import _gpu
from fusedopt._interrupts import uninterrupted
from fusedopt._warnings import some, warn
from fusedopt.ops import lists, scalars
from fusedopt.ops.lists import Variable, path_of
from fusedopt.optimizers import distribution, hyperparameters
from fusedopt.optimizers.precision import narrowed
from fusedopt.optimizers.resuming import Resuming
from fusedopt.optimizers.selections import Selection, Selections, VarList
from fusedopt.optimizers.settings import Settings


@dataclasses.dataclass
class Update:
    """One step's arguments, for a rule to hand to its op."""

    weights: list[Variable]
    grads: list[tf.Tensor]
    slots: dict[str, list[tf.Variable]]
    values: dict[str, scalars.Converted]  # Each hyperparameter, and the learning rate.
    positions: list[int]  # Of the weights in the built list.
    selections: Selections
    extras: Mapping[str, Any]  # Arguments that every optimizer op takes, such as `found_inf`.

    def factors(self, method: str) -> scalars.Converted:
        """Returns, per weight, the factor that calls of `method` gave it: 0 if it excluded it."""
        return self.selections.factors(method, self.positions)


class Fused(Settings, Resuming):
    """Goes before a stock optimizer among a class's bases.

    A rule (see lars.py) gives its `RULE`, `SLOTS`, `HYPERPARAMETERS` and `OPTIONS`, and implements
    `fused_update`. An adapter (see base.py) connects one Keras's private hooks to these methods.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        update_step = getattr(cls, "update_step", None)
        if update_step and not update_step.__module__.startswith("fusedopt."):
            raise TypeError(
                f"{cls.__name__} overrides `update_step`, which a fused optimizer never calls. "
                "Override `apply` to change the gradients, or subclass the stock optimizer."
            )
        if "build" in vars(cls):
            cls.build = _finishing(vars(cls)["build"])  # type: ignore[attr-defined]

    def fused_update(self, update: Update) -> tf.Tensor:
        """Calls the op, and returns its result."""
        raise NotImplementedError

    def exclude_from_weight_decay(
        self, var_list: VarList = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Exempts variables from weight decay. Call it before the optimizer is built.

        As in stock Keras, a second call replaces the first.

        Args:
            var_list: Variables to exempt, or layers.
            var_names: Regular expressions, searched for in each variable's name and path.
        """
        self._select(Selection.of("exclude_from_weight_decay", var_list, var_names, 0.0))

    def scale_learning_rate(
        self,
        factor: float | Variable,
        var_list: VarList = None,
        var_names: Iterable[str] | None = None,
    ) -> None:
        """Multiplies some variables' learning rate. Call it before the optimizer is built.

        It may be called many times: a variable that several calls select gets their product.

        Args:
            factor: A number, at least 0, or a variable, which can change during training.
                Decoupled weight decay scales with it.
            var_list: Variables to scale it for, or layers, whether they are now frozen or not.
            var_names: Regular expressions, searched for in each variable's name and path.
        """
        kept = hyperparameters.checked("factor", factor, scalars.NON_NEGATIVE)
        if not isinstance(kept, float | tf.Variable):
            raise TypeError(
                f"`factor` must be a number or a variable. Received: {type(factor).__name__}"
            )
        if var_list is None and var_names is None:
            raise ValueError("`scale_learning_rate` needs `var_list` or `var_names`.")
        self._select(Selection.of("scale_learning_rate", var_list, var_names, kept), replace=False)
        self._track_factors()

    def _select(self, selection: Selection, replace: bool = True) -> None:
        if self._fused.is_built:
            raise ValueError(
                f"`{selection.method}()` can only be configured before the optimizer is built."
            )
        self._fused.selections.add(selection, replace)

    def _begin_build(self, var_list: Iterable[Variable]) -> list[Variable]:
        """Checks the variables, and settles which of them each exclusion and factor holds."""
        variables = lists.as_list("var_list", var_list)
        weights = lists.distinct_variables({"var_list": variables})["var_list"]
        for variable, weight in zip(variables, weights, strict=True):
            self._fused.precision.check(path_of(variable), weight)
        self._fused.selections.resolve(variables)
        self._fused.weights = variables[:]
        self._fused.positions = {id(weight): i for i, weight in enumerate(weights)}
        self._fused.unbuilt_count = len(self.variables)
        return variables

    def _add_remainders(self, variables: list[Variable]) -> None:
        for variable in variables:
            weight = lists.unwrap("var_list", variable)
            direct = getattr(variable, "overwrite_with_gradient", False)
            if self._fused.precision.has_master(weight) and not direct:
                self._keep("remainder", variable, self._add_like(variable, "remainder", "int16"))

    def _keep(self, kind: str, weight: Variable, variable: Variable) -> None:
        """Records whose state a new variable is."""
        if (position := self._fused.position_of(weight)) is not None:
            self._fused.kept.setdefault(kind, {})[position] = lists.unwrap(kind, variable)

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """With `use_ema`, gives each of these variables that has an average its value."""
        averages = self._fused.kept.get("average", {}) if self.use_ema else {}  # type: ignore[attr-defined]
        variables = lists.as_list("var_list", var_list) if averages else []
        self._settle_loaded_state()
        self._start_averages()
        with uninterrupted():
            self._take_averages(
                [i for i in map(self._fused.position_of, variables) if i in averages]
            )

    def _take_averages(self, positions: Sequence[Any]) -> None:
        """Writes their averages over the weights at these positions, on every replica."""
        raise NotImplementedError

    def _add_like(self, variable: Variable, name: str, dtype: str) -> tf.Variable:
        """Adds a variable of zeros to the optimizer, of `variable`'s shape and on its devices."""
        raise NotImplementedError

    @property
    def state_dtype(self) -> str | None:
        return self._fused.precision.state_dtype

    @property
    def master_weights(self) -> bool:
        return self._fused.precision.master_weights

    @property
    def seed(self) -> int:
        return self._fused.precision.seed

    def _is_decayed(self, position: int) -> bool:
        return not self._fused.selections.is_excluded("exclude_from_weight_decay", position)

    def _call_op(
        self,
        grads: Sequence[Any],
        variables: Sequence[Variable],
        positions: list[int],
        decayed: list[bool],
        learning_rate: Any,
        calls: Variable,
        **extras: Any,
    ) -> tf.Tensor:
        """Returns whether the step was taken. Schedules are called with `calls`."""
        kept = self._fused.kept
        self._fused.is_traced |= not tf.executing_eagerly()
        if self._fused.unstarted:  # The weights may have been loaded after their state.
            self._start_averages()
            self._fused.unstarted = None
        if getattr(self, "lazy", False):
            self._warn_of_dense_tables(grads, positions)
        settings = {name: getattr(self, name) for name in self.HYPERPARAMETERS}
        values = {
            name: hyperparameters.current(name, 0 if value is None else value, calls)
            for name, value in {**settings, "learning_rate": learning_rate}.items()
        }
        weights = [lists.unwrap("variables", variable) for variable in variables]
        slots = {name: [kept[name][i] for i in positions] for name in self.SLOTS if name in kept}
        distribution.check_mirrored(f"the optimizer `{self.name}`", slots[self.SLOTS[0]][0])
        if any(x.dtype.size == 2 for x in [*slots[self.SLOTS[0]], *weights]):
            extras |= {"seed": self.seed, "ids": positions}
        if "remainder" in kept:
            extras["remainders"] = list(map(kept["remainder"].get, positions))
        grads, extras["grad_scale"] = narrowed(list(grads), weights, extras.get("grad_scale"))
        update = Update(
            list(variables),
            grads,
            slots,
            values,
            positions,
            self._fused.selections,
            extras,
        )
        if update.selections.has("scale_learning_rate"):
            factors = update.factors("scale_learning_rate")
            values["learning_rate"] = scalars.product(values["learning_rate"], factors)
        if not all(decayed):
            values["weight_decay"] = scalars.product(
                values["weight_decay"], np.array(decayed, float)
            )
        return self.fused_update(update)

    def _warn_of_dense_tables(self, grads: Sequence[Any], positions: list[int]) -> None:
        """`lazy` does nothing for a dense gradient, and a step is then many times slower."""
        state = self._fused
        dense = [
            i for i, g in zip(positions, grads, strict=True) if not isinstance(g, tf.IndexedSlices)
        ]
        tables = [i for i in dense if "embeddings" in path_of(state.weights[i]).split("/")[-1]]
        if not tables and len(dense) == len(state.weights):
            tables = [max(dense, key=lambda i: math.prod(lists.shape_of(state.weights[i])))]
        if new := [i for i in tables if i not in state.dense_tables]:
            state.dense_tables.update(new)
            warn(
                f"`lazy=True` has no effect on {some([path_of(state.weights[i]) for i in new])}, "
                "whose gradient is dense. An `embeddings_regularizer` makes it so: use "
                "`weight_decay` or an `activity_regularizer` instead. So does any use of the whole "
                "table, as when it is tied to the output layer."
            )


def _finishing(build: Callable[..., None]) -> Callable[..., None]:
    """Only when the outermost `build` returns does the optimizer have all its variables."""

    @functools.wraps(build)
    @tf.autograph.experimental.do_not_convert
    def finishing(self: Any, *args: Any, **kwargs: Any) -> None:
        with uninterrupted():
            build(self, *args, **kwargs)
            builds = (
                vars(cls).get("build") for cls in type(self).__mro__ if issubclass(cls, Fused)
            )
            if next(filter(None, builds)) is finishing:
                self._settle_loaded_state()

    return finishing


def checked_gradients(grads: list[Any], variables: list[Variable], name: str) -> list[Any]:
    """Returns each gradient as a tensor, coalesced slices or None. `name` is `variables`'s.

    Keras would drop what one list has too many, and broadcast shapes.
    """
    lists.check_same_length("grads", grads, name, variables)
    weights = lists.distinct_variables({name: variables})[name]
    distribution.check_strategy()
    for variable, weight in zip(variables, weights, strict=True):
        distribution.check_mirrored(f"`{path_of(variable)}`", weight)
        _gpu.check(weight.device)
    return [
        None if grad is None else _checked_gradient(i, grad, f"{name}[{i}]", variable)
        for i, (grad, variable) in enumerate(zip(grads, variables, strict=True))
    ]


def _checked_gradient(position: int, given: Any, name: str, variable: Variable) -> Any:
    grad = lists.gradient("grads", position, given, name, variable, any_float=True)
    is_settled = isinstance(grad, tf.IndexedSlices) or (
        grad.shape.is_fully_defined() and variable.shape.is_fully_defined()
    )
    # The op would refuse it too, but knows neither name nor position. XLA knows every shape.
    if is_settled or tf.__internal__.get_enclosing_xla_context() is not None:
        return grad
    shape, wanted = tf.shape(grad), tf.shape(lists.unwrap(name, variable))
    whose = f"but the variable `{path_of(variable)}` at `{name}` has shape"
    words = [f"`grads[{position}]` has shape", shape, whose, wanted]
    rank = tf.minimum(tf.size(shape), tf.size(wanted))
    fits = tf.equal(tf.size(shape), tf.size(wanted)) & tf.reduce_all(
        tf.equal(shape[:rank], wanted[:rank])
    )
    with tf.control_dependencies([tf.Assert(fits, words, summarize=8)]):
        return tf.identity(grad)
