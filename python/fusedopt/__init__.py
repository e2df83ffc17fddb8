"""Keras's optimizers, LARS and row-wise Adagrad, each fused into one TensorFlow op."""

import importlib
import types

# First, so that the wrong TensorFlow is named before anything else can fail on it.
from fusedopt._library import instruction_set, library_path

# isort: split
from fusedopt import callbacks, ops
from fusedopt.conversion import fuse, unfuse
from fusedopt.optimizers import (
    LARS,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    Lamb,
    Lion,
    LossScaleOptimizer,
    Nadam,
    RMSprop,
    RowwiseAdagrad,
)

__all__ = [
    "LARS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lamb",
    "Lion",
    "LossScaleOptimizer",
    "Nadam",
    "RMSprop",
    "RowwiseAdagrad",
    "callbacks",
    "fuse",
    "instruction_set",
    "library_path",
    "ops",
    "unfuse",
]


def __getattr__(name: str) -> types.ModuleType:
    """Imports `fusedopt.tf_keras` on first use, as only it needs the tf-keras package."""
    if name != "tf_keras":
        raise AttributeError(f"module 'fusedopt' has no attribute {name!r}")
    return importlib.import_module("fusedopt.tf_keras")
