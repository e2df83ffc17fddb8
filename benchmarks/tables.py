"""Large embedding tables, against TensorFlow's sparse ops, PyTorch, FBGEMM and a bare loop."""

import ctypes
import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import fusedopt
import keras
import numpy as np
import tensorflow as tf

from benchmarks import contenders
from benchmarks.contenders import address_of, in_function, in_turn
from benchmarks.race import Effort, Ratio, race
from benchmarks.results import Rows
from benchmarks.timing import Step

_TABLES, _ROWS, _WIDTH, _IDS, _DRAWS = 8, 1_000_000, 64, 8192, 32
_KINDS = ["uniform", "Zipf"]


def _draws(kind: str, rows: int = _ROWS) -> np.ndarray:
    """Other rows at each step, or the last step's would still be in cache."""
    random, shape = np.random.default_rng(0), (_DRAWS, _TABLES, _IDS)
    if kind == "uniform":
        return random.integers(rows, size=shape)
    weights = 1 / np.arange(1, rows + 1) ** 1.05
    return random.permutation(rows)[random.choice(rows, shape, p=weights / weights.sum())]


def _work(kind: str) -> str:
    return f"{_TABLES} tables of {_ROWS:,} x {_WIDTH}, {kind} ids"


def _cycle(draws: np.ndarray, convert: Callable[[np.ndarray], Any]) -> Iterator[Any]:
    return itertools.cycle([convert(draw) for draw in draws])


class _Tables:
    """The contenders share these weights, two slots and gradients, which take 6 GB."""

    def __init__(self) -> None:
        self.weights, self.m, self.v = (
            [tf.Variable(tf.fill([_ROWS, _WIDTH], 0.1)) for _ in range(_TABLES)] for _ in range(3)
        )
        self.values = [0.02 * tf.random.normal([_IDS, _WIDTH]) for _ in range(_TABLES)]
        streams = zip(self.values, self.weights, self.m, self.v, strict=True)
        self._addresses = np.array([[*map(address_of, row)] for row in streams], np.uintp)

    def _stepping(self, apply: Callable[[Any], Any], draws: np.ndarray) -> Step:
        def step(ids: list[tf.Tensor]) -> None:
            shape = tf.constant([_ROWS, _WIDTH])
            grads = [tf.IndexedSlices(*pair, shape) for pair in zip(self.values, ids, strict=True)]
            apply(zip(grads, self.weights, strict=True))

        traced = in_function(step)
        batches = _cycle(draws, lambda draw: [*map(tf.constant, draw)])
        return lambda: traced(next(batches))

    def _sharing(self, **streams: str) -> Any:
        slots = {name: iter(getattr(self, stream)) for stream, name in streams.items()}

        def share(create: Callable[..., tf.Variable], name: str, **kwargs: Any) -> tf.Variable:
            held = slots.get(name.rpartition("/")[2])
            return create(name=name, **kwargs) if held is None else next(held)

        return tf.variable_creator_scope(share)

    def ours(self, optimizer: Any, draws: np.ndarray, **streams: str) -> Step:
        with self._sharing(**streams):
            optimizer.build(self.weights)
        return self._stepping(optimizer.apply_gradients, draws)

    def legacy(self, name: str, draws: np.ndarray, **streams: str) -> Step:
        import tf_keras

        optimizer = getattr(tf_keras.optimizers.legacy, name)()
        with self._sharing(**streams):
            optimizer._create_all_weights(self.weights)
        return self._stepping(optimizer.apply_gradients, draws)

    def empty(self, draws: np.ndarray, slots: int) -> Step:
        variables = [x for one in (self.weights, self.m, self.v)[: 1 + slots] for x in one]
        return self._stepping(
            lambda pairs: contenders.empty_op(variables, [x.values for x, _ in pairs]), draws
        )

    def torch(self, name: str, draws: np.ndarray, slots: list[str]) -> Step:
        import torch

        values, weights, *held = (
            [contenders.torch_view(int(x), (rows, _WIDTH)) for x in column]
            for column, rows in zip(self._addresses.T, [_IDS, *[_ROWS] * 3], strict=True)
        )
        optimizer = getattr(torch.optim, name)([torch.zeros(1)])
        optimizer.param_groups[0]["params"] = weights
        for weight, *own in zip(weights, *held, strict=True):
            step = 0 if name == "SparseAdam" else torch.tensor(0.0)
            optimizer.state[weight] = {"step": step, **dict(zip(slots, own, strict=False))}
        torch.sparse.check_sparse_tensor_invariants.disable()
        batches = _cycle(draws, lambda draw: [*map(torch.tensor, draw[:, None])])

        def step() -> None:
            for weight, ids, rows in zip(weights, next(batches), values, strict=True):
                weight.grad = torch.sparse_coo_tensor(ids, rows, weight.shape)
            optimizer.step()

        return step

    def floor(self, draws: np.ndarray, slots: int) -> Step:
        def distinct(ids: np.ndarray) -> np.ndarray:
            return np.pad(found := np.unique(ids), (0, _IDS - len(found)), constant_values=-1)

        loop = contenders.floor_loop("rows")
        loop.argtypes = [np.ctypeslib.ndpointer()] * 2 + [ctypes.c_int64] * 5 + [ctypes.c_float]
        batches = _cycle(draws, lambda draw: np.array([*map(distinct, draw)]))
        sizes = _TABLES, _IDS, _WIDTH, slots, contenders.THREADS
        return lambda: loop(self._addresses, next(batches), *sizes, 0.0)


