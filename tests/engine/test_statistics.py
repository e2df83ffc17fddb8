"""`statistics`, `skip_nonfinite` and the Monitor callback."""

import contextlib
import csv

import fusedopt
import keras
import numpy as np
import pytest
import stock
import tensorflow as tf
from rules import each_rule
from support import arrays, assert_close, needs_multi, snapshot

pytestmark = pytest.mark.usefixtures("device")
NORMS = [5, 0, 12]


def stepper(optimizer, wrap=lambda step: step):
    """Its gradients have the norms above, times its argument. The first is sparse."""
    w = [keras.Variable(x) for x in arrays(0, shapes=[(4, 2), (3,), (2,)])]
    optimizer.build(w)

    def step(first, last):
        rows = tf.IndexedSlices(first * tf.constant([[1.0, 4], [2, 0]]), tf.constant([2, 2]))
        optimizer.apply([last * tf.constant([1e-30, -12]), rows], [w[2], w[0]])

    traced = wrap(step)
    return w, lambda first, last=None: traced(
        tf.constant(float(first)), tf.constant(float(first if last is None else last))
    )


def flags(optimizer):
    last = optimizer.last_step
    return bool(last.clipped), bool(last.skipped), int(last.skipped_steps)


@each_rule
@pytest.mark.parametrize(
    "limit", [{}, {"clipnorm": 12.5}, {"global_clipnorm": 13.5}, {"clipvalue": 12.5}], ids=str
)
def test_the_norms_are_unscaled_and_unclipped_and_change_no_result(rule, limit, wrap):
    optimizer, plain = (
        rule.new(statistics=on, loss_scale_factor=4.0, **limit) for on in (True, False)
    )
    (w, step), (same, plain_step) = stepper(optimizer, wrap), stepper(plain)
    for size in (1, 2, 1):
        step(4 * size), plain_step(4 * size)
        last = optimizer.last_step
        assert_close(
            [last.grad_norm, last.grad_norms], [13 * size, np.multiply(NORMS, size)], 1e-12
        )
        assert flags(optimizer) == (bool(limit) and size == 2, False, 0)
    assert snapshot(w, optimizer.variables) == snapshot(same, plain.variables)


@each_rule
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_skip_nonfinite_changes_no_byte_and_is_counted(rule, bad, wrap):
    optimizer = rule.new(skip_nonfinite=True, statistics=True, use_ema=True, weight_decay=0.1)
    w, step = stepper(optimizer, wrap)
    step(1)
    before = snapshot(w, optimizer.variables)
    step(1, bad), step(bad, bad)
    assert (snapshot(w, optimizer.variables), flags(optimizer)) == (before, (False, True, 2))
    step(1)
    assert (flags(optimizer), optimizer.iterations.numpy()) == ((False, False, 2), 2)
    assert list(optimizer.last_step.nonfinite_steps) == [1, 0, 2]


def test_without_skipping_a_gradient_that_is_not_finite_is_still_noted():
    optimizer = fusedopt.SGD(statistics=True)
    stepper(optimizer)[1](np.nan, 1)
    assert (flags(optimizer), list(optimizer.last_step.nonfinite_steps)) == (
        (False, False, 0),
        [1, 0, 0],
    )


class OwnClipping(fusedopt.Adam):
    def _clip_gradients(self, grads):
        return grads


@pytest.mark.parametrize("cls", [fusedopt.Adam, OwnClipping])
def test_an_overflow_under_loss_scaling_is_a_skipped_step(cls, wrap):
    optimizer = fusedopt.LossScaleOptimizer(cls(statistics=True), 8.0)
    _, step = stepper(optimizer, wrap)
    step(8, np.inf)
    assert flags(optimizer) == (False, True, 1)
    assert list(optimizer.last_step.grad_norms) == [5, 0, np.inf]
    step(4)
    assert (flags(optimizer), optimizer.last_step.grad_norm) == ((False, False, 1), 13)


def test_with_accumulation_the_norm_is_that_of_the_last_updates_mean(wrap):
    optimizer = fusedopt.Adam(
        gradient_accumulation_steps=2, global_clipnorm=30, statistics=True, skip_nonfinite=True
    )
    _, step = stepper(optimizer, wrap)
    seen = []
    for size in (1, 5, 1, np.inf, 1):
        step(size)
        seen.append((optimizer.last_step.grad_norm.numpy(), *flags(optimizer)))
    assert seen[:3] == [(0, False, False, 0), (39, True, False, 0), (39, True, False, 0)]
    assert (seen[3][1:], seen[4]) == ((False, True, 1), (13, False, False, 1))


@pytest.mark.parametrize(
    ("settings", "reads"),
    [
        ({}, 0),
        ({"statistics": True}, 1),
        ({"statistics": True, "global_clipnorm": 1.0}, 1),
        ({"statistics": True, "clipnorm": 1.0, "skip_nonfinite": True}, 1),
    ],
    ids=str,
)
def test_the_gradients_are_read_at_most_once_more(settings, reads):
    optimizer, w = fusedopt.Adam(**settings), [keras.Variable([1.0])]
    graph = tf.function(lambda: optimizer.apply([[1.0]], w)).get_concrete_function().graph
    assert [op.type for op in graph.get_operations()].count("Fusedopt>ForeachNorm") == reads


