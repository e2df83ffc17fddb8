"""The plain update alone, on one model's shapes: one call of a `tf.function` around `apply`."""

import fusedopt

from benchmarks.contenders import (
    SharedTensors,
    in_function,
    in_turn,
    in_while_loop,
    stock_adamw,
    under_xla,
)
from benchmarks.race import LOOP_STEPS, Effort, Ratio, race
from benchmarks.results import Rows


def adamw(shared: SharedTensors, effort: Effort) -> Rows:
    floor, ours = shared.memory_floor(), shared.fused(fusedopt.AdamW())
    steps = {
        "floor": floor,
        # The least that one call of any op over these variables can take.
        "floor + empty op": in_turn(in_function(shared.empty_op), floor),
        "AdamW": in_function(ours),
        "AdamW in a loop": in_while_loop(ours, LOOP_STEPS),
        "PyTorch fused": shared.torch_fused(),
    }
    ratios = [
        Ratio("AdamW", "PyTorch fused", "<= 0.97"),
        Ratio("floor + empty op", "PyTorch fused"),
        Ratio("AdamW", "floor", "<= 1.15", is_floor=True),
        Ratio("AdamW", "floor + empty op"),
        Ratio("AdamW in a loop", "floor", "<= 1.15", is_floor=True),
        Ratio("AdamW in a loop", "PyTorch fused", "<= 1"),
    ]
    yield from race(shared.name, steps, ratios, effort)


def variants(shared: SharedTensors, effort: Effort) -> Rows:
    """Stock Keras, XLA, LARS, and TensorFlow's own op for one variable."""
    ours = shared.fused(fusedopt.AdamW())
    steps = {
        "floor": shared.memory_floor(),
        "AdamW": in_function(ours),
        "Adam, Nesterov": in_function(shared.fused(fusedopt.Adam(use_nesterov=True))),
        "LARS": in_function(shared.fused(fusedopt.LARS(weight_decay=1e-4))),
        "ResourceApplyAdam, Nesterov": in_function(shared.resource_apply_adam),
        "stock AdamW": in_function(stock_adamw(shared.shapes)),
        "AdamW under XLA": under_xla(ours),
        "stock AdamW under XLA": under_xla(stock_adamw(shared.shapes)),
    }
    ratios = [
        Ratio("stock AdamW", "AdamW", ">= 6"),
        Ratio("stock AdamW", "floor", is_floor=True),
        Ratio("Adam, Nesterov", "ResourceApplyAdam, Nesterov", "< 1"),
        Ratio("LARS", "AdamW", "<= 1.15"),
        Ratio("AdamW under XLA", "AdamW", "<= 1.15"),
        Ratio("stock AdamW under XLA", "AdamW under XLA", ">= 1.4"),
    ]
    yield from race(shared.name, steps, ratios, effort)
