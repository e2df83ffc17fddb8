"""`fuse` and `unfuse`: from a stock optimizer to ours and back, with its settings and its state."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from fusedopt import optimizers
from fusedopt.adapters import stock
from fusedopt.conversion import single
from fusedopt.optimizers.loss_scale import LossScaleOptimizer
from fusedopt.optimizers.state import held_by
from fusedopt.step import distribution


def fuse(target: Any, /, **arguments: Any) -> Any:
    """Returns the fused twin of a stock optimizer, with its settings, exclusions and state.

    >>> optimizer = fuse(keras.optimizers.AdamW(0.5, beta_1=0.8), state_dtype="bfloat16")
    >>> type(optimizer).__module__, optimizer.beta_1, optimizer.state_dtype
    ('fusedopt.optimizers.adam', 0.8, 'bfloat16')

    Args:
        target: An optimizer of Keras 3 or tf-keras, which may be a `LossScaleOptimizer` or a
            `MultiOptimizer`, or already ours. Or a name, such as `"adam"`. Or a compiled model,
            whose optimizers are replaced in place, and which is then returned.
        **arguments: Settings to add or change, such as `state_dtype`.

    Raises:
        TypeError: If there is no twin of that class, or a subclass overrides one of its methods.
    """
    if isinstance(target, str):
        module = single.ours(stock.library_of(tf.keras.Model))
        classes = {name.lower(): name for name in optimizers.__all__ if "Scale" not in name}
        if (name := classes.get(target.lower().replace("_", ""))) is None:
            raise ValueError(f"There is no fused {target!r}. The names are {sorted(classes)}.")
        return getattr(module, name)(**arguments)
    return _convert(target, True, arguments)


def unfuse(target: Any, /, **arguments: Any) -> Any:
    """Returns the stock twin of a fused optimizer, with its settings, exclusions and state.

    >>> type(unfuse(optimizers.SGD(momentum=0.5))) is keras.optimizers.SGD
    True

    Args:
        target: An optimizer or a compiled model, as for `fuse`.
        **arguments: Settings to change. `lazy=False`, for one, gives up what stock lacks, and
            `scale_learning_rate=None` gives up layer-wise rates.

    Raises:
        ValueError: If stock Keras lacks the optimizer, or a setting that changes its results.
    """
    return _convert(target, False, arguments)


def _convert(target: Any, fused: bool, arguments: dict[str, Any]) -> Any:
    library = stock.library_of(type(target))
    is_model = library is not None and isinstance(target, library.Model)
    old = getattr(target, "optimizer", None) if is_model else target
    if is_model and old is None:
        raise ValueError("The model has no optimizer. Call `compile` first.")
    if not stock.is_optimizer(old):
        raise TypeError(
            "Give an optimizer of Keras 3 or tf-keras, or a compiled model. tf-keras's `legacy` "
            f"optimizers have no twins. Received: {old!r}"
        )
    known = list(target.trainable_variables) if is_model else None
    done: list[tuple[Any, Any]] = []

    def convert(one: Any, known: list[Any] | None) -> Any:
        if (new := next((new for seen, new in done if seen is one), None)) is None:
            with distribution.scope_of((held_by(one) or [one])[0]):
                stock.build_if_restored(one, known)
                new = _wrapper(one, lambda x: convert(x, known), fused, known)
                new = new or single.convert(one, fused, arguments, known)
            done.append((one, new))
        return new

    new = convert(old, known)
    if not is_model:
        return new
    # A model with its own `train_step` may hold more, as a GAN does.
    others = {name: x for name, x in vars(target).items() if stock.is_optimizer(x)}
    stock.replace_optimizers(target, new, {name: convert(x, None) for name, x in others.items()})
    return target


def _wrapper(old: Any, convert: Callable[[Any], Any], fused: bool, known: Any) -> Any:
    """Converts one that holds other optimizers. For any other it returns None."""
    multi: Any = getattr(keras.optimizers, "MultiOptimizer", ())
    if isinstance(old, multi):
        single.check_overrides(old, [keras.optimizers.MultiOptimizer])
        mapping = stock.converted_map(old, convert, known)
        new = keras.optimizers.MultiOptimizer(mapping, old.loss_scale_factor, old.name)
    elif isinstance(old, keras.optimizers.LossScaleOptimizer):
        classes = [keras.optimizers.LossScaleOptimizer, LossScaleOptimizer]
        single.check_overrides(old, classes)
        inner = convert(old.inner_optimizer)
        new = classes[fused](inner, old.initial_scale, old.dynamic_growth_steps, old.name)
    elif hasattr(old, "inner_optimizer"):
        return stock.rewrapped(old, convert(old.inner_optimizer))
    else:
        return None
    if old.built:
        new.build(stock.built_on(old, known))
    single.copy_state(old, new)
    return new
