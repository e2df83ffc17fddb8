"""Accumulation inside the update op."""

import fusedopt
import keras
import numpy as np
import pytest
import tensorflow as tf
from rules import each_rule
from support import arrays, assert_close, refused_or_skipped, snapshot
from tensorflow.python import pywrap_tfe

library = tf.load_op_library(fusedopt.library_path())
pytestmark = pytest.mark.usefixtures("device")
SHAPES = [(300, 16), (33,), ()]


def batch(k):
    grads = [*map(tf.constant, arrays(k, shapes=SHAPES))]
    return [
        tf.IndexedSlices(grads[0][:3], tf.constant([k, 9, 299]), tf.shape(grads[0])),
        *grads[1:],
    ]


@each_rule
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_due_step_has_the_bits_of_a_plain_one_on_the_mean_and_clears(rule, dtype, wrap):
    ours, plain = rule.new(gradient_accumulation_steps=2), rule.new()
    w, twin = ([keras.Variable(x, dtype=dtype) for x in arrays(9, shapes=SHAPES)] for _ in "ab")
    ours.build(w)
    step = wrap(lambda grads: ours.apply(grads, w))
    first, second = ([tf.cast(x, dtype) for x in batch(k)] for k in (1, 2))
    step(first)
    assert snapshot(w) == snapshot(twin)
    assert snapshot(ours._accumulated_gradients) == snapshot(map(tf.convert_to_tensor, first))
    step(second)
    pairs = (map(tf.convert_to_tensor, pair) for pair in zip(first, second, strict=True))
    plain.apply([(a + b) / 2 for a, b in pairs], twin)
    assert snapshot(w) == snapshot(twin)
    assert not any(x.numpy().any() for x in ours._accumulated_gradients)


def test_a_traced_step_is_one_op_with_no_branch_and_no_dense_table():
    optimizer = fusedopt.AdamW(gradient_accumulation_steps=2)
    w = [keras.Variable(x) for x in arrays(9, shapes=SHAPES)]
    step = tf.function(lambda grads: optimizer.apply(grads, w)).get_concrete_function(batch(1))
    operations = step.graph.get_operations()
    kinds = [x.type for x in operations]
    assert kinds.count("Fusedopt>Apply") == 1
    assert not {"If", "StatelessIf", "Fusedopt>ForeachZero"} & {*kinds}
    assert not any(x.shape == SHAPES[0] for op in operations for x in op.outputs)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("first", [None, "dense"])
def test_a_tables_first_sparse_gradient_may_come_in_a_later_trace(first, wrap):
    optimizer = fusedopt.SGD(1.0, gradient_accumulation_steps=2)
    table, bias = keras.Variable(tf.zeros([3, 1])), keras.Variable(0.0)
    step = wrap(lambda grad: optimizer.apply([grad, tf.ones([])], [table, bias]))
    step(first and tf.constant([[2.0], [0.0], [0.0]]))
    for row in (1, 2, 2):
        step(tf.IndexedSlices(tf.constant([[4.0]]), tf.constant([row])))
    assert table.numpy()[:, 0].tolist() == [-1 if first else 0, -2, -4]


def apply_sgd(weight, accumulators, **scalars):
    return library.fusedopt_apply(
        rule="sgd",
        var=[weight.handle],
        grad=[tf.ones([2])],
        indices=[],
        state=[x.handle for x in accumulators],
        state_names=len(accumulators) * ["gradient_accumulator"],
        scalars=[tf.constant(x, tf.float64) for x in (0.5, 0, *scalars.values())],
        scalar_names=["lr", "momentum", *scalars],
        options=[],
    )


def test_the_op_unscales_each_gradient_and_clips_their_mean(wrap):
    w, total = tf.Variable([1.0, 1.0]), tf.Variable([3.0, 7.0])
    wrap(lambda: apply_sgd(w, [total], accumulated=0, grad_scale=2, clip_value=0.1))()
    np.testing.assert_array_equal([w, total], [[1, 1], [3.5, 7.5]])
    wrap(lambda: apply_sgd(w, [total], accumulated=4, grad_scale=2, clip_value=1.5))()
    np.testing.assert_array_equal([w, total], [[0.5, 0.25], [0, 0]])


@pytest.mark.parametrize("accumulated", [0, 2])
def test_a_skipped_step_neither_adds_nor_clears(accumulated):
    w, total = tf.Variable([1.0, 1.0]), tf.Variable([3.0, 7.0])
    assert not apply_sgd(w, [total], accumulated=accumulated, found_inf=1)
    np.testing.assert_array_equal([w, total], [[1, 1], [3, 7]])


