"""Runs that stock Keras finishes, or should: checked numerics, threads, devices and Ctrl-C."""

import concurrent.futures
import signal

import fusedopt
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from fusedopt import _library, ops
from fusedopt.ops.checks import tf_variable
from kits import X, Y, each_adam, each_kit, fit, step
from support import arrays, assert_close, mirrored, needs_multi, snapshot, variables, zeros_like

pytestmark = pytest.mark.extended


@pytest.fixture
def checked_numerics():
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


LIMITS = [1.0, 0.1, 1e300, np.inf, tf.Variable(0.1), tf.Variable(0.0)]
CLIPS = [{name: limit} for name in ["clipnorm", "global_clipnorm", "clipvalue"] for limit in LIMITS]


@each_kit
@pytest.mark.usefixtures("checked_numerics")
def test_a_healthy_step_makes_no_nan_and_no_infinity(kit):
    extras = [{"use_ema": True, "ema_overwrite_frequency": 2}]
    if not kit.is_legacy:
        extras.append({"gradient_accumulation_steps": 2, "loss_scale_factor": 8})
    for i, clip in enumerate(CLIPS):
        optimizer = kit.cls(0.1, **clip, **extras[i % len(extras)])
        if i % 3 == 0 and not kit.is_legacy:
            optimizer = fusedopt.LossScaleOptimizer(optimizer, 4.0)
        w = variables([[1.0, 2.0], [3.0]])
        run = tf.function(lambda g: step(optimizer, [g, [0.0]], w))  # noqa: B023
        for grad in [[0.0, 0.0], [0.0, 0.0], [0.3, 0.4], [0.3, 0.4]]:
            run(tf.constant(grad))
        assert w[0].numpy()[0] < 1, clip


@each_kit
@pytest.mark.usefixtures("checked_numerics")
def test_nor_does_one_that_narrows_a_zero_gradient(kit):
    w = [tf.Variable(tf.ones([2], dtype)) for dtype in ("float16", "bfloat16")]
    optimizer = kit.cls(0.0, master_weights=True)
    tf.function(lambda: step(optimizer, [tf.zeros([2])] * 2, w))()
    assert_close(w, np.ones([2, 2]), 0)


@each_kit
def test_fit_keeps_each_slot_on_its_weights_device(kit):
    def result(device):
        with tf.device(None):
            layers = [kit.keras.layers.Dense(4) for _ in range(2)]
            for layer, where in zip(layers, ["CPU:0", device], strict=True):
                with tf.device(where):
                    layer.build((None, 4))
            model = kit.keras.Sequential([kit.keras.Input((4,)), *layers])
            model.set_weights(arrays(0, shapes=[w.shape for w in model.weights]))
            model.compile(kit.cls(0.1, use_ema=True, global_clipnorm=1.0), "mse", jit_compile=False)
            fit(model)
        *_, last_slot = (x for x in model.optimizer.variables if len(x.shape))
        assert last_slot.handle.device.endswith(device)
        return snapshot(model.weights)

    assert result("CPU:1") == result("CPU:0")


@each_kit
def test_steps_from_several_threads_are_all_counted(kit, wrap):
    w, optimizer = [tf.Variable(tf.ones([100_000]))], kit.cls()
    run = wrap(lambda: step(optimizer, [tf.ones([100_000])], w))
    run()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run(), range(160)))
    assert optimizer.iterations.numpy() == 161


@each_kit
@pytest.mark.parametrize("shape", [[None], tf.TensorShape(None)], ids=["size", "rank"])
def test_a_variable_whose_shape_is_left_open_trains(kit, shape, wrap):
    if kit.is_legacy and kit.cls.RULE in ("adagrad", "ftrl"):
        pytest.skip("tf-keras's own build needs the shape.")

    def result(shape):
        w = [tf.Variable([1.0, 2.0], shape=shape), tf.Variable([3.0, 4.0], shape=shape)]
        optimizer = kit.cls(0.1, use_ema=True, clipnorm=1.0)
        rows = tf.IndexedSlices(tf.ones([1]), tf.constant([1]), tf.constant([2]))
        run = wrap(lambda: step(optimizer, [2 * w[0], rows], w))
        optimizer.build(w)
        run(), run()
        return snapshot(w, optimizer.variables)

    assert result(shape) == result([2])