def _updates(kind: str, effort: Effort) -> Rows:
    draws = _draws(kind)
    rules = {
        "Adagrad": (fusedopt.Adagrad, {"m": "accumulator"}),
        "lazy Adam": (
            functools.partial(fusedopt.Adam, lazy=True),
            {"m": "momentum", "v": "velocity"},
        ),
        "lazy Ftrl": (
            functools.partial(fusedopt.Ftrl, lazy=True),
            {"m": "accumulator", "v": "linear"},
        ),
    }
    for name, (cls, streams) in rules.items():
        tables = _Tables()
        floor, empty = tables.floor(draws, len(streams)), tables.empty(draws, len(streams))
        # Each starts elsewhere, so that none finds its rows left in cache by another.
        steps = {
            "floor": floor,
            "floor + empty op": in_turn(empty, floor),
            name: tables.ours(cls(), np.roll(draws, 8, 0), **streams),
        }
        targets = {}
        if name != "lazy Adam":
            steps["tf-keras legacy"] = tables.legacy(
                name.split()[-1], np.roll(draws, 16, 0), **streams
            )
            targets["tf-keras legacy"] = ">= 2"
        if name != "lazy Ftrl":
            peer, slots = (
                ("Adagrad", ["sum"])
                if name == "Adagrad"
                else ("SparseAdam", ["exp_avg", "exp_avg_sq"])
            )
            steps[f"PyTorch {peer}"] = tables.torch(peer, np.roll(draws, 24, 0), slots)
            targets[f"PyTorch {peer}"] = ">= 2" if name == "Adagrad" else ">= 4"
        ratios = [
            Ratio(name, "floor", "<= 1.5", is_floor=True),
            Ratio(name, "floor + empty op"),
            *(Ratio(peer, name, target) for peer, target in targets.items()),
        ]
        yield from race(_work(kind), steps, ratios, effort)
        del tables, steps, floor, empty
        gc.collect()