@pytest.mark.parametrize(
    ("totals", "scalars", "message"),
    [
        ([], {"accumulated": 1}, "both of gradient_accumulator and accumulated"),
        ([np.ones(2, "float32")], {}, "both of gradient_accumulator and accumulated"),
        ([np.ones(3, "float32")], {"accumulated": 0}, r"gradient_accumulator\[0\] has shape \[3\]"),
        ([np.ones(2, "float64")], {"accumulated": 0}, r"gradient_accumulator\[0\]"),
        ([np.ones(2, "float32")], {"accumulated": [0, 1]}, "accumulated"),
    ],
)
def test_a_bad_accumulator_is_refused_before_any_write(totals, scalars, message):
    w, totals = tf.Variable([1.0, 1.0]), [*map(tf.Variable, totals)]
    before = snapshot([w], totals)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        apply_sgd(w, totals, **scalars)
    assert snapshot([w], totals) == before


@pytest.mark.parametrize("count", [-1, 0.5, np.nan])
def test_a_count_that_is_no_whole_number_changes_nothing(count, device):
    w, total = tf.Variable([1.0, 1.0]), tf.Variable([3.0, 7.0])
    with refused_or_skipped(device, "accumulated is"):
        apply_sgd(w, [total], accumulated=count)
    np.testing.assert_array_equal([w, total], [[1, 1], [3, 7]])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@each_rule
@pytest.mark.parametrize("absent", ["none", "unlisted"])
@pytest.mark.parametrize(
    "more", [{}, {"global_clipnorm": 1.0}, {"use_ema": True, "statistics": True}], ids=str
)
def test_what_has_accumulated_is_applied_though_the_last_call_has_no_gradient(
    rule, absent, more, wrap
):
    """The first two variables have a gradient only in the first call, and the last never has."""
    ours, plain = (
        rule.new(weight_decay=0.5, gradient_accumulation_steps=x, **more) for x in (2, None)
    )
    w, twin = ([keras.Variable(x) for x in arrays(9, shapes=[*SHAPES, (3,)])] for _ in "ab")
    ours.build(w), plain.build(twin)

    @wrap
    def step(grads):
        pairs = zip([*grads, None], w, strict=True)
        ours.apply_gradients(x for x in pairs if absent == "none" or x[0] is not None)

    for k in (1, 2):
        step(batch(k)), step([None, None, tf.constant(1.0)])
        sums = [*map(tf.convert_to_tensor, batch(k)[:2]), batch(k)[2] + 1]
        plain.apply([x / 2 for x in sums], twin[:3])
    assert_close(w, twin, 1e-6)
    assert snapshot(w[3:]) == snapshot(map(tf.constant, arrays(9, shapes=[*SHAPES, (3,)])[3:]))
    assert not any(x.numpy().any() for x in ours._accumulated_gradients)


@pytest.mark.parametrize("make", [fusedopt.Ftrl, fusedopt.Adagrad])
def test_a_table_that_the_last_call_lacks_is_updated_by_its_rows(make, wrap):
    ours, plain = make(0.5, gradient_accumulation_steps=2), make(0.5)
    w, twin = ([keras.Variable(x) for x in arrays(9, shapes=SHAPES)] for _ in "ab")
    ours.build(w)
    last = wrap(lambda: ours.apply([tf.zeros([])], w[2:]))
    for k in (1, 2):
        wrap(lambda grads: ours.apply(grads, w))(batch(k)), last()
        table, *dense = batch(k)
        plain.apply(
            [tf.IndexedSlices(table.values / 2, table.indices), *(x / 2 for x in dense)], twin
        )
    assert_close(w, twin, 1e-6)


def test_clearing_a_tables_rows_leaves_the_programs_own_zeros_positive():
    table = keras.Variable(np.ones([4, 2], "float32"))
    grad = tf.IndexedSlices(tf.ones([1, 2]), tf.constant([1]), tf.constant([4, 2]))
    optimizer = fusedopt.Adam(lazy=True, gradient_accumulation_steps=2)
    optimizer.apply([grad], [table])
    pywrap_tfe.TFE_ClearScalarCache()
    optimizer.apply([grad], [table])
    assert 1 / tf.convert_to_tensor(0.0, tf.float32) == np.inf
