"""A user's program for release 0.3.0. It wrote the files beside it, and none may change."""

import functools
import hashlib
import json
import pathlib
import pickle

import fusedopt
import interfaces
import keras
import numpy as np
import tensorflow as tf
from fusedopt import ops

HERE = pathlib.Path(__file__).parent
TABLE = [256, 16]  # The least that gets 8-bit state.
SETTINGS = {
    "AdamW": {"state_dtype": "int8", "seed": 3, "skip_nonfinite": True, "statistics": True},
    "Adam": {"state_dtype": "int8", "master_weights": True, "lazy": True},
    "SGD": {"momentum": 0.5, "nesterov": True, "clipnorm": 2.0, "clip_after_sum": False},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adagrad": {"state_dtype": "int8", "gradient_accumulation_steps": 2, "lazy": True},
    "Adadelta": {"state_dtype": "bfloat16"},
    "Adamax": {"maximize": True},
    "Nadam": {"gradient_accumulation_steps": 2, "use_ema": True},
    "Ftrl": {"l1_regularization_strength": 0.125},
    "Lion": {"state_dtype": "int8", "weight_decay": 0.25},
    "Lamb": {"weight_decay": 0.25},
    "Adafactor": {},
    "RowwiseAdagrad": {"initial_accumulator_value": 0.5},
    "LARS": {"weight_decay": 0.25},
    # Newton-Schulz steps use TensorFlow's product, whose last bits depend on the machine.
    "Muon": {"ns_steps": 0, "exclude_layers": ["table"], "flatten_kernels": True},
    "ScheduleFreeAdamW": {"warmup_steps": 2, "weight_decay": 0.25},
}


def new(name):
    optimizer = getattr(fusedopt, name)(0.125, **SETTINGS[name])
    return optimizer, "bfloat16" if optimizer.master_weights else "float32"


def with_selections():
    optimizer = fusedopt.AdamW(fusedopt.schedules.PiecewiseConstantDecay([4], [0.125, 0.25]), 0.25)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.scale_learning_rate(0.5, var_names=["table"])
    return optimizer, "float32"


def with_loss_scale(package=fusedopt):
    inner = package.SGD(0.125, momentum=0.5)
    return package.LossScaleOptimizer(inner, 4.0, dynamic_growth_steps=2), "float32"


OPTIMIZERS = {name.lower(): functools.partial(new, name) for name in SETTINGS}
OPTIMIZERS |= {"selections": with_selections, "loss_scale": with_loss_scale}
TF_KERAS_OPTIMIZERS = ["AdamW", "SGD", "Adafactor", "RowwiseAdagrad", "Muon", "ScheduleFreeAdamW"]
# Stock optimizers, which take their steps under the switch.
SWITCHED = {
    "switched_adamw": lambda: (keras.optimizers.AdamW(0.125, use_ema=True), "float32"),
    "switched_loss_scale": lambda: with_loss_scale(keras.optimizers),
}


def compiled(optimizer, dtype="float32", keras=keras):
    shape = TABLE if getattr(optimizer, "state_dtype", None) == "int8" else [5, 3]
    table = keras.layers.Embedding(*shape, name="table", dtype=dtype)
    head = keras.layers.Dense(2, name="head", dtype=dtype)
    model = keras.Sequential([keras.Input([1], dtype="int32"), table, head], name="model")
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def pattern(shape, dtype, start):
    """Eighths, which every dtype holds."""
    return tf.cast(
        (np.arange(start, start + np.prod(shape)) * 5 % 17 - 8).reshape(shape) / 8, dtype
    )


def train(model):
    weights, has_two_points = model.trainable_variables, hasattr(model.optimizer, "eval")
    if has_two_points:
        model.optimizer.train()
    for step in range(3):
        grads = [pattern(w.shape, w.dtype, step) for w in weights]
        grads[0] = tf.IndexedSlices(grads[0][:3], tf.constant([4, step, 4]), tf.shape(grads[0]))
        model.optimizer.apply_gradients(zip(grads, weights, strict=True))
    if has_two_points:
        model.optimizer.eval()


def digest(x):
    return hashlib.sha256(np.asarray(x.numpy(), np.float64).tobytes()).hexdigest()[:12]


def state(model):
    return [*map(digest, model.trainable_variables + model.optimizer.variables)]


