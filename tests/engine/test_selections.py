"""Exclusions and rate factors: which variables they hold, and that saving keeps them."""

import json
import pickle
from contextlib import nullcontext

import fusedopt
import keras
import numpy as np
import pytest
import tensorflow as tf
from fusedopt.engine.selections import Selection
from fusedopt.keras.private import names_for_exclusions
from kits import each_keras, fit
from rules import each_class
from support import arrays, assert_close, snapshot


def sequential():
    return keras.Sequential(
        [
            keras.Input((2,)),
            keras.layers.Dense(2, name="body", bias_initializer="ones"),
            keras.layers.Dense(2, name="head", bias_initializer="ones"),
        ],
        name="model",
    )


@keras.saving.register_keras_serializable(package="tests")
class Unnamed(keras.Model):
    """Its layers get new numbers each time it is made or loaded."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.a, self.b = keras.layers.Dense(2), keras.layers.Dense(2)

    def build(self, shape):
        self.a.build(shape)
        self.b.build(shape)

    def call(self, x):
        return self.b(self.a(x))


def decay_rates(optimizer, weights):
    """What share of each variable one step with no gradient takes, over the rate and the decay."""
    for w in weights:
        w.assign(tf.ones(w.shape))
    optimizer.apply([tf.zeros(w.shape) for w in weights], weights)
    return [float((1 - np.mean(w.numpy())) / 0.25) for w in weights]


def adamw():
    return fusedopt.AdamW(0.5, weight_decay=0.5)


@pytest.mark.parametrize(
    ("select", "rates"),
    [
        (lambda w: {"var_names": ["bias"]}, [1, 0, 1, 0]),
        (lambda w: {"var_names": {"ker", "(?i)BIAS"}}, [0, 0, 0, 0]),
        (lambda w: {"var_list": (w[2],), "var_names": ("bias",)}, [1, 0, 0, 0]),
        (lambda w: {"var_list": w[0].value}, [0, 1, 1, 1]),
        (lambda w: {"var_list": [w[0], tf.Variable(1.0, trainable=False)]}, [0, 1, 1, 1]),
        (lambda w: {}, [1, 1, 1, 1]),
    ],
)
def test_exclusions_that_agree_with_stock_do_not_warn(select, rates):
    w, optimizer = sequential().weights, adamw()
    optimizer.exclude_from_weight_decay(w)  # Replaced by the second call.
    optimizer.exclude_from_weight_decay(**select(w))
    assert decay_rates(optimizer, w) == rates


@pytest.mark.parametrize(
    ("select", "rates", "message"),
    [
        ({"var_names": ["head/kernel$"]}, [1, 1, 0, 1], "differently than in stock.*head/kernel"),
        ({"var_names": ["bias", "gama"]}, [1, 0, 1, 0], "'gama' matches no variable"),
        ({"var_names": "bias|kernel$x"}, [1, 0, 1, 0], "splits a lone string into letters"),
        ({"var_list": [tf.Variable(1.0)]}, [1, 1, 1, 1], "variables that are not being trained"),
    ],
)
def test_a_surprising_match_warns(select, rates, message):
    w, optimizer = sequential().weights, adamw()
    optimizer.exclude_from_weight_decay(**select)
    with pytest.warns(UserWarning, match=message):
        assert decay_rates(optimizer, w) == rates


def test_plain_variables_match_by_name():
    w, optimizer = [tf.Variable(1.0, name=name) for name in ("kernel", "bias")], adamw()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert decay_rates(optimizer, w) == [1, 0]


@each_class
def test_rate_factors_multiply_and_equal_separate_optimizers(cls, wrap):
    model, grads = sequential(), arrays(0, shapes=[(2, 2), (2,)] * 2)
    expected = [keras.Variable(w.numpy()) for w in model.weights]
    optimizer = cls(0.25, weight_decay=0.1)
    optimizer.scale_learning_rate(0.5, var_names=["body"])
    optimizer.scale_learning_rate(np.float32(0.25), var_names=["bias", "^bias$"])
    optimizer.scale_learning_rate(0, [model.weights[2]])
    separate = [cls(0.25 * factor, weight_decay=0.1) for factor in (0.5, 0.125, 0.0, 0.25)]
    step = wrap(lambda: optimizer.apply(grads[::-1], model.weights[::-1]))
    optimizer.build(model.weights)
    for _ in range(3):
        step()
        for one, grad, w in zip(separate, grads, expected, strict=True):
            one.apply([grad], [w])
    assert snapshot(model.weights) == snapshot(expected)


@pytest.mark.parametrize(
    ("adaptation", "adapted"),
    [(None, [True, False]), ({}, [True, True]), ({"var_names": ["kernel"]}, [False, True])],
)
def test_layer_adaptation_follows_weight_decay_until_it_is_set(adaptation, adapted):
    w = [tf.Variable([3.0, 4.0], name=name) for name in ("kernel", "bias")]
    optimizer = fusedopt.LARS(1.0, trust_coefficient=0.1)
    if adaptation is not None:
        optimizer.exclude_from_layer_adaptation(**adaptation)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply([[0.0, 2.0]] * 2, w)
    assert_close(w, [[3.0, 3.5 if yes else 2.0] for yes in adapted], 2e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o: o.scale_learning_rate(-1, var_names=["a"]), "`factor` is -1"),
        (lambda o: o.scale_learning_rate(lambda: 1.0, var_names=["a"]), "`factor` must be"),
        (lambda o: o.scale_learning_rate(0.5), "needs `var_list` or `var_names`"),
        (lambda o: o.exclude_from_weight_decay(["bias"]), r"`var_list\[0\]` must be a tf.Variable"),
        (lambda o: o.exclude_from_weight_decay(var_names=[1]), r"`var_names\[0\]` must be a str"),
        (lambda o: o.exclude_from_weight_decay(var_names=["("]), "not a regular expression"),
        (
            lambda o: (o.build([]), o.scale_learning_rate(2, var_names=["a"])),
            "before the optimizer",
        ),
        (lambda o: (o.build([]), o.exclude_from_layer_adaptation()), "before the optimizer"),
    ],
)
def test_a_bad_selection_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fusedopt.LARS())


def through_json(optimizer):
    return keras.optimizers.deserialize(
        json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    )


DECAY = keras.optimizers.schedules.ExponentialDecay(0.5, 2, 0.5)


@pytest.mark.parametrize("copy", [through_json, lambda o: pickle.loads(pickle.dumps(o))])
@pytest.mark.parametrize(
    "make",
    [
        lambda: fusedopt.AdamW(DECAY, DECAY, DECAY, use_nesterov=True, maximize=True, clipnorm=1.0),
        lambda: fusedopt.Adam(epsilon_mode="torch", decoupled_weight_decay=False, amsgrad=True),
        lambda: fusedopt.LARS(0.5, DECAY, 0.1, 0.2, 0.3, True, "timm", True, use_ema=True),
    ],
)
def test_a_config_holds_every_argument(make, copy):
    optimizer = make()
    optimizer.scale_learning_rate(0.5, var_names=['bo|"é\\n'])
    restored = copy(optimizer)
    assert type(restored) is type(optimizer)
    results = []
    for one in optimizer, restored:
        keras.utils.set_random_seed(0)
        w = sequential().weights
        for seed in range(3):
            one.apply(arrays(seed, shapes=[x.shape for x in w], scale=1e-6), w)
        results.append(snapshot(w, one.variables))
    assert results[0] == results[1]


@each_class
@pytest.mark.parametrize(
    ("make_model", "trained"), [(sequential, False), (sequential, True), (Unnamed, True)]
)
def test_a_loaded_model_trains_on_to_the_same_bits(cls, make_model, trained, tmp_path):
    x, y = arrays(0, shapes=[(4, 2), (4, 2)])
    model = make_model()
    model(x)
    optimizer = cls(
        0.1,
        **{
            name: keras.Variable(0.5 if x.most else -0.5)
            for name, x in cls.SCHEMA.hyperparameters.items()
        },
    )
    optimizer.exclude_from_weight_decay(model.weights[:1], ["bias"])
    optimizer.scale_learning_rate(0.5, var_names=[f"{model.layers[1].name}/"])
    optimizer.scale_learning_rate(3.0, model.weights[1:3])
    if cls is fusedopt.LARS:
        optimizer.exclude_from_layer_adaptation(model.weights[2:3])
    model.compile(optimizer, "mse", jit_compile=False)
    if trained:
        model.train_on_batch(x, y)
    model.save(tmp_path / "model.keras")
    expected = "renumbered" if make_model is Unnamed else None
    with pytest.warns(UserWarning, match=expected) if expected else nullcontext():
        loaded = keras.models.load_model(tmp_path / "model.keras")
    for one in model, loaded:
        one.train_on_batch(x, y)
    assert snapshot(loaded.weights, loaded.optimizer.variables) == snapshot(
        model.weights, optimizer.variables
    )


def test_numbered_paths_saved_before_the_build_are_not_trusted_silently():
    w, optimizer = [keras.Variable(1.0, name=f"dense_{i}") for i in (1, 2)], adamw()
    optimizer.exclude_from_weight_decay(w[:1])
    with pytest.warns(UserWarning, match="knows dense_1 only by path"):
        assert decay_rates(through_json(optimizer), w) == [0, 1]


def test_a_config_used_on_other_variables_of_the_same_shapes_follows_its_patterns():
    frozen, head, new_head = (tf.Variable(1.0, name=name) for name in ("frozen", "head", "new"))
    optimizer = adamw()
    optimizer.scale_learning_rate(0, var_names=["frozen"])
    optimizer.build([frozen, head])
    assert decay_rates(through_json(optimizer), [new_head, frozen]) == [1, 0]


def test_a_subclass_may_choose_what_decays():
    class MatricesOnly(fusedopt.AdamW):
        def _use_weight_decay(self, variable):
            return super()._use_weight_decay(variable) and len(variable.shape) > 1

    w, optimizer = sequential().weights, MatricesOnly(0.5, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(w[:1])
    assert decay_rates(optimizer, w) == [0, 0, 1, 0]


@pytest.mark.parametrize("copy", [lambda optimizer: optimizer, through_json])
def test_a_number_assigned_to_a_variable_hyperparameter_reaches_a_traced_step(copy):
    w, optimizer = tf.Variable(1.0), copy(fusedopt.AdamW(0.5, weight_decay=keras.Variable(0.5)))
    step = tf.function(lambda: optimizer.apply([0.0], [w]))
    step()
    optimizer.weight_decay = 1
    step()
    assert w.numpy() == 0.75 * 0.5


@each_class
@pytest.mark.parametrize("variable", [float, tf.Variable, keras.Variable])
def test_a_checkpoint_resumes_to_the_same_bits(cls, variable, tmp_path):
    x, y = arrays(0, shapes=[(4, 2), (4, 2)])
    models = [sequential(), sequential()]
    for model, rate in zip(models, [0.25, 0.5], strict=True):
        optimizer = cls(variable(rate), weight_decay=variable(0.25 if variable is float else rate))
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        model.compile(optimizer, "mse", jit_compile=False)
        model.train_on_batch(x, y)
    path = tf.train.Checkpoint(model=models[0]).save(tmp_path / "state")
    tf.train.Checkpoint(model=models[1]).restore(path).assert_consumed()
    for model in models:
        model.train_on_batch(x, y)
    assert snapshot(models[0].weights) == snapshot(models[1].weights)


def test_a_saved_selection_follows_its_variable_to_another_position():
    w, optimizer = [tf.Variable(1.0, name=name) for name in "abc"], adamw()
    optimizer.exclude_from_weight_decay(w[:1])
    optimizer.build(w)
    assert decay_rates(through_json(optimizer), w[::-1]) == [1, 1, 0]


def test_a_config_used_on_another_model_matches_afresh():
    w, optimizer = sequential().weights, adamw()
    optimizer.exclude_from_weight_decay([w[2]], ["bias"])
    optimizer.build(w)
    assert decay_rates(through_json(optimizer), sequential().weights[1:]) == [0, 0, 0]
    with pytest.warns(UserWarning, match="match none here: .*head/kernel"):
        assert decay_rates(through_json(optimizer), w[:2]) == [1, 0]


def test_a_saved_variable_that_could_be_either_of_two_is_an_error():
    w, optimizer = [tf.Variable(1.0), tf.Variable(1.0)], adamw()
    optimizer.exclude_from_weight_decay(w[:1])
    with pytest.raises(ValueError, match="could be any of 2"):
        through_json(optimizer).build(w)


@pytest.mark.parametrize(
    "select",
    [
        lambda o, frozen: o.scale_learning_rate(0.1, var_list=frozen.trainable_weights),
        lambda o, frozen: o.scale_learning_rate(0.1, frozen.trainable_weights, ["bias"]),
        lambda o, frozen: o.exclude_from_weight_decay(var_names=[]),
        lambda o, frozen: o.exclude_from_layer_adaptation([]),
        lambda o, frozen: (o.scale_learning_rate(0.1, frozen), o.build([tf.Variable(1.0)])),
        lambda o, frozen: (o.scale_learning_rate(0.1, frozen.weights), o.build([tf.Variable(1.0)])),
    ],
)
def test_a_selection_that_picks_nothing_warns_at_the_users_line(select):
    frozen = sequential()
    frozen.trainable = False
    with pytest.warns(UserWarning, match="selects nothing") as caught:
        select(fusedopt.LARS(), frozen)
    assert [warning.filename for warning in caught] == [__file__]


def test_an_exclusion_of_weights_that_are_only_frozen_is_silent():
    for adapts, names in [(True, ["bias", "mean"]), (False, ["bias", "gamma"])]:
        model, optimizer = sequential(), adamw()
        for layer in model.layers:
            layer.bias.trainable = False
            if adapts:
                layer.enable_lora(1)
        optimizer.exclude_from_weight_decay(var_names=names)
        assert set(decay_rates(optimizer, model.trainable_variables)) == {1}


@pytest.mark.parametrize("names", [["head"], ["^ker"], ["bias$"], ["kernel"], "bias"], ids=str)
def test_the_warning_comes_exactly_if_the_installed_keras_selects_differently(names, recwarn):
    rates = []
    for optimizer in (adamw(), keras.optimizers.AdamW(0.5, weight_decay=0.5)):
        optimizer.exclude_from_weight_decay(var_names=names)
        rates.append(decay_rates(optimizer, sequential().weights))
    assert any("selects differently" in str(x.message) for x in recwarn) == (rates[0] != rates[1])
    assert names != "bias" or rates[0] == [1, 0, 1, 0]


@pytest.mark.parametrize(("pattern", "differs"), [("head/", False), ("bias$", True)])
def test_the_comparison_with_stock_uses_the_names_that_an_older_keras_searches(
    pattern, differs, monkeypatch, recwarn
):
    if base := next(
        (
            x
            for x in keras.optimizers.Optimizer.__mro__
            if "_is_excluded_from_weight_decay" in vars(x)
        ),
        None,
    ):
        monkeypatch.delattr(base, "_is_excluded_from_weight_decay")
    selection = Selection.of("exclude_from_weight_decay", None, [pattern], 0.0)
    weights = sequential().weights  # TensorFlow's names for them are such as `head/bias:0`.
    selection.match(weights, [x.path for x in weights], names_for_exclusions(weights))
    assert ["selects differently" in str(x.message) for x in recwarn] == differs * [True]


def test_a_warning_from_inside_fit_points_at_the_users_line():
    model, optimizer = sequential(), adamw()
    optimizer.exclude_from_weight_decay(var_names=["gama"])
    model.compile(optimizer, "mse", jit_compile=False)
    with pytest.warns(UserWarning, match="matches no variable") as caught:
        model.fit(np.ones([1, 2]), np.ones([1, 2]), verbose=0)
    assert [x.filename for x in caught if x.category is UserWarning] == [__file__]


@pytest.mark.parametrize("copy", [lambda optimizer: optimizer, through_json])
def test_a_layer_selects_its_weights_though_it_is_frozen_or_unbuilt(copy):
    base, head, optimizer = sequential(), keras.layers.Dense(1, name="top"), adamw()
    base.trainable = False
    optimizer.scale_learning_rate(0.5, base)
    optimizer.exclude_from_weight_decay([head, base.weights[0]])
    base.trainable = True
    model = keras.Sequential([keras.Input((2,)), base, keras.layers.Dense(2, name="middle"), head])
    assert decay_rates(copy(optimizer), model.weights) == [0, 0.5, 0.5, 0.5, 1, 1, 0, 0]


@pytest.mark.parametrize("variable", [tf.Variable, keras.Variable])
def test_a_variable_factor_unfreezes_a_layer_in_a_traced_step(variable, wrap, tmp_path):
    w, optimizer, factor = [tf.Variable(1.0), tf.Variable(1.0)], adamw(), variable(0.0)
    optimizer.scale_learning_rate(factor, w[:1])
    optimizer.scale_learning_rate(0.5, w)
    step = wrap(lambda: optimizer.apply([0.0, 0.0], w))
    step()
    factor.assign(4.0)
    step()
    assert [x.numpy() for x in w] == [0.5, 0.875**2]

    clone = through_json(optimizer)
    assert decay_rates(clone, w) == [2, 0.5]
    factor.assign(2.0)
    path = tf.train.Checkpoint(optimizer=optimizer).write(tmp_path / "state")
    tf.train.Checkpoint(optimizer=clone).read(path).assert_consumed()
    assert clone.learning_rate_factors[0].numpy() == 2


@each_keras("LARS")
def test_a_loss_scaling_wrapper_passes_selections_on(kit):
    def trained(through_wrapper):
        inner = kit.cls(0.5, weight_decay=0.5)
        package = kit.keras.mixed_precision if kit.is_legacy else kit.keras.optimizers
        model = kit.two_layers(package.LossScaleOptimizer(inner, initial_scale=1.0))
        optimizer = model.optimizer if through_wrapper else inner
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        optimizer.exclude_from_layer_adaptation(var_list=model.layers[:1])
        optimizer.scale_learning_rate(0.25, var_list=model.layers[:1])
        return fit(model).get_weights()

    np.testing.assert_equal(trained(True), trained(False))