@each_kit
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_shape_error_at_run_time_names_the_variable_and_its_position(kit):
    w, optimizer = [kit.variable([1.0], name=name) for name in ("idle", "bias")], kit.cls()
    run = tf.function(lambda grad: step(optimizer, [None, grad], w), [tf.TensorSpec(None)])
    message = r"(?s)`grads\[1\]` has shape.*3.*the variable `bias(:0)?` at `\w*variables\[1\]`"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run(tf.ones([3]))
    assert (w[1].numpy(), optimizer.iterations.numpy()) == (1, 0)


@pytest.fixture
def arm_ctrl_c(monkeypatch):
    """Presses it once, as the first op that writes returns."""
    pressed = []

    def interrupting(op):
        def call(**arguments):
            result = op(**arguments)
            if not arguments.get("check_only") and not pressed:
                pressed.append(True)
                signal.raise_signal(signal.SIGINT)
            return result

        return call

    def arm():
        op = interrupting(_library.raw_ops.fusedopt_apply)
        monkeypatch.setattr(_library.raw_ops, "fusedopt_apply", op)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arm
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@each_kit
@pytest.mark.parametrize("scaled", [False, True])
def test_ctrl_c_waits_for_the_end_of_an_eager_step(kit, scaled, arm_ctrl_c):
    def started():
        optimizer = kit.cls(0.1, use_ema=True)
        if scaled:
            optimizer = kit.keras.mixed_precision.LossScaleOptimizer(optimizer)
        return optimizer, variables(arrays(0, ["float32", "float64"], [(2,), (2,)]))

    (unbroken, expected), (optimizer, w) = started(), started()
    step(unbroken, expected, expected)
    arm_ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        step(optimizer, w, w)
    assert snapshot(w, optimizer.variables) == snapshot(expected, unbroken.variables)


def test_ctrl_c_waits_for_every_op_of_a_typed_function(arm_ctrl_c):
    start = [np.zeros([1], dtype) for dtype in ("float32", "float64")]
    w = variables(start)
    arm_ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        ops.apply_lars(w, [[1.0], [1.0]], zeros_like(start), lr=1.0)
    assert_close(w, [[-1], [-1]], 0)


def embedded(kit, optimizer, **table):
    tokens = kit.keras.Input((1,), dtype="int32")
    layer = kit.keras.layers.Embedding(9, 4, name="words", **table)
    model = kit.keras.Model(tokens, kit.keras.layers.Flatten()(layer(tokens)))
    model.compile(optimizer, "mse", jit_compile=False)
    return model


@each_adam
@pytest.mark.parametrize("how", ["graph", "eager", "replicas"])
def test_a_table_whose_gradient_is_dense_warns_once_that_it_is_not_lazy(kit, how):
    with (mirrored() if how == "replicas" else tf.distribute.get_strategy()).scope():
        model = embedded(kit, kit.cls(lazy=True), embeddings_regularizer="l2")
    model.run_eagerly = how == "eager"
    with pytest.warns(UserWarning, match="words/embeddings.*weight_decay.*activity_reg") as caught:
        model.fit(np.arange(8), Y, batch_size=2, verbose=0)
    [warning] = caught
    # A replica's thread has none of the user's code on its stack.
    assert warning.filename.startswith(fusedopt.__path__[0] if how == "replicas" else __file__)
    embedded(kit, kit.cls(lazy=True), activity_regularizer="l2").fit(np.arange(8), Y, verbose=0)


@each_adam
def test_a_tied_table_of_any_name_warns(kit):
    w, optimizer = [tf.Variable([1.0]), tf.Variable(X, name="tied")], kit.cls(lazy=True)

    def train():
        with tf.GradientTape() as tape:
            loss = w[0] * tf.matmul(tf.gather(w[1], [0]), w[1], transpose_b=True)
        step(optimizer, tape.gradient(loss, w), w)

    with pytest.warns(UserWarning, match="no effect on tied"):
        train()


