"""Keras optimizers that update all their variables with one op."""

from fusedopt.optimizers.adam import Adam, AdamW
from fusedopt.optimizers.lars import LARS
from fusedopt.optimizers.loss_scale import LossScaleOptimizer
from fusedopt.optimizers.rmsprop import RMSprop
from fusedopt.optimizers.sgd import SGD

__all__ = ["LARS", "SGD", "Adam", "AdamW", "LossScaleOptimizer", "RMSprop"]
