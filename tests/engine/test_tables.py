"""Large embedding tables: what a step leaves unread, and two optimizers on one model."""

import fusedopt
import keras
import numpy as np
import pytest
import tensorflow as tf
from rules import each_lazy_rule
from support import arrays, assert_close, needs_multi, snapshot

pytestmark = pytest.mark.usefixtures("device")
ROWS = 9000  # More than two of the chunks in which accumulated rows are taken.


def rows(seed, count=3000, limit=ROWS):
    indices = np.random.default_rng(seed).integers(limit, size=count)
    values = np.round(4 * arrays(seed, shapes=[(count, 2)])[0])  # Their sums are exact.
    return tf.IndexedSlices(tf.constant(values), tf.constant(indices), tf.constant([ROWS, 2]))


def built(optimizer):
    w = [keras.Variable(x) for x in arrays(0, shapes=[(ROWS, 2), (3,), (ROWS, 2)])]
    optimizer.build(w)
    return w


def gradients(seed, count=3000):
    return [rows(seed, count), tf.fill([3], float(seed)), rows(100 + seed, 7)]


def lazy_ops(optimizer):
    w = built(optimizer)
    graph = tf.function(lambda: optimizer.apply(gradients(0), w)).get_concrete_function().graph
    updates = [op for op in graph.get_operations() if op.type == "Fusedopt>Apply"]
    return [b"lazy" in op.get_attr("options") for op in updates if not op.get_attr("check_only")]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: fusedopt.SGD(), [True]),
        (lambda: fusedopt.Adagrad(global_clipnorm=1.0, weight_decay=0.0), [True]),
        (lambda: fusedopt.LossScaleOptimizer(fusedopt.RowwiseAdagrad()), [True]),
        (lambda: fusedopt.SGD(momentum=0.5), [False]),
        (lambda: fusedopt.Adagrad(weight_decay=0.1), [False]),
        (lambda: fusedopt.Adagrad(weight_decay=tf.Variable(0.0)), [False]),
        (lambda: fusedopt.Adagrad(use_ema=True), [False]),
        (lambda: fusedopt.Ftrl(), [True]),
        (lambda: fusedopt.Ftrl(lazy=False), [False]),
    ],
)
def test_all_tables_share_one_op_which_is_lazy_where_that_changes_nothing(make, expected):
    assert lazy_ops(make()) == expected


@pytest.mark.parametrize("cls", [fusedopt.SGD, fusedopt.Adagrad, fusedopt.RowwiseAdagrad])
def test_only_the_table_that_decays_has_every_row_updated(cls, wrap):
    def result(change):
        optimizer = cls(0.5, weight_decay=0.25)
        optimizer.exclude_from_weight_decay(var_names=["first"])
        w = [keras.Variable(np.ones([ROWS, 2], "float32"), name=x) for x in ("first", "second")]
        optimizer.build(w)
        wrap(lambda: optimizer.apply([change(rows(0)), change(rows(1))], w))()
        return snapshot(w, optimizer.variables)

    assert result(lambda x: x) == result(tf.convert_to_tensor)


def joined(batches):
    """Their mean. A row whose sum is zero is left out, as it is by accumulation."""
    mean = sum(map(tf.convert_to_tensor, batches)) / len(batches)
    if mean.shape.rank == 1:
        return mean
    indices = np.flatnonzero(np.any(mean, 1))
    return tf.IndexedSlices(tf.gather(mean, indices), tf.constant(indices))


@each_lazy_rule
@pytest.mark.parametrize(
    "limit", [{}, {"global_clipnorm": 50.0}, {"clipnorm": 50.0}, {"clipvalue": 2.0}], ids=str
)
def test_accumulated_rows_take_the_step_of_their_mean(rule, limit, wrap):
    settings = {"lazy": True, "statistics": True, "weight_decay": 0.1, **limit}
    ours, plain = (
        rule.new(gradient_accumulation_steps=4, skip_nonfinite=True, **settings),
        rule.new(**settings),
    )
    w, expected = built(ours), built(plain)
    step = wrap(lambda grads: ours.apply(grads, w))
    for first in (0, 4):
        # The last batch of an epoch is shorter than those before it.
        batches = [gradients(first + k, 7 if k == 3 else 3000) for k in range(4)]
        for grads in batches:
            step([rows(99), tf.fill([3], np.nan), grads[2]])
            step(grads)
        plain.apply([*map(joined, zip(*batches, strict=True))], expected)
        assert_close([*w, *ours.last_step[:3]], [*expected, *plain.last_step[:3]], 1e-5)
        assert not any(x.numpy().any() for x in ours._accumulated_gradients)


