"""What was written against a release, or stored by one, works with this version."""

import ast
import inspect
import json
import pickle
import shutil
import tempfile
import zipfile

import fusedopt
import interfaces
import keras
import pytest
import tensorflow as tf
from fusedopt.saving import loading
from google.protobuf import text_format
from releases import each_release, releases, since
from support import run_python


@each_release
def test_an_op_gains_only_attrs_with_defaults_and_allowed_values(release):
    now = interfaces.op_list()
    then = text_format.Parse((release.folder / "ops.pbtxt").read_text(), type(now)())
    assert len(then.op) >= 8
    for old in then.op:
        [new] = [op for op in now.op if op.name == old.name]
        for op in (old, new):
            for part in (*op.input_arg, *op.output_arg, *op.attr):
                part.ClearField("description")
        assert (new.input_arg, new.output_arg) == (old.input_arg, old.output_arg)
        assert new.is_stateful == old.is_stateful
        # The generated wrappers take attrs by position too.
        kept, added = new.attr[: len(old.attr)], new.attr[len(old.attr) :]
        assert all(attr.HasField("default_value") for attr in added)
        for before, after in zip(old.attr, kept, strict=True):
            was, are = (x.allowed_values.list for x in (before, after))
            assert {*was.type, *was.s} <= {*are.type, *are.s}
            for attr in (before, after):
                attr.ClearField("allowed_values")
            assert after == before


def parameters(signature):
    """Returns the positional ones and the keyword ones, as (name, default), and `**kwargs`."""
    given = ast.parse(f"def f{signature}: pass").body[0].args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    pairs = zip(given.args + given.kwonlyargs, defaults + given.kw_defaults, strict=True)
    every = [(name.arg, default and ast.unparse(default)) for name, default in pairs]
    return every[: len(given.args)], set(every), bool(given.kwarg)


# The defaults that have changed on purpose. CHANGELOG.md has each one's upgrade step.
NEW_DEFAULTS = [
    ("", "clip_after_sum=False", "clip_after_sum=True"),
    ("Ftrl", "lazy=False", "lazy=True"),
    ("LARS", "=0.01", "=1.0"),
]


@each_release
def test_a_function_gains_only_arguments_with_defaults(release):
    now = interfaces.signatures()
    for name, signature in json.loads((release.folder / "signatures.json").read_text()).items():
        for where, old, new in NEW_DEFAULTS:
            signature = signature.replace(old, new) if name.endswith(where) else signature
        (positional, every, more), new = parameters(signature), parameters(now[name])
        assert new[0][: len(positional)] == positional, name
        assert every <= new[1] and more <= new[2], name
        assert all(default for _, default in new[1] - every), name


def new(release, name):
    return (release.program.OPTIMIZERS | getattr(release.program, "SWITCHED", {}))[name]()


def not_built(release, name):
    model = release.program.compiled(*new(release, name))
    model.compile(new(release, name)[0], "mse")
    return model


def resumed(release, name, file):
    model = not_built(release, name)
    model.load_weights(release.folder / file)
    model.optimizer.build(model.trainable_variables)
    return model


def from_keras_file(release, name):
    path = release.folder / f"{name}.keras"
    config = zipfile.Path(path, "config.json").read_text()
    newer = {
        "quantization_config": keras.layers.Embedding,
        "input_axes": keras.initializers.HeNormal,
    }
    if any(x in config and x not in inspect.signature(cls).parameters for x, cls in newer.items()):
        pytest.skip("This Keras cannot read the layers that a later Keras wrote.")
    return keras.saving.load_model(path)


def from_weights(release, name):
    model = release.program.compiled(*new(release, name))
    model.load_weights(release.folder / f"{name}.weights.h5")
    return model


def from_checkpoint(release, name):
    model = release.program.compiled(*new(release, name))
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    checkpoint.read(release.folder / name).assert_nontrivial_match().expect_partial()
    return model


def from_backup(release, name):
    model = not_built(release, name)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(release.folder / f"{name}.weights.h5", f"{folder}/latest.weights.h5")
        callback = keras.callbacks.BackupAndRestore(folder)
        callback.set_model(model)
        callback.on_train_begin()
    return model


