"""Dynamic loss scaling."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fusedopt._interrupts import uninterrupted
from fusedopt._warnings import warn
from fusedopt.engine import clip, inputs, replicas, settings, statistics, traces
from fusedopt.keras import private
from fusedopt.keras.base import fused_within
from fusedopt.keras.optimizer import Keras3Optimizer, serializable
from fusedopt.keras.run import KerasRun
from fusedopt.keras.wrapper import PassesSelectionsOn
from fusedopt.ops import checks, foreach_norm, gradient, scalars
from fusedopt.ops.checks import Array, GradientLike, Variable
from fusedopt.ops.rules import SHARED
from fusedopt.saving import files, loading, positional, resume
from fusedopt.saving.run import Run

# Halving stops here, within the op's range. A scale of 0 could never grow again.
_LEAST_SCALE = 2.0**-120


@serializable
class LossScaleOptimizer(
    PassesSelectionsOn, private.CheckpointHook, keras.optimizers.LossScaleOptimizer
):
    """A drop-in for `keras.optimizers.LossScaleOptimizer`, with its arguments and variables.

    Around one of our optimizers, the finite check shares the read that clipping makes, and the op
    itself unscales or skips. An infinity or NaN on any replica skips the step on all. Asking Keras
    for its wrapper around one of ours, as `compile` does under `mixed_float16`, gives this one.

    A skipped step halves the scale. It changes no weight, slot, average, accumulator or count, and
    applies no constraint. The scale stays above 1e-37, and one above 1e37 counts as an overflow.
    The graph has a `tf.cond` only if the inner optimizer is not ours, or if a subclass overrides
    `apply`, `check_finite` or `_clip_gradients`. A subclass of Keras's wrapper keeps its class, and
    gets only our check for infinities.

    A setting that you assign to the wrapper, as in `model.optimizer.beta_1 = 0.5`, goes to the
    optimizer inside it, and so do exclusions and calls of `scale_learning_rate`.

    >>> import fusedopt
    >>> w, optimizer = keras.Variable([1.0]), LossScaleOptimizer(fusedopt.Adam(0.1), 1024.0)
    >>> optimizer.apply([tf.constant([float("inf")])], [w])
    >>> print(w.numpy(), optimizer.dynamic_scale.numpy())
    [1.] 512.0

    Args:
        inner_optimizer: Any Keras optimizer.
        initial_scale: What the loss is first multiplied by. A step that overflows halves it.
        dynamic_growth_steps: After so many steps in a row that do not, it doubles.
    """

    # A step counter and a scale that wait for the build. Nothing tracks a tuple of numbers.
    _loaded_scale: tuple[float, ...] = ()

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(inner_optimizer, keras.optimizers.LossScaleOptimizer) or not isinstance(
            inner_optimizer, keras.optimizers.Optimizer
        ):
            raise TypeError(
                "`inner_optimizer` must be a Keras optimizer that does not scale the loss itself. "
                f"Received: {type(inner_optimizer).__name__}"
            )
        # Keras's constructor changes the inner optimizer, but only after it has set these two.
        name = settings.text("name", name)
        super().__init__(inner_optimizer, initial_scale, dynamic_growth_steps, name, **kwargs)
        loading.FOLLOWERS.add(self)

    def __setattr__(self, name: str, value: Any) -> None:
        is_change = self in loading.FOLLOWERS  # The constructor adds it last.
        if name == "initial_scale":
            value = float(scalars.real(name, scalars.known(value), 1, SHARED["grad_scale"]))
            if is_change and self.built and value != self.initial_scale:
                raise ValueError(
                    "`initial_scale` cannot change after the build. Assign to `dynamic_scale`."
                )
        elif name == "dynamic_growth_steps":
            value = scalars.constant(name, value, scalars.STEP)
            if is_change and self.built and tf.executing_eagerly():
                traces.note_change(self.step_counter.value, self.dynamic_growth_steps, value)
        elif is_change and name == "loss_scale_factor" and value is not None:
            warn("`loss_scale_factor` has no effect under dynamic scaling. Leave this wrapper out.")
        elif is_change and name not in ("name", "loss_scale_factor") and self._is_inners(name):
            # Under `mixed_float16`, `model.optimizer.beta_1 = 0.5` arrives here.
            setattr(self.inner_optimizer, name, value)
            # With either of these, Keras would build state for the wrapper too.
            if name not in ("use_ema", "gradient_accumulation_steps"):
                self.__dict__[name] = getattr(self.inner_optimizer, name)
            return
        super().__setattr__(name, value)

    def _is_inners(self, name: str) -> bool:
        inner = self.inner_optimizer
        return isinstance(inner, Keras3Optimizer) and name in inner.SCHEMA.names

    @tf.autograph.experimental.do_not_convert
    @uninterrupted()
    def build(self, var_list: Iterable[Variable]) -> None:
        if self.built:
            return
        variables = checks.as_list("var_list", var_list)
        checks.distinct_variables({"var_list": variables})
        if isinstance(self.inner_optimizer, Keras3Optimizer):
            self.inner_optimizer.build(variables)  # First, as it may refuse them.
        super().build(variables)
        self._take_loaded_scale()

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Multiplies the loss by the present scale, which may have been loaded before the build."""
        loaded = self._loaded_scale
        return keras.ops.multiply(loss, loaded[1]) if loaded else super().scale_loss(loss)

    @tf.autograph.experimental.do_not_convert
    @uninterrupted()
    def apply(
        self, grads: Iterable[GradientLike], trainable_variables: Iterable[Variable] | None = None
    ) -> None:
        """Unscales the gradients and applies them, or skips the step. Then adjusts the scale."""
        grads = checks.as_list("grads", grads)
        variables = None
        if trainable_variables is not None:
            variables = checks.as_list("trainable_variables", trainable_variables)
        if not grads and not variables:
            return
        if variables is None and not self.built:
            raise ValueError("Give `trainable_variables`, or first call `optimizer.build`.")
        if variables is not None and not self.built:  # A refused step builds nothing.
            checked = inputs.checked_gradients(grads, variables, "trainable_variables")
            grads = [grad and grad.as_tf() for grad in checked]
        inner = self.inner_optimizer
        own_check = type(self).check_finite is not LossScaleOptimizer.check_finite
        if own_check or not (isinstance(inner, Keras3Optimizer) and inner._can_skip()):
            self._note_if_skipped(grads, variables)
            super().apply(grads, variables)
            return
        with keras.name_scope(self.name, caller=self):
            self.build(variables or [])
        replicas.check_mirrored(f"the optimizer `{self.name}`", self.dynamic_scale.value)
        scale = tf.convert_to_tensor(self.dynamic_scale)
        outcome = inner._apply_scaled(grads, variables, tf.cast(scale, tf.float64))
        assert outcome is not None
        applied, overflowed = outcome
        count = self.step_counter + tf.cast(applied, tf.int64)
        grows = applied & (count >= self.dynamic_growth_steps)
        halved = tf.maximum(scale / 2, _LEAST_SCALE)
        self.dynamic_scale.assign(tf.where(grows, scale * 2, tf.where(overflowed, halved, scale)))
        self.step_counter.assign(tf.where(grows | overflowed, tf.zeros_like(count), count))

    def _note_if_skipped(self, grads: list[GradientLike], given: list[Variable] | None) -> None:
        """Keras's own `apply` skips a step by not calling the optimizers inside."""
        if watched := [x for x in fused_within(self) if x._present_settings()["statistics"]]:
            with keras.name_scope(self.name, caller=self):
                self.build(given or [])
            variables = given or private.built_on(self)
            checked = inputs.checked_gradients(grads, variables, "trainable_variables")
            tables, scale = (
                [x._engine.table for x in watched],
                tf.cast(self.dynamic_scale, "float64"),
            )
            statistics.write_if_skipped(tables, checked, variables, scale)

    @property
    def last_step(self) -> statistics.LastStep:
        """The inner optimizer's, if that has `statistics=True`."""
        last: statistics.LastStep = self.inner_optimizer.last_step
        return last

    def check_finite(self, grads: Iterable[GradientLike]) -> tf.Tensor:
        """Returns whether every gradient is finite, on every replica."""
        norms = foreach_norm(map(gradient.values_of, grads), dtype=tf.float64)
        return ~replicas.on_any(clip.any_not_finite(norms))

    def save_own_variables(self, store: files.Store) -> None:
        """Stores `variables`, with a scale that has been loaded but still waits for the build."""
        inner = self.inner_optimizer
        is_ours = isinstance(inner, Keras3Optimizer)
        values, record = resume.to_save(KerasRun(inner)) if is_ours else (inner.variables, None)
        dtypes = private.count_of(self).dtype, "float32"
        scale = [np.array(x, dtype) for x, dtype in zip(self._loaded_scale, dtypes, strict=False)]
        files.write(store, [*private.own_variables(self), *scale, *values], record)

    def load_own_variables(self, store: files.Store) -> None:
        """Loads the inner optimizer's state and, if that takes it, the scale."""
        inner, self._loaded_scale = self.inner_optimizer, ()
        if isinstance(inner, Keras3Optimizer):
            saved = resume.load(KerasRun(inner), store)
            scale = saved and saved.loss_scale
        else:  # Keras loads that one next, from its own copy in the file.
            values = files.values_in(store, most=5)
            own = files.wrapper_length(values)
            scale = values[2:own]
            if values and (not own or isinstance(store, dict)):
                rest = files.values_in(store)[own:]
                inner.load_own_variables({str(i): x for i, x in enumerate(rest)})
        self._loaded_scale = tuple(x.item() for x in scale or ())
        if self.built:
            self._take_loaded_scale()

    def _after_file(self, file: loading.File) -> None:
        """Nothing that the wrapper holds follows a weight."""

    def _after_checkpoint(self, restored: set[int]) -> None:
        if id(private.count_of(self).value) in restored:
            self._loaded_scale = ()

    def _before_saving(self, is_checkpoint: bool) -> Mapping[str, tf.Variable]:
        """A checkpoint is to hold a scale that waits for the build too."""
        inner = self.inner_optimizer
        if self._loaded_scale and is_checkpoint and isinstance(inner, Keras3Optimizer):
            resume.build_for_waiting_state(KerasRun(inner))
            if inner.built:
                with private.scope_of(self):
                    self.build(private.built_on(inner))
        return {}

    def _take_loaded_scale(self) -> None:
        loaded, self._loaded_scale = self._loaded_scale, ()
        for variable, value in zip((self.step_counter, self.dynamic_scale), loaded, strict=False):
            replicas.assign_everywhere(variable, value)

    def set_weights(self, weights: Iterable[Array]) -> None:
        """Sets all of `variables`, by position, or none. Values that do not fit are an error."""
        runs: list[Run] = [KerasRun(x) for x in fused_within(self)]
        positional.set_all(self.name, self.variables, list(weights), runs, self.built)

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Any:
        """As in Keras, but it leaves `config` as it is."""
        return super().from_config(dict(config), custom_objects)
