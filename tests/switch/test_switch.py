"""Under the switch a stock optimizer takes our steps, and has stock's results."""

import contextlib
import functools
import gc
import random
import weakref

import fusedopt
import keras
import numpy as np
import pytest
import tensorflow as tf
from kits import Kit, X, Y, each_keras, fit, step
from support import arrays, mirrored, needs_multi
from switching import both_ways, called_trace, has_our_op, ones_step

ARGUMENTS = {
    "SGD": {"momentum": 0.5, "nesterov": True},
    "Adam": {"amsgrad": True, "epsilon": 0.1},
    "AdamW": {"weight_decay": 0.5},
    "RMSprop": {"momentum": 0.5, "centered": True, "epsilon": 0.1},
    "Ftrl": {"l1_regularization_strength": 0.01},
    "Adafactor": {"relative_step": False},
    **{x: {} for x in ["Adagrad", "Adadelta", "Adamax", "Nadam", "Lion", "Lamb", "Muon"]},
}
SHAPES = [(6, 4), (4,), (2, 3, 4)]
WRAPS = {False: lambda function: function, True: tf.function}
each_library = each_keras("Adam")
STOCK = Kit(keras, None)


def trained(kit, optimizer, wrap=lambda x: x, steps=4, dtype="float32"):
    weights = [kit.variable(x, dtype=dtype) for x in arrays(0, dtype, SHAPES)]
    take = wrap(lambda grads: step(optimizer, grads, weights))
    for seed in range(1, steps + 1):
        take([*map(tf.constant, arrays(seed, dtype, SHAPES))])
    return [*weights, optimizer.iterations]


def has_twin(kit, name):
    stock = getattr(kit.keras.optimizers, name, None)
    return stock and issubclass(
        getattr(fusedopt.tf_keras if kit.is_legacy else fusedopt, name), stock
    )


@each_library
@pytest.mark.parametrize("name", ARGUMENTS)
def test_each_stock_optimizer_is_fused_and_its_own_variables_hold_the_state(kit, name):
    if not has_twin(kit, name):
        pytest.skip("This Keras lacks it.")

    def program():
        optimizer = getattr(kit.keras.optimizers, name)(0.05, **ARGUMENTS[name])
        results = trained(kit, optimizer)
        # Stock Adafactor's full-size slot for a matrix is written before it is read.
        state = [x for x in optimizer.variables if name != "Adafactor" or len(x.shape) < 2]
        return results + state

    assert both_ways(program) == [None]


@each_library
@pytest.mark.parametrize("seed", range(12))
def test_random_settings_give_stocks_results_while_the_switch_goes_on_and_off(kit, seed):
    source = random.Random(seed)
    name = source.choice([x for x in ARGUMENTS if has_twin(kit, x)])
    is_traced = source.random() < 0.5 and not (kit.is_legacy and name == "Nadam")
    options = [
        source.choice([{"clipnorm": 1.0}, {"clipvalue": 0.5}, {"global_clipnorm": 2.0}]),
        {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3},
        {"weight_decay": 0.3},
        *(
            []
            if kit.is_legacy
            else [{"gradient_accumulation_steps": 2}, {"loss_scale_factor": 4.0}]
        ),
    ]
    arguments = {k: v for x in options if source.random() < 0.6 for k, v in x.items()}
    switches = [True, *(source.random() < 0.6 for _ in range(6))]

    def program():
        is_switched = fusedopt.switch.state.SWITCH.is_on
        rate = kit.keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.8) if seed % 2 else 0.05
        optimizer = getattr(kit.keras.optimizers, name)(rate, **ARGUMENTS[name] | arguments)
        weights = [kit.variable(x) for x in arrays(0, shapes=SHAPES)]
        optimizer.exclude_from_weight_decay(var_list=weights[1:2])
        take = WRAPS[is_traced](lambda grads: step(optimizer, grads, weights))
        for i, is_on in enumerate(switches):
            (fusedopt.enable if is_on and is_switched else fusedopt.disable)()
            take([*map(tf.constant, arrays(i + 1, shapes=SHAPES))])
        return weights

    assert both_ways(program) == [None]


@each_library
def test_a_step_is_fused_in_every_mode(kit, wrap):
    program = lambda: trained(kit, kit.keras.optimizers.AdamW(0.05), wrap)  # noqa: E731
    assert both_ways(program) == [None]


