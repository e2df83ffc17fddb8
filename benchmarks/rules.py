"""Each rule beside the floor for its bytes and passes, PyTorch's fastest form, and stock Keras."""

import dataclasses
import functools
import importlib
import inspect
import sys
import timeit
import types
from importlib import metadata
from typing import Any

import fusedopt
import keras

from benchmarks import contenders
from benchmarks.contenders import SharedTensors, in_function, in_turn
from benchmarks.race import Effort, Ratio, race
from benchmarks.results import Rows
from benchmarks.timing import Step


@dataclasses.dataclass
class _Rule:
    passes: list[str]  # Loops of memory_floor.cc.
    slots: dict[str, str]  # For the streams `m` and `v`.
    peer: str | None  # Its class in torch.optim, or else in timm.
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)


_MOMENTS = {"m": "momentum", "v": "velocity"}
RULES = {
    "SGD": _Rule(["m"], {"m": "momentum"}, "SGD", {"momentum": 0.9}),
    "RMSprop": _Rule(["v"], {"v": "velocity"}, "RMSprop"),
    "Adagrad": _Rule(["v"], {"v": "accumulator"}, "Adagrad"),
    "Adadelta": _Rule(
        ["update"], {"m": "accumulated_grad", "v": "accumulated_delta_var"}, "Adadelta"
    ),
    "Adamax": _Rule(["update"], {"m": "momentum", "v": "norm"}, "Adamax"),
    "Nadam": _Rule(["update"], _MOMENTS, "NAdam"),
    "Lion": _Rule(["m"], {"m": "momentum"}, "Lion"),
    "Lamb": _Rule(["measure_all", "update"], _MOMENTS, "Lamb"),
    "Adafactor": _Rule(["read", "measure", "weight"], {}, "Adafactor"),
    "Ftrl": _Rule(["update"], {"m": "linear", "v": "accumulator"}, None),
}


def _peer_class(name: str) -> Any:
    import torch

    if hasattr(torch.optim, name):
        return getattr(torch.optim, name)
    # Importing the timm package would need torchvision. Its folder of optimizers needs only torch.
    folder = sys.modules.setdefault("timm_optim", types.ModuleType("timm_optim"))
    folder.__path__ = [str(metadata.distribution("timm").locate_file("timm/optim"))]
    return getattr(importlib.import_module(f"timm_optim.{name.lower()}"), name)


def _peer_step(shared: SharedTensors, rule: _Rule, cls: Any, form: dict[str, bool]) -> Step:
    weights = shared.torch_parameters()
    optimizer = cls(weights, lr=1e-3, **rule.arguments, **form)
    optimizer.step()
    for weight, *slots in zip(weights, *map(shared.torch_views, rule.slots), strict=True):
        state = optimizer.state[weight]
        names = [name for name, x in state.items() if getattr(x, "shape", None) == weight.shape]
        state.update(zip(names, slots, strict=False))
    return optimizer.step


def _fastest_peer(shared: SharedTensors, rule: _Rule) -> tuple[str, Step, str]:
    """Returns its label, its step, and the target for its time over ours."""
    cls = _peer_class(rule.peer or "")
    takes = inspect.signature(cls).parameters
    forms = {name: {name: True} for name in ("fused", "foreach") if name in takes}
    forms["plain"] = {"foreach": False} if "foreach" in takes else {}
    steps = {name: _peer_step(shared, rule, cls, form) for name, form in forms.items()}
    best = min(steps, key=lambda name: min(timeit.repeat(steps[name], number=1, repeat=3)))
    library = "PyTorch" if cls.__module__.startswith("torch") else "timm"
    return f"{library}, {best}", steps[best], ">= 1" if "fused" in forms else ">= 2"


def family(shared: SharedTensors, effort: Effort) -> Rows:
    for name, rule in RULES.items():
        fusedopt.ops.foreach_zero(shared.m + shared.v)  # The last rule's may be negative.
        ours, stock = (
            getattr(x, name)(1e-3, **rule.arguments) for x in (fusedopt, keras.optimizers)
        )
        passes = list(map(shared.memory_floor, rule.passes))
        empty_op = in_function(functools.partial(shared.empty_op, len(rule.slots) or 2))
        steps = {
            "floor": in_turn(*passes),
            "floor + empty op": in_turn(empty_op, *passes),
            name: in_function(shared.fused(ours, **rule.slots)),
            "stock": in_function(
                contenders.keras_step(stock, *contenders.weights_and_grads(shared.shapes))
            ),
        }
        ratios = [
            Ratio(name, "floor", "<= 1.15", is_floor=True),
            Ratio(name, "floor + empty op"),
            Ratio("stock", name, "" if name == "SGD" else ">= 3"),
        ]
        if rule.peer:
            label, step, target = _fastest_peer(shared, rule)
            steps[label] = step
            ratios.append(Ratio(label, name, target))
        yield from race(shared.name, steps, ratios, effort)
