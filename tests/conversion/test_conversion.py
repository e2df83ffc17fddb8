"""`fuse` and `unfuse` under Keras 3."""

import fusedopt
import keras
import numpy as np
import pytest
import stock
import tensorflow as tf
from fusedopt import fuse, unfuse
from rules import each_stock_rule
from support import arrays, assert_close, needs_multi, snapshot

SHAPES = [(5,), (4, 3), (3,)]
X, Y = arrays(0, shapes=[(8, 4), (8, 2)])


def weights(dtype="float32"):
    names = ["bias", "kernel", "gamma"]
    with keras.name_scope("gamma_layer"):
        return [
            keras.Variable(x, name=name)
            for x, name in zip(arrays(0, dtype, SHAPES), names, strict=True)
        ]


def train(optimizer, w, seeds):
    for seed in seeds:
        optimizer.apply(list(map(tf.constant, arrays(seed, w[0].dtype, SHAPES))), w)
    return optimizer


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    """It has no config."""

    def __call__(self, step):
        return 0.25 * 0.5 ** tf.cast(step, tf.float32)


@each_stock_rule
@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": Halving(), "clipnorm": 1.0},
        {"use_ema": True, "gradient_accumulation_steps": 2},
    ],
    ids=",".join,
)
@pytest.mark.parametrize("first", [0, 3])
def test_a_run_goes_there_and_back_as_if_it_had_stayed(rule, settings, first):
    def new(w):
        optimizer = rule.new(keras.optimizers, weight_decay=0.5, **settings)
        optimizer.exclude_from_weight_decay(w[:1], ["gamma"])
        return optimizer

    w, stayed = weights(), weights()
    expected = train(new(stayed), stayed, range(8))
    ours = fuse(train(new(w), w, range(first)))
    assert type(ours) is rule.cls
    back = train(unfuse(train(ours, w, range(first, 5))), w, range(5, 8))
    assert type(back) is type(expected)
    assert_close(w + back.variables, stayed + expected.variables, 1e-5)


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("adam", fusedopt.Adam),
        ("AdamW", fusedopt.AdamW),
        ("rowwise_adagrad", fusedopt.RowwiseAdagrad),
    ],
)
def test_a_name_gives_a_new_optimizer(name, cls):
    optimizer = fuse(name, learning_rate=0.5)
    assert (type(optimizer), optimizer.learning_rate.numpy()) == (cls, 0.5)


def test_arguments_change_the_settings_and_keep_the_state():
    w = weights()
    theirs = train(keras.optimizers.Adam(), w, range(3))
    ours = fuse(theirs, state_dtype="bfloat16", use_ema=True, learning_rate=0.5)
    assert [x.dtype for x in ours.variables[5:]] == ["bfloat16"] * 6
    assert_close(ours.variables, [3, 0.5, *w, *theirs.variables[2:]], 2e-3)
    assert fuse(ours) is ours and unfuse(theirs) is theirs
    assert snapshot(unfuse(ours).variables[5:]) == snapshot(
        tf.cast(x, "float32") for x in ours.variables[5:]
    )


def test_one_of_ours_keeps_its_selections_and_remainders():
    def result(change):
        w, optimizer = (
            weights("bfloat16"),
            fusedopt.LARS(0.5, weight_decay=0.1, master_weights=True),
        )
        optimizer.scale_learning_rate(tf.Variable(0.5), w[:1])
        optimizer = change(train(optimizer, w, range(3)))
        return snapshot(w, train(optimizer, w, range(3)).variables)

    assert result(lambda x: fuse(x, statistics=True)) == result(lambda x: x)


def test_a_loss_scale_comes_along():
    w = weights()
    theirs = train(
        keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 4.0, 2), w, range(3)
    )
    ours = fuse(theirs)
    assert (type(ours), type(ours.inner_optimizer)) == (fusedopt.LossScaleOptimizer, fusedopt.Adam)
    back = unfuse(ours)
    assert (type(back), back.get_config()) == (type(theirs), theirs.get_config())
    assert snapshot(theirs.variables) == snapshot(ours.variables) == snapshot(back.variables)