@each_library
@pytest.mark.parametrize("way", ["name", "config", "load_model", "mirrored"])
def test_it_does_not_matter_how_fit_got_its_optimizer(kit, way, tmp_path):
    optimizers = kit.keras.optimizers
    makers = {
        "config": lambda: optimizers.get(optimizers.serialize(optimizers.Adam())),
        "mirrored": lambda: optimizers.Adam(0.05, epsilon=0.1, clipnorm=0.1),
    }

    def program():
        with mirrored().scope() if way == "mirrored" else contextlib.nullcontext():
            model = kit.two_layers(makers.get(way, lambda: "adam")())
        if way == "load_model":
            model.optimizer.build(model.trainable_variables)
            model.save(tmp_path / "model.keras")
            model = kit.keras.models.load_model(tmp_path / "model.keras")
        assert type(fit(model, 3).optimizer) is optimizers.Adam
        return [*model.weights, *model.optimizer.variables]

    assert both_ways(program) == [None]


@each_library
def test_a_loss_scale_skips_halves_and_grows_as_stocks_does(kit, wrap):
    def program():
        inner, weight = kit.keras.optimizers.Adam(0.05, epsilon=0.1), kit.variable(X)
        wrapper = kit.keras.mixed_precision.LossScaleOptimizer(
            inner, initial_scale=4.0, dynamic_growth_steps=2
        )
        take, scales = wrap(lambda grad: step(wrapper, [grad], [weight])), []
        for factor in (1, np.inf, 1, 2, 3, np.nan, 1):
            take(tf.constant(Y) * factor)
            scales.append(
                tf.identity(wrapper.loss_scale if kit.is_legacy else wrapper.dynamic_scale)
            )
        return [weight, *scales, *wrapper.variables]

    assert both_ways(program) == [None]


@needs_multi
def test_in_a_multi_optimizer_each_one_that_has_a_twin_is_fused():
    class Own(keras.optimizers.SGD):
        pass

    def program():
        mapping = keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.05), {".*bias": Own(0.05)})
        return fit(STOCK.two_layers(keras.optimizers.MultiOptimizer(mapping))).weights

    assert both_ways(program) == ["It is a subclass.", None]


@each_library
@pytest.mark.parametrize("name", ["SGD", "Adam", "Ftrl"])
def test_a_sparse_gradient_has_stocks_result(kit, name):
    accumulates = {} if kit.is_legacy else {"gradient_accumulation_steps": 2}

    def program():
        optimizer, table = getattr(kit.keras.optimizers, name)(0.05, **accumulates), kit.variable(X)
        for ids in ([0, 3], [3, 5], [1, 2], [0, 7]):
            rows = tf.IndexedSlices(tf.constant(Y[ids]), tf.constant(ids), tf.constant(X.shape))
            step(optimizer, [rows], [table])
        return [table]

    assert both_ways(program) == [None]


@each_library
def test_steps_on_parts_of_the_variables_and_settings_that_change_are_followed(kit):
    def program():
        optimizer = kit.keras.optimizers.Adam(0.05)
        weights = [kit.variable(x) for x in arrays(0, shapes=SHAPES)]
        optimizer.build(weights)
        for i, part in enumerate([weights[2:], weights[:1], weights[::-1], weights[1:]]):
            optimizer.beta_1, optimizer.maximize = 0.9 - i / 8, True  # Stock has no `maximize`.
            ones_step(optimizer, part)
        optimizer.learning_rate = kit.keras.optimizers.schedules.CosineDecay(0.05, 10)
        ones_step(optimizer, weights)
        return [*weights, optimizer.learning_rate]

    assert both_ways(program) == [None]


def test_an_optimizer_that_has_been_through_fuse_and_unfuse_uses_its_new_slots():
    def program():
        model = fit(STOCK.two_layers(keras.optimizers.Adam(0.05)))
        fit(fusedopt.unfuse(fit(fusedopt.fuse(model))))
        return [*model.weights, *model.optimizer.variables]

    assert both_ways(program) == [None]


def test_a_trace_follows_the_switch_even_inside_another():
    weights, optimizer = [keras.Variable([1.0])], keras.optimizers.SGD(0.25)
    inner = tf.function(lambda: ones_step(optimizer, weights))
    outer = tf.function(lambda: inner())
    for switch in (fusedopt.enable, fusedopt.disable, fusedopt.enable):
        switch()
        inner(), outer(), outer()
        assert has_our_op(called_trace(outer)) == (switch is fusedopt.enable)
    assert weights[0].numpy() == 1 - 9 / 4
    assert outer.experimental_get_tracing_count() == 2


def test_an_optimizer_and_its_state_are_freed():
    fusedopt.enable()
    model = STOCK.two_layers("adam")
    model.weights[0].constraint = keras.constraints.NonNeg()
    model.weights[0].constraint.owner = fit(model)
    watched = [weakref.ref(x) for x in (model.optimizer, model.optimizer.variables[-1].value)]
    del model
    keras.backend.clear_session()
    gc.collect(), gc.collect()
    assert [x() for x in watched] == [None, None]


def replaced_on_the_instance(library, patch):
    optimizer = library.optimizers.SGD(0.05)
    optimizer.update_step = lambda grad, weight, *rate: weight.assign_add(grad)
    return optimizer


