"""Weights that fit always load. State goes to the variable it came from, or a warning says why."""

import copy

import fusedopt
import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from kits import Kit, X, each_adam, each_kit, fit, step
from support import arrays, assert_close, mirrored, snapshot

ADAM = Kit(keras, fusedopt.Adam)
built_or_not = pytest.mark.parametrize("built", [False, True], ids=["unbuilt", "built"])


def saved(model, folder, as_stock=False):
    path = str(folder / "model.weights.h5")
    model.save_weights(path)
    if as_stock:  # As stock Keras and release 0.1.0 write it.
        with h5py.File(path, "r+") as file:
            del file["optimizer/vars"].attrs["fusedopt_contents"]
    return path


def load(model, path, built):
    """Both orders end with a built optimizer."""
    if built:
        model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    model.optimizer.build(model.trainable_variables)
    return model


def slots(model):
    return [x for x in model.optimizer.variables if x.shape.rank]


def state(model):
    return snapshot(model.weights, model.optimizer.variables)


@each_kit
@pytest.mark.parametrize("as_stock", [False, True])
def test_compile_then_load_predicts_and_trains_on_to_the_same_bits(kit, as_stock, tmp_path):
    source, target = (kit.two_layers(kit.cls(0.1, use_ema=True), seed=i) for i in range(2))
    target.load_weights(saved(fit(source), tmp_path, as_stock))
    assert snapshot([target(X)]) == snapshot([source(X)])
    assert target.optimizer.iterations.numpy() == 2
    assert state(fit(target)) == state(fit(source))


@each_kit
def test_state_that_waits_for_the_build_is_saved_again_whole(kit, tmp_path):
    source, middle, target = (kit.two_layers(kit.cls(0.1), seed=i) for i in range(3))
    middle.load_weights(saved(fit(source), tmp_path))
    target.load_weights(saved(middle, tmp_path))
    assert state(fit(target)) == state(fit(source))


def test_a_file_in_shards_still_says_whose_state_it_holds(tmp_path):
    source = fit(ADAM.two_layers(fusedopt.Adam(), frozen=0))
    source.save_weights(tmp_path / "model.weights.json", max_shard_size=1e-7)
    target = ADAM.two_layers(fusedopt.Adam(), seed=1)
    with pytest.warns(UserWarning, match="The rest is restored"):
        load(target, tmp_path / "model.weights.json", built=True)
    assert snapshot(slots(target)[4:]) == snapshot(slots(source))


def test_state_loads_into_every_replica(tmp_path):
    source = fit(ADAM.two_layers(fusedopt.Adam(0.1)))
    with mirrored().scope():
        target = ADAM.two_layers(fusedopt.Adam(0.1), seed=1)
        target.load_weights(saved(source, tmp_path))
    assert_close(fit(target).weights, fit(source).weights, 1e-5)
    first, second = (snapshot(x.value.values[i] for x in slots(target)) for i in range(2))
    assert first == second


@each_kit
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_checkpoint_from_before_unfreezing_restores_the_layer_that_trained(kit, frozen, tmp_path):
    source = fit(kit.two_layers(kit.cls(0.1), frozen))
    target = kit.two_layers(kit.cls(0.25), seed=1)
    target.load_weights(saved(source, tmp_path))
    lacking = f"It lacks the .* of \\S*{target.layers[frozen].name}/kernel"
    with pytest.warns(UserWarning, match=lacking) as caught:
        target.optimizer.build(target.trainable_variables)
    assert [warning.filename for warning in caught] == [__file__]
    assert snapshot(target.weights[::-1])[::-1] == snapshot(
        w for layer in source.layers for w in layer.weights
    )
    half = len(slots(source))
    halves = [slots(target)[:half], slots(target)[half:]]
    assert snapshot(halves[1 - frozen]) == snapshot(slots(source))
    start = getattr(target.optimizer, "initial_accumulator_value", 0)
    assert all(np.isin(x.numpy(), np.float32([0, start])).all() for x in halves[frozen])
    assert (target.optimizer.iterations.numpy(), target.optimizer.learning_rate.numpy()) == (
        2,
        0.25,
    )


