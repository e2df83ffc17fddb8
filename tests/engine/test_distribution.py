"""Under tf.distribute, a step matches stock Keras or is refused.

A worker of the multi-worker test is this file, as a script.
"""

import concurrent.futures
import json
import socket

import fusedopt
import keras
import numpy as np
import pytest
import stock
import tensorflow as tf
from kits import each_kit, step
from support import arrays, assert_close, mirrored, run_python, snapshot, variables

pytestmark = pytest.mark.extended

SETTINGS = {"AdamW": {"epsilon": 0.1}, "LARS": {"trust_coefficient": 0.1}}
SHAPES = [(5, 3), (7,)]


def copies(weights):
    return [snapshot(w.value.values[replica] for w in weights) for replica in range(2)]


def run_steps(strategy, cls, wrap=tf.function):
    """Gives each replica other gradients. Epsilon and decay make their scale matter."""
    with strategy.scope():
        w = [keras.Variable(x) for x in arrays(0, shapes=SHAPES)]
        optimizer = cls(0.1, weight_decay=0.5, **SETTINGS[cls.__name__])
        optimizer.build(w)

    def step():
        share = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, "float32")
        optimizer.apply([tf.sin(x + share) for x in w], w)

    run = wrap(lambda: strategy.run(step))
    for _ in range(4):
        run()
    return w + optimizer.variables, run


def run_scaled(strategy, inner, wrappers=fusedopt, culprits=(None, 1, None, 0, None), **clip):
    """At each step, the replica that `culprits` names has an infinite gradient.

    A lone replica takes the sum of what two would.
    """
    if inner is fusedopt:
        clip["clip_after_sum"] = False  # As stock's, with which it is compared.
    with strategy.scope():
        w = [keras.Variable(x, aggregation="mean") for x in arrays(0, shapes=SHAPES)]
        w[1].constraint = stock.Shrink()
        optimizer = wrappers.LossScaleOptimizer(
            inner.AdamW(0.1, epsilon=0.1, use_ema=True, **clip), 64.0
        )
        optimizer.build(w)

    def step(culprit):
        replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, "int32")
        shares = [tf.cast(replica, "float32")] if strategy.num_replicas_in_sync > 1 else [0.0, 1.0]
        grads = [optimizer.scale_loss(sum(tf.sin(x + share) for share in shares)) for x in w]
        grads[1] *= tf.where(tf.equal(replica, culprit), np.inf, 1.0)
        optimizer.apply(grads, w)

    run = tf.function(lambda culprit: strategy.run(step, [culprit]))
    for culprit in culprits:
        run(tf.constant(-1 if culprit is None else culprit))
    return w + optimizer.inner_optimizer.variables, optimizer.dynamic_scale, run


def without_the_bad_steps(**clip):
    # Older versions of Keras cannot overwrite weights with their averages on several replicas.
    strategy = tf.distribute.get_strategy() if "ema_overwrite_frequency" in clip else mirrored()
    return run_scaled(strategy, stock, keras.optimizers, [None] * 3, **clip)[0]


@pytest.mark.parametrize(
    ("inner", "clip"),
    [
        (fusedopt, {"ema_overwrite_frequency": 2}),
        (fusedopt, {"clipvalue": 0.5}),
        (fusedopt, {"clipnorm": 1.0}),
        (stock, {}),
    ],
    ids=["plain", "clipvalue", "clipnorm", "stock inside"],
)
def test_an_infinity_on_either_replica_skips_the_step_on_both(inner, clip):
    ours, scale, run = run_scaled(mirrored(), inner, **clip)
    assert_close(ours, without_the_bad_steps(**clip), 1e-5)
    assert copies([*ours, scale])[0] == copies([*ours, scale])[1]
    assert scale.numpy() == 16
    if inner is fusedopt:  # Each replica's update, and its pass over the averages, is in no `cond`.
        graph = run.get_concrete_function(tf.constant(0)).graph
        assert sum(op.type == "Fusedopt>Apply" for op in graph.get_operations()) == 4


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["graph", "eager"])
def test_strategy_run_follows_stock_keras(name, wrap):
    ours, _ = run_steps(mirrored(), getattr(fusedopt, name), wrap)
    assert_close(ours, run_steps(mirrored(), getattr(stock, name))[0], 1e-5)
    assert copies(ours)[0] == copies(ours)[1]


def test_gradients_are_reduced_once_and_one_op_runs_on_each_device():
    def operations(cls):
        return run_steps(mirrored(), cls)[1].get_concrete_function().graph.get_operations()

    ours, theirs = operations(fusedopt.AdamW), operations(stock.AdamW)
    assert sorted(op.device[-5:] for op in ours if "Fusedopt" in op.type) == ["CPU:0", "CPU:1"]
    sums = [sum(op.type in ("AddN", "CollectiveReduceV2") for op in ops) for ops in (ours, theirs)]
    assert sums[0] == sums[1] > 0


