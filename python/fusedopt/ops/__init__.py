"""Typed functions over the ops. Each updates a whole list of variables in place."""

from fusedopt.ops.adam import apply_adam, fused_adamw
from fusedopt.ops.lars import apply_lars

__all__ = ["apply_adam", "apply_lars", "fused_adamw"]
