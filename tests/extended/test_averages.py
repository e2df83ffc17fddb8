"""A moving average belongs to one variable, and is never used before it has seen a step."""

import fusedopt
import keras
import numpy as np
import pytest
import tensorflow as tf
from kits import Kit, X, Y, each_kit, fit, step
from support import assert_close, snapshot


@each_kit
@pytest.mark.parametrize("built_before", [False, True])
def test_a_fit_whose_every_step_overflows_leaves_the_weights(kit, built_before):
    inner = kit.cls(0.1, use_ema=True)
    wrapper = kit.keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=2.0**30)
    model = kit.two_layers(wrapper, dtype="mixed_float16")
    if built_before:
        wrapper.build(model.trainable_variables)
        model.set_weights([w + 1 for w in model.get_weights()])
    before = snapshot(model.weights)
    assert snapshot(fit(model).weights) == before


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_swapping_in_averages_that_have_seen_no_step_changes_nothing(swap_on_epoch):
    wrapper = fusedopt.LossScaleOptimizer(fusedopt.Adam(0.1, use_ema=True), 2.0**30)
    model = Kit(keras, None).two_layers(wrapper, dtype="mixed_float16")
    wrapper.build(model.trainable_variables)
    model.set_weights([w + 1 for w in model.get_weights()])
    before, loss = snapshot(model.weights), model.evaluate(X, Y, verbose=0)
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch)
    assert model.evaluate(X, Y, verbose=0, callbacks=[swap]) == loss
    assert snapshot(fit(model, 2, callbacks=[swap]).weights) == before


@each_kit
def test_finalizing_before_any_step_changes_nothing(kit):
    w, optimizer = kit.variable([1.0]), kit.cls(use_ema=True)
    optimizer.finalize_variable_values([w])
    optimizer.build([w])
    w.assign([2.0])
    optimizer.finalize_variable_values([w])
    assert w.numpy() == 2


@each_kit
def test_a_run_that_starts_at_a_late_count_does_not_average_in_zeros(kit):
    w, optimizer = kit.variable([1.0]), kit.cls(0.0, use_ema=True)
    optimizer.iterations.assign(1000)
    step(optimizer, [[1.0]], [w])
    optimizer.finalize_variable_values([w])
    assert_close([w], [[1]], 1e-7)


@each_kit
def test_a_model_saved_before_its_first_step_averages_its_own_weights(kit, tmp_path):
    model = kit.two_layers(kit.cls(0.1, use_ema=True))
    model.save(tmp_path / "new.keras")
    loaded = kit.keras.models.load_model(tmp_path / "new.keras")
    assert snapshot(fit(loaded).weights) == snapshot(fit(model).weights)


@each_kit
@pytest.mark.parametrize("frequency", [None, 1])
def test_freezing_a_layer_leaves_each_other_its_own_average(kit, frequency):
    # With no momentum an average is its weight, so an optimizer without one is the reference.
    def result(**ema):
        model = fit(kit.two_layers(kit.cls(0.1, **ema)))
        model.layers[0].trainable = False
        model.layers[0].set_weights([w + 1 for w in model.layers[0].get_weights()])
        model.compile(model.optimizer, "mse", jit_compile=False)
        return fit(model).weights

    ours = result(use_ema=True, ema_momentum=0.0, ema_overwrite_frequency=frequency)
    assert_close(ours, result(), 1e-6)


@pytest.mark.parametrize("steps", [None, 2])
def test_a_frozen_weight_is_not_overwritten_with_its_average(steps):
    w = [keras.Variable([1.0]), keras.Variable([1.0])]
    optimizer = fusedopt.Adam(
        0.5, use_ema=True, ema_overwrite_frequency=1, gradient_accumulation_steps=steps
    )
    for _ in range(2):
        optimizer.apply([[1.0], [1.0]], w)
    w[0].trainable = False
    w[0].assign([7.0])
    for _ in range(2):
        optimizer.apply([[1.0]], w[1:])
    assert w[0].numpy() == 7


@each_kit
def test_finalizing_goes_by_variable_in_any_order_and_passes_over_strangers(kit):
    w = [kit.variable([1.0]), kit.variable([5.0])]
    stranger, optimizer = kit.variable([9.0]), kit.cls(0.0, use_ema=True)
    step(optimizer, [tf.ones([1])] * 2, w)
    for one in w:
        one.assign([0.0])
    optimizer.finalize_variable_values([stranger, *w[::-1]])
    assert_close([*w, stranger], np.array([[1], [5], [9]]), 1e-6)
