"""The largest tensors, the longest lists and the longest runs. It needs 20 GB of memory."""

import gc
import os
import pathlib
import sys

import fusedopt
import keras
import numpy as np
import pytest
import references
import tensorflow as tf
from fusedopt import ops
from fusedopt.ops import batches
from support import ROUNDING

pytestmark = pytest.mark.long

HUGE = 2**31 + 77


@pytest.fixture(scope="module")
def one_region_for_four_huge_tensors():
    """oneDNN's pool grows by powers of two up to the memory's size, so each would take 8 GB."""
    tf.raw_ops.Empty(shape=[8, HUGE // 2 + 1024], dtype=tf.float16)


def least_and_most(x):
    """In NumPy, in place. Bits order positive numbers as their values do."""
    bits = np.from_dlpack(tf.bitcast(tf.convert_to_tensor(x), tf.uint16))
    return np.array([bits.min(), bits.max()]).view(tf.bfloat16.as_numpy_dtype).astype(float)


def huge(value):
    return tf.fill(tf.constant([HUGE], tf.int64), tf.constant(value, tf.bfloat16))


@pytest.mark.usefixtures("one_region_for_four_huge_tensors")
@pytest.mark.parametrize("rule", ["adamw", "lars"])
def test_a_tensor_of_more_than_2_to_the_31_is_updated_to_its_last_element(rule):
    gc.collect()
    w, grad = tf.Variable(huge(2)), huge(0.5)
    slots = [tf.Variable(huge(0)) for _ in range(2 if rule == "adamw" else 1)]
    if rule == "adamw":
        expected = references.Adam([2.0])
        expected.step([0.5], 1, 0.25, weight_decay=0.5)
        values = [expected.weight, expected.m, expected.v]
        ops.fused_adamw(w, grad, *slots, step=1, lr=0.25, weight_decay=0.5)
    else:
        expected = references.Lars([2.0])
        expected.step([0.5], 0.25, trust_coefficient=1)
        values = [expected.weight, expected.velocity]
        ops.apply_lars(w, grad, *slots, lr=0.25, trust_coefficient=1)
    for variable, value in zip([w, *slots], values, strict=True):
        np.testing.assert_allclose(least_and_most(variable), value[0], rtol=ROUNDING["bfloat16"])


@pytest.mark.usefixtures("one_region_for_four_huge_tensors")
def test_norms_and_zeroing_reach_its_last_element(wrap):
    gc.collect()
    w = tf.Variable(huge(0.5))
    norms = wrap(
        lambda: [ops.vector_norm(w, 1, dtype="float64"), ops.foreach_norm([w], 0, "float64")]
    )()
    assert (norms[0].numpy(), norms[1].numpy()[0]) == (HUGE / 2, HUGE)
    wrap(lambda: ops.foreach_zero([w]))()
    assert least_and_most(w).tolist() == [0, 0]


def python_calls_to_trace(count):
    weights = [keras.Variable([1.0], name=f"w{i}") for i in range(count)]
    optimizer = fusedopt.AdamW(0.25, weight_decay=0.0, global_clipnorm=1e6)
    optimizer.exclude_from_weight_decay(var_list=weights[::2])
    grads, calls = [tf.ones([1]) for _ in weights], [0]

    def count_call(frame, event, argument):
        calls[0] += 1

    sys.setprofile(count_call)
    try:
        optimizer.build(weights)
        tf.function(lambda: optimizer.apply(grads, weights), autograph=False)()
    finally:
        sys.setprofile(None)
    np.testing.assert_allclose([w.numpy() for w in weights], 0.75, rtol=1e-5)
    return calls[0]


def test_ten_times_the_variables_take_ten_times_the_python_calls():
    """Both lists are cut, and so checked by ops of their own. `make benchmark` has the times."""
    count = batches.LONGEST_UNCUT + 1
    few = min(python_calls_to_trace(count) for _ in range(2))  # The first also imports.
    assert python_calls_to_trace(10 * count) <= 10 * few


def resident_bytes():
    gc.collect()
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_100_000_steps_leak_no_memory(wrap, mode):
    w, m, v = ([tf.Variable(tf.ones([4, 8])) for _ in range(2)] for _ in range(3))
    grads = [tf.ones([4, 8]), tf.IndexedSlices(tf.ones([2, 8]), tf.constant([3, 1]))]
    optimizer = fusedopt.LossScaleOptimizer(fusedopt.AdamW(global_clipnorm=1.0, use_ema=True))
    optimizer.build(w)

    @wrap
    def step():
        if mode != "eager":  # Which would take a quarter of an hour.
            optimizer.apply(grads, w)
        ops.apply_lars(w, grads, m, lr=0.01)
        ops.foreach_zero(v)

    for _ in range(2000):
        step()
    before = resident_bytes()
    for _ in range(100_000):
        step()
    # The least that malloc can lose is 32 bytes.
    assert resident_bytes() - before < 100_000 * 16
