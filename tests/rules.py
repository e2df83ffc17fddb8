"""The table of rules. Every test of a property that all rules share runs over it."""

import dataclasses
from collections.abc import Callable

import fusedopt
import pytest
import references
from fusedopt import ops


@dataclasses.dataclass
class Row:
    name: str  # Of its class, here and in stock Keras.
    reference: type
    # Takes lists of weights and gradients, a list for each slot, and the reference's settings.
    apply: Callable
    draw: Callable  # Returns such settings, from a source with `uniform` and `coin`.
    # Arguments of its class. The first turn on every slot, and make the gradients' size matter.
    arguments: list[dict]

    def __repr__(self):
        return self.name

    @property
    def cls(self):
        return getattr(fusedopt, self.name)

    @property
    def descriptor(self):
        return ops.RULES[self.cls.RULE]

    def new(self, module=fusedopt, **more):
        return getattr(module, self.name)(**{"learning_rate": 0.02, **self.arguments[0], **more})


def _adamw(w, grads, m, v, vhat, amsgrad, decoupled, **settings):
    return ops.fused_adamw(w, grads, m, v, vhat * amsgrad, **settings)


def _adam(w, grads, m, v, vhat, amsgrad, decoupled, eps, **settings):
    more = {"epsilon": eps, "grad": grads, "vhat": vhat * amsgrad}
    return ops.apply_adam(w, m, v, None, None, **more, **settings)


def _draw_adam(source, decoupled):
    return {
        "step": source.uniform(1, 50) // 1,
        "beta1": source.uniform(0, 0.9),
        "beta2": source.uniform(0.5, 0.999),
        "eps": source.uniform(0, 0.1),
        "maximize": source.coin(),
        "use_nesterov": source.coin(),
        "epsilon_mode": "keras" if source.coin() else "torch",
        "amsgrad": source.coin(),
        "decoupled": decoupled,
    }


def _draw_lars(source):
    return {
        "momentum": source.uniform(0, 1),
        "trust_coefficient": source.uniform(1, 5),
        "epsilon": source.uniform(0, 0.1),
        "adapt": source.uniform(0, 1) > 0.3,
        "nesterov": source.coin(),
        "clip_trust": source.coin(),
        "variant": source.random.choice(["paper", "optax", "timm"]),
    }


def _rmsprop(w, grads, square, momentums, mean, centered, **settings):
    return ops.apply_rmsprop(w, grads, square, momentums, mean * centered, **settings)


def _draw_rmsprop(source):
    ranges = {"rho": (0.5, 1), "momentum": (0, 1), "epsilon": (0.1, 0.5)}
    return {name: source.uniform(*x) for name, x in ranges.items()} | {"centered": source.coin()}


_ADAM = [{"amsgrad": True, "epsilon": 0.1}, {}, {"beta_1": 0.5, "beta_2": 0.9}]
TABLE = [
    Row("Adam", references.Adam, _adam, lambda source: _draw_adam(source, False), _ADAM),
    Row("AdamW", references.Adam, _adamw, lambda source: _draw_adam(source, True), _ADAM),
    Row(
        "LARS",
        references.Lars,
        ops.apply_lars,
        _draw_lars,
        [{"trust_coefficient": 0.5, "weight_decay": 0.25}],
    ),
    Row(
        "SGD",
        references.Sgd,
        ops.apply_sgd,
        lambda source: {"momentum": source.uniform(0, 1), "nesterov": source.coin()},
        [{"momentum": 0.9, "nesterov": True}, {}, {"momentum": 0.5}],
    ),
    Row(
        "RMSprop",
        references.Rmsprop,
        _rmsprop,
        _draw_rmsprop,
        [{"momentum": 0.5, "centered": True, "epsilon": 0.1}, {}, {"rho": 0.5, "momentum": 0.5}],
    ),
]

each_rule = pytest.mark.parametrize("rule", TABLE, ids=repr)
each_lazy_rule = pytest.mark.parametrize(
    "rule", [x for x in TABLE if not x.descriptor.takes_norms], ids=repr
)
each_stock_rule = pytest.mark.parametrize("rule", [x for x in TABLE if x.name != "LARS"], ids=repr)
each_class = pytest.mark.parametrize("cls", [row.cls for row in TABLE])
