"""Saves an optimizer's state, and loads as much of it as can be matched, built or not."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fusedopt._interrupts import uninterrupted
from fusedopt._warnings import warn
from fusedopt.ops import blocks
from fusedopt.ops.checks import Variable, held
from fusedopt.optimizers import hyperparameters, layouts, saved_state
from fusedopt.optimizers.saved_state import Contents, Saved, Waiting
from fusedopt.optimizers.state import HasState, held_by
from fusedopt.step import distribution, recoding


class Resuming(HasState):
    """The part of a fused optimizer that Keras's files and `set_weights` deal with."""

    LOADS_BEFORE_WEIGHTS = False  # Whether that Keras loads a model's optimizer before its layers.

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Stores `variables` as stock Keras does, and a note of which weight each belongs to."""
        saved_state.write(store, self._saved())

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> Any:
        """A SavedModel needs every variable that its functions use. A checkpoint does not."""
        children = super()._trackable_children(save_type, **kwargs)  # type: ignore[misc]
        unsaved = self._fused.unsaved() if save_type == "savedmodel" else []
        return {**children, **{f"_unsaved_{i}": x for i, x in enumerate(unsaved)}}

    def _saved(self) -> Saved:
        self._start_averages()
        if waiting := self._fused.waiting:
            count = len(waiting.replaced)
            return Saved(
                self.variables[:count] + waiting.saved.values[count:], waiting.saved.contents
            )
        return Saved(self.variables, self._contents())

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        """Loads each weight's saved state, now or at the build, and warns of what it drops."""
        saved, state = saved_state.without_wrapper(saved_state.read(store)), self._fused
        if not saved.values:  # The model was not compiled.
            return
        state.forget_rows()
        if state.waiting:
            self._assign(state.waiting.replaced)
        # Callbacks read the count and the rate before the first step, so those cannot wait.
        count = self._shared_count(saved)
        replaced = [variable.numpy() for variable in self.variables[:count]]
        self._assign(saved.values[:count])
        state.waiting = Waiting(saved, replaced, was_built=state.is_built)
        if state.is_built:
            self._restore(loaded=False)
        # A count with no slots, from an unknown optimizer, is for the build to judge too.
        elif len(saved.values) == count and (saved.contents or not saved.is_trained):
            state.waiting = None

    def _settle_loaded_state(self) -> None:
        """At the build or the next step, the weights that came with the state are in place."""
        if (waiting := self._fused.waiting) and self._fused.is_built:
            with tf.init_scope():
                if waiting.was_built and self._iterations.numpy() != waiting.saved.values[0]:
                    self._fused.waiting = None  # Something else has been restored since.
                else:
                    self._restore(loaded=True)

    def _shared_count(self, saved: Saved) -> int:
        """Returns how many variables start both lists: the count, and a rate if both have one."""
        count = self._fused.unbuilt_count or len(self.variables)
        has_slot = saved.contents and any(saved.contents.roles[:count])
        differs = has_slot or saved_state.misfit(self.variables[:count], saved.values[:count])
        return 1 if differs else count

    @uninterrupted()
    def _restore(self, loaded: bool) -> None:
        """Places the waiting state, whose count and rate are already in place."""
        state, waiting = self._fused, self._fused.waiting
        assert waiting is not None
        saved, variables = waiting.saved, self.variables
        own = self._contents()
        match = saved_state.match(saved, variables, own, loaded)
        # Keras may load the weights after the optimizer. A guess then holds only until the next
        # step, unless that is traced already and so will not come by here.
        is_final = not match.is_guess or state.is_traced
        # A wrong average would be written over its weight, so start from that if it is loaded.
        if match.is_guess and is_final and not self.LOADS_BEFORE_WEIGHTS:
            match.sources = {i: j for i, j in match.sources.items() if own.roles[i][0] != "average"}
        is_whole = not match.losses or not saved.is_trained
        restarts = not (is_whole or match.sources) or self._has_new_schedule(waiting, own, is_whole)

        fresh = [i for i, role in enumerate(own.roles) if role and i not in match.sources]
        values = {i: self._fresh(variables[i], own.roles[i]) for i in fresh}
        values |= {i: saved.values[source] for i, source in match.sources.items()}
        if is_whole and not saved_state.misfit(variables, saved.values):  # A subclass's own.
            rest = range(len(waiting.replaced), len(variables))
            values |= {i: saved.values[i] for i in rest if not own.roles[i]}
        kinds = recoding.kinds_of(self.RULE)
        for i, value in values.items():
            kind = kinds.get(own.roles[i][0]) if own.roles[i] else None
            recoding.assign(variables[i], np.asarray(value), kind)
        if not is_final:
            return
        state.waiting = None
        if restarts:
            self._assign([0])
        unstarted = [own.roles[i][1] for i in fresh if own.roles[i][0] == "average"]
        state.unstarted = int(self._iterations.numpy()), unstarted
        self._start_averages()
        self._settle_rate(waiting, is_whole)
        if saved.is_trained:
            self._report(match, restarts)

    def _has_new_schedule(self, waiting: Waiting, own: Contents, is_whole: bool) -> bool:
        """Where stock Keras would start afresh, a saved count must not run a new schedule out."""
        if not hyperparameters.is_schedule(self._learning_rate):
            return False
        theirs = waiting.saved.contents
        if theirs is None:
            return not is_whole
        stock_resumes = waiting.was_built and len(theirs.roles) == len(own.roles)
        count = tf.constant(waiting.saved.values[0], tf.int64)
        return not stock_resumes and not np.isclose(
            self._scheduled_rate(count), theirs.scheduled_rate, 1e-5, 0
        )

    def _scheduled_rate(self, count: Any) -> float:
        """Tells one schedule from another. It is -1 where there is none."""
        if not hyperparameters.is_schedule(self._learning_rate):
            return -1.0
        with tf.init_scope():
            return float(self._learning_rate(count))

    def _settle_rate(self, waiting: Waiting, is_whole: bool) -> None:
        """A saved rate is for resuming. It could ruin a new phase, such as fine-tuning."""
        if len(waiting.replaced) < 2:
            return
        compiled, saved, rate = waiting.replaced[1], waiting.saved.values[1], self.variables[1]
        if not is_whole and rate.numpy() == saved:
            distribution.assign_everywhere(rate, compiled)
        elif compiled not in (saved, rate.numpy()) and not waiting.was_built:
            warn(
                f"Loading gave the optimizer `{self.name}` the saved learning rate, {saved:g}, in "
                f"place of {compiled:g}. To undo that, set `optimizer.learning_rate` after loading."
            )

    def _report(self, match: saved_state.Match, restarts: bool) -> None:
        subject = f"The saved state of the optimizer `{self.name}`"
        if match.losses:
            outcome = "The rest is restored" if match.sources else "The optimizer starts afresh"
            warn(
                f"{subject} does not fit. {' '.join(match.losses)} {outcome}, and it keeps its own "
                "learning rate. To take only the model's weights, load them before `compile`."
            )
        if restarts and match.sources:
            warn(
                f"{subject} is from another learning rate schedule, so the step count and any "
                "averages start again. To go on from a count, set `optimizer.iterations`."
            )
        if match.is_guess:
            warn(
                f"{subject} was matched to the weights by their order, as their names differ. To "
                "be sure, name the layers, or load before the first step."
            )

    def _contents(self) -> Contents:
        state = self._fused
        role_of = {
            id(variable): [kind, position]
            for kind, variables in state.kept.items()
            for position, variable in variables.items()
        }
        roles = [role_of.get(id(held(x))) for x in self.variables]
        digests = list(map(layouts.digest, state.weights))
        rate = self._scheduled_rate(self._iterations)
        return Contents(self.RULE, layouts.of(state.weights), digests, roles, rate)

    def _start_averages(self) -> None:
        """Gives each average that has seen no step its weight's present value."""
        state = self._fused
        averages = state.kept.get("average")
        if averages and tf.compat.v1.executing_eagerly_outside_functions():
            with tf.init_scope():
                count = int(self._iterations.numpy())
                then, unstarted = state.unstarted or (0, [])
                for position in averages if count == 0 else unstarted if count == then else []:
                    distribution.assign_everywhere(averages[position], state.weights[position])

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Sets all of `variables`, by position, or none. Values that do not fit are an error."""
        state, values, variables = self._fused, list(weights), self.variables
        if values and not np.any(values[0]):  # Before the first step, the slots are fresh.
            if len(values) == state.unbuilt_count:
                values += [*map(self._fresh, variables, self._contents().roles)][len(values) :]
            elif not state.is_built:
                values = values[: len(variables)]
        set_all(self, values, state.is_built)
        state.waiting, state.unstarted = None, (0, [])

    def _fresh(self, variable: Variable, role: Any) -> Any:
        start = self._start_of(role[0]) if role else 0
        if held(variable).dtype != tf.int8:
            return np.broadcast_to(start, variable.shape)
        return blocks.filled(variable.shape, start) if start else np.zeros(variable.shape, np.int8)

    def _assign(self, values: Sequence[Any]) -> None:
        for variable, value in zip(self.variables, values, strict=False):
            distribution.assign_everywhere(variable, value)


@uninterrupted()
def set_all(optimizer: Any, values: Sequence[Any], is_built: bool) -> None:
    variables: list[Variable] = optimizer.variables
    if misfit := saved_state.misfit(variables, values):
        cause = (
            "They differ in their kind, options or trainable variables."
            if is_built
            else "To resume, first call `optimizer.build(model.trainable_variables)`."
        )
        raise ValueError(
            f"The saved state does not fit the optimizer `{optimizer.name}`. {misfit} {cause}"
        )
    for variable, value in zip(variables, values, strict=True):
        distribution.assign_everywhere(variable, value)
    for one in held_by(optimizer):
        if isinstance(one, Resuming):
            one._fused.forget_rows()