@pytest.mark.parametrize(
    "new",
    [
        lambda module: module.AdamW(
            0.01,
            use_ema=True,
            global_clipnorm=0.1,
            **({"clip_after_sum": False} if module is fusedopt else {}),
        ),
        lambda module: keras.optimizers.LossScaleOptimizer(
            module.LARS(0.1, weight_decay=0.1, trust_coefficient=0.1)
        ),
    ],
    ids=["AdamW", "LARS"],
)
def test_fit_follows_stock_keras(new):
    def fit(module):
        keras.utils.set_random_seed(0)
        with mirrored().scope():
            layers = [keras.layers.Embedding(9, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
            model.compile(new(module), "mse")
        tokens = np.random.default_rng(0).integers(9, size=(32, 2))
        model.fit(tokens, tokens[:, :1] / 9, batch_size=8, epochs=2, shuffle=False, verbose=0)
        return model.weights

    ours = fit(fusedopt)
    assert_close(ours, fit(stock), 1e-5)
    assert copies(ours)[0] == copies(ours)[1]


def run_narrow(strategy, lazy=False, dtype="bfloat16"):
    """Each replica has other rows of a table. Small whole numbers add up exactly."""
    with strategy.scope():
        w = [keras.Variable(np.ones(shape), dtype=dtype) for shape in [(9, 50), (200,)]]
        optimizer = fusedopt.AdamW(0.001, state_dtype="bfloat16", lazy=lazy, master_weights=lazy)
        optimizer.build(w)
    shares = 2 // strategy.num_replicas_in_sync

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        rows = [tf.cast(replica, "int32") + share + np.int32([0, 1, 1]) for share in range(shares)]
        table = tf.IndexedSlices(tf.ones([3 * shares, 50], dtype), tf.concat(rows, 0))
        optimizer.apply([table, shares * tf.ones([200], dtype)], w)

    run = tf.function(lambda: strategy.run(step))
    for _ in range(3):
        run()
    return w + optimizer.variables


@pytest.mark.parametrize("lazy", [False, True])
def test_replicas_round_and_sum_rows_as_one_device_does(lazy):
    alone = snapshot(run_narrow(tf.distribute.get_strategy(), lazy))
    assert copies(run_narrow(mirrored(), lazy)) == [alone, alone]


@pytest.mark.parametrize(("size", "scale"), [(2.0**-10, 2.0**20), (40_000.0, 1.0)])
def test_a_sum_outside_float16s_range_is_kept(size, scale):
    with mirrored().scope():
        w = keras.Variable([0.0], dtype="float16")
        optimizer = fusedopt.LossScaleOptimizer(fusedopt.LARS(scale / size), scale)
        optimizer.build([w])
    mirrored().run(lambda: optimizer.apply([tf.constant([size], "float16")], [w]))
    assert_close([w], [[-2]], 4e-3)


def test_a_skipped_step_does_not_average_equal_replicas():
    with mirrored().scope():
        w = [keras.Variable([3e38], aggregation="sum") for _ in range(2)]
        w[0].constraint, w[1].overwrite_with_gradient = keras.constraints.NonNeg(), True
        optimizer = fusedopt.LossScaleOptimizer(fusedopt.Adam())
        optimizer.build(w)
    before = copies(w)
    mirrored().run(lambda: optimizer.apply([[np.inf], [1.0]], w))
    assert copies(w) == before


@each_kit
def test_a_plain_compile_is_safe_when_only_the_second_replica_overflows(kit):
    kit.keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        with mirrored().scope():
            layer = kit.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
            model = kit.keras.Sequential([kit.keras.Input((1,)), layer])
            # Only SGD's step grows with the gradient, which is 1e4.
            model.compile(kit.cls(1e-6 if kit.cls.RULE == "sgd" else 0.1), "mse")
    finally:
        kit.keras.mixed_precision.set_global_policy("float32")
    data = np.array([[0.1], [100]]), np.zeros([2, 1])
    model.fit(*data, batch_size=2, shuffle=False, verbose=0)
    assert model.get_weights() == [1]
    # The scale comes down, so the run does not stand still either.
    model.fit(*(np.tile(x, [20, 1]) for x in data), batch_size=2, shuffle=False, verbose=0)
    assert 0 < model.get_weights()[0] < 1


def test_a_subclass_of_keras_wrapper_skips_for_either_replica_too():
    ours, scale, _ = run_scaled(mirrored(), fusedopt, wrappers=stock)
    assert_close(ours, without_the_bad_steps(), 1e-5)
    assert scale.numpy() == 16


def test_keras_wrapper_becomes_ours_only_around_our_optimizers():
    wrapper = keras.optimizers.LossScaleOptimizer
    assert type(wrapper(keras.optimizers.Adam())) is wrapper
    assert type(wrapper(inner_optimizer=fusedopt.LARS())) is fusedopt.LossScaleOptimizer
    if hasattr(keras.optimizers, "MultiOptimizer"):
        both = keras.optimizers.OptimizerMap(keras.optimizers.SGD(), {"head": fusedopt.Adam()})
        assert type(wrapper(keras.optimizers.MultiOptimizer(both))) is fusedopt.LossScaleOptimizer


DTYPES = ["float32", "bfloat16", "float64", "float16"]


def mixed_step(kit, strategy):
    with strategy.scope():
        w = [kit.variable(tf.ones([3], dtype), dtype=dtype) for dtype in DTYPES]
        optimizer = kit.new(0.25, epsilon=0.5)
        optimizer.build(w)

    def train():
        share = 2 / strategy.num_replicas_in_sync
        step(optimizer, [tf.fill([3], tf.constant(share, x)) for x in DTYPES], w)

    return w, lambda: strategy.run(train)


@each_kit
@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["graph", "eager"])
def test_variables_of_mixed_dtypes_train_as_on_one_device(kit, wrap):
    results = []
    for strategy in (mirrored(), tf.distribute.get_strategy()):
        w, run = mixed_step(kit, strategy)
        wrap(run)()
        results.append(snapshot(w))
    assert results[0] == results[1] != snapshot(tf.ones([3], dtype) for dtype in DTYPES)


@each_kit
def test_nccl_is_given_only_dtypes_that_it_can_reduce(kit):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.NcclAllReduce())
    graph = tf.function(mixed_step(kit, strategy)[1]).get_concrete_function().graph
    reduced = {op.get_attr("T") for op in graph.get_operations() if op.type == "NcclAllReduce"}
    assert reduced == {tf.float32, tf.float64}


