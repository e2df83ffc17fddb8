"""The one way that gradients take to the op: sum, check, accumulate, clip, update, average."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fusedopt.ops import checks, dispatch, rules, scalars, sparse
from fusedopt.step import (
    accumulation,
    averaging,
    clipping,
    distribution,
    precision,
    statistics,
    touched,
)
from fusedopt.step.parameter import Gradient, Parameter


@dataclasses.dataclass
class Step:
    """All that decides a step, apart from the gradients."""

    rule: str
    parameters: list[Parameter]
    hyperparameters: Mapping[str, scalars.Converted]  # For `parameters`, by the descriptor's names.
    options: Mapping[str, bool | str]
    seed: int
    limits: clipping.Limits
    own_clipping: Callable[[list[Gradient]], list[Gradient]] | None = None  # In place of `limits`.
    clip_after_sum: bool = False
    is_summed: bool = False  # Whether the gradients are already the replicas' sum.
    fixed_scale: scalars.Converted | None = None
    loss_scale: tf.Tensor | None = None  # With it, a gradient that is not finite skips the step.
    skip_nonfinite: bool = False  # The same without a loss scale.
    recorder: statistics.Recorder | None = None
    accumulating: accumulation.Accumulation | None = None
    averages: averaging.Averaging | None = None
    # Variables that take their "gradient" as their new value, each with that value.
    overwritten: list[tuple[Parameter, Gradient]] = dataclasses.field(default_factory=list)


class Outcome(NamedTuple):
    counts: tf.Tensor  # Whether the step was taken, or its gradients accumulated.
    overflowed: tf.Tensor | None


def take(step: Step, grads: list[Gradient]) -> Outcome:
    """Every later write takes the op's result as an input, since XLA orders work by data alone."""
    clips = bool(step.limits or step.own_clipping)
    sums = distribution.is_replicated() and not step.is_summed
    sums_late = sums and clips and not step.clip_after_sum
    if sums and not sums_late:
        grads = distribution.summed(grads)

    scale, norms, overflowed = step.fixed_scale, None, None
    if step.loss_scale is not None:
        scale = step.loss_scale if scale is None else scalars.product(step.loss_scale, scale)
    if step.loss_scale is not None or step.skip_nonfinite:
        norms = clipping.norms_of(grads)
        overflowed = _overflowed(step, norms)

    lazy = [step.options.get("lazy") and isinstance(grad, sparse.Coalesced) for grad in grads]
    fuses_averages = bool(step.averages and not step.accumulating and not any(lazy))
    if not grads:
        counts = tf.constant(True) if overflowed is None else ~overflowed
    elif step.accumulating:
        counts = _accumulate(step, step.accumulating, grads, lazy, scale, overflowed, sums_late)
    else:
        grads, plan = _clipped(step, grads, scale, norms, sums_late)
        counts = update(step, grads, plan, overflowed, fuses_averages)

    if step.recorder:
        _record(step, step.recorder, counts, norms, scale, sums_late)
    if step.averages and grads:
        _finish_averages(step, step.averages, counts, fuses_averages)
    for parameter, value in step.overwritten:
        _overwrite(step, parameter, sparse.dense(value), counts)
    if step.accumulating:
        accumulation.clear(step.accumulating, counts & step.accumulating.is_due)
    for x in step.parameters:
        if x.constrained:
            value = tf.cast(x.constrained(), x.weight.dtype)
            distribution.assign_here(x.weight, tf.where(counts, value, x.weight))
    return Outcome(counts, overflowed)


def update(
    step: Step,
    grads: list[Any],
    plan: clipping.Clipping,
    skip: Any,
    with_averages: bool = False,
) -> tf.Tensor:
    """Calls the op, and returns whether it took the step. A gradient may be None."""
    grads, scale = precision.narrowed(grads, [x.weight for x in step.parameters], plan.grad_scale)
    values = {**step.hyperparameters, **vars(plan), "grad_scale": scale, "found_inf": skip}
    if with_averages and step.averages:
        values["ema_momentum"] = step.averages.momentum
    if any(x.dtype.size == 2 for one in step.parameters for x in (one.weight, *one.slots.values())):
        ids = np.array([x.position for x in step.parameters], np.float64)
        values["seed"] = dispatch.seeds(step.seed, ids)
    operands = [
        x.operand(grad, with_slots=True, with_average=with_averages)
        for x, grad in zip(step.parameters, grads, strict=True)
    ]
    # Averages go with the update only when no gradient is sparse or the step is not lazy.
    options = {**step.options, "lazy": False} if with_averages else step.options
    return dispatch.run(step.rule, operands, values, options)


def _overflowed(step: Step, norms: tf.Tensor) -> tf.Tensor:
    found = clipping.any_not_finite(norms)
    if step.overwritten:
        found |= clipping.any_not_finite(clipping.norms_of([x for _, x in step.overwritten]))
    if step.loss_scale is not None:
        # Halving, as after an overflow, brings a scale back into the op's range.
        found |= step.loss_scale > rules.SHARED["grad_scale"].most
    return distribution.on_any_replica(found)


def _record(
    step: Step,
    recorder: statistics.Recorder,
    counts: tf.Tensor,
    norms: tf.Tensor | None,
    scale: Any,
    are_shares: bool,
) -> None:
    """With accumulation, the record is of the last update's mean gradient, or of a skipped call."""
    if not step.accumulating:
        recorder.write(~counts)
        return
    if norms is not None and (of_mean := recorder.norms) is not None:
        clipped = recorder.clipped
        recorder.observe(norms, scale, False, are_shares)
        recorder.norms, recorder.clipped = tf.where(counts, of_mean, recorder.norms), clipped
    recorder.write(~counts, when=~counts | step.accumulating.is_due)


