"""Keras optimizers that update all their variables with one op."""

from fusedopt.optimizers.adam import Adam, AdamW
from fusedopt.optimizers.lars import LARS

__all__ = ["LARS", "Adam", "AdamW"]
