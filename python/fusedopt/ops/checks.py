"""Checks lists of variables, and the gradients and tensors that go with them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from fusedopt.ops import scalars, sparse
from fusedopt.ops.rules import SLOT_DTYPES

Variable: TypeAlias = tf.Variable | keras.Variable
Variables: TypeAlias = Variable | Iterable[Variable]
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | tf.Variable | npt.NDArray[Any] | None
Gradients: TypeAlias = Gradient | Iterable[Gradient]
Tensor: TypeAlias = tf.Tensor | Variable | npt.ArrayLike
Tensors: TypeAlias = Iterable[Tensor]


def as_list(name: str, values: Any) -> list[Any]:
    """Returns the items of any ordered collection, or a lone variable as a list of one."""
    if isinstance(values, list | tuple):
        return list(values)
    if isinstance(values, Variable):
        return [values]
    unordered = isinstance(values, str | bytes | Mapping | set | frozenset)
    if unordered or not isinstance(values, Iterable) or tf.is_tensor(values):
        raise TypeError(f"`{name}` must be a list or a tuple. Received: {type(values).__name__}")
    return list(values)


def real_dtype(dtype: tf.DType) -> tf.DType:
    """Returns the dtype in which values of `dtype` are computed."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def check_same_length(name: str, values: list[Any], other_name: str, others: list[Any]) -> None:
    if len(values) != len(others):
        raise ValueError(
            f"`{name}` has length {len(values)}, but `{other_name}` has {len(others)}."
        )


