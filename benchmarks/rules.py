"""SGD with momentum and RMSprop, beside the floor for their bytes and each form of PyTorch's."""

from typing import Any

import fusedopt
import keras

from benchmarks import contenders
from benchmarks.contenders import SharedTensors, in_function, in_while_loop
from benchmarks.race import IN_LOOP, LOOP_STEPS, race
from benchmarks.timing import Step

# For each class: its arguments, its slot's stream and name in PyTorch, and PyTorch's forms of it.
_RULES = {
    "SGD": ({"momentum": 0.9}, "m", "momentum_buffer", ["fused", "foreach", "plain"]),
    "RMSprop": ({}, "v", "square_avg", ["foreach", "plain"]),
}


def _torch_step(shared: SharedTensors, name: str, form: str) -> Step:
    import torch

    arguments, stream, slot_name, _ = _RULES[name]
    state: dict[Any, Any] = {}
    for grad, weight, slot in zip(
        *map(shared.torch_views, ["grad", "weight", stream]), strict=True
    ):
        weight.grad = grad
        state[weight] = {"step": torch.tensor(0.0), slot_name: slot}
    choice = {"foreach": False} if form == "plain" else {form: True}
    optimizer = getattr(torch.optim, name)(list(state), lr=1e-3, **arguments, **choice)
    optimizer.state.update(state)
    return optimizer.step


def others(shared: SharedTensors, rounds: int) -> None:
    for name, (arguments, stream, _, forms) in _RULES.items():
        ours = shared.fused(getattr(fusedopt, name)(1e-3, **arguments))
        stock = getattr(keras.optimizers, name)(1e-3, **arguments)
        rivals = {f"PyTorch {form}": _torch_step(shared, name, form) for form in forms}
        floor, empty_op = shared.memory_floor(stream), in_function(shared.empty_op)
        steps = {
            "its floor": floor,
            "its floor + empty op": lambda floor=floor, empty=empty_op: (empty(), floor()),
            name: in_function(ours),
            name + IN_LOOP: in_while_loop(ours, LOOP_STEPS),
            f"stock {name}": in_function(
                contenders.keras_step(stock, *contenders.weights_and_grads(shared.shapes))
            ),
            **rivals,
        }
        comparisons = [(name, "its floor + empty op", ""), (f"stock {name}", name, "")]
        for mine in (name, name + IN_LOOP):
            comparisons += [(mine, "its floor", "<= 1.15"), *((mine, x, "<= 1") for x in rivals)]
        race(steps, comparisons, rounds)
