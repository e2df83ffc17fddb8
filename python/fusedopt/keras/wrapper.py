"""What a loss scaling wrapper has under either Keras."""

from typing import Any


class PassesSelectionsOn:
    """Under `mixed_float16`, `compile` puts a wrapper where the program expects its optimizer."""

    inner_optimizer: Any

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        """Passes the call on to the inner optimizer."""
        self.inner_optimizer.exclude_from_weight_decay(*args, **kwargs)

    def exclude_from_layer_adaptation(self, *args: Any, **kwargs: Any) -> None:
        """Passes the call on to the inner optimizer."""
        self.inner_optimizer.exclude_from_layer_adaptation(*args, **kwargs)

    def scale_learning_rate(self, *args: Any, **kwargs: Any) -> None:
        """Passes the call on to the inner optimizer."""
        self.inner_optimizer.scale_learning_rate(*args, **kwargs)