@needs_multi
@pytest.mark.parametrize(("by_function", "first"), [(False, 0), (False, 2), (True, 2)])
def test_a_multi_optimizer_is_converted_with_what_it_holds(by_function, first):
    def new():
        default, other = keras.optimizers.Adam(0.1), keras.optimizers.Adagrad(0.1)
        mapping = keras.optimizers.OptimizerMap(default, {".*kernel": other, ".*bias": other})
        return keras.optimizers.MultiOptimizer(mapping.__call__ if by_function else mapping)

    w, stayed = weights(), weights()
    ours = train(fuse(train(new(), w, range(first))), w, range(first, 4))
    assert [type(x) for x in ours.optimizers] == [fusedopt.Adagrad, fusedopt.Adam]
    back = train(unfuse(ours), w, [4])
    assert_close(w + back.variables, stayed + train(new(), stayed, range(5)).variables, 1e-5)


@needs_multi
def test_a_map_that_makes_its_optimizers_is_asked_once(tmp_path):
    def choose(variable):
        return (
            keras.optimizers.SGD(0.01, 0.9)
            if variable.name == "bias"
            else keras.optimizers.Adam(0.1)
        )

    model, stayed = (new_model(keras.optimizers.MultiOptimizer(choose)) for _ in range(2))
    with pytest.raises(ValueError, match="Build it first"):
        fuse(model.optimizer)
    for change in (fuse, unfuse):
        fit(change(model)), fit(stayed)
    assert_close(model.optimizer.variables, stayed.optimizer.variables, 1e-4)
    model.compile(fuse(model.optimizer), "mse")
    with pytest.raises(ValueError, match="cannot be saved after"):
        model.save(tmp_path / "model.keras")


def test_averages_that_are_new_start_at_the_weights():
    w = weights()
    assert_close(unfuse(train(fusedopt.SGD(), w, [0]), use_ema=True).variables[2:], w, 0)


def test_a_rate_in_the_users_variable_stays_there():
    rate = tf.Variable(0.25)
    optimizer = fuse(fusedopt.SGD(rate), statistics=True)
    rate.assign(0.5)
    assert optimizer.learning_rate.numpy() == 0.5
    with pytest.raises(ValueError, match="only a number for `learning_rate`"):
        unfuse(optimizer)


def test_a_setting_that_stock_ignores_warns():
    with pytest.warns(UserWarning, match="ignores `relative_step=False`"):
        fuse(keras.optimizers.Adafactor(relative_step=False))


def test_a_model_may_hold_more_optimizers_and_be_converted_during_fit():
    model = new_model(fusedopt.Adam())
    model.critic = keras.optimizers.SGD()
    swap = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: fuse(model, maximize=True))
    history = model.fit(
        X, Y, epochs=3, verbose=0, callbacks=[fusedopt.callbacks.Monitor(), swap]
    ).history
    assert (type(model.critic), len({*history["grad_norm"]})) == (fusedopt.SGD, 3)


def patched():
    optimizer = keras.optimizers.SGD()
    optimizer.update_step = print
    return optimizer


class OwnUpdate(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        pass


class Halves:
    def apply(self, grads, variables):
        super().apply([grad / 2 for grad in grads], variables)


class Halved(Halves, keras.optimizers.SGD):
    pass


class Gentle(keras.optimizers.SGD):
    def __init__(self):
        super().__init__(0.125, momentum=0.5)


def test_a_subclass_that_only_sets_defaults_is_converted():
    assert (type(fuse(Gentle())), fuse(Gentle()).momentum) == (fusedopt.SGD, 0.5)


def scaled():
    optimizer = fusedopt.Adam()
    optimizer.scale_learning_rate(0.5, var_names="bias")
    return optimizer


def restored():
    optimizer = keras.optimizers.Adam()
    optimizer.iterations.assign(3)
    return optimizer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fuse(stock.LARS(0.1, 0.1)), "no twin of LARS"),
        (lambda: fuse("soap"), "no fused 'soap'"),
        (lambda: fuse(OwnUpdate()), "OwnUpdate overrides `update_step`"),
        (lambda: fuse(patched()), "This SGD overrides `update_step`"),
        (lambda: fuse(Halved()), "Halves overrides `apply`"),
        (lambda: fuse(keras.optimizers.LossScaleOptimizer(OwnUpdate())), "OwnUpdate"),
        (lambda: fuse(keras.optimizers.Adam), "Give an optimizer"),
        (lambda: fuse(keras.Sequential()), "Call `compile` first"),
        (lambda: fuse(keras.optimizers.Adam(), rho=0.5), "rho"),
        (lambda: fuse(restored()), "First call `optimizer.build"),
        (
            lambda: fuse(
                train(keras.optimizers.SGD(), weights(), [0]), gradient_accumulation_steps=2
            ),
            "`gradient_accumulation_steps` cannot change",
        ),
        (lambda: unfuse(fusedopt.LARS()), "no optimizer like LARS"),
        (lambda: unfuse(fusedopt.Adam(lazy=True)), "lacks `lazy=True`"),
        (lambda: unfuse(fusedopt.SGD(skip_nonfinite=True)), "lacks `skip_nonfinite=True`"),
        (lambda: unfuse(fusedopt.Adam(master_weights=True)), "lacks `master_weights=True`"),
        (lambda: unfuse(fusedopt.Adam(epsilon_mode="torch")), "lacks `epsilon_mode='torch'`"),
        (lambda: unfuse(fusedopt.Adam(beta_1=Halving())), "only a number for `beta_1`"),
        (lambda: unfuse(scaled()), "lacks `scale_learning_rate`.*`scale_learning_rate=None`"),
        (lambda: unfuse(scaled(), scale_learning_rate=1.0), "`scale_learning_rate` can only be"),
    ],
)
def test_what_cannot_be_converted_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_setting_that_stock_lacks_can_be_given_up():
    assert (
        type(unfuse(fusedopt.Adam(lazy=True, statistics=True), lazy=False)) is keras.optimizers.Adam
    )


