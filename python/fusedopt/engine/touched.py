"""The rows of a table that have accumulated a gradient since the last update.

Knowing them, an update need not read or clear the rest of the accumulator. They are taken in chunks
of a fixed size, as XLA would otherwise work on as many rows as there could be.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fusedopt import ops
from fusedopt.engine import replicas
from fusedopt.ops import checks, private
from fusedopt.ops.gradient import Gradient, Rows

_CHUNK = 4096
_UNKNOWN = -1  # A count which says that any row may have a gradient.
# TensorFlow would cache a Python -0.0, and give it to the program for every later 0.0.
_MINUS_ZERO = np.array(-0.0, np.float32)


class Chunk(NamedTuple):
    """Past the end of the list, it repeats an id with a row of zeros."""

    ids: tf.Tensor
    rows: tf.Tensor
    is_nonzero: tf.Tensor


class Listed(NamedTuple):
    """A table's touched rows at one call."""

    accumulator: tf.Variable
    ids: tf.Variable  # Its first `length` elements count.
    length: tf.Tensor

    def as_unknown(self) -> "Listed":
        return Listed(self.accumulator, self.ids, tf.constant(_UNKNOWN, tf.int64))

    def end(self) -> tf.Tensor:
        every_row = tf.constant(checks.shape_of(self.accumulator)[0], tf.int64)
        return tf.where(self.length < 0, every_row, self.length)

    def chunk(self, number: tf.Tensor) -> Chunk:
        height, *row_shape = checks.shape_of(self.accumulator)
        end = self.end()
        positions = number * _CHUNK + tf.range(min(_CHUNK, height), dtype=tf.int64)
        inside = tf.maximum(tf.minimum(positions, end - 1), 0)
        ids = tf.where(self.length < 0, inside, _gather(self.ids, inside))
        is_inside = tf.reshape(positions < end, [-1] + [1] * len(row_shape))
        rows = _gather(self.accumulator, ids)
        rows = tf.where(is_inside, rows, tf.zeros([], rows.dtype))
        return Chunk(ids, rows, tf.reduce_any(tf.not_equal(rows, 0), [*range(1, rows.shape.rank)]))

    def as_gradient(self, chunk: Chunk) -> Gradient:
        # To the update, the index just past the table's end is padding.
        height = checks.shape_of(self.accumulator)[0]
        slices = tf.IndexedSlices(chunk.rows, tf.where(chunk.is_nonzero, chunk.ids, height))
        return Rows.coalesce(0, slices, tf.constant([height + 1], tf.int64))

    def clear(self, chunk: Chunk, after: tf.Tensor) -> None:
        # XLA orders work by data alone, and would copy the accumulator to keep it for the read.
        zero = tf.cast(tf.where(after, 0.0, _MINUS_ZERO), self.accumulator.dtype)
        shape = [chunk.ids.shape[0], *checks.shape_of(self.accumulator)[1:]]
        _scatter(self.accumulator, chunk.ids, tf.fill(shape, zero))


class TouchedRows:
    """A sparse set (Briggs and Torczon 1993), which is emptied by setting its count to zero.

    It is in no saved state. It is trusted only if it has seen every call since it was last emptied,
    and otherwise the next update looks at every row.
    """

    def __init__(self, accumulator: tf.Variable) -> None:
        self._accumulator, self._height = accumulator, checks.shape_of(accumulator)[0]
        with replicas.beside(accumulator), private.creating_in_any_trace():
            # The ids in order of arrival, each id's position among them, and a spare for padding.
            self._lists = tf.Variable(
                tf.zeros([2 * self._height + 1], tf.int64), False, name="rows"
            )
            # The count of ids, and the number of the call that is expected next.
            self._counts = tf.Variable(tf.zeros([2], tf.int64), False, name="row_counts")

    @property
    def variables(self) -> list[tf.Variable]:
        return [self._lists, self._counts]

    def forget(self) -> None:
        replicas.assign_everywhere(self._counts, [_UNKNOWN, _UNKNOWN])

    def add(self, ids: tf.Tensor, call: tf.Tensor, skip: tf.Tensor, ends: tf.Tensor) -> Listed:
        """Notes a call's sorted ids, and returns all so far. If it `ends`, it empties the set."""
        count, expected = self._counts[0], self._counts[1]  # `unstack` would take it to the host.
        count = tf.where(tf.equal(expected, call), count, _UNKNOWN)
        height, spare = self._height, 2 * self._height
        is_first = tf.not_equal(ids, tf.concat([tf.constant([-1], tf.int64), ids], 0)[:-1])
        positions = _gather(self._lists, height + ids)
        is_listed = (positions < count) & tf.equal(_gather(self._lists, positions), ids)
        is_new = is_first & (ids < height) & ~is_listed & ~skip & (count >= 0)
        ones = tf.cast(is_new, tf.int64)
        positions = tf.where(is_new, count + tf.cumsum(ones, exclusive=True), spare)
        targets = tf.concat([positions, tf.where(is_new, height + ids, spare)], 0)
        _scatter(self._lists, targets, tf.concat([ids, positions], 0))
        count += tf.reduce_sum(ones)
        counts = [tf.where(ends, tf.zeros_like(count), count), call + tf.cast(~skip, tf.int64)]
        replicas.assign_here(self._counts, tf.stack(counts))
        return Listed(self._accumulator, self._lists, count)


def measure(tables: Sequence[Listed], when: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each accumulator's norm and its largest magnitude, or zeros if not `when`."""

    def add(number: tf.Tensor, squares: tf.Tensor, largest: tf.Tensor) -> list[tf.Tensor]:
        rows = [table.chunk(number).rows for table in tables]
        squares += ops.foreach_norm(rows, dtype=tf.float64) ** 2
        return [squares, tf.maximum(largest, ops.foreach_norm(rows, math.inf, tf.float64))]

    squares, largest = _over_chunks(tables, when, add, [tf.zeros([len(tables)], tf.float64)] * 2)
    return tf.sqrt(squares), largest


def drain(
    tables: Sequence[Listed], when: tf.Tensor, update: Callable[[list[Gradient]], tf.Tensor]
) -> None:
    """Calls `update` with a gradient of each table until all rows are used, and clears those."""

    def take(number: tf.Tensor) -> list[tf.Tensor]:
        chunks = [(table, table.chunk(number)) for table in tables]
        applied = update([table.as_gradient(chunk) for table, chunk in chunks])
        for table, chunk in chunks:
            table.clear(chunk, after=applied)
        return []

    _over_chunks(tables, when, take, [])


def _over_chunks(
    tables: Sequence[Listed],
    when: tf.Tensor,
    body: Callable[..., list[tf.Tensor]],
    start: list[tf.Tensor],
) -> list[tf.Tensor]:
    longest = tf.reduce_max([table.end() for table in tables])
    end = (longest + _CHUNK - 1) // _CHUNK * tf.cast(when, tf.int64)
    results = tf.while_loop(
        lambda number, *_: number < end,
        lambda number, *carried: [number + 1, *body(number, *carried)],
        [tf.zeros([], tf.int64), *start],
        parallel_iterations=1,
    )
    return list(results[1:])


# A mirrored variable's own methods would call on the other replicas.
def _gather(variable: tf.Variable, indices: tf.Tensor) -> tf.Tensor:
    found = tf.raw_ops.ResourceGather(
        resource=variable.handle, indices=indices, dtype=variable.dtype
    )
    return tf.ensure_shape(found, indices.shape.concatenate(variable.shape[1:]))


def _scatter(variable: tf.Variable, indices: tf.Tensor, values: tf.Tensor) -> None:
    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=indices, updates=values)
