"""Clipping, loss scaling, EMA, accumulation, norms and zeroing, on one model's shapes."""

import functools
import itertools
import math
from typing import Any

import fusedopt
import keras
import tensorflow as tf

from benchmarks import contenders
from benchmarks.contenders import SharedTensors, empty_op, in_function, in_turn, in_while_loop
from benchmarks.race import IN_LOOP, LOOP_STEPS, Effort, Ratio, race
from benchmarks.results import Row, Rows
from benchmarks.timing import Step

_ORDERS = [1, 2, math.inf]
_AXES = {"all axes": None, "first axis": 0, "last axis": -1}


def _scaled(module: Any, **arguments: Any) -> keras.optimizers.Optimizer:
    """The scale is small and stays so, or the unscaled gradients would need no clipping."""
    return module.LossScaleOptimizer(module.AdamW(global_clipnorm=1.0, **arguments), 2.0, 10**9)


def features(shared: SharedTensors, effort: Effort) -> Rows:
    import torch

    all_three = in_function(shared.fused(_scaled(fusedopt, use_ema=True)))
    all_three()  # An average starts in its weight's buffer, and the first step moves the weight.
    shared.find_buffers()
    torch_step = shared.torch_fused()
    parameters = torch_step.__self__.param_groups[0]["params"]
    stock = _scaled(keras.optimizers, use_ema=True)
    floor = in_turn(shared.memory_floor("read"), shared.memory_floor())
    least = "floor of two passes without EMA + empty op"
    steps = {
        least: in_turn(in_function(shared.empty_op), floor),
        "AdamW": in_function(shared.fused(fusedopt.AdamW())),
        "clipped": in_function(shared.fused(fusedopt.AdamW(global_clipnorm=1.0))),
        "clipped, scaled": in_function(shared.fused(_scaled(fusedopt))),
        "clipped, scaled, EMA": all_three,
        # It multiplies the shared gradients by 1, which takes as long as by any other factor.
        "PyTorch clipped": lambda: (torch.nn.utils.clip_grad_norm_(parameters, 1e9), torch_step()),
        "stock with all three": in_function(
            contenders.keras_step(stock, *contenders.weights_and_grads(shared.shapes))
        ),
    }
    ratios = [
        Ratio("stock with all three", "clipped, scaled, EMA", ">= 7"),
        Ratio("stock with all three", least),
        Ratio("clipped", "AdamW", "<= 1.3"),
        Ratio("PyTorch clipped", "clipped", ">= 1.3"),
        Ratio("clipped, scaled", "clipped", "<= 1.05"),
    ]
    yield from race(shared.name, steps, ratios, effort)


def accumulation(shared: SharedTensors, effort: Effort) -> Rows:
    """A micro-step that only adds. The empty op takes every variable that the last one needs."""
    optimizer = fusedopt.AdamW(gradient_accumulation_steps=10**6)
    floor = shared.memory_floor("accumulate")
    ours = shared.fused(optimizer, m="gradient_accumulator", v="velocity")
    variables = [*shared.weights, *optimizer.variables]
    steps = {
        "micro-step": in_function(ours),
        "micro-step" + IN_LOOP: in_while_loop(ours, LOOP_STEPS),
        "floor": floor,
        "floor + empty op": in_turn(in_function(lambda: empty_op(variables, shared.grads)), floor),
    }
    ratios = [
        Ratio("micro-step", "floor", "<= 1.2", is_floor=True),
        Ratio("micro-step", "floor + empty op"),
        Ratio("micro-step" + IN_LOOP, "floor", "<= 1.2", is_floor=True),
    ]
    yield from race(f"{shared.name}, accumulation", steps, ratios, effort)
    if not shared.m[0].numpy().any():
        raise RuntimeError("The accumulators were not the buffers that the floor adds to.")


def lists(shared: SharedTensors, effort: Effort) -> Rows:
    import torch

    # A variable, as TensorFlow would move the norms of tensors out of a loop.
    order, result = tf.Variable(2.0, dtype="float64"), tf.Variable(tf.zeros(len(shared.grads)))

    def compare(name: str, ours: Step, empty: Step, floor: Step, theirs: Step) -> list[Row]:
        steps = {
            "floor": floor,
            "floor + empty op": in_turn(in_function(empty), floor),
            name: in_function(ours),
            name + IN_LOOP: in_while_loop(ours, LOOP_STEPS),
            "PyTorch": theirs,
        }
        ratios = [
            Ratio(name, "floor", "<= 1.15", is_floor=True),
            Ratio(name, "floor + empty op"),
            Ratio(name + IN_LOOP, "floor", "<= 1.15", is_floor=True),
            Ratio(name, "PyTorch", "<= 1"),
        ]
        return race(shared.name, steps, ratios, effort)

    yield from compare(
        "foreach_norm",
        lambda: result.assign(fusedopt.ops.foreach_norm(shared.grads, order)),
        lambda: empty_op([order, result], shared.grads),
        shared.memory_floor("read"),
        functools.partial(torch._foreach_norm, shared.torch_views("grad")),
    )
    yield from compare(
        "foreach_zero",
        functools.partial(fusedopt.ops.foreach_zero, shared.m),
        lambda: empty_op(shared.m, [0.0]),
        shared.memory_floor("write"),
        functools.partial(torch._foreach_zero_, shared.torch_views("m")),
    )


def vector_norms(shared: SharedTensors, effort: Effort) -> Rows:
    import torch

    def of_each(norm: Any, tensors: list[Any], *arguments: Any) -> Step:
        return lambda: [norm(x, *arguments) for x in tensors]

    views = shared.torch_views("grad")
    for order, (label, axis) in itertools.product(_ORDERS, _AXES.items()):
        ours = f"vector_norm, order {order}, {label}"
        steps = {
            ours: in_function(of_each(fusedopt.ops.vector_norm, shared.grads, order, axis)),
            "tf.norm": in_function(of_each(tf.norm, shared.grads, order, axis)),
            "PyTorch": of_each(torch.linalg.vector_norm, views, order, axis),
        }
        ratios = [Ratio(ours, peer, "<= 1") for peer in ("tf.norm", "PyTorch")]
        yield from race(shared.name, steps, ratios, effort.divided(2))
