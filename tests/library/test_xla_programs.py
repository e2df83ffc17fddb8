"""What XLA makes of whole programs that hold our ops."""

import re

import fusedopt
import keras
import numpy as np
import pytest
import stock
import tensorflow as tf
from fusedopt import _library
from rules import each_class
from support import arrays, needs_multi, run_python, snapshot, variables

pytestmark = pytest.mark.extended


def weight_sized_copies(optimizer):
    """In the optimized HLO of a `fit` step. Its weights are larger than any activation."""
    layers = [keras.layers.Embedding(999, 40), keras.layers.Conv1D(64, 3), keras.layers.Flatten()]
    layers += [keras.layers.Dense(256, "relu"), keras.layers.Dense(32)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers])
    model.compile(optimizer, "mse", jit_compile=True)
    return copies_in(model, (tf.ones([2, 4], "int32"), tf.ones([2, 32])))


def copies_in(model, data):
    model.train_on_batch(*data)
    step = tf.function(model.train_step, jit_compile=True)
    hlo = step.experimental_get_compiler_ir(data)(stage="optimized_hlo")
    # A copy inside a fusion moves no memory of its own.
    bodies = [body for body in hlo.split("\n\n") if not body.startswith("%fused")]
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", "".join(bodies))
    sizes = [np.prod([int(size) for size in shape.split(",")]) for shape in shapes]
    return sum(size >= 3 * 40 * 64 for size in sizes), hlo.count('"fusedopt"')


@each_class
def test_a_fit_step_is_one_call_and_copies_no_weight(cls):
    # Another call coalesces the embedding's gradient. Adafactor's vectors have fewer slots.
    assert weight_sized_copies(cls()) == (0, 2 + (cls is fusedopt.Adafactor))


IN_COND = pytest.mark.xfail(
    tf.__version__ < "2.22", reason="Its XLA copies the weights.", strict=True
)


@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (lambda: fusedopt.AdamW(use_ema=True, global_clipnorm=1.0), 0),
        pytest.param(lambda: stock.LossScaleOptimizer(fusedopt.AdamW()), 0, marks=IN_COND),
        (lambda: fusedopt.LossScaleOptimizer(fusedopt.AdamW(use_ema=True, clipnorm=1.0)), 0),
        (lambda: fusedopt.AdamW(gradient_accumulation_steps=2), 0),
    ],
    ids=["ema", "loss scaling", "ours", "accumulation"],
)
def test_the_op_adds_no_copy_to_other_features(make, copies):
    assert weight_sized_copies(make())[0] == copies


def two_optimizers():
    mapping = keras.optimizers.OptimizerMap(
        fusedopt.Adam(), {".*odd.*": fusedopt.SGD(momentum=0.9)}
    )
    return keras.optimizers.MultiOptimizer(mapping)


@pytest.mark.parametrize(
    ("make", "depth"),
    [
        pytest.param(
            two_optimizers,
            6,
            marks=needs_multi,
        ),
        (fusedopt.Adam, 40),
        (lambda: fusedopt.Adam(statistics=True), 40),
    ],
)
def test_a_step_that_takes_several_calls_copies_no_weight(make, depth):
    layers = [
        keras.layers.Dense(128, "tanh", name=f"{'odd' * (i % 2)}layer{i}") for i in range(depth)
    ]
    model = keras.Sequential([keras.Input((128,)), *layers])
    model.compile(make(), "mse", jit_compile=True)
    copies, calls = copies_in(model, (tf.ones([2, 128]),) * 2)
    assert copies == 0 and calls > 1


def custom_calls(function, arguments, platform):
    """Returns each of our calls in the HLO, by its op."""
    ir = tf.function(function, jit_compile=True).experimental_get_compiler_ir(*arguments)
    lines = ir(stage="hlo", platform_name=platform).splitlines()
    return {re.search(r'op = "(.+?)"', line)[1]: line for line in lines if '"fusedopt"' in line}


@pytest.mark.skipif(not _library.CUDA, reason="This build has no GPU kernels.")
def test_the_ops_lower_for_a_gpu_with_the_cuda_engines_scratch():
    """Needs no GPU. TensorFlow then takes no variable, so these are the ops that need none."""

    def scaled(weight, rows, indices):
        grads = fusedopt.ops.lars([weight], [tf.IndexedSlices(rows, indices)], 0.1)
        return fusedopt.ops.vector_norm(fusedopt.ops.foreach_norm(grads))

    arguments = tf.ones([100, 32]), tf.ones([600, 32]), tf.zeros([600], tf.int32)
    on_gpu, on_cpu = (custom_calls(scaled, arguments, platform) for platform in ["GPU", "CPU"])
    assert set(on_gpu) == set(on_cpu) == {"Coalesce", "LARS", "ForeachNorm", "VectorNorm"}
    scratch = r"s64\[(\d+)\]\S*\) custom-call"
    assert re.search(scratch, on_gpu["LARS"])[1] != re.search(scratch, on_cpu["LARS"])[1]


def test_weights_whose_gradients_are_slices_are_updated_in_place_and_rightly(device):
    def trained(compiled):
        weights, optimizer = variables(arrays(0, shapes=[(8, 32), (24, 32)])), fusedopt.AdamW(0.1)

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.concat(weights, 0) ** 2)
            optimizer.apply(tape.gradient(loss, weights), weights)

        optimizer.build(weights)
        aliases = re.findall(r"\{(\d)\}: \((\d), ", custom_calls(step, [], None)["Apply(adam)"])
        assert aliases == [(i, i) for i in "012345"]
        step = tf.function(step, jit_compile=compiled)
        for _ in range(3):
            step()
        return snapshot(weights, optimizer.variables)

    assert trained(compiled=True) == trained(compiled=False)


def test_auto_clustering_takes_in_the_op_of_a_library_loaded_late(device):
    program = """if True:
        import sys, numpy as np, tensorflow as tf
        tf.function(lambda x: 2 * x, jit_compile=True)(tf.ones(3))
        import fusedopt

        def result(wrap):
            w = [tf.Variable(np.linspace(1, 2, 100_000, dtype=t)) for t in ["float32", "float64"]]
            optimizers = [fusedopt.AdamW(0.5), fusedopt.Adam(0.25), fusedopt.LARS(4.0)]

            @wrap
            def step():
                for optimizer in optimizers:
                    optimizer.apply([2 * x for x in w], w)

            for _ in range(4):
                step()
            return [x.numpy().tobytes() for x in w]

        with tf.device(sys.argv[1]):
            eager = result(lambda function: function)
            print(result(tf.function(jit_compile=True)) == eager)
            tf.config.optimizer.set_jit("autoclustering")
            from tensorflow.python.eager import context
            with context.collect_graphs() as graphs:
                print(result(tf.function) == eager)
        ops = [node.op for node in graphs[-1].node]
        print("_XlaRun" in ops, any("Fusedopt" in op for op in ops))
    """
    flags = "--tf_xla_cpu_global_jit --tf_xla_enable_lazy_compilation=false"
    printed = run_python("-c", program, device.name, TF_XLA_FLAGS=flags)
    assert printed.split() == ["True", "True", "True", "False"]
