"""Fused AdamW, Adam and LARS for TensorFlow and Keras."""

from fusedopt import ops
from fusedopt._library import instruction_set, library_path
from fusedopt.optimizers import LARS, Adam, AdamW

__all__ = ["LARS", "Adam", "AdamW", "instruction_set", "library_path", "ops"]