def from_the_start(release, name):
    return release.program.trained(release.program.compiled(*new(release, name)))


@each_release
@pytest.mark.parametrize(
    "make", [from_keras_file, from_weights, from_checkpoint, from_backup, from_the_start]
)
def test_a_run_has_its_whole_state_and_goes_on_to_the_same_bits(release, make):
    for name in release.program.OPTIMIZERS:
        assert release.program.now_and_later(make(release, name)) == release.expected[name], name


@each_release
def test_an_optimizer_that_is_not_built_resumes_if_the_file_shows_the_same_run(release):
    """A `.keras` file has a config. Format 2 adds the variables' roles, and 3 the whole run."""
    names = release.program.OPTIMIZERS.keys()
    for suffix in ["keras", "weights.h5"] if release.format >= 2 else ["keras"]:
        for name in names if release.format >= 3 else names & {"adam", "adamw", "sgd", "rmsprop"}:
            model = resumed(release, name, f"{name}.{suffix}")
            assert release.program.now_and_later(model) == release.expected[name], (name, suffix)


@since(3)
def test_a_setting_that_was_assigned_during_the_run_comes_back(release):
    model = resumed(release, "lamb", "assigned.weights.h5")
    assert model.optimizer.beta_1 == 0.5
    assert release.program.now_and_later(model) == release.expected["assigned"]


@since(3)
@pytest.mark.parametrize("make", [from_keras_file, from_weights, from_checkpoint])
def test_a_run_under_the_switch_is_stocks_and_goes_on_to_the_same_bits(release, make):
    for name in release.program.SWITCHED:
        model = make(release, name)
        assert type(model.optimizer).__module__.startswith("keras.")
        fusedopt.enable()
        try:
            assert release.program.now_and_later(model) == release.expected[name], name
        finally:
            fusedopt.disable()


@since(3)
@pytest.mark.extended
def test_a_file_from_under_the_switch_opens_without_fusedopt(release):
    program = (
        "import sys, keras; sys.modules['fusedopt'] = None\n"
        "optimizer = keras.models.load_model(sys.argv[1]).optimizer\n"
        "print(optimizer.iterations.numpy(), len(optimizer.variables))"
    )
    printed = run_python("-c", program, release.folder / "switched_adamw.keras")
    assert printed.split()[-2:] == ["3", str(len(release.expected["switched_adamw"]["now"]) - 3)]


@since(3)
def test_a_pickle_opens(release):
    for name, optimizer in pickle.loads(
        (release.folder / "optimizers.pickle").read_bytes()
    ).items():
        model = release.program.trained(release.program.compiled(optimizer, new(release, name)[1]))
        assert release.program.now_and_later(model) == release.expected[name], name


@each_release
@pytest.mark.parametrize("function", ["step", "compiled_step"])
def test_a_saved_model_goes_on_to_the_same_bits(release, function):
    trainer = tf.saved_model.load(release.folder / "saved_model")
    result = getattr(trainer, function)(-tf.ones([2, 3]))
    assert result.numpy().tolist() == release.expected["saved_model"]


@releases(lambda release: release.format < 3)
def test_a_pickle_that_names_an_earlier_module_opens(release):
    for name in json.loads((release.folder / "signatures.json").read_text()).keys() & {
        *fusedopt.keras.optimizers.__all__
    }:
        optimizer = getattr(fusedopt, name)(0.5)
        # They had the same modules, in another package.
        old = pickle.dumps(optimizer, 2).replace(b"cfusedopt.keras.opt", b"cfusedopt.opt")
        assert b"cfusedopt.optimizers." in old
        assert pickle.loads(old).get_config() == optimizer.get_config()


@each_release
def test_reading_the_config_does_not_disturb_the_reading_of_the_weights(release):
    with zipfile.ZipFile(next(release.folder.glob("*.keras"))) as archive:
        archive.open("model.weights.h5").read(8)
        position = archive.fp.tell()
        assert "class_name" in loading.File(archive=archive).config()
        assert archive.fp.tell() == position