def test_one_device_strategy_follows_stock_keras():
    strategy = tf.distribute.OneDeviceStrategy("CPU:1")
    assert_close(run_steps(strategy, fusedopt.AdamW)[0], run_steps(strategy, stock.AdamW)[0], 1e-5)


@pytest.mark.long
def test_two_workers_follow_stock_keras_and_each_other():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{one.getsockname()[1]}" for one in (a, b)]}

    def work(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return run_python(
            __file__, TF_CONFIG=config, CUDA_VISIBLE_DEVICES="-1", no_proxy="127.0.0.1"
        )

    with concurrent.futures.ThreadPoolExecutor() as pool:
        first, second = pool.map(work, range(2))
    assert first == second
    *lines, scaled, around_stock, narrow = first.splitlines()
    assert narrow == b"".join(snapshot(run_narrow(mirrored(), True, "float32"))).hex()
    for line in (scaled, around_stock):
        assert_close(json.loads(line), without_the_bad_steps(clipvalue=0.5), 1e-5)
    for name, line in zip(SETTINGS, lines, strict=True):
        op_count, values = json.loads(line)
        assert op_count == 1
        assert_close(values, run_steps(mirrored(), getattr(stock, name))[0], 1e-5)


def test_a_strategy_that_shares_variables_is_refused_by_name():
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        w, optimizer = tf.Variable(1.0), fusedopt.Adam()
    with pytest.raises(NotImplementedError, match="CentralStorageStrategy"):
        strategy.run(lambda: optimizer.apply([1.0], [w]))


def test_a_variable_made_outside_the_scope_is_not_updated_once_for_each_replica():
    w, optimizer = tf.Variable(1.0, name="outside"), fusedopt.Adam()
    optimizer.build([w])
    with pytest.raises(ValueError, match="replicas would share `outside"):
        mirrored().run(lambda: optimizer.apply([1.0], [w]))
    assert w.numpy() == 1


def test_an_optimizer_made_outside_the_scope_does_not_count_each_step_twice():
    optimizer = fusedopt.Adam(name="outside")
    with mirrored().scope():
        w = tf.Variable(1.0)
    optimizer.build([w])
    with pytest.raises(ValueError, match="replicas would share the optimizer `outside`"):
        mirrored().run(lambda: optimizer.apply([1.0], [w]))
    assert w.numpy() == 1


def test_a_mirrored_variable_is_not_updated_on_one_replica_alone():
    with mirrored().scope():
        (w, slot), optimizer = variables([1.0, 0.0]), fusedopt.Adam()
        optimizer.build([w])
    with pytest.raises(ValueError, match="is mirrored"):
        optimizer.apply([1.0], [w])
    with pytest.raises(ValueError, match=r"`params\[0\]` is mirrored"):
        fusedopt.ops.apply_lars([w], [1.0], [slot], lr=1.0)
    assert [copy.numpy() for copy in w.values] == [1, 1]


if __name__ == "__main__":
    workers = tf.distribute.MultiWorkerMirroredStrategy()
    for name in SETTINGS:
        state, run = run_steps(workers, getattr(fusedopt, name))
        operations = run.get_concrete_function().graph.get_operations()
        count = sum("Fusedopt" in op.type for op in operations)
        print(json.dumps([count, [x.numpy().tolist() for x in state]]))
    for inner in (fusedopt, stock):
        values = run_scaled(workers, inner, clipvalue=0.5)[0]
        print(json.dumps([x.numpy().tolist() for x in values]))
    print(b"".join(snapshot(run_narrow(workers, True, "float32"))).hex())
