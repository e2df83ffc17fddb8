"""The time of a whole AdamW step, which is one call of the function that `fit` calls.

The TensorFlow contenders train the very same weights, and our two also share their moments: on a
virtual machine, one loop can be 20% slower on one allocation than on the next. PyTorch is eager
beside every mode.
"""

import gc
import math
from collections.abc import Callable, Collection
from typing import Any

import keras
import tensorflow as tf

from benchmarks import contenders, training
from benchmarks.networks import NETWORKS
from benchmarks.race import Effort, Ratio, race
from benchmarks.results import Row, Rows
from benchmarks.training import NO_UPDATE, ONE_CALL, OURS, STOCK, TORCH, Selection

_LEAST = "no update + floor of the moments"
_OVER_NO_UPDATE = {
    ("mlp", "graph"): "<= 1.15",
    ("mlp", "xla"): "<= 1.05",
    ("transformer", "graph"): "<= 1.10",
    ("transformer", "xla"): "<= 1.03",
    ("small-mlp", "eager"): "<= 1.10",
    ("recommender", "graph"): "<= 1.2",
}


def times(selection: Selection, effort: Effort) -> Rows:
    for name, mode in selection.cases():
        yield from _race(name, mode, selection.rivals, effort)
        gc.collect()


def _race(name: str, mode: str, rivals: Collection[str], effort: Effort) -> list[Row]:
    ratios = {
        NO_UPDATE: Ratio(OURS, NO_UPDATE, _OVER_NO_UPDATE.get((name, mode), ""), is_floor=True),
        STOCK: Ratio(STOCK, OURS),
        TORCH: Ratio(TORCH, OURS),
    }
    if mode != "eager":  # Where every gradient is made before the optimizer is called.
        ratios[ONE_CALL] = Ratio(OURS, ONE_CALL, "<= 1.03")
    ratios = {rival: ratio for rival, ratio in ratios.items() if rival in rivals}
    if not ratios:
        return []

    keras.utils.set_random_seed(0)
    network = NETWORKS[name]
    layers, data = network.build(), training.batches_of(network)
    optimizers = {x: training.optimizer_of(x, network, mode) for x in (OURS, *ratios) if x != TORCH}
    if ONE_CALL in ratios:
        _build_on_same_slots(optimizers[OURS], optimizers[ONE_CALL], layers.trainable_variables)
    steps = {x: training.fit_step(layers, one, data, mode) for x, one in optimizers.items()}
    if ONE_CALL in ratios:
        training.trace_in_one_call(steps[ONE_CALL])
    if TORCH in ratios:
        from benchmarks import torch_networks  # Here, as PyTorch takes seconds to load.

        steps[TORCH] = torch_networks.training_step(name)
    if NO_UPDATE in ratios and name in ("mlp", "transformer") and mode != "eager":
        floor = contenders.moments_floor(sum(math.prod(x.shape) for x in layers.trainable_weights))
        steps[_LEAST] = contenders.in_turn(steps[NO_UPDATE], floor)
        ratios[_LEAST] = Ratio(_LEAST, NO_UPDATE)
    if mode == "eager" and (name, mode) not in _OVER_NO_UPDATE:
        effort = effort.divided(2)  # These take seconds a round.
    return race(network.work(mode), steps, list(ratios.values()), effort)


def _build_on_same_slots(
    first: keras.optimizers.Optimizer,
    second: keras.optimizers.Optimizer,
    weights: list[keras.Variable],
) -> None:
    made = []

    def keep(create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        made.append(create(**kwargs))
        return made[-1]

    with tf.variable_creator_scope(keep):
        first.build(weights)
    with tf.variable_creator_scope(lambda create, **kwargs: made.pop(0)):
        second.build(weights)
