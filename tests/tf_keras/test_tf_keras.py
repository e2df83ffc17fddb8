"""fusedopt.tf_keras against stock tf-keras, and against the Keras 3 classes."""

import inspect

import fusedopt
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from releases import each_release
from support import arrays, assert_close, mirrored, run_python, snapshot, variables

pytestmark = pytest.mark.extended

X, Y = arrays(0, shapes=[(16, 3), (16, 2)])
schedules = tf_keras.optimizers.schedules


def compiled(optimizer, dtype="float32", **arguments):
    layers = [
        tf_keras.layers.Dense(units, "tanh", dtype=dtype, name=name, kernel_constraint="max_norm")
        for units, name in [(4, "hidden"), (2, "head")]
    ]
    model = tf_keras.Sequential([tf_keras.Input((3,)), *layers])
    model.set_weights(arrays(1, shapes=[w.shape for w in model.weights], scale=0.5))
    model.compile(optimizer, "mse", **arguments)
    return model


def fit(model):
    model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return model


def adamw(module, **arguments):
    optimizer = module.AdamW(
        **{"learning_rate": 0.02, "weight_decay": 0.5, "epsilon": 1e-3} | arguments
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


MODELS = {
    "plain": lambda m: compiled(adamw(m)),
    "xla": lambda m: compiled(
        adamw(m, learning_rate=schedules.CosineDecay(0.05, 9)), jit_compile=True
    ),
    "clip and ema": lambda m: compiled(
        adamw(m, global_clipnorm=0.1, use_ema=True, ema_overwrite_frequency=3)
    ),
    "adam": lambda m: compiled(m.Adam(0.02, epsilon=0.01, adaptive_epsilon=True, amsgrad=True)),
    "loss scaling": lambda m: compiled(
        tf_keras.mixed_precision.LossScaleOptimizer(adamw(m)), "mixed_float16"
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_fit_follows_stock(name):
    ours, theirs = (fit(MODELS[name](m)) for m in (fusedopt.tf_keras, tf_keras.optimizers))
    tolerance = 2e-4 if name == "loss scaling" else 1e-5
    assert_close(ours.get_weights(), theirs.get_weights(), tolerance)
    assert_close(ours.optimizer.variables, theirs.optimizer.variables, tolerance)


@pytest.mark.parametrize("name", ["clip and ema", "loss scaling"])
def test_fit_on_two_replicas_follows_stock(name):
    with mirrored().scope():
        ours, theirs = (MODELS[name](m) for m in (fusedopt.tf_keras, tf_keras.optimizers))
    assert_close(
        fit(ours).get_weights(), fit(theirs).get_weights(), 2e-4 if name == "loss scaling" else 1e-5
    )
    copies = [snapshot(w.values[replica] for w in ours.weights) for replica in range(2)]
    assert copies[0] == copies[1]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "LARS"])
def test_each_gives_the_bits_of_its_keras_3_twin(name, wrap):
    def result(module):
        w = variables(arrays(0, ["float32", "float64", "bfloat16", "float16", "float32"]))
        optimizer = getattr(module, name)(0.25, weight_decay=0.1)
        optimizer.exclude_from_weight_decay(w[:1])
        optimizer.scale_learning_rate(0.5, w[1:3])
        optimizer.build(w)
        rows = tf.IndexedSlices(tf.ones([2, 5]), tf.constant([3, 3]), tf.constant([7, 5]))
        step = wrap(
            lambda: optimizer.apply_gradients(zip([rows, *(2 * x for x in w[1:])], w, strict=True))
        )
        step(), step()
        return snapshot(w)

    assert result(fusedopt.tf_keras) == result(fusedopt)


def lars(module):
    optimizer = module.LARS(
        schedules.CosineDecay(0.5, 20), schedules.CosineDecay(0.9, 30), 0.1, variant="optax"
    )
    optimizer.exclude_from_layer_adaptation(var_names=["bias"])
    return optimizer


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("file", ["model.keras", "model.h5"])
@pytest.mark.parametrize("new", [adamw, lars])
def test_each_format_resumes_to_the_same_bits(new, file, tmp_path):
    model = fit(compiled(new(fusedopt.tf_keras)))
    model.save(tmp_path / file)
    loaded = tf_keras.models.load_model(tmp_path / file)
    assert type(loaded.optimizer) is type(model.optimizer)
    assert snapshot(fit(loaded).weights) == snapshot(fit(model).weights)


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("file", ["model.h5", "saved_model"])
def test_the_older_formats_keep_the_class_inside_loss_scaling(file, tmp_path):
    MODELS["loss scaling"](fusedopt.tf_keras).save(tmp_path / file)
    loaded = tf_keras.models.load_model(tmp_path / file)
    assert type(loaded.optimizer.inner_optimizer) is fusedopt.tf_keras.AdamW


def test_a_stock_checkpoint_continues(tmp_path):
    theirs, ours = fit(compiled(adamw(tf_keras.optimizers))), compiled(adamw(fusedopt.tf_keras))
    tf.train.Checkpoint(model=ours).read(
        tf.train.Checkpoint(model=theirs).write(str(tmp_path / "a"))
    )
    assert_close(fit(ours).get_weights(), fit(theirs).get_weights(), 1e-5)


def test_bad_input_is_named_and_changes_nothing():
    w, optimizer = variables([[1.0, 2.0]]), fusedopt.tf_keras.LARS()
    with pytest.raises(ValueError, match=r"`grads\[0\]` has shape"):
        optimizer.apply_gradients([(1.0, w[0])])
    with pytest.raises(ValueError, match="`learning_rate` is -1"):
        fusedopt.tf_keras.AdamW(-1)
    optimizer.learning_rate.assign(np.nan)
    with pytest.raises(tf.errors.InvalidArgumentError, match="lr is nan"):
        tf.function(lambda: optimizer.apply_gradients([([1.0, 1.0], w[0])]))()
    assert (w[0].numpy().tolist(), optimizer.iterations.numpy()) == ([1, 2], 0)


def test_tf_keras_takes_them_under_the_legacy_flag():
    program = """if True:
        import fusedopt, tensorflow as tf
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(fusedopt.tf_keras.AdamW(0.25, weight_decay=0.0, epsilon=0.0), "mse")
        model.train_on_batch(tf.ones([1, 1]), tf.zeros([1, 1]))
        print(f"{model.get_weights()[0].item():.4f}")
    """
    assert run_python("-c", program, TF_USE_LEGACY_KERAS="1").strip() == "0.7500"


def test_sparse_rows_and_16_bits_are_as_under_keras_3():
    def result(module):
        w = tf.Variable(tf.ones([9, 50], "bfloat16"))
        optimizer = module.AdamW(
            0.1, clipvalue=1.5, lazy=True, state_dtype="bfloat16", master_weights=True, seed=4
        )
        for rows in ([2, 2, 5], [0, 2, 0]):
            grad = tf.IndexedSlices(tf.ones([3, 50], "bfloat16"), tf.constant(rows))
            optimizer.apply_gradients([(grad, w)])
        return snapshot([w], optimizer.variables[-3:])

    assert result(fusedopt.tf_keras) == result(fusedopt)


def test_16_bit_gradients_are_clipped_in_float32_and_their_averages_refused():
    w = tf.Variable(tf.zeros([100], "float16"))
    pairs = [(tf.fill([100], np.float16(30)), w)]
    fusedopt.tf_keras.LARS(1.0, global_clipnorm=1.0).apply_gradients(pairs)
    assert_close([w], [[-0.1] * 100], 2e-4)
    with pytest.raises(ValueError, match="`use_ema` is refused"):
        fusedopt.tf_keras.Adam(use_ema=True).apply_gradients(pairs)


@each_release
def test_a_releases_files_go_on_to_the_same_bits(release):
    is_older = "optional" not in inspect.signature(tf_keras.layers.InputLayer).parameters
    if is_older and release.format < 3:
        pytest.skip("This tf-keras cannot read the input layer of the later one that wrote them.")
    for name in release.program.TF_KERAS_OPTIMIZERS:
        model = tf_keras.models.load_model(release.folder / f"tf_keras_{name}.keras")
        assert release.program.now_and_later(model) == release.expected[f"tf_keras_{name}"]


def test_a_step_with_averages_can_be_built_in_a_tensorflow_1_graph():
    with tf.Graph().as_default() as graph:
        w = tf.Variable([1.0])
        fusedopt.tf_keras.Adam(use_ema=True).apply_gradients([(tf.ones([1]), w)])
    assert "Fusedopt>Apply" in {op.type for op in graph.get_operations()}