def held(variable: Any) -> Any:
    """Returns the `tf.Variable` in one of Keras's. Anything else is returned as it is."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def unwrap(name: str, variable: Any) -> tf.Variable:
    """Returns the `tf.Variable` that `variable` is or holds."""
    value = held(variable)
    if not isinstance(value, tf.Variable):
        raise TypeError(
            f"`{name}` must be a tf.Variable or a keras.Variable. Received: {type(value).__name__}"
        )
    return value


def as_stand_in(variable: Variable) -> Variable:
    """Has an empty variable hold the place of a stock one, and drop whatever is loaded into it."""
    for one in (variable, unwrap("variable", variable)):
        vars(one).update(is_stand_in=True, _restore_from_tensors=lambda tensors: None)
    return variable


def is_stand_in(variable: Variable) -> bool:
    return "is_stand_in" in vars(variable)


def path_of(variable: Variable) -> str:
    return str(getattr(variable, "path", variable.name))


def shape_of(variable: Variable) -> list[int]:
    """Returns its present shape, which need not be the one that it was declared with."""
    if variable.shape.is_fully_defined():
        return list(variable.shape)
    with tf.init_scope():
        return list(variable.numpy().shape)


def distinct_variables(
    lists: Mapping[str, list[Any]],
    dtypes: Collection[tf.DType] = SLOT_DTYPES,
    with_gaps: Collection[str] = (),
    slots: Collection[str] = (),
) -> dict[str, list[tf.Variable]]:
    """Unwraps lists of variables of these dtypes, among which none may appear twice.

    The lists that `with_gaps` names may also hold None, and those in `slots` int8 variables.
    """
    seen: dict[int, str] = {}
    unwrapped: dict[str, list[tf.Variable]] = {}
    for list_name, values in lists.items():
        unwrapped[list_name] = []
        for i, value in enumerate(values):
            if value is None and list_name in with_gaps:
                unwrapped[list_name].append(None)
                continue
            name = f"{list_name}[{i}]"
            variable = unwrap(name, value)
            _check_among(name, variable.dtype, [*dtypes, tf.int8] if list_name in slots else dtypes)
            if (first := seen.setdefault(id(variable), name)) != name:
                raise ValueError(f"`{first}` and `{name}` are the same variable.")
            unwrapped[list_name].append(variable)
    return unwrapped


def float_tensor(name: str, value: Any) -> tf.Tensor:
    """Returns `value` as a dense tensor of one of the four floating-point dtypes."""
    if isinstance(value, tf.IndexedSlices) and value.dense_shape is not None:
        _check_among(name, value.dtype, SLOT_DTYPES)
        value = sparse.dense(sparse.coalesce(0, value, value.dense_shape))
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{name}` must be a dense tensor or an array. Received: {type(value).__name__}"
        ) from error
    _check_among(name, tensor.dtype, SLOT_DTYPES)
    return tensor


def gradient(
    list_name: str,
    position: int,
    grad: Any,
    weight_name: str,
    given: Variable | tf.Tensor,
    any_float: bool = False,
) -> tf.Tensor | sparse.Coalesced:
    """Returns `grad`, checked against the weight `given`, whose dtype it has unless `any_float`."""
    name = f"{list_name}[{position}]"
    weight = held(given)
    if isinstance(grad, tf.IndexedSlices):
        _check_slices(name, grad, weight_name, given)
        check_dtype(name, grad, weight_name, weight, SLOT_DTYPES if any_float else [weight.dtype])
        if weight.shape.is_fully_defined():
            return sparse.coalesce(position, grad, scalars.tensor(np.array(weight.shape, np.int64)))
        return sparse.coalesce(position, grad, tf.shape(weight, tf.int64))
    if isinstance(grad, Variable):
        grad = tf.convert_to_tensor(grad)
    elif not isinstance(grad, tf.Tensor):
        array = None if tf.is_tensor(grad) else scalars.real_array(grad)
        if array is None:
            raise TypeError(
                f"`{name}` must be a tensor, tf.IndexedSlices or an array of real numbers. "
                f"Received: {type(grad).__name__}"
            )
        grad = tf.constant(array.astype(weight.dtype.as_numpy_dtype))
    check_dtype(name, grad, weight_name, weight, SLOT_DTYPES if any_float else [weight.dtype])
    check_shape(name, grad, weight_name, given)
    return grad


def check_replicas(name: str, variable: tf.Variable) -> None:
    # Outside its strategy, a mirrored variable's handle is that of its first copy.
    owner = getattr(variable, "distribute_strategy", None)
    if owner and owner.num_replicas_in_sync > 1 and owner is not tf.distribute.get_strategy():
        raise ValueError(f"`{name}` is mirrored, so it can be updated only inside `strategy.run`.")


def _check_slices(name: str, slices: tf.IndexedSlices, other_name: str, other: Any) -> None:
    indices, values = (tf.convert_to_tensor(x) for x in (slices.indices, slices.values))
    if not indices.dtype.is_integer:
        raise TypeError(f"`{name}` has indices of dtype {indices.dtype.name}, not integers.")
    if other.shape.rank == 0:
        raise ValueError(f"`{name}` is sparse, but `{other_name}` is a scalar, which has no rows.")
    if not values.shape.is_compatible_with(indices.shape.concatenate(other.shape[1:])):
        raise ValueError(
            f"`{name}` has indices of shape {indices.shape} and values of shape {values.shape}, "
            f"but {_with_shape(other_name, other)}."
        )
    whole = None if slices.dense_shape is None else tf.get_static_value(slices.dense_shape)
    if whole is not None and not other.shape.is_compatible_with(whole):
        raise ValueError(f"`{name}` has dense_shape {whole}, but {_with_shape(other_name, other)}.")


def _check_among(name: str, dtype: tf.DType, allowed: Collection[tf.DType]) -> None:
    if dtype not in allowed:
        names = [one.name for one in allowed]
        raise TypeError(f"`{name}` has dtype {dtype.name}, but must be one of {names}.")


def check_shape(name: str, value: Any, other_name: str, other: Any) -> None:
    if not value.shape.is_compatible_with(other.shape):
        raise ValueError(f"`{name}` has shape {value.shape}, but {_with_shape(other_name, other)}.")


def _with_shape(name: str, value: Any) -> str:
    which = f"the variable `{path_of(value)}` at " if isinstance(value, Variable) else ""
    return f"{which}`{name}` has shape {value.shape}"


def check_dtype(
    name: str, value: Any, other_name: str, other: Any, allowed: Collection[tf.DType]
) -> None:
    if value.dtype not in allowed:
        raise TypeError(
            f"`{name}` has dtype {value.dtype.name}, but must be "
            f"{' or '.join(dtype.name for dtype in allowed)}, as `{other_name}` is "
            f"{other.dtype.name}."
        )
