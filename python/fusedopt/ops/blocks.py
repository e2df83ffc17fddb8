"""Slots in 8 bits, as tf_ops/core/codecs/blocks.h lays them out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

SIZE = 16


def shape_for(weight_shape: Sequence[int]) -> list[int]:
    """Each block has a byte for each element, and one for its scale."""
    return [-(-math.prod(weight_shape) // SIZE) * (SIZE + 1)]


def has_whole_rows(weight_shape: Sequence[int]) -> bool:
    """Whether no two rows share a block, as a lazy step needs."""
    return math.prod(weight_shape[1:]) % SIZE == 0


def filled(shape: Sequence[int], value: float) -> npt.NDArray[Any]:
    """Returns a slot of that shape whose every element is near `value`. Only squares may be so."""
    nearest = (int(np.float32(value).view(np.uint32)) + (1 << 19)) >> 20
    scale, count = max((nearest >> 3) - 31, 0), shape[0] // (SIZE + 1)
    codes = np.array([nearest - 8 * scale, scale], np.uint8)
    return np.repeat(codes, [count * SIZE, count]).view(np.int8)
