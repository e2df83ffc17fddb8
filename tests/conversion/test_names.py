"""`fusedopt` stands in for `keras.optimizers`, and stock Keras takes our configs."""

import importlib.metadata

import fusedopt
import keras
import numpy as np
import pytest
from kits import Kit, X, each_keras, fit
from rules import TABLE
from support import needs_multi, run_python

STOCK = Kit(keras, None)


class Own(keras.optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        self.calls = self.add_variable((), name="calls")

    def update_step(self, gradient, variable, learning_rate):
        self.calls.assign_add(1)
        super().update_step(gradient, variable, learning_rate)


def package_of(kit):
    return fusedopt.tf_keras if kit.is_legacy else fusedopt


@each_keras("Adam")
def test_every_public_name_of_keras_optimizers_is_ours_too(kit):
    for name in (x for x in dir(kit.keras.optimizers) if not x.startswith("_")):
        stocks, ours = getattr(kit.keras.optimizers, name), getattr(package_of(kit), name)
        assert ours is stocks or callable(ours)
    assert isinstance(kit.cls(), package_of(kit).Optimizer)
    with pytest.raises(AttributeError, match="has no attribute 'Adamw'"):
        package_of(kit).Adamw  # noqa: B018


def test_the_version_is_the_distributions():
    assert fusedopt.__version__ == importlib.metadata.version("fusedopt")


@each_keras("Adam")
def test_get_and_deserialize_make_fused_optimizers(kit):
    ours, stock = package_of(kit), kit.keras.optimizers.Adam(0.5, beta_1=0.25)
    assert type(ours.get("adam")) is kit.cls and ours.get(stock) is stock
    for make in (ours.get, ours.deserialize):
        for source in (stock, kit.cls(0.5, beta_1=0.25)):
            made = make(ours.serialize(source))
            assert (type(made), made.beta_1) == (kit.cls, 0.25)
    with pytest.raises(ValueError):
        ours.get("nothing")


def test_get_keeps_what_has_no_twin_and_looks_inside_a_wrapper():
    assert fusedopt.get(None) is None
    assert type(fusedopt.deserialize(fusedopt.serialize(Own()), {"Own": Own})) is Own
    assert type(fusedopt.get("adam_w")) is fusedopt.AdamW
    config = fusedopt.serialize(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
    assert type(fusedopt.deserialize(config).inner_optimizer) is fusedopt.SGD


@each_keras("Adam")
def test_a_config_with_our_defaults_is_stocks(kit):
    for name in [x.name for x in TABLE if hasattr(kit.keras.optimizers, x.name)]:
        ours, stocks = (getattr(x, name)(name="x") for x in (package_of(kit), kit.keras.optimizers))
        assert ours.get_config() == stocks.get_config()


def test_a_config_keeps_what_is_not_a_default():
    class Lazy(fusedopt.Adam):
        def __init__(self, **arguments):
            super().__init__(**{"lazy": True} | arguments)

    settings = {"lazy": False, "clip_after_sum": False, "seed": 3, "state_dtype": "bfloat16"}
    for cls in (fusedopt.Ftrl, Lazy):
        again = cls.from_config(cls(**settings).get_config())
        assert {name: getattr(again, name) for name in settings} == settings


def test_without_fusedopt_custom_objects_open_a_file_and_it_resumes(tmp_path):
    model = fit(STOCK.two_layers(fusedopt.AdamW(0.05)))
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X)
    program = """if True:
        import sys, warnings
        sys.modules["fusedopt"] = None
        import keras, numpy as np
        warnings.simplefilter("error", UserWarning)
        model = keras.models.load_model("model.keras", {"fusedopt>AdamW": keras.optimizers.AdamW})
        model.train_on_batch(x := np.load("x.npy"), x)
        np.save("y.npy", model(x))
    """
    run_python("-c", program, cwd=tmp_path)
    model.train_on_batch(X, X)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(X), 1e-4, 1e-5)


@needs_multi
@pytest.mark.parametrize("is_in_place", [True, False])
def test_fuse_and_unfuse_leave_in_a_multi_optimizer_what_has_no_twin(is_in_place):
    def new():
        mapping = keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.05), {".*bias": Own(0.05)})
        return fit(STOCK.two_layers(keras.optimizers.MultiOptimizer(mapping)))

    model, stayed = new(), new()
    for convert, adam in [(fusedopt.fuse, fusedopt.Adam), (fusedopt.unfuse, keras.optimizers.Adam)]:
        if is_in_place:
            convert(model)
        else:
            model.compile(convert(model.optimizer), "mse", jit_compile=False)
        assert [*map(type, model.optimizer.optimizers)] == [Own, adam]
        np.testing.assert_allclose(fit(model)(X), fit(stayed)(X), 1e-4, 1e-5)
    assert model.optimizer.optimizers[0].calls.numpy() == 12
