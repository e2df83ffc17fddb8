"""The wheel that `make wheel` built."""

import email
import zipfile

import pytest
import tensorflow as tf
from installing import Environment
from support import ROOT

pytestmark = pytest.mark.extended

MINOR = ".".join(tf.__version__.split(".")[:2])


def wheel():
    [path] = ROOT.glob("dist/fusedopt-*+tf*-py3-none-linux_*.whl")
    return path


def test_it_holds_the_typed_package_and_requires_only_its_tensorflow_keras_and_numpy():
    with zipfile.ZipFile(wheel()) as archive:
        [info] = {name.split("/")[0] for name in archive.namelist()} - {"fusedopt"}
        held = {"fusedopt/libfusedopt.so", "fusedopt/py.typed", f"{info}/licenses/LICENSE"}
        assert held < set(archive.namelist())
        metadata = email.message_from_bytes(archive.read(f"{info}/METADATA"))
    *others, tensorflow = metadata.get_all("Requires-Dist")[:4]
    assert metadata.get_all("Requires-Dist")[4:] == ["numpy<2.6"] * (MINOR == "2.20")
    assert others == ["keras>=3.12", "numpy", "packaging"]  # Keras needs both of those too.
    assert metadata["License-Expression"] == "Apache-2.0"
    assert tensorflow in (f"tensorflow=={MINOR}.*", f"tensorflow-cpu=={MINOR}.*")


@pytest.mark.long
def test_it_trains_in_an_empty_environment(tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheel())
    environment.assert_trains()