def _clipped(
    step: Step, grads: list[Gradient], scale: Any, norms: tf.Tensor | None, sums: bool
) -> tuple[list[Gradient], clipping.Clipping]:
    """Returns gradients, and what the op has yet to do to them. That is nothing after a sum."""
    if step.recorder and norms is None:
        norms = clipping.norms_of(grads)
    plan = clipping.Clipping(scale)
    if not step.own_clipping:
        plan = clipping.plan(step.limits, grads, scale, norms)
    if step.recorder:
        step.recorder.observe(norms, scale, clipping.is_clipped(plan, grads), sums)
    if step.own_clipping:
        grads, plan = step.own_clipping(plan.applied_to(grads)), clipping.Clipping()
    if sums:
        grads, plan = distribution.summed(plan.applied_to(grads)), clipping.Clipping()
    return grads, plan


def _accumulate(
    step: Step,
    accumulating: accumulation.Accumulation,
    grads: list[Gradient],
    lazy: list[Any],
    scale: Any,
    overflowed: tf.Tensor | None,
    sums_late: bool,
) -> tf.Tensor:
    """The op itself skips all but the due step, so that no `cond` has to hold the weights."""
    # Skipped, the op only checks the step, before anything is added. It returns False.
    pairs = zip(step.parameters, grads, strict=True)
    like_weights = [sparse.cast(grad, x.weight.dtype) for x, grad in pairs]
    skip = update(step, like_weights, clipping.Clipping(), tf.constant(True))
    skip = skip if overflowed is None else skip | overflowed
    accumulation.add(step.parameters, grads, scale, skip)

    ends = accumulating.is_due & ~skip
    # A subclass's clipping, and the sum of clipped shares, need whole tensors.
    tables = [] if step.own_clipping or sums_late else _lazy_tables(step, grads)
    rows = [accumulating.rows_of(step.parameters[i].position) for i in tables]
    sets = [
        (x, x.add(grads[i], accumulating.call, skip, ends))
        for i, x in zip(tables, rows, strict=True)
    ]
    totals = [
        None if i in tables else tf.convert_to_tensor(x.accumulator)
        for i, x in enumerate(step.parameters)
    ]
    norms = None
    if tables and (step.recorder or step.limits.by_norm):
        of_tables, largest = touched.measure(sets, ends)
        places = scalars.tensor(np.array(tables)[:, None])
        norms = tf.tensor_scatter_nd_update(clipping.norms_of(totals), places, of_tables)
        totals = _with(totals, tables, tf.unstack(largest))  # All that the statistics ask of them.
    if clip := step.own_clipping:  # It may keep state, so it sees only whole sums.
        step = dataclasses.replace(
            step,
            own_clipping=lambda x: tf.cond(ends, lambda: [*map(sparse.dense, clip(x))], lambda: x),
        )
    totals, plan = _clipped(step, totals, np.float64(accumulating.steps), norms, sums_late)
    totals = _with(totals, tables, [None] * len(tables))
    for i, total in enumerate(totals):
        if lazy[i] and total is not None:
            totals[i] = accumulation.nonzero_rows(i, total, accumulating.is_due)
    applied = update(step, totals, plan, ~ends)
    if tables:
        none = [None] * len(totals)
        touched.drain(sets, ends, lambda x: update(step, _with(none, tables, x), plan, None))
    return applied | ~skip


def _lazy_tables(step: Step, grads: list[Gradient]) -> list[int]:
    pairs = zip(step.parameters, grads, strict=True)
    operands = [x.operand(grad, with_slots=True, with_average=False) for x, grad in pairs]
    flags = dispatch.are_lazy(step.rule, operands, step.hyperparameters, step.options)
    return [
        i
        for i, x in enumerate(operands)
        if flags[i] and isinstance(x.grad, sparse.Coalesced) and all(checks.shape_of(x.weight))
    ]


def _with(items: list[Any], places: list[int], values: list[Any]) -> list[Any]:
    replaced = dict(zip(places, values, strict=True))
    return [replaced.get(i, item) for i, item in enumerate(items)]


def _finish_averages(
    step: Step, averages: averaging.Averaging, counts: tf.Tensor, fused: bool
) -> None:
    if unmoved := averages.idle if fused else step.parameters + averages.idle:
        averaging.move(unmoved, averages.momentum, ~counts)
    if averages.overwrites is not None:
        trained = step.parameters + [x for x in averages.idle if x.is_trainable]
        tf.cond(counts & averages.overwrites, lambda: averaging.overwrite(trained), lambda: None)


def _overwrite(step: Step, parameter: Parameter, value: tf.Tensor, counts: tf.Tensor) -> None:
    """As in Keras, an accumulator keeps the greatest of the values."""
    weight, accumulator = parameter.weight, parameter.accumulator
    old, value = tf.convert_to_tensor(weight), tf.cast(value, weight.dtype)
    if step.accumulating:
        value = tf.maximum(value, accumulator)
        distribution.assign_here(accumulator, tf.where(counts, value, accumulator))
        counts &= step.accumulating.is_due
    # This one may combine the replicas' values, and so change even equal ones.
    weight.assign(tf.where(counts, value, old))
    distribution.assign_here(weight, tf.where(counts, weight, old))
