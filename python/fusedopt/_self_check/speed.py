"""Times stock Keras against us on the current device, for `python -m fusedopt --benchmark`."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

import fusedopt

_LAYERS, _WIDTH, _BATCH = 8, 1024, 16
_ROUNDS, _SECONDS_PER_TURN = 7, 0.1

Step = Callable[[], Any]
Waiting = tuple[Step, Step]  # A step, and a wait for the device to finish it.


def _update(optimizer: Any, jit: bool) -> Waiting:
    weights = _model().trainable_variables
    grads = [tf.random.normal(weight.shape) for weight in weights]
    optimizer.build(weights)
    step = tf.function(lambda: optimizer.apply(grads, weights), jit_compile=jit, autograph=False)
    return step, weights[-1].numpy


def _whole_step(optimizer: Any, jit: bool) -> Waiting:
    model = _model()
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_variables)
    data = tf.random.normal([_BATCH, _WIDTH]), tf.random.normal([_BATCH, _WIDTH])
    step = tf.function(model.train_step, jit_compile=jit, autograph=False)
    return lambda: step(data), model.trainable_variables[-1].numpy


def _model() -> keras.Model:
    layers = [keras.layers.Dense(_WIDTH, "relu") for _ in range(_LAYERS)]
    return keras.Sequential([keras.Input((_WIDTH,)), *layers])


def _seconds(step: Step, wait: Step, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def _race(contenders: list[Waiting]) -> list[list[float]]:
    """Returns each one's seconds a step, round by round. They take turns, as machines drift."""
    for contender in contenders:
        _seconds(*contender, 2)
    calls = [1 + int(_SECONDS_PER_TURN / _seconds(*contender, 2)) for contender in contenders]
    rounds = [
        [_seconds(*contender, count) for contender, count in zip(contenders, calls, strict=True)]
        for _ in range(_ROUNDS)
    ]
    return list(map(list, zip(*rounds, strict=True)))


def table() -> Iterator[str]:
    """Yields its lines as they are measured."""
    yield f"AdamW on {_LAYERS} dense layers of {_WIDTH}, batch {_BATCH}; {_ROUNDS} rounds' medians"
    yield f"{'':20}{'stock ms':>10}{'ours ms':>10}   times as fast (least to most)"
    for name, make in {"update": _update, "whole step": _whole_step}.items():
        for mode, jit in {"graph": False, "XLA": True}.items():
            stock, ours = _race([make(x.AdamW(), jit) for x in (keras.optimizers, fusedopt)])
            ratios = [theirs / mine for theirs, mine in zip(stock, ours, strict=True)]
            times = "".join(f"{1e3 * statistics.median(x):10.2f}" for x in (stock, ours))
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            yield f"{f'{name}, {mode}':20}{times}   {spread}"
