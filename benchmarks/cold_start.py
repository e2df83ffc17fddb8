"""What only a fresh process can measure. Prints one number: `cold_start.py first_step fusedopt`."""

import sys
import time

import fusedopt
import keras
import tensorflow as tf

from benchmarks import contenders, shapes

_ADAMW = {"fusedopt": fusedopt.AdamW, "keras": keras.optimizers.AdamW}


def first_step(library: str) -> float:
    """Seconds to build AdamW on the small tensors, trace its step, and run it once."""
    weights, grads = contenders.weights_and_grads(shapes.small())
    start = time.perf_counter()
    contenders.in_function(contenders.keras_step(_ADAMW[library](), weights, grads))()
    return time.perf_counter() - start


def peak_memory(library: str, model: str) -> float:
    """AdamW's variables plus the most that 10 steps allocate at once, over the size of its slots.

    Needs TF_CPU_ALLOCATOR_USE_BFC=true, as TensorFlow's default allocator keeps no count.
    """
    optimizer = _ADAMW[library]()
    weights, grads = contenders.weights_and_grads(shapes.MODELS[model]())
    step = contenders.in_function(contenders.keras_step(optimizer, weights, grads))
    tf.config.experimental.reset_memory_stats("CPU:0")
    built = tf.config.experimental.get_memory_info("CPU:0")["current"]
    for _ in range(10):
        step()
    extra = tf.config.experimental.get_memory_info("CPU:0")["peak"] - built
    return (_bytes(optimizer.variables) + extra) / (2 * _bytes(weights))


def _bytes(variables: list[keras.Variable]) -> int:
    return sum(variable.numpy().nbytes for variable in variables)


if __name__ == "__main__":
    print({"first_step": first_step, "peak_memory": peak_memory}[sys.argv[1]](*sys.argv[2:]))
