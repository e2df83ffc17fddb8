"""The update rules in float64 NumPy, written from the papers. Nothing here imports fusedopt."""

import numpy as np


class Adam:
    """Kingma and Ba's Algorithm 1, Loshchilov and Hutter's decay and Reddi et al.'s maximum."""

    SLOTS = ("m", "v", "vhat")

    def __init__(self, weight):
        self.weight = np.array(weight, np.float64)
        self.m, self.v, self.vhat = (np.zeros_like(self.weight) for _ in range(3))

    def step(
        self,
        grad,
        step,
        lr,
        beta1=0.9,
        beta2=0.999,
        eps=1e-8,
        weight_decay=0.0,
        decoupled=True,
        amsgrad=False,
        maximize=False,
        use_nesterov=False,
        epsilon_mode="torch",
        grad_scale=1.0,
    ):
        grad = np.asarray(grad, np.float64) / grad_scale * (-1 if maximize else 1)
        if decoupled:
            self.weight = self.weight * (1 - lr * weight_decay)
        else:
            grad = grad + weight_decay * self.weight
        self.m = beta1 * self.m + (1 - beta1) * grad
        self.v = beta2 * self.v + (1 - beta2) * grad**2
        self.vhat = np.maximum(self.vhat, self.v) if amsgrad else self.vhat
        first = beta1 * self.m + (1 - beta1) * grad if use_nesterov else self.m
        second = self.vhat if amsgrad else self.v
        if epsilon_mode == "torch":
            update = first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + eps)
        else:  # The "epsilon hat" of the paper's section 2.
            update = np.sqrt(1 - beta2**step) / (1 - beta1**step) * first / (np.sqrt(second) + eps)
        self.weight = self.weight - lr * update


class Lars:
    """You et al.'s Algorithm 1, with the departures of optax and timm."""

    SLOTS = ("velocity",)

    def __init__(self, weight):
        self.weight = np.array(weight, np.float64)
        self.velocity = np.zeros_like(self.weight)

    def step(
        self,
        grad,
        lr,
        momentum=0.9,
        weight_decay=0.0,
        trust_coefficient=0.001,
        epsilon=0.0,
        nesterov=False,
        variant="paper",
        clip_trust=False,
        adapt=True,
        grad_scale=1.0,
    ):
        grad = np.asarray(grad, np.float64) / grad_scale
        decayed = grad + weight_decay * self.weight
        w, g, d = (np.linalg.norm(np.ravel(x)) for x in (self.weight, grad, decayed))
        ratio = 1.0
        if adapt and variant == "optax" and w != 0 and d != 0:
            ratio = trust_coefficient * w / (d + epsilon)
        if adapt and variant != "optax" and w != 0 and g != 0:
            ratio = trust_coefficient * w / (g + weight_decay * w + epsilon)
        if adapt and clip_trust:
            ratio = min(ratio / lr, 1.0)
        local = ratio * decayed if variant == "timm" else lr * ratio * decayed
        self.velocity = momentum * self.velocity + local
        update = momentum * self.velocity + local if nesterov else self.velocity
        self.weight = self.weight - (lr * update if variant == "timm" else update)


class Sgd:
    """Sutskever et al.'s equations 1 and 2, and 3 and 4 in terms of the weights looked ahead to."""

    SLOTS = ("velocity",)

    def __init__(self, weight):
        self.weight = np.array(weight, np.float64)
        self.velocity = np.zeros_like(self.weight)

    def step(self, grad, lr, momentum, nesterov, weight_decay=0.0, grad_scale=1.0):
        grad = np.asarray(grad, np.float64) / grad_scale
        self.velocity = momentum * self.velocity - lr * grad
        move = momentum * self.velocity - lr * grad if nesterov else self.velocity
        self.weight = self.weight * (1 - lr * weight_decay) + move


class Rmsprop:
    """Graves's equations 38 to 41, with the sign of his Delta turned."""

    SLOTS = ("n", "delta", "g")

    def __init__(self, weight):
        self.weight = np.array(weight, np.float64)
        self.n, self.delta, self.g = (np.zeros_like(self.weight) for _ in range(3))

    def step(self, grad, lr, rho, momentum, epsilon, centered, weight_decay=0.0, grad_scale=1.0):
        grad = np.asarray(grad, np.float64) / grad_scale
        self.n = rho * self.n + (1 - rho) * grad**2
        self.g = rho * self.g + (1 - rho) * grad if centered else self.g
        variance = np.maximum(self.n - self.g**2, 0) if centered else self.n
        self.delta = momentum * self.delta + lr * grad / np.sqrt(variance + epsilon)
        self.weight = self.weight * (1 - lr * weight_decay) - self.delta