@each_kit
@built_or_not
@pytest.mark.parametrize("scaled", [False, True])
def test_another_layers_state_of_the_same_shapes_is_not_taken(kit, built, scaled, tmp_path):
    optimizer = kit.cls(0.5, use_ema=True)
    if scaled:
        optimizer = kit.keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=2.0)
    source = fit(kit.two_layers(optimizer, frozen=0))
    target, fresh = (kit.two_layers(kit.cls(0.1, use_ema=True), frozen=1, seed=1) for _ in range(2))
    for ours, theirs in zip(fresh.layers, source.layers, strict=True):
        ours.set_weights(theirs.get_weights())
    if built:
        target.optimizer.build(target.trainable_variables)
    target.load_weights(saved(source, tmp_path))
    with pytest.warns(UserWarning, match="Nothing here matches its average.*starts afresh"):
        fit(target)
    assert state(target) == state(fit(fresh))


@each_kit
def test_a_built_optimizer_of_another_instance_resumes_without_a_warning(kit, tmp_path):
    source, target = (kit.two_layers(kit.cls(0.1, use_ema=True), seed=i) for i in range(2))
    target.optimizer.build(target.trainable_variables)
    target.load_weights(saved(fit(source), tmp_path))
    assert state(target) == state(source)
    assert state(fit(target)) == state(fit(source))


def test_a_traced_step_gets_no_average_by_guess(tmp_path):
    kit = ADAM
    source = fit(kit.two_layers(kit.cls(0.0, use_ema=True), frozen=0))
    target = fit(kit.two_layers(kit.cls(0.0, use_ema=True), frozen=1, seed=1))
    with pytest.warns(UserWarning, match="matched to the weights by their order"):
        target.load_weights(saved(source, tmp_path))
    assert_close(fit(target).layers[0].weights, source.layers[0].weights, 1e-6)


@each_kit
@pytest.mark.filterwarnings("ignore:.*matched to the weights by their order")
def test_a_traced_step_resumes_from_another_instances_file(kit, tmp_path):
    source, target = (fit(kit.two_layers(kit.cls(0.1, use_ema=True), seed=i)) for i in range(2))
    target.load_weights(saved(source, tmp_path))
    assert state(fit(target)) == state(fit(source))


@each_kit
@pytest.mark.parametrize("before", ["rate", "schedule"])
def test_a_saved_count_does_not_run_a_new_schedule_out(kit, before, tmp_path):
    def scheduled(steps, seed):
        rate = kit.keras.optimizers.schedules.CosineDecay(0.1, steps) if steps else 0.1
        return kit.two_layers(kit.cls(rate), seed=seed)

    source, target = fit(scheduled(9 * (before == "schedule"), 0)), scheduled(2, 1)
    target.load_weights(saved(source, tmp_path))
    with pytest.warns(UserWarning, match="another learning rate schedule"):
        fit(target)
    assert target.optimizer.iterations.numpy() == 2
    assert snapshot(target.weights) != snapshot(source.weights)
    same = scheduled(9 * (before == "schedule"), 2)
    same.load_weights(saved(source, tmp_path))
    assert state(fit(same)) == state(fit(source))


@built_or_not
@pytest.mark.parametrize("trained", [False, True])
def test_an_unbuilt_wrappers_dummy_rate_is_not_taken_for_the_optimizers(built, trained, tmp_path):
    source = ADAM.two_layers(fusedopt.Adam(0.25))
    inner = (fit(source) if trained else source).optimizer
    source.compile(fusedopt.LossScaleOptimizer(inner), "mse")
    target = load(ADAM.two_layers(fusedopt.Adam(0.25), seed=1), saved(source, tmp_path), built)
    assert snapshot(target.optimizer.variables)[: len(inner.variables)] == snapshot(inner.variables)


@each_kit
def test_compile_then_load_works_under_either_keras_wrapper(kit, tmp_path):
    def scaled(seed):
        wrapper = kit.keras.mixed_precision.LossScaleOptimizer(kit.cls(0.1), initial_scale=2.0)
        return kit.two_layers(wrapper, seed=seed, dtype="mixed_float16")

    source, target = fit(scaled(0)), scaled(1)
    target.load_weights(saved(source, tmp_path))
    assert state(fit(target)) == state(fit(source))