@pytest.mark.parametrize("convert", [fuse, unfuse])
@pytest.mark.parametrize("factor", [float, tf.Variable])
@pytest.mark.parametrize("first", [0, 2])
def test_layer_wise_rates_can_be_given_up_and_exclusions_stay(convert, factor, first):
    w, stayed = weights(), weights()
    ours = fusedopt.AdamW(0.1, weight_decay=0.5)
    stock = keras.optimizers.AdamW(0.05, weight_decay=0.5)
    ours.scale_learning_rate(factor(0.5), w)
    ours.exclude_from_weight_decay(w[:1])
    stock.exclude_from_weight_decay(stayed[:1])
    new = convert(train(ours, w, range(first)), scale_learning_rate=None)
    train(stock, stayed, range(first)).learning_rate = 0.1
    train(new, w, range(first, 4))
    train(stock, stayed, range(first, 4))
    assert_close(w + new.variables, stayed + stock.variables, 1e-5)
    assert "scale_learning_rate" in str(ours.get_config())


def new_model(optimizer):
    model = keras.Sequential(
        [keras.Input([4]), keras.layers.Dense(3, name="hidden"), keras.layers.Dense(2)]
    )
    model.set_weights(arrays(1, shapes=[x.shape for x in model.weights]))
    model.compile(optimizer, "mse", metrics=["mae"], jit_compile=False)
    return model


def fit(model):
    return model.fit(X, Y, batch_size=4, shuffle=False, verbose=0).history


def test_a_model_swaps_its_optimizer_and_keeps_the_rest(tmp_path):
    model, stayed = new_model("adam"), new_model("adam")
    for change, cls in [(fuse, fusedopt.Adam), (unfuse, keras.optimizers.Adam)]:
        fit(model), fit(stayed)
        metrics = model.metrics
        assert change(model) is model and model.metrics == metrics
        model.save(tmp_path / "model.keras")
        loaded = keras.models.load_model(tmp_path / "model.keras")
        assert type(model.optimizer) is type(loaded.optimizer) is cls
        expected = fit(stayed)
        for one in (model, loaded):
            assert_close(fit(one).values(), expected.values(), 1e-5)
            assert_close(one.optimizer.variables, stayed.optimizer.variables, 1e-5)


def test_a_model_brings_state_that_waits_for_the_build(tmp_path):
    first, second = new_model(keras.optimizers.Adam()), new_model(keras.optimizers.Adam())
    fit(first)
    tf.train.Checkpoint(second).restore(tf.train.Checkpoint(first).save(tmp_path / "state"))
    assert snapshot(fuse(second).optimizer.variables) == snapshot(first.optimizer.variables)


@pytest.mark.filterwarnings("ignore:.*selects differently")
def test_unfuse_keeps_an_exclusion_by_path_or_says_that_it_cannot():
    optimizer = fusedopt.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["hidden/"])
    with pytest.warns(UserWarning, match="in names only"):
        unfuse(optimizer)
    model = unfuse(new_model(optimizer))
    fit(model)
    assert np.array_equal([*map(model.optimizer._use_weight_decay, model.weights)], [0, 0, 1, 1])
