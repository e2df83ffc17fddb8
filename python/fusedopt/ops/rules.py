"""The rules' descriptors, as the library gives them (tf_ops/core/step/descriptor.h)."""

import dataclasses
from typing import Any

import tensorflow as tf

from fusedopt import _library
from fusedopt.ops import scalars


@dataclasses.dataclass
class Rule:
    name: str
    takes_norms: bool
    # For an optional one, the hyperparameter or option that must be 0 without it. Otherwise "".
    slots: dict[str, str] = dataclasses.field(default_factory=dict)
    hyperparameters: dict[str, scalars.Range] = dataclasses.field(default_factory=dict)
    # Each one's choices, of which the first is the default. A flag has none.
    options: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def checked_option(self, option: str, name: str, value: Any) -> bool | str:
        """`name` is the caller's for it."""
        choices = self.options[option]
        return scalars.choice(name, value, choices) if choices else scalars.flag(name, value)


RULES: dict[str, Rule] = {}
# A variable's dtype, and those its slots may have.
SLOT_DTYPES: dict[tf.DType, list[tf.DType]] = {}


def _read(text: str) -> None:
    for line in text.splitlines():
        match line.split("\t")[:-1]:
            case ["format", weight, slot]:
                SLOT_DTYPES.setdefault(tf.as_dtype(weight), []).append(tf.as_dtype(slot))
            case ["rule", name, takes_norms]:
                rule = RULES[name] = Rule(name, takes_norms == "1")
            case ["slot", name, needed_by]:
                rule.slots[name] = needed_by
            case ["hyperparameter", name, least, most, words, is_switch]:
                allowed = scalars.Range(float(least), float(most), words, is_switch == "1")
                rule.hyperparameters[name] = allowed
            case ["option", name, choices]:
                rule.options[name] = choices.split()


_read(_library.ask("fusedopt_rules"))
# The ranges of the hyperparameters that every rule has.
SHARED = RULES["descent"].hyperparameters
