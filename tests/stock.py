"""What the Keras tests compare with: optimizers in Keras's own style, one variable at a time."""

import keras
import tensorflow as tf


class Dense:
    """Makes sparse gradients dense first, as stock Keras gets repeated rows wrong."""

    def apply(self, grads, trainable_variables=None):
        dense = [None if grad is None else tf.convert_to_tensor(grad) for grad in grads]
        super().apply(dense, trainable_variables)


class Shrink(keras.constraints.Constraint):
    """Changes a variable each time that it is applied."""

    def __call__(self, x):
        return 0.9 * x


def __getattr__(name):
    """Any stock optimizer."""
    if not name[0].isupper():
        raise AttributeError(name)
    return globals().setdefault(name, type(name, (Dense, getattr(keras.optimizers, name)), {}))


class LARS(Dense, keras.optimizers.Optimizer):
    """You et al.'s Algorithm 1."""

    def __init__(self, learning_rate, trust_coefficient, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.trust_coefficient = trust_coefficient

    def build(self, variables):
        super().build(variables)
        self.velocities = self.add_optimizer_variables(variables, "momentum")

    def _apply_weight_decay(self, variables):
        pass

    def update_step(self, gradient, variable, learning_rate):
        velocity = self.velocities[self._get_variable_index(variable)]
        w, g, decay = tf.norm(variable), tf.norm(gradient), self.weight_decay
        ratio = tf.where((w > 0) & (g > 0), self.trust_coefficient * w / (g + decay * w), 1.0)
        self.assign(
            velocity, 0.9 * velocity + learning_rate * ratio * (gradient + decay * variable)
        )
        self.assign_sub(variable, velocity)


class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's own code, even around our optimizers."""
