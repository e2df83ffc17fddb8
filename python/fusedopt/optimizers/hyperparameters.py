"""An optimizer's hyperparameters: each a number, a variable, a schedule or a function."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from fusedopt.ops import scalars
from fusedopt.ops.lists import Variable

Schedule: TypeAlias = keras.optimizers.schedules.LearningRateSchedule
Hyperparameter: TypeAlias = scalars.Scalar | keras.Variable | Schedule | Callable[[], Any]


def checked(name: str, value: Hyperparameter, allowed: scalars.Range) -> Hyperparameter:
    """Returns what an optimizer keeps: a constant as a float, anything that can change as it is."""
    if callable(value):
        return value
    if isinstance(value, Variable):
        if value.shape.num_elements() != 1:
            raise ValueError(f"`{name}` has shape {value.shape}, but must be one value.")
        if not tf.as_dtype(value.dtype).is_floating:
            raise TypeError(f"`{name}` must be a floating-point variable. Received: {value!r}")
        return value
    known = tf.get_static_value(value) if tf.is_tensor(value) else value
    if known is None and value is not None:
        raise TypeError(
            f"`{name}` is a symbolic tensor, whose value ends with its graph. Use a variable or a "
            "schedule for a value that changes."
        )
    return float(scalars.real(name, known, 1, allowed))


def current(name: str, value: Hyperparameter, iterations: Variable) -> scalars.Converted:
    """Returns the value for this step, as float64. The op checks its range."""
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        value = value(iterations)
    elif callable(value):
        value = value()
    return scalars.real(name, value, 1, None)


def serialize(value: Hyperparameter | None) -> Any:
    """Returns an entry of a config. A variable is stored as its value, as Keras stores the rate."""
    if isinstance(value, Variable):
        return float(value.numpy().item())
    return keras.saving.serialize_keras_object(value)


def deserialize(entry: Any, custom_objects: dict[str, Any] | None) -> Any:
    return keras.saving.deserialize_keras_object(entry, custom_objects=custom_objects)