def replaced_on_the_class(library, patch):
    patch.setattr(
        library.optimizers.SGD, "_clip_gradients", lambda self, x: [2 * g for g in x], False
    )
    return library.optimizers.SGD(0.05)


def setting(optimizer, **values):
    vars(optimizer).update(values)
    return optimizer


BELOW_ZERO = tf.Variable(-0.25)
LEFT_ALONE = {
    "It is a subclass": lambda x, _: type("Own", (x.optimizers.Adam,), {})(0.05),
    "replaced its `update_step`": replaced_on_the_instance,
    "replaced `SGD._clip_gradients`": replaced_on_the_class,
    "`learning_rate`": lambda x, _: x.optimizers.Adam(-0.05),
    "`weight_decay`": lambda x, _: x.optimizers.AdamW(0.05, -0.1),
    "`beta_1` is -0.25": lambda x, _: setting(x.optimizers.Adam(0.05), beta_1=BELOW_ZERO),
    "`beta_1`": lambda x, _: x.optimizers.Adam(0.05, -0.5),
}


@each_library
@pytest.mark.parametrize("reason", LEFT_ALONE)
@pytest.mark.parametrize("is_traced", [False, True])
def test_what_we_would_refuse_is_left_to_stock(kit, reason, is_traced, monkeypatch):
    wrap = WRAPS[is_traced]
    [given] = both_ways(lambda: trained(kit, LEFT_ALONE[reason](kit.keras, monkeypatch), wrap))
    assert reason in given


@pytest.mark.skipif(not hasattr(keras.optimizers, "ScheduleFreeAdamW"), reason="Keras lacks it.")
def test_schedule_free_adamw_is_left_to_stock():
    reasons = both_ways(lambda: trained(STOCK, keras.optimizers.ScheduleFreeAdamW(0.05)))
    assert reasons == ["No class of fusedopt has its results."]


@each_library
@pytest.mark.parametrize(("dtype", "reason"), [("float64", None), ("bfloat16", "dtype bfloat16")])
def test_only_32_and_64_bit_weights_are_fused(kit, dtype, reason):
    [given] = both_ways(lambda: trained(kit, kit.keras.optimizers.SGD(0.25), dtype=dtype))
    assert reason in given if reason else given is None


@pytest.mark.parametrize("is_traced", [False, True])
def test_only_the_odd_step_is_left_to_stock(is_traced):
    def program():
        optimizer, weight = keras.optimizers.Adam(0.05), keras.Variable(X)
        take = WRAPS[is_traced](lambda grad: optimizer.apply([grad], [weight]))
        for grad in (Y, Y[:1], -Y):  # Stock broadcasts a row.
            take(tf.constant(grad))
        return [weight, optimizer.iterations]

    fused, refused = both_ways(program)
    assert fused is None and "has shape" in refused


def test_an_error_is_stocks_own_and_one_after_the_update_does_not_repeat_it():
    fusedopt.enable()
    optimizer, weight = keras.optimizers.SGD(0.25), keras.Variable([1.0])
    with pytest.raises(ValueError, match="No gradients provided") as caught:
        optimizer.apply([None], [weight])
    assert caught.value.__context__ is None
    weight.constraint = type(
        "Failing", (keras.constraints.Constraint,), {"__call__": lambda *_: 1 / 0}
    )()
    with pytest.raises(ZeroDivisionError):
        ones_step(optimizer, [weight])
    assert weight.numpy() == 0.75


@each_library
def test_another_strategy_is_left_to_stock(kit):
    def program():
        strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0"], "CPU:0")
        with strategy.scope():
            optimizer, weights = kit.keras.optimizers.SGD(0.05), [kit.variable(X)]
        strategy.run(lambda: ones_step(optimizer, weights))
        return [tf.convert_to_tensor(x) for x in weights]

    assert both_ways(program) == ["fusedopt does not support CentralStorageStrategy."]


def test_a_device_that_cannot_run_our_ops_is_left_to_stock(monkeypatch):
    monkeypatch.setattr(fusedopt._gpu, "is_gpu", lambda device: True)
    monkeypatch.setattr(fusedopt._library, "CUDA", None)
    fresh = functools.cache(fusedopt.switch.refusals._fault_of.__wrapped__)
    monkeypatch.setattr(fusedopt.switch.refusals, "_fault_of", fresh)
    [given] = both_ways(lambda: trained(STOCK, keras.optimizers.Adam()))
    assert "has no GPU kernels" in given


def test_a_stateless_scope_is_left_to_stock():
    def program():
        optimizer, weight = keras.optimizers.SGD(0.25), keras.Variable([1.0])
        optimizer.build([weight])
        with keras.StatelessScope():
            optimizer.apply([tf.ones(1)], [weight])
        return [weight]

    assert both_ways(program) == ["It runs in a StatelessScope."]