@each_adam
@pytest.mark.parametrize("scale", [None, 4])
def test_a_subclasss_clipping_leaves_a_step_lazy(kit, scale, wrap):
    class Halving(kit.cls):
        def _clip_gradients(self, grads):
            return [grad / 2 for grad in grads]

    def result(cls, size):
        scaling = {} if kit.is_legacy else {"loss_scale_factor": scale}
        w, optimizer = [tf.Variable(X)], cls(0.1, epsilon=0.1, lazy=True, **scaling)
        optimizer.build(w)
        for rows in ([1, 2, 1], [5, 5, 0]):
            grad = tf.IndexedSlices(tf.fill([3, 4], size), tf.constant(rows), tf.constant([8, 4]))
            wrap(lambda: step(optimizer, [grad], w))()  # noqa: B023
        return snapshot(w, optimizer.variables)

    assert result(Halving, 2.0) == result(kit.cls, 1.0)


def test_tflite_refuses_a_training_step():
    module = tf.Module()
    module.w, module.optimizer = tf.Variable([1.0]), fusedopt.Adam()
    module.optimizer.build([module.w])

    @tf.function(input_signature=[tf.TensorSpec([1])])
    def train(grad):
        module.optimizer.apply([grad], [module.w])
        return tf.identity(module.w)

    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [train.get_concrete_function()], module
    )
    with pytest.raises(Exception, match="Fusedopt"):
        converter.convert()


def slices_of_first_row():
    return tf.IndexedSlices(tf.fill([2, 1], 2.0), tf.constant([0, 0]))


@each_adam
def test_update_step_takes_slices_in_a_converted_function(kit):
    ours, dense = (kit.variable([[1.0], [2.0]]) for _ in range(2))
    for weight, grad in (ours, slices_of_first_row()), (dense, tf.constant([[4.0], [0.0]])):
        optimizer = kit.new(0.1, 0.1)
        optimizer.build([weight])
        tf.function(optimizer.update_step)(grad, tf_variable(weight), *[0.1] * (not kit.is_legacy))
    assert snapshot([ours]) == snapshot([dense]) and ours.numpy()[0] < 1


def test_tf_keras_wrapper_takes_slices_in_a_converted_function():
    weight, inner = tf.Variable([[1.0], [2.0]]), fusedopt.tf_keras.SGD(0.25, statistics=True)
    wrapper = tf_keras.mixed_precision.LossScaleOptimizer(inner)

    @tf.function
    def train():
        wrapper.apply_gradients([(slices_of_first_row(), weight)])

    train()
    assert weight.numpy().tolist() == [[0], [2]]


def test_tf_keras_wrapper_sums_slices_that_lack_a_shape_over_replicas():
    with mirrored().scope():
        weight = tf.Variable([[1.0], [2.0]])
        wrapper = tf_keras.mixed_precision.LossScaleOptimizer(fusedopt.tf_keras.SGD(0.125))
    tf.function(mirrored().run)(lambda: wrapper.apply_gradients([(slices_of_first_row(), weight)]))
    assert weight.numpy().tolist() == [[0], [2]]


@each_adam
def test_inherited_clipping_takes_what_stocks_takes(kit):
    absent, slices = kit.cls(clipnorm=1.0)._clip_gradients([None, slices_of_first_row()])
    assert absent is None
    assert_close(
        [tf.math.unsorted_segment_sum(slices.values, slices.indices, 2)], [[[1], [0]]], 1e-6
    )


def test_a_step_that_trains_its_own_rate_uses_the_old_one_throughout(wrap):
    rate, other = tf.Variable(0.5), tf.Variable(1.0, dtype=tf.float64)
    optimizer = fusedopt.SGD(rate)
    optimizer.build([rate, other])
    wrap(lambda: optimizer.apply([0.5, 1.0], [rate, other]))()
    assert (rate.numpy(), other.numpy()) == (0.25, 0.5)


@needs_multi
def test_a_subclass_of_multi_optimizer_resumes(tmp_path):
    class Mine(keras.optimizers.MultiOptimizer):
        pass

    def new_model():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        mapping = keras.optimizers.OptimizerMap(fusedopt.Adam(), {".*bias": fusedopt.Lion()})
        model.compile(Mine(mapping), "mse")
        return model

    first, second = fit(new_model()), new_model()
    first.save_weights(path := tmp_path / "model.weights.h5")
    second.load_weights(path)
    assert snapshot(fit(first).optimizer.variables) == snapshot(fit(second).optimizer.variables)
