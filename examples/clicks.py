"""Trains a click model with large embedding tables, with stock Keras and with fusedopt.

    python examples/clicks.py            # Keras 3: Adagrad for the tables, and Adam for the rest
    python examples/clicks.py --servers  # tf-keras: Adagrad, with two servers and two workers

The clicks are generated, not real: each id has a hidden effect, and a few ids are very common.
"""

import argparse
import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import fusedopt
import keras
import numpy as np
import tensorflow as tf

FIELDS, WIDTH, BATCH = 4, 32, 1024
# Each server and worker runs this. Importing fusedopt gives it the ops.
SERVE = """
import ast, sys, fusedopt, tensorflow as tf
cluster, job, index = map(ast.literal_eval, sys.argv[1:])
tf.distribute.Server(cluster, job, index).join()
"""


def generated_clicks(rows: int, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    effects = np.random.default_rng(0).normal(size=(FIELDS, rows))
    random = np.random.default_rng(seed)
    ids = (random.zipf(1.1, (count, FIELDS)) - 1) % rows
    odds = np.exp(effects[range(FIELDS), ids].sum(1, keepdims=True))
    return ids.astype("int32"), (random.random((count, 1)) < odds / (1 + odds)).astype("float32")


def click_model(library: Any, rows: int) -> Any:
    library.utils.set_random_seed(0)
    layers, ids = library.layers, library.Input([FIELDS], dtype="int32")
    found = [layers.Embedding(rows, WIDTH, name=f"table_{k}")(ids[:, k]) for k in range(FIELDS)]
    hidden = layers.Dense(64, "relu")(layers.Concatenate()(found))
    return library.Model(ids, layers.Dense(1, "sigmoid")(hidden))


def train(name: str, model: Any, rows: int, steps: int) -> None:
    """Prints the time of a step after the first few, and the AUC on other clicks."""
    clicks = generated_clicks(rows, steps * BATCH, seed=1)
    data = tf.data.Dataset.from_tensor_slices(clicks).batch(BATCH, True).repeat().shuffle(steps, 0)
    model.fit(data, steps_per_epoch=4, shuffle=False, verbose=0)
    start = time.perf_counter()
    model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)
    milliseconds = 1e3 * (time.perf_counter() - start) / steps
    ids, labels = generated_clicks(rows, 20_000, seed=2)
    auc = keras.metrics.AUC()(labels, model(ids).numpy())
    print(f"{name:<10}{milliseconds:8.1f} ms a step    AUC {auc:.3f}", flush=True)


def on_one_machine(rows: int, steps: int) -> None:
    for name, module in [("stock", keras.optimizers), ("fusedopt", fusedopt)]:
        tables = {".*table_.*": module.Adagrad(0.5, 1e-4)}
        optimizers = keras.optimizers.OptimizerMap(module.Adam(3e-3), tables)
        model = click_model(keras, rows)
        model.compile(keras.optimizers.MultiOptimizer(optimizers), "binary_crossentropy")
        train(name, model, rows, steps)


@contextlib.contextmanager
def local_cluster() -> Iterator[tf.distribute.cluster_resolver.ClusterResolver]:
    """Starts two servers and two workers on this machine."""
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("localhost", 0))) for _ in range(4)]
        addresses = [f"localhost:{one.getsockname()[1]}" for one in free]
    cluster = {"ps": addresses[:2], "worker": addresses[2:]}
    with contextlib.ExitStack() as stack:
        for job, index in [("ps", 0), ("ps", 1), ("worker", 0), ("worker", 1)]:
            task = [sys.executable, "-c", SERVE, *map(repr, (cluster, job, index))]
            stack.callback(subprocess.Popen(task).kill)
        spec = tf.train.ClusterSpec(cluster)
        yield tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc")


def on_servers(rows: int, steps: int) -> None:
    import tf_keras

    with local_cluster() as resolver:
        shards = tf.distribute.experimental.partitioners.MinSizePartitioner(max_shards=2)
        strategy = tf.distribute.ParameterServerStrategy(resolver, shards)
        for name, module in [("stock", tf_keras.optimizers), ("fusedopt", fusedopt.tf_keras)]:
            with strategy.scope():
                model = click_model(tf_keras, rows)
                model.compile(module.Adagrad(0.03, 1e-4), "binary_crossentropy")
            train(name, model, rows, steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--servers", action="store_true", help="use tf-keras and parameter servers")
    parser.add_argument("--rows", type=int, default=200_000, help="of each table")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    print(f"Generated clicks: {FIELDS} tables of {arguments.rows:,} x {WIDTH}, batch {BATCH}.")
    (on_servers if arguments.servers else on_one_machine)(arguments.rows, arguments.steps)
