"""Fused AdamW, Adam, SGD, RMSprop and LARS for TensorFlow and Keras."""

import importlib
import types

# First, so that the wrong TensorFlow is named before anything else can fail on it.
from fusedopt._library import instruction_set, library_path

# isort: split
from fusedopt import ops
from fusedopt.optimizers import LARS, SGD, Adam, AdamW, LossScaleOptimizer, RMSprop

__all__ = [
    "LARS",
    "SGD",
    "Adam",
    "AdamW",
    "LossScaleOptimizer",
    "RMSprop",
    "instruction_set",
    "library_path",
    "ops",
]


def __getattr__(name: str) -> types.ModuleType:
    """Imports `fusedopt.tf_keras` on first use, as only it needs the tf-keras package."""
    if name != "tf_keras":
        raise AttributeError(f"module 'fusedopt' has no attribute {name!r}")
    return importlib.import_module("fusedopt.tf_keras")
