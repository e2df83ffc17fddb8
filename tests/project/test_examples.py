"""The examples, briefly."""

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.long


def test_the_example_learns_the_digits_with_every_optimizer():
    table = run_python(ROOT / "examples/digits.py", "--epochs", 3).splitlines()[-4:]
    accuracies = [float(row.split("%")[0].split()[-1]) for row in table]
    assert min(accuracies) > 90


def test_8_and_16_bit_runs_end_near_float32_where_stock_keras_does_not_learn(tmp_path):
    plot = tmp_path / "loss.png"
    printed = run_python(
        ROOT / "examples/language_model.py", "--steps", 100, "--seeds", 1, "--plot", plot
    )
    stock, full, *narrow, stuck = (float(row.split()[-1]) for row in printed.splitlines()[1:])
    assert all(abs(loss / full - 1) < 0.01 for loss in [stock, *narrow])
    assert (len(narrow), full < 3, stuck > 4) == (4, True, True)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_compared_optimizers_learn_and_our_schedule_free_one_beats_stocks():
    printed = run_python(ROOT / "examples/compare_optimizers.py", "--steps", 100, "--seeds", 1)
    *others, stock, ours = (float(row.split()[-1]) for row in printed.splitlines()[1:])
    assert len(others) == 3 and all(loss < 3.5 for loss in [*others, ours])
    # Stock's `beta_1` has no effect on TensorFlow, so it learns too slowly for that bound.
    assert ours < stock < 4


@pytest.mark.parametrize("flags", [[], ["--servers"]], ids=["one machine", "servers"])
def test_the_click_model_learns_as_with_stock_keras(flags):
    printed = run_python(ROOT / "examples/clicks.py", "--rows", 1000, *flags)
    stock, ours = (float(row.split()[-1]) for row in printed.splitlines()[1:])
    assert ours > max(0.7, stock - 0.02)