def test_they_are_in_no_checkpoint_but_a_saved_model_can_step(tmp_path):
    module = tf.Module()
    module.w, module.optimizer = tf.Variable([1.0]), fusedopt.Adam(statistics=True)
    module.optimizer.build([module.w])

    @tf.function(input_signature=[tf.TensorSpec([1])])
    def step(grad):
        module.optimizer.apply([grad], [module.w])
        return module.optimizer.last_step.grad_norm

    module.step = step
    saved = tf.train.list_variables(tf.train.Checkpoint(module).save(tmp_path / "state"))
    assert [2, 3] not in [shape for _, shape in saved]
    tf.saved_model.save(module, tmp_path / "model")
    assert tf.saved_model.load(tmp_path / "model").step([-3.0]) == 3


def test_last_step_says_what_it_needs():
    with pytest.raises(AttributeError, match="`statistics=True`"):
        _ = fusedopt.Adam().last_step


def two_branches(optimizer, **compiling):
    """An infinity in the second input reaches only the gradient of the second kernel."""
    first, second = keras.Input([1]), keras.Input([1])
    dense = [keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name=x) for x in "ab"]
    model = keras.Model([first, second], [dense[0](first), dense[1](second)])
    model.compile(optimizer, [lambda _, y: y] * 2, **compiling)
    return model


def fit(model, seconds, *callbacks, **arguments):
    x = [np.full([len(seconds), 1], 3.0), np.reshape(seconds, [-1, 1])]
    return model.fit(
        x, x, batch_size=1, shuffle=False, callbacks=callbacks, **{"verbose": 0, **arguments}
    )


@pytest.mark.parametrize(
    "compiling", [{"jit_compile": True}, {"steps_per_execution": 2}, {"run_eagerly": True}], ids=str
)
def test_monitor_reaches_every_log_and_names_the_variable(compiling, tmp_path, capsys):
    model, monitor = (
        two_branches(fusedopt.SGD(skip_nonfinite=True), **compiling),
        fusedopt.callbacks.Monitor(),
    )
    fit(model, [4.0, 4.0])
    logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    with pytest.warns(UserWarning, match=r"epoch \d, the gradient was not finite for b/kernel\.$"):
        history = fit(model, [np.inf, 4.0], logger, monitor, epochs=2, verbose=2).history
    assert (history["grad_norm"], history["skipped_steps"]) == ([5, 5], [1, 2])
    assert monitor.nonfinite == {"b/kernel": 2}
    with open(tmp_path / "log.csv") as file:
        assert [float(row["grad_norm"]) for row in csv.DictReader(file)] == [5, 5]
    assert "grad_norm: 5.0" in capsys.readouterr().out
    assert "grad_norm" not in fit(model, [4.0, 4.0]).history


@needs_multi
def test_monitor_joins_the_optimizers_inside_wrappers():
    mapping = keras.optimizers.OptimizerMap(fusedopt.SGD(), {"b/.*": fusedopt.Adagrad()})
    model = two_branches(fusedopt.LossScaleOptimizer(keras.optimizers.MultiOptimizer(mapping)))
    with pytest.warns(UserWarning, match="not finite for b/kernel"):
        history = fit(model, [np.inf, 4.0], fusedopt.callbacks.Monitor()).history
    assert (history["grad_norm"], history["skipped_steps"]) == ([5], [1])


@needs_multi
@pytest.mark.parametrize("is_function", [False, True])
def test_monitor_watches_ours_beside_a_stock_optimizer(is_function):
    ours, theirs = fusedopt.SGD(), keras.optimizers.SGD()
    mapping = keras.optimizers.OptimizerMap(theirs, {"b/.*": ours})
    model = two_branches(
        keras.optimizers.MultiOptimizer((lambda x: mapping(x)) if is_function else mapping)
    )
    assert fit(model, [4.0, 4.0], fusedopt.callbacks.Monitor()).history["grad_norm"] == [4]


def test_monitor_watches_the_optimizers_of_a_gan():
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.w = [self.add_weight(()) for _ in range(2)]
            self.compile(jit_compile=False)
            self.first, self.others = (
                fusedopt.Adam(),
                {"second": fusedopt.SGD(), "idle": fusedopt.SGD()},
            )

        def train_step(self, data):
            self.first.apply([3.0], self.w[:1])
            self.others["second"].apply([4.0], self.w[1:])
            return {"loss": tf.zeros([])}

    history = Gan().fit(np.ones([1, 1]), callbacks=[fusedopt.callbacks.Monitor()], verbose=0)
    assert history.history["grad_norm"] == [5]


@pytest.mark.parametrize("fails", [False, True])
def test_monitor_leaves_the_optimizer_as_it_found_it(fails):
    def look(*_, **__):
        seen.append(optimizer.get_config().get("statistics", False))
        assert not fails

    seen, optimizer = [], fusedopt.SGD()
    model = two_branches(optimizer)
    with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
        fit(
            model,
            [4.0],
            fusedopt.callbacks.Monitor(),
            keras.callbacks.LambdaCallback(on_epoch_end=look),
        )
    record = optimizer._engine.table.statistics.numpy()
    assert "grad_norm" not in fit(model, [12.0]).history and seen == [False]
    assert (
        optimizer._engine.table.statistics.numpy() == record
    ).all()  # The step has been traced anew.
    assert not hasattr(optimizer, "last_step")


def test_monitor_refuses_a_stock_optimizer():
    with pytest.raises(TypeError, match=r"has Adam. Call `fusedopt.fuse\(model\)`"):
        fit(two_branches(stock.Adam()), [1.0], fusedopt.callbacks.Monitor())
