"""Sparse updates of an embedding table, alone and inside `fit`."""

import itertools

import fusedopt
import keras
import numpy as np
import tensorflow as tf

from benchmarks import contenders
from benchmarks.race import Effort, Ratio, race
from benchmarks.results import Rows
from benchmarks.timing import Step

_ROWS, _WIDTH, _TOUCHED = 1_000_000, 64, 4096


def _draws(rows: int) -> list[np.ndarray]:
    """Other rows at each step, or the last step's would still be in cache."""
    return list(np.random.default_rng(0).integers(rows, size=(64, _TOUCHED)))


def _update(optimizer: keras.optimizers.Optimizer, rows: int = _ROWS) -> Step:
    table, values = (
        keras.Variable(tf.random.normal([rows, _WIDTH])),
        tf.random.normal([_TOUCHED, _WIDTH]),
    )
    optimizer.build([table])
    shape, draws = tf.constant([rows, _WIDTH]), itertools.cycle(map(tf.constant, _draws(rows)))
    step = contenders.in_function(
        lambda indices: optimizer.apply([tf.IndexedSlices(values, indices, shape)], [table])
    )
    return lambda: step(next(draws))


def _torch_update() -> Step:
    import torch

    torch.set_num_threads(contenders.THREADS)
    table, values = torch.randn(_ROWS, _WIDTH), torch.randn(_TOUCHED, _WIDTH)
    grads = itertools.cycle(
        [
            torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=True)
            for rows in _draws(_ROWS)
        ]
    )
    optimizer = torch.optim.SparseAdam([table])

    def step() -> None:
        table.grad = next(grads)
        optimizer.step()

    return step


def _fit(optimizer: keras.optimizers.Optimizer, jit_compile: bool = False) -> Step:
    layers = [keras.layers.Embedding(_ROWS, _WIDTH), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([16], dtype="int32"), *layers])
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    tokens = np.reshape(_draws(_ROWS), [-1, 16]).astype(np.int32)
    data = tf.data.Dataset.from_tensor_slices((tokens, tokens[:, :1] % 2)).batch(_TOUCHED // 16)
    model.fit(data.take(1), shuffle=False, verbose=0)
    batches = iter(data.cache().repeat())
    return lambda: model.train_function(batches)


def table(effort: Effort) -> Rows:
    """A float32 table of 1,000,000 x 64, with 4096 rows a step."""
    work, effort = "a table of 1,000,000 x 64", effort.divided(2)
    steps = {
        "Adam": _update(fusedopt.Adam()),
        "lazy": _update(fusedopt.Adam(lazy=True)),
        "lazy, 100,000 rows": _update(fusedopt.Adam(lazy=True), _ROWS // 10),
        "stock Adam": _update(keras.optimizers.Adam()),
        "PyTorch SparseAdam": _torch_update(),
    }
    ratios = [
        Ratio("stock Adam", "Adam", ">= 12"),
        Ratio("stock Adam", "lazy", ">= 200"),
        Ratio("PyTorch SparseAdam", "lazy", ">= 2"),
        Ratio("lazy", "lazy, 100,000 rows", "< 2"),
    ]
    yield from race(work, steps, ratios, effort)
    steps.clear()
    for suffix, jit_compile in [(" in fit", False), (" in fit, XLA", True)]:
        optimizers = {
            "Adam": fusedopt.Adam(),
            "lazy": fusedopt.Adam(lazy=True),
            "stock Adam": keras.optimizers.Adam(),
        }
        steps = {name: _fit(one, jit_compile) for name, one in optimizers.items()}
        ratios = [Ratio("stock Adam", ours) for ours in ("Adam", "lazy")]
        yield from race(work + suffix, steps, ratios, effort)
