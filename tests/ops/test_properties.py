"""Seeded random lists, sizes, dtypes and per-tensor hyperparameters, against float64."""

import numpy as np
import pytest
import tensorflow as tf
from rules import each_rule
from support import ROUNDING, arrays, snapshot, variables

pytestmark = pytest.mark.usefixtures("device")

# Vectors, the GPU's tile and the CPU's.
BOUNDARIES = [4, 8, 16, 32, 512, 4096, 1 << 16, 3 << 16]
SIZES = [0, 1, 100, *(edge + offset for edge in BOUNDARIES for offset in (-1, 0, 1))]
# Weight and slot dtypes.
FORMATS = [
    ("float32", "float32"),
    ("float32", "bfloat16"),
    ("float64", "float64"),
    ("float16", "float16"),
    ("float16", "bfloat16"),
    ("float16", "float32"),
    ("bfloat16", "bfloat16"),
    ("bfloat16", "float32"),
]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 2.0**-24, 60000.0, -60000.0]


class Case:
    def __init__(self, rule, seed, sizes=None, formats=FORMATS):
        self.random, descriptor = np.random.default_rng(seed), rule.descriptor
        if sizes is None:
            sizes = self.random.choice(SIZES, self.random.integers(1, 9))
        self.count = len(sizes)
        shapes = [self.shape_of(size) if descriptor.is_factored else [size] for size in sizes]
        weight, slot = zip(*self.random.choice(formats, self.count).tolist(), strict=True)
        # Only RMSprop's centering needs that, and test_keras_precision.py has it without.
        if descriptor.is_factored or descriptor.cancels:
            slot = [dtype if dtype == "float64" else "float32" for dtype in weight]
        self.w = variables(arrays(seed, weight, shapes))
        self.grads = arrays(seed + 1, weight, shapes)
        self.slots = []
        for k, (name, kind) in enumerate(descriptor.kinds.items()):
            own = [self.slot_shape(kind, shape) for shape in shapes]
            values = arrays(seed + 2 + k, slot, [shape or [] for shape in own])
            if name not in ("momentum", "average_gradient", "linear"):  # A root is taken of these.
                values = [abs(x) + x.dtype.type(0.5) for x in values]
            self.slots.append(
                [shape and tf.Variable(x) for shape, x in zip(own, values, strict=True)]
            )

    def shape_of(self, size):
        """Of rank 1 to 3."""
        shape = [int(size)]
        for _ in range(self.random.integers(3)):
            last = shape.pop()
            first = int(self.random.choice([k for k in range(1, 600) if last % k == 0]))
            shape += [first, last // first][:: 1 if self.coin() else -1]
        return shape

    @staticmethod
    def slot_shape(kind, shape):
        if len(shape) == 1:
            return None if kind == "per_column" else shape
        return shape[:-1] if kind == "per_row" else shape[:-2] + shape[-1:]

    def settings(self, rule):
        shared = {"lr": (0.05, 0.1), "weight_decay": (0, 1), "grad_scale": (1, 4)}
        return {name: self.uniform(*bounds) for name, bounds in shared.items()} | rule.draw(self)

    def uniform(self, least, most):
        """One value, or one per tensor."""
        return self.random.uniform(least, most, self.count if self.coin() else None)

    def coin(self):
        return bool(self.random.integers(2))

    def sprinkle(self, array, values=SPECIAL):
        """Sets a few elements to special values."""
        places = self.random.integers(array.size, size=2) if array.size else []
        array.flat[places] = self.random.choice(values, len(places))
        return array

    def for_tensor(self, i, settings):
        return {k: x[i] if isinstance(x, np.ndarray) else x for k, x in settings.items()}


def wide(variable):
    return variable.numpy().astype(np.float64)


def assert_rounds_to(variable, expected):
    expected, rounding = np.asarray(expected), ROUNDING[variable.dtype.name]
    # Whether an infinity becomes a NaN depends on how a formula is arranged.
    finite = np.isfinite(expected.astype(variable.dtype.as_numpy_dtype).astype(np.float64))
    np.testing.assert_array_equal(np.isfinite(wide(variable)), finite)
    np.testing.assert_allclose(
        wide(variable)[finite], expected[finite], rtol=rounding, atol=min(rounding, 2e-6) * 4
    )


def check(rule, case):
    settings, slots = case.settings(rule), case.slots
    expected = [rule.reference(wide(w)) for w in case.w]
    for i, reference in enumerate(expected):
        for name, held in zip(reference.SLOTS, slots, strict=True):
            setattr(reference, name, None if held[i] is None else wide(held[i]))
        reference.step(case.grads[i], **case.for_tensor(i, settings))
    rule.apply(case.w, case.grads, *slots, **settings)
    for name, held in zip(["weight", *rule.reference.SLOTS], [case.w, *slots], strict=True):
        for variable, reference in zip(held, expected, strict=True):
            if variable is not None:
                assert_rounds_to(variable, getattr(reference, name))


@each_rule
@pytest.mark.parametrize("seed", range(40))
def test_any_step_matches_float64(rule, seed):
    check(rule, Case(rule, seed))


@each_rule
@pytest.mark.parametrize("dtypes", FORMATS, ids="-".join)
def test_every_small_size_and_every_boundary_matches_float64(rule, dtypes):
    check(rule, Case(rule, FORMATS.index(dtypes), [*range(67), *SIZES], [dtypes]))


@each_rule
@pytest.mark.parametrize("count", [207, 208, 209, 417])  # A GPU launch takes 208.
@pytest.mark.long
def test_a_long_list_matches_float64(rule, count):
    check(rule, Case(rule, count, np.arange(count) % 7, FORMATS[:1]))


@each_rule
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_special_values_reach_what_they_reach_in_float64(rule, seed):
    case = Case(rule, seed, [1, 5, 33, 100] * 2)
    for i in range(case.count):
        target = case.random.integers(rule.stable_inputs)
        if target == 0:
            case.sprinkle(case.grads[i])
        else:
            variable = (case.w if target == 1 else case.slots[0])[i]
            # Ftrl subtracts two multiples of a weight, and float32 cannot hold the difference of
            # a huge one's to the last places.
            is_subtracted = target == 1 and rule.name == "Ftrl"
            values = case.sprinkle(variable.numpy(), SPECIAL[:-2] if is_subtracted else SPECIAL)
            is_square = target == 2 and next(iter(rule.descriptor.kinds.values())) != "signed"
            variable.assign(abs(values) if is_square else values)
    check(rule, case)


@each_rule
@pytest.mark.parametrize("seed", range(5))
def test_a_tensors_bits_do_not_depend_on_its_list_or_on_graph_mode(rule, seed):
    together, alone = Case(rule, seed), Case(rule, seed)
    settings = together.settings(rule)
    tf.function(lambda: rule.apply(together.w, together.grads, *together.slots, **settings))()
    for i in range(alone.count):
        lists = [x[i : i + 1] for x in (alone.w, alone.grads, *alone.slots)]
        rule.apply(*lists, **alone.for_tensor(i, settings))
    held = (
        [x for one in (case.w, *case.slots) for x in one if x is not None]
        for case in (together, alone)
    )
    assert len({tuple(snapshot(one)) for one in held}) == 1