@each_kit
@built_or_not
def test_an_average_that_the_file_lacks_starts_from_the_loaded_weight(kit, built, tmp_path):
    source = fit(kit.two_layers(kit.cls(0.0)))
    target = kit.two_layers(kit.cls(0.0, use_ema=True), seed=1)
    with pytest.warns(UserWarning) as caught:
        load(target, saved(source, tmp_path), built)
    assert "It lacks the average of" in str(caught[0].message)
    assert_close(fit(target).weights, source.weights, 1e-6)


def tower(optimizer, widths, frozen):
    layers = [keras.layers.Dense(width) for width in widths]
    model = keras.Sequential([keras.Input((4,)), *layers])
    layers[0].trainable = not frozen
    model.compile(optimizer, "mse", jit_compile=False)
    return model


@built_or_not
@pytest.mark.parametrize("options", [{}, {"use_ema": True, "amsgrad": True}], ids=str)
def test_stocks_state_is_placed_where_shapes_leave_no_doubt(built, options, tmp_path):
    source = fit(tower(keras.optimizers.Adam(**options), [3, 4], frozen=True))
    target = tower(fusedopt.Adam(**options), [3, 4], frozen=False)
    with pytest.warns(UserWarning, match="The rest is restored"):
        load(target, saved(source, tmp_path), built)
    head = [x for x in slots(target) if f"{target.layers[1].name}_" in x.name]
    assert snapshot(head) == snapshot(slots(source))

    source = fit(tower(keras.optimizers.Adam(**options), [4, 4], frozen=True))
    target = tower(fusedopt.Adam(**options), [4, 4], frozen=False)
    with pytest.warns(UserWarning, match=r"a weight of shape \[4, 4\].*starts afresh"):
        load(target, saved(source, tmp_path), built)
    assert target.optimizer.iterations.numpy() == 0


@built_or_not
@pytest.mark.parametrize(
    "other", [fusedopt.LARS, lambda: keras.optimizers.SGD(0.5, 0.9), keras.optimizers.SGD]
)
def test_another_rules_state_is_dropped_with_a_warning(other, built, tmp_path):
    source, target = fit(ADAM.two_layers(other())), ADAM.two_layers(fusedopt.Adam(0.25), seed=1)
    with pytest.warns(UserWarning, match="starts afresh"):
        load(target, saved(source, tmp_path), built)
    assert snapshot(target.weights) == snapshot(source.weights)
    assert [float(np.abs(x.numpy()).max()) for x in target.optimizer.variables] == [0, 0.25] + 8 * [
        0
    ]


def test_a_saved_rate_that_replaces_the_compiled_one_warns_unless_one_is_set_after(tmp_path):
    path = saved(fit(ADAM.two_layers(fusedopt.Adam(0.5))), tmp_path)
    resumed, changed = (ADAM.two_layers(fusedopt.Adam(0.25), seed=1) for _ in range(2))
    resumed.load_weights(path)
    with pytest.warns(UserWarning, match="the saved learning rate, 0.5, in place of 0.25"):
        assert fit(resumed).optimizer.learning_rate.numpy() == 0.5
    derived = ADAM.two_layers(fusedopt.Adam(0.25), seed=1)
    derived.load_weights(path)
    with pytest.warns(UserWarning, match="the saved learning rate"):
        fit(derived, callbacks=[keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9)])
    changed.load_weights(path)
    changed.optimizer.learning_rate = 0.25
    assert fit(changed).optimizer.learning_rate.numpy() == 0.25


@each_adam
def test_a_model_frozen_after_training_opens_and_keeps_the_rest_of_its_state(kit, tmp_path):
    model = fit(kit.two_layers(kit.cls(0.1)))
    model.layers[0].trainable = False
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="Nothing here matches its momentum and velocity of"):
        loaded = kit.keras.models.load_model(tmp_path / "model.keras")
    model.compile(model.optimizer, "mse", jit_compile=False)
    assert snapshot(fit(loaded).weights) == snapshot(fit(model).weights)


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.discriminator, self.generator = (ADAM.two_layers(seed=i) for i in range(2))
        self.compile(jit_compile=False)
        self.optimizer = None
        self.d_optimizer, self.g_optimizer = fusedopt.Adam(0.1), fusedopt.LARS(0.1)
        self.built = True

    def train_step(self, data):
        for optimizer, part, sign in [
            (self.d_optimizer, self.discriminator, 1),
            (self.g_optimizer, self.generator, -1),
        ]:
            with tf.GradientTape() as tape:
                loss = sign * tf.reduce_mean(tf.tanh(self.discriminator(self.generator(data[0]))))
            optimizer.apply(tape.gradient(loss, part.weights), part.weights)
        return {"loss": loss}


