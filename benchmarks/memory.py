"""The peak tensor memory of a whole AdamW step, in multiples of the float32 weights' bytes.

Each contender has a fresh process. It takes two steps, which build, trace and compile, and then the
peak is that of three more. It counts the weights, the optimizer's state, the gradients, the
activations and the scratch space, but not the data. The spread is the range of the three steps'
peaks, over the highest.

TensorFlow's count is that of its BFC allocator, as the default one keeps none. PyTorch's is the sum
of every allocation and release that its profiler has seen since before the model was made. Neither
sees graphs, compiled code, Python's objects, or what a math library allocates for itself.
"""

import concurrent.futures
import functools
import gc
import itertools
import math
import os
from collections.abc import Collection

import keras
import tensorflow as tf

from benchmarks import training
from benchmarks.fresh import in_fresh_process
from benchmarks.networks import NETWORKS
from benchmarks.results import Row, Rows
from benchmarks.training import EIGHT_BIT, NARROW, NO_UPDATE, OURS, STOCK, TORCH, Selection

WEIGHTS = "float32 weights"
_FIRST_STEPS, _STEPS = 2, 3
# The targets are for the wide MLP under XLA.
_IN_WEIGHTS = {EIGHT_BIT: "<= 1.9"}
_OVER_STOCK = {OURS: "<= 1", NARROW: "<= 0.5"}


def work(name: str, mode: str) -> str:
    return f"{NETWORKS[name].work(mode)}, peak memory"


def peaks(selection: Selection) -> Rows:
    for name, mode in selection.cases():
        title, highest, has_targets = work(name, mode), {}, (name, mode) == ("mlp", "xla")
        contenders = _contenders(name, mode, selection.rivals)
        # Two at once, as most of the time goes to tracing, on one core.
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            measured = list(threads.map(functools.partial(_measure, name, mode), contenders))
        for x, found in zip(contenders, measured, strict=True):
            peak = highest[x] = max(found)
            target = _IN_WEIGHTS.get(x, "") if has_targets else ""
            yield Row(title, x, WEIGHTS, peak, 1 - min(found) / peak, target)
        for x, target in _OVER_STOCK.items():
            if mode == "xla" and {x, STOCK} <= highest.keys():
                ratio = highest[x] / highest[STOCK]
                yield Row(title, x, STOCK, ratio, target=target if has_targets else "")


def _contenders(name: str, mode: str, rivals: Collection[str]) -> list[str]:
    offered = [STOCK, TORCH, NO_UPDATE]
    if name in ("mlp", "transformer") and mode != "eager":
        offered += [EIGHT_BIT, NARROW]
    return [OURS, *(x for x in offered if x in rivals)]


def _measure(name: str, mode: str, contender: str) -> list[float]:
    if contender == TORCH:
        return _measure_torch(name)
    return in_fresh_process(_peaks, name, mode, contender)


@functools.cache
def _measure_torch(name: str) -> list[float]:
    """Once for all modes."""
    return in_fresh_process(_torch_peaks, name)


def _peaks(name: str, mode: str, contender: str) -> list[float]:
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # It is read at the first allocation.
    keras.utils.set_random_seed(0)
    if contender == NARROW:
        keras.config.set_dtype_policy("bfloat16")
    network = NETWORKS[name]
    data = training.batches_of(network)
    of_data = tf.config.experimental.get_memory_info("CPU:0")["current"]
    layers = network.build()
    step = training.fit_step(layers, training.optimizer_of(contender, network, mode), data, mode)
    found = []
    for _ in range(_FIRST_STEPS + _STEPS):
        gc.collect()
        tf.config.experimental.reset_memory_stats("CPU:0")
        step()
        found.append(tf.config.experimental.get_memory_info("CPU:0")["peak"] - of_data)
    if min(found) <= 0:
        raise RuntimeError("TensorFlow's allocator counted nothing.")
    weights = 4 * sum(math.prod(x.shape) for x in layers.trainable_variables)
    return [peak / weights for peak in found[_FIRST_STEPS:]]


def _torch_peaks(name: str) -> list[float]:
    import torch

    from benchmarks import torch_networks

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step = torch_networks.training_step(name)
        for _ in range(_FIRST_STEPS + _STEPS):
            with torch.autograd.profiler.record_function("step"):
                step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    held = itertools.accumulate(x.nbytes() if x.name() == "[memory]" else 0 for x in events)
    found: list[int] = []
    for event, now in zip(events, held, strict=True):
        if event.name() == "step":
            found.append(now)
        elif found:
            found[-1] = max(found[-1], now)
    with torch.device("meta"):
        weights = 4 * sum(x.numel() for x in torch_networks.build(name).parameters())
    return [peak / weights for peak in found[_FIRST_STEPS:]]
