"""The AdamW update in each storage format, on one model's shapes."""

import fusedopt
import keras
import tensorflow as tf

from benchmarks import contenders
from benchmarks.contenders import SharedTensors, in_function, in_turn
from benchmarks.race import Effort, Ratio, race
from benchmarks.results import Rows
from benchmarks.timing import Step

_BFLOAT16_STATE = {"state_dtype": "bfloat16"}


def formats(shared: SharedTensors, effort: Effort) -> Rows:
    narrow = [
        keras.Variable(tf.cast(weight, "bfloat16"), dtype="bfloat16") for weight in shared.weights
    ]
    narrow_grads = [tf.cast(grad, "bfloat16") for grad in shared.grads]
    choices = {
        "bfloat16 state": (_BFLOAT16_STATE, shared.weights, shared.grads),
        "bfloat16 weights": ({}, narrow, narrow_grads),
        "bfloat16 weights and state": (_BFLOAT16_STATE, narrow, narrow_grads),
        "master weights": ({"master_weights": True}, narrow, narrow_grads),
        "24-bit weights and 8-bit state": (
            {"master_weights": True, "state_dtype": "int8"},
            narrow,
            narrow_grads,
        ),
    }
    least = "floor of bfloat16 state + empty op"
    steps = {
        "float32": in_function(shared.fused(fusedopt.AdamW())),
        "PyTorch fused": shared.torch_fused(),
        # One moment of float32 has as many bytes as two of bfloat16.
        least: in_turn(in_function(shared.empty_op), shared.memory_floor("m")),
    }
    for name, (arguments, weights, grads) in choices.items():
        steps[name] = in_function(
            contenders.keras_step(fusedopt.AdamW(**arguments), weights, grads)
        )
    ratios = [
        Ratio("PyTorch fused", "bfloat16 state", ">= 1.35"),
        Ratio("PyTorch fused", least),
        *(Ratio("float32", name, "> 1" if name == "bfloat16 state" else "") for name in choices),
    ]
    yield from race(shared.name, steps, ratios, effort)


def eight_bit(shared: SharedTensors, effort: Effort) -> Rows:
    ours = contenders.keras_step(fusedopt.AdamW(state_dtype="int8"), shared.weights, shared.grads)
    steps = {
        "8-bit state": in_function(ours),
        "float32": in_function(shared.fused(fusedopt.AdamW())),
        "empty op": in_function(shared.empty_op),
    }
    ratios = [Ratio("8-bit state", "float32", "<= 1.5"), Ratio("empty op", "float32")]
    yield from race(shared.name, steps, ratios, effort)
    peers = {"torchao": _torchao(shared), "bitsandbytes": _bitsandbytes(shared)}
    ratios = [Ratio(peer, "8-bit state", "> 1") for peer in peers]
    yield from race(shared.name, steps | peers, ratios, effort.divided(3))


def _torchao(shared: SharedTensors) -> Step:
    """On one tensor of all the elements, which favours it: it would compile once for each shape."""
    import torch
    from torchao.optim import AdamW8bit

    weight, grad = (
        torch.cat([x.flatten() for x in shared.torch_views(stream)])
        for stream in ("weight", "grad")
    )
    whole_blocks = len(weight) - len(weight) % 256  # Or else it would keep float32 state.
    weight = weight[:whole_blocks].clone()
    weight.grad = grad[:whole_blocks]
    return AdamW8bit([weight], weight_decay=0.004).step


def _bitsandbytes(shared: SharedTensors) -> Step:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(shared.torch_parameters(), weight_decay=0.004).step