def test_backup_and_restore_restarts_a_gan_with_two_optimizers(tmp_path):
    def interrupt(epoch, _):
        if epoch == 1:
            raise KeyboardInterrupt

    stop = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(Gan(), 2, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), stop])
    restarted = fit(Gan(), 2, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    ours, unbroken = (
        snapshot(gan.weights, gan.d_optimizer.variables, gan.g_optimizer.variables)
        for gan in (restarted, fit(Gan(), 2))
    )
    assert ours == unbroken


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_loss_scale_waits_for_the_build_too(run_eagerly, tmp_path):
    def scaled(seed):
        model = ADAM.two_layers(seed=seed, dtype="mixed_float16")
        wrapper = keras.optimizers.LossScaleOptimizer(fusedopt.Adam(0.1, epsilon=0.1), 8.0, 3)
        model.compile(wrapper, "mse", run_eagerly=run_eagerly, jit_compile=False)
        return model

    source, middle, target = fit(scaled(0), 2), scaled(1), scaled(2)
    assert source.optimizer.dynamic_scale.numpy() == 16
    middle.load_weights(saved(source, tmp_path))
    target.load_weights(saved(middle, tmp_path))
    assert state(fit(target)) == state(fit(source))


@built_or_not
def test_state_moves_between_runs_with_and_without_loss_scaling(built, tmp_path):
    plain = fit(ADAM.two_layers(fusedopt.Adam()))
    scaled = ADAM.two_layers(fusedopt.LossScaleOptimizer(fusedopt.Adam(), 8.0), seed=1)
    load(scaled, saved(plain, tmp_path), built)
    assert snapshot(scaled.optimizer.variables[4:]) == snapshot(plain.optimizer.variables)
    again = load(ADAM.two_layers(fusedopt.Adam(), seed=2), saved(fit(scaled), tmp_path), built)
    assert snapshot(scaled.optimizer.variables[4:]) == snapshot(again.optimizer.variables)


@pytest.mark.parametrize("wrap", [lambda x: x, fusedopt.LossScaleOptimizer])
def test_a_plain_dict_is_a_store(wrap):
    source, target = fit(ADAM.two_layers(wrap(fusedopt.Adam()))), wrap(fusedopt.Adam())
    source.optimizer.save_own_variables(store := {})
    target.load_own_variables(store)
    target.build(source.weights)
    assert snapshot(target.variables) == snapshot(source.optimizer.variables)


def test_a_subclasss_own_variables_wait_for_its_build(tmp_path):
    class Counting(fusedopt.Adam):
        def build(self, variables):
            if not self.built:
                super().build(variables)
                self.total = self.add_variable((), name="total")

    source, target = (ADAM.two_layers(Counting(), seed=i) for i in range(2))
    fit(source).optimizer.total.assign(7)
    assert state(load(target, saved(source, tmp_path), built=False)) == state(source)


def test_a_copy_of_a_trained_optimizer_goes_on_from_its_state():
    w, optimizer = [keras.Variable(1.0, name="w")], fusedopt.Adam(0.25)
    optimizer.apply([1.0], w)
    twin, copied = [keras.Variable(w[0].numpy())], copy.deepcopy(optimizer)
    optimizer.apply([-3.0], w)
    copied.apply([-3.0], twin)
    assert snapshot(twin, copied.variables) == snapshot(w, optimizer.variables)


@each_kit
@built_or_not
def test_set_weights_refuses_state_that_does_not_fit_on_a_clone_too(kit, built):
    w, source = [tf.Variable(x) for x in arrays(0, shapes=[(2,), (3,)])], kit.cls(use_ema=True)
    step(source, w, w)
    clone = kit.cls.from_config(source.get_config())
    if built:
        clone.build(w[::-1])
    before = snapshot(clone.variables)
    with pytest.raises(
        ValueError, match=r"has shape \(2,\)" if built else "first call `optimizer.b"
    ):
        clone.set_weights([x.numpy() for x in source.variables])
    assert snapshot(clone.variables) == before