def test_an_update_neither_reads_nor_clears_the_rest_of_an_accumulator(wrap):
    optimizer = fusedopt.Adagrad(gradient_accumulation_steps=2, global_clipnorm=1.0)
    w = built(optimizer)
    accumulator = optimizer._accumulated_gradients[0]
    accumulator.value[-1].assign([np.nan, np.nan])
    step = wrap(lambda: optimizer.apply([rows(0, limit=ROWS - 1)], w[:1]))
    step(), step()
    assert np.isfinite(w[0]).all() and np.isnan(accumulator[-1]).all()
    assert not np.any(accumulator[:-1]) and snapshot(w[:1]) != snapshot(built(fusedopt.SGD())[:1])


@pytest.mark.parametrize("way", ["checkpoint", "set_weights", "assign", "store", "fuse", "dense"])
def test_rows_that_were_accumulated_elsewhere_are_not_lost(way, tmp_path):
    first, second = (fusedopt.Adagrad(0.5, gradient_accumulation_steps=2) for _ in range(2))
    w, other = built(first), built(second)
    first.apply(gradients(0), w)
    # At the same count, it has other rows.
    second.apply(
        [*map(tf.convert_to_tensor, gradients(0))] if way == "dense" else gradients(5), other
    )
    if way == "checkpoint":
        tf.train.Checkpoint(second).restore(tf.train.Checkpoint(first).save(tmp_path / "state"))
    elif way == "set_weights":
        second.set_weights([x.numpy() for x in first.variables])
    elif way == "assign":
        for target, source in zip(second.variables, first.variables, strict=True):
            target.assign(source)
    elif way == "store":
        first.save_own_variables(store := {})
        second.load_own_variables(store)
    elif way == "fuse":
        stock = keras.optimizers.Adagrad(0.5, gradient_accumulation_steps=2)
        stock.apply([*map(tf.convert_to_tensor, gradients(0))], other)
        second = fusedopt.fuse(stock)
    for seed in (1, 2, 3):
        first.apply(gradients(seed), w), second.apply(gradients(seed), other)
    assert_close(w + first.variables, other + second.variables, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_table_takes_rowwise_steps_too_small_for_it_on_average(dtype):
    table, optimizer = (
        keras.Variable(np.ones([9, 4000]), dtype=dtype),
        fusedopt.RowwiseAdagrad(1e-4),
    )
    optimizer.apply([tf.IndexedSlices(tf.ones([8, 4000], dtype), tf.range(8))], [table])
    moved = 1 - table.numpy().astype(float)
    assert abs(moved[:8].mean() - 1e-4) < 1e-5 and not moved[8].any()


@needs_multi
@pytest.mark.parametrize(
    ("way", "jit_compile"),
    [("model.keras", True), ("model.weights.h5", False), ("checkpoint", False)],
)
def test_two_optimizers_fit_one_model_and_resume_to_the_same_bits(way, jit_compile, tmp_path):
    x, y = np.arange(16).reshape(8, 2) % 5, arrays(0, shapes=[(8, 1)])[0]

    def new():
        layers = [
            keras.layers.Embedding(9, 4, name="table"),
            keras.layers.Flatten(),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input([2], dtype="int32"), *layers])
        tables = {".*table/.*": fusedopt.RowwiseAdagrad(0.1)}
        mapping = keras.optimizers.OptimizerMap(fusedopt.AdamW(0.1), tables)
        model.compile(keras.optimizers.MultiOptimizer(mapping), "mse", jit_compile=jit_compile)
        return model

    def fit(model):
        return model.fit(x, y, 4, epochs=2, shuffle=False, verbose=0).history["loss"]

    model, other, path = new(), new(), tmp_path / way
    losses = fit(model)
    if way == "checkpoint":
        tf.train.Checkpoint(other).restore(tf.train.Checkpoint(model).save(path))
    elif way == "model.keras":
        model.save(path)
        other = keras.models.load_model(path)
    else:
        model.save_weights(path)
        other.load_weights(path)
        single = new()
        single.compile(fusedopt.Adagrad(), "mse", jit_compile=False)
        fit(single), single.save_weights(path)
        with pytest.warns(UserWarning, match="not a MultiOptimizer's"):
            new().load_weights(path)
    assert fit(other) == fit(model) < losses
    assert snapshot(other.weights, other.optimizer.variables) == snapshot(
        model.weights, model.optimizer.variables
    )


def test_ftrl_leaves_absent_rows_alone_and_is_silent_about_dense_variables():
    table, other = (tf.Variable(tf.ones([3, 2])) for _ in range(2))
    grad = tf.IndexedSlices(tf.ones([1, 2]), tf.constant([1]))
    fusedopt.Ftrl().apply([grad], [table])
    fusedopt.ops.apply_ftrl(
        [other], [grad], *([tf.Variable(tf.zeros([3, 2]))] for _ in "nz"), lr=1.0
    )
    for one in (table, other):
        assert (one.numpy() == 1).all(1).tolist() == [True, False, True]
    fusedopt.Ftrl().apply([tf.ones([3, 2])], [table])