def _lookups(kind: str, effort: Effort) -> Rows:
    """Lookup, backward pass and update, with one id in each bag."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    draws, upstream = _draws(kind), tf.unstack(tf.random.normal([_TABLES, _IDS, _WIDTH]))
    weights = [tf.Variable(tf.fill([_ROWS, _WIDTH], 0.1)) for _ in range(_TABLES)]
    optimizer = fusedopt.RowwiseAdagrad()
    optimizer.build(weights)

    @in_function
    def ours(ids: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            found = [tf.gather(*pair) for pair in zip(weights, ids, strict=True)]
        optimizer.apply(tape.gradient(found, weights, upstream), weights)
        return found

    torch.set_num_threads(contenders.THREADS)
    spec = _ROWS, _WIDTH, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [spec] * _TABLES, optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD
    )
    offsets, grad = torch.arange(_TABLES * _IDS + 1), torch.randn(_IDS, _TABLES * _WIDTH)
    lists = _cycle(draws, lambda draw: [*map(tf.constant, draw)])
    flat = _cycle(draws, lambda draw: torch.tensor(draw.ravel()))
    steps = {
        "RowwiseAdagrad": lambda: ours(next(lists)),
        "FBGEMM": lambda: theirs(next(flat), offsets).backward(grad),
    }
    yield from race(_work(kind), steps, [Ratio("RowwiseAdagrad", "FBGEMM", "<= 1")], effort)


def _lengths(effort: Effort) -> Rows:
    """One table, as eight of the longer ones would take 41 GB with their slots."""
    draws, steps = _draws("uniform"), {}
    cases = {"Adagrad": ({}, False), "XLA, clipped": ({"global_clipnorm": 1.0}, True)}
    cases |= {"accumulated": ({"gradient_accumulation_steps": 2, "global_clipnorm": 1.0}, False)}
    cases |= {"accumulated, XLA": (cases["accumulated"][0], True)}
    tables = {rows: [tf.Variable(tf.fill([rows, _WIDTH], 0.1))] for rows in (_ROWS, 10 * _ROWS)}
    values, ids = tf.random.normal([_IDS, _WIDTH]), _cycle(draws[:, 0], tf.constant)
    for name, (arguments, jit_compile) in cases.items():
        for rows, weights in tables.items():
            optimizer = fusedopt.Adagrad(**arguments)
            optimizer.build(weights)
            apply = tf.function(
                lambda x, o=optimizer, w=weights: o.apply([tf.IndexedSlices(values, x)], w),
                jit_compile=jit_compile,
                autograph=False,
            )
            steps[f"{name}, {rows // _ROWS}M rows"] = lambda apply=apply: (
                apply(next(ids)),
                apply(next(ids)),
            )
        ratio = Ratio(*reversed(steps), "<= 1.3")
        yield from race("one table, two steps a call", steps, [ratio], effort)
        del optimizer, apply
        steps.clear()
        gc.collect()


def _fit(module: Any, kind: str) -> Step:
    ids = keras.Input([_TABLES], dtype="int32")
    constant = keras.initializers.Constant(0.1)
    found = [keras.layers.Embedding(_ROWS, _WIDTH, constant)(ids[:, k]) for k in range(_TABLES)]
    model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Concatenate()(found)))
    model.compile(module.Adagrad(), "mse", jit_compile=False)
    tokens = _draws(kind).transpose(0, 2, 1).astype(np.int32)
    data = tf.data.Dataset.from_tensor_slices((tokens, tokens[..., :1] % 2))
    model.fit(data.take(1), shuffle=False, verbose=0)
    batches = iter(data.cache().repeat())
    return lambda: model.train_function(batches)


def tables(effort: Effort) -> Rows:
    """8 float32 tables of 1,000,000 x 64, with 8,192 ids each."""
    effort = effort.divided(2)
    for kind in _KINDS:
        yield from _updates(kind, effort)
        yield from _lookups(kind, effort)
        gc.collect()
        steps = {
            "Adagrad in fit": _fit(fusedopt, kind),
            "stock in fit": _fit(keras.optimizers, kind),
        }
        ratio = Ratio("stock in fit", "Adagrad in fit", ">= 10")
        yield from race(_work(kind), steps, [ratio], effort.divided(2))
        steps.clear()
        gc.collect()
    yield from _lengths(effort)