class Trainer(tf.Module):
    """Holds `Apply` with every rule, 8-bit slots and an accumulator, and the ops of Muon."""

    def __init__(self):
        self.w = tf.Variable(pattern([5, 3], "float32", 0))
        self.slots = [tf.Variable(tf.ones([5, 3])) for _ in range(15)]
        self.factors = [tf.Variable(tf.zeros([size])) for size in (5, 5, 3)]
        self.codes = [tf.Variable(tf.zeros([17], tf.int8)) for _ in range(2)]
        self.count = tf.Variable(0, dtype="int64")
        self.optimizers = [new(name)[0] for name in ("Muon", "ScheduleFreeAdamW")]
        for optimizer in self.optimizers:
            optimizer.build([self.w])
        signature = [tf.TensorSpec([2, 3])]
        self.step = tf.function(self._step, signature)
        self.compiled_step = tf.function(self._step, signature, jit_compile=True)

    def _step(self, rows):
        w, slots, step = self.w, iter(self.slots), self.count.assign_add(1)
        grad = tf.IndexedSlices(rows, tf.constant([3, 1]), tf.constant([5, 3]))
        ops.fused_adamw(w, grad, *self.codes, step=step, lr=0.125, seed=1)
        for name in ("sgd", "rmsprop", "adagrad", "lion"):
            getattr(ops, f"apply_{name}")(w, grad, next(slots), lr=0.125)
        for name in ("adadelta", "adamax", "lamb", "ftrl"):
            getattr(ops, f"apply_{name}")(w, grad, next(slots), next(slots), lr=0.125, step=step)
        ops.apply_nadam(w, grad, next(slots), next(slots), lr=0.125, step=step)
        ops.apply_rowwise_adagrad(w, grad, self.factors[0], lr=0.125)
        ops.apply_adafactor(w, grad, *self.factors[1:], lr=0.125, step=step)
        scalars = {"lr": 0.125, "momentum": 0, "accumulated": 2 * (1 - step % 2)}
        library = tf.load_op_library(fusedopt.library_path())
        library.fusedopt_apply(
            rule="sgd",
            var=[w.handle],
            grad=[tf.convert_to_tensor(grad)],
            indices=[],
            state=[next(slots).handle],
            state_names=["gradient_accumulator"],
            scalars=[*(tf.cast(x, tf.float64) for x in scalars.values()), rows],
            scalar_names=[*scalars, "after"],
            options=[],
        )
        for optimizer in self.optimizers:
            optimizer.apply([grad], [w])
        square = library.fusedopt_symmetric_product(rows[None], rows[None])
        results = w, square, ops.foreach_norm(self.slots + self.factors)
        return tf.concat([tf.reshape(x, [-1]) for x in results], 0)


def trained(model):
    for w in model.trainable_variables:
        w.assign(pattern(w.shape, w.dtype, 7))
    train(model)
    return model


def now_and_later(model):
    now = state(model)
    train(model)
    return {"now": now, "later": state(model)}


def stored(name, make):
    model = trained(compiled(*make()))
    model.save(HERE / f"{name}.keras")
    model.save_weights(HERE / f"{name}.weights.h5")
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(HERE / name)
    return now_and_later(model)


def main():
    import tf_keras

    expected = {name: stored(name, make) for name, make in OPTIMIZERS.items()}
    fusedopt.enable()
    expected |= {name: stored(name, make) for name, make in SWITCHED.items()}
    fusedopt.disable()
    model = trained(compiled(*new("Lamb")))
    model.optimizer.beta_1 = 0.5
    model.save_weights(HERE / "assigned.weights.h5")
    expected["assigned"] = now_and_later(model)
    optimizers = {name: make()[0] for name, make in OPTIMIZERS.items()}
    (HERE / "optimizers.pickle").write_bytes(pickle.dumps(optimizers))
    for name in TF_KERAS_OPTIMIZERS:
        optimizer = getattr(fusedopt.tf_keras, name)(0.125, **SETTINGS[name])
        model = trained(compiled(optimizer, keras=tf_keras))
        model.save(HERE / f"tf_keras_{name}.keras")
        expected[f"tf_keras_{name}"] = now_and_later(model)
    trainer = Trainer()
    trainer.step(tf.ones([2, 3]))
    tf.saved_model.save(trainer, HERE / "saved_model")
    expected["saved_model"] = trainer.step(-tf.ones([2, 3])).numpy().tolist()
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")
    (HERE / "ops.pbtxt").write_text(str(interfaces.op_list()))
    (HERE / "signatures.json").write_text(json.dumps(interfaces.signatures(), indent=1) + "\n")


if __name__ == "__main__":
    main()