def test_the_report_prints_a_line_for_each_optimizer():
    fusedopt.enable()
    for rate, name in [(0.1, "down"), (-0.1, "up")]:
        trained(STOCK, keras.optimizers.SGD(rate, name=name))
    down, up = str(fusedopt.report()).splitlines()[-2:]
    assert down == "SGD `down`: fused" and up.startswith("SGD `up`: not fused. `learning_rate`")


def test_a_wide_layer_takes_one_pass():
    fusedopt.enable()
    layers = [keras.layers.Dense(1024) for _ in range(3)]
    model, before = keras.Sequential([keras.Input([1024]), *layers]), fusedopt.one_pass_count()
    model.compile("adam", "mse", jit_compile=False)
    model.fit(np.ones([8, 1024]), np.ones([8, 1024]), verbose=0)
    assert fusedopt.one_pass_count() > before or fusedopt.instruction_set() == "sse2"


def test_a_loop_over_a_dataset_is_fused_and_traced_once():
    def program():
        optimizer, weight, traces = keras.optimizers.Adam(0.05), keras.Variable(X[0]), []
        optimizer.build([weight])

        @tf.function
        def epoch(data):
            traces.append(0)
            for row in data:
                optimizer.apply([row], [weight])

        for data in 3 * [tf.data.Dataset.from_tensor_slices(Y)]:
            epoch(data)
        return [weight, len(traces)]

    assert both_ways(program) == [None]


@each_library
def test_an_optimizer_may_be_made_in_a_trace_and_have_its_entry_wrapped(kit):
    def program():
        made, weight, calls = [], kit.variable(X), []

        @tf.function
        def take():
            if not made:
                made.append(kit.keras.optimizers.Adam(0.05))
                original = made[0].apply_gradients
                made[0].apply_gradients = lambda pairs: (calls.append(0), original(pairs))
            ones_step(made[0], [weight])

        take(), take()
        return [weight, len(calls)]

    assert both_ways(program) == [None]


@each_library
def test_momentum_may_start_at_zero_and_weights_be_set_after_the_build(kit, wrap):
    def program():
        optimizer = kit.keras.optimizers.SGD(0.05, 0.5, use_ema=True)
        optimizer.build(weights := [kit.variable(X)])
        weights[0].assign(Y)
        for optimizer.momentum in (0.0, 0.5, 0.0, 0.5):
            wrap(lambda: ones_step(optimizer, weights))()
        return [*weights, *optimizer.variables]

    assert both_ways(program) == [None]


def test_a_gradient_of_unknown_rank_is_left_to_stock():
    def program():
        optimizer, weight = keras.optimizers.Adam(0.05), keras.Variable(X)
        optimizer.build([weight])
        tf.function(lambda x: optimizer.apply([x], [weight]), [tf.TensorSpec(None)])(Y[0])
        return [weight]

    assert both_ways(program) == ["A gradient's rank is not known when the step is traced."]


@pytest.mark.parametrize("name", ["Adam", "Muon"])
def test_a_step_may_be_taken_inside_a_forward_accumulator(name):
    if not has_twin(STOCK, name):
        pytest.skip("This Keras lacks it.")

    def program():
        optimizer, weight = getattr(keras.optimizers, name)(0.05, clipnorm=1.0), keras.Variable(X)
        with tf.autodiff.ForwardAccumulator(weight.value, tf.constant(Y)):
            optimizer.apply([2 * weight], [weight])
        return [weight]

    assert both_ways(program) == [None]


def test_loss_scaling_on_replicas_has_stocks_results():
    def program():
        with mirrored().scope():
            model = STOCK.two_layers(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()))
        return [*fit(model, 2).weights, *model.optimizer.variables]

    assert both_ways(program) == [None]


@pytest.mark.extended
def test_tf_keras_legacy_optimizers_are_reported():
    import tf_keras

    def program():
        ones_step(tf_keras.optimizers.legacy.Adam(0.05), weights := [tf.Variable(X)])
        return weights

    assert both_ways(program) == ["It is one of tf-keras's legacy optimizers, which have no twins."]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_missing_gradient_leaves_its_weight_alone(wrap):
    def program():
        optimizer, weights = keras.optimizers.Adam(0.05), [keras.Variable(x) for x in (X, Y)]
        wrap(lambda: optimizer.apply([None, tf.constant(X)], weights))()
        return weights

    assert both_ways(program) == [None]


def test_turning_it_on_again_leaves_nothing_more_waiting():
    fusedopt.enable()
    waiting = len(fusedopt._imports._WATCHER.waiting)
    fusedopt.enable()
    assert len(fusedopt._imports._WATCHER.waiting) == waiting
