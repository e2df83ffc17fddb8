"""Saves an optimizer's state, and loads as much of it as can be matched, built or not."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fusedopt._interrupts import uninterrupted
from fusedopt._warnings import warn
from fusedopt.ops import lists
from fusedopt.ops.lists import Variable
from fusedopt.optimizers import distribution, layouts, saved_state
from fusedopt.optimizers.saved_state import Contents, Saved
from fusedopt.optimizers.state import HasState


class Resuming(HasState):
    """The part of a fused optimizer that Keras's files and `set_weights` deal with."""

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Stores `variables` as stock Keras does, and a note of which weight each belongs to."""
        self._start_averages()
        saved = Saved(self.variables, self._contents())
        if self._fused.waiting:
            waiting, replaced = self._fused.waiting
            values = self.variables[: len(replaced)] + waiting.values[len(replaced) :]
            saved = Saved(values, waiting.contents)
        saved_state.write(store, saved)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        """Loads each weight's saved state, now or at the build, and warns of any that is lost."""
        saved = saved_state.read(store)
        if saved_state.has_loss_scale(saved.values):
            saved = Saved(saved.values[4:], None)
        if not saved.values:  # The model was not compiled.
            return
        state = self._fused
        if state.is_built:
            self._restore(saved, None)
            return
        # Callbacks read the count and the rate before the first step, so those cannot wait.
        if state.waiting:
            self._assign(state.waiting[1])
        count = self._shared_count(saved)
        replaced = [variable.numpy() for variable in self.variables[:count]]
        self._assign(saved.values[:count])
        # A count with no slots, from an unknown optimizer, is for the build to judge too.
        is_all = len(saved.values) == count and (saved.contents or not saved.is_trained)
        state.waiting = None if is_all else (saved, replaced)

    def _finish_build(self) -> None:
        if waiting := self._fused.waiting:
            self._fused.waiting = None
            self._restore(*waiting)

    def _shared_count(self, saved: Saved) -> int:
        """Returns how many variables start both lists: the count, and a rate if both have one."""
        count = self._fused.unbuilt_count or len(self.variables)
        has_slot = saved.contents and any(saved.contents.roles[:count])
        differs = has_slot or saved_state.misfit(self.variables[:count], saved.values[:count])
        return 1 if differs else count

    @uninterrupted()
    def _restore(self, saved: Saved, replaced: list[Any] | None) -> None:
        """`replaced` is given at the build, for state whose first values are already in place."""
        with tf.init_scope():
            own, variables = self._contents(), self.variables
            match = saved_state.match(saved, variables, own, loaded=replaced is not None)
            is_whole = not match.losses or not saved.is_trained
            shared = self._shared_count(saved)
            values = dict(enumerate(saved.values[: shared if is_whole else 1]))
            if is_whole and not saved_state.misfit(variables, saved.values):
                # A subclass may have variables of its own.
                values = {i: saved.values[i] for i, role in enumerate(own.roles) if not role}
            if replaced is not None:
                values = {i: value for i, value in values.items() if i >= len(replaced)}
                values |= self._settle_rate(saved, replaced, is_whole)
            if not (is_whole or match.sources):
                values[0] = 0
            fresh = [i for i, role in enumerate(own.roles) if role and i not in match.sources]
            values |= {i: np.zeros(variables[i].shape, np.int8) for i in fresh}
            values |= {i: saved.values[source] for i, source in match.sources.items()}
            for i, value in values.items():
                distribution.assign_everywhere(variables[i], value)
            unstarted = [own.roles[i][1] for i in fresh if own.roles[i][0] == "average"]
            self._fused.unstarted = int(self._iterations.numpy()), unstarted
            self._start_averages()

        subject = f"The saved state of the optimizer `{self.name}`"
        if not is_whole:
            outcome = "The rest is restored" if match.sources else "The optimizer starts afresh"
            warn(
                f"{subject} does not fit. {' '.join(match.losses)} {outcome}, and it keeps its own "
                "learning rate. To take only the model's weights, load them before `compile`."
            )
        if match.is_guess and saved.is_trained:
            warn(
                f"{subject} was matched to the weights by their order, as their names differ. To "
                "be sure, name the layers, or load before the optimizer is built."
            )

    def _settle_rate(self, saved: Saved, replaced: list[Any], is_whole: bool) -> dict[int, Any]:
        """A saved rate is for resuming. It could ruin a new phase of training, such as fine-tuning.

        Returns:
            The values to put back.
        """
        if len(replaced) < 2:
            return {}
        compiled, loaded = replaced[1], saved.values[1]
        if self.variables[1].numpy() != loaded or compiled == loaded:
            return {}
        if not is_whole:
            return {1: compiled}
        warn(
            f"The optimizer `{self.name}` resumes at the saved learning rate, {loaded:g}, and not "
            f"at {compiled:g}. To change it, set `optimizer.learning_rate` after loading."
        )
        return {}

    def _contents(self) -> Contents:
        state = self._fused
        role_of = {
            id(variable): [kind, position]
            for kind, variables in state.kept.items()
            for position, variable in variables.items()
        }
        roles = [role_of.get(id(lists.unwrap("variables", x))) for x in self.variables]
        digests = list(map(layouts.digest, state.weights))
        return Contents(self.RULE, layouts.of(state.weights), digests, roles)

    def _start_averages(self) -> None:
        """Gives each average that has seen no step its weight's present value."""
        state = self._fused
        if averages := state.kept.get("average"):
            with tf.init_scope():
                count = int(self._iterations.numpy())
                then, unstarted = state.unstarted or (0, [])
                for position in averages if count == 0 else unstarted if count == then else []:
                    distribution.assign_everywhere(averages[position], state.weights[position])

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Sets all of `variables`, by position, or none. Values that do not fit are an error."""
        state, values, variables = self._fused, list(weights), self.variables
        if values and not np.any(values[0]):  # Before the first step, the slots are zero.
            if len(values) == state.unbuilt_count:
                values += [np.zeros(variable.shape) for variable in variables[len(values) :]]
            elif not state.is_built:
                values = values[: len(variables)]
        set_all(self, values, state.is_built)
        state.waiting, state.unstarted = None, (0, [])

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
