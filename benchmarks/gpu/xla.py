"""Drives the XLA handlers through `jax.ffi`, and compares their bits with the engine's own."""

import ctypes
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.gpu import checks
from benchmarks.gpu.engine import DTYPES, Engine

_HANDLERS = {"cpu": ("fusedopt_cpu_handler", "cpu"), "gpu": ("fusedopt_gpu_handler", "CUDA")}
_SCRATCH = jax.ShapeDtypeStruct([1 << 12], np.int64)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.double().cpu().numpy().astype(dtype)


def _call(
    platform: str,
    op: str,
    lists: list[list[np.ndarray]],
    options: list[int],
    outputs: list[np.ndarray],
    variable_lists: int = 0,
) -> list[np.ndarray]:
    """Returns the variables' new values, list after list, and then results like `outputs`."""
    variables = [array for arrays in lists[:variable_lists] for array in arrays]
    call = jax.ffi.ffi_call(
        "fusedopt",
        [*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in [*variables, *outputs]), _SCRATCH],
        input_output_aliases={i: i for i in range(len(variables))},
    )
    attrs = {"lengths": list(map(len, lists)), "options": options, "integers": []}
    attrs = {name: np.array(values, np.int64) for name, values in attrs.items()}
    operands = jax.device_put(
        [array for arrays in lists for array in arrays], jax.devices(platform)[0]
    )
    results = jax.jit(lambda operands: call(*operands, op=op, **attrs))(operands)
    return [np.asarray(result) for result in results[:-1]]


def _check_norms_and_zeroing(platform: str) -> None:
    tensors = [np.linspace(-1, 2, size, dtype=np.float32) for size in (3, 70_001)]
    wide = [DTYPES.index(torch.float64)]
    [norms] = _call(platform, "ForeachNorm", [tensors, [np.asarray(2.0)]], wide, [np.empty(2)])
    np.testing.assert_allclose(norms, [np.linalg.norm(np.float64(x)) for x in tensors], rtol=1e-13)
    assert not any(map(np.any, _call(platform, "ForeachZero", [tensors], [], [], variable_lists=1)))


def check(engine: Engine, library: pathlib.Path, platform: str) -> None:
    """`platform` is "cpu" or "gpu". `library` has the handlers, built with JAX's headers."""
    jax.config.update("jax_enable_x64", True)
    symbol, name = _HANDLERS[platform]
    handler = jax.ffi.pycapsule(getattr(ctypes.CDLL(str(library)), symbol))
    jax.ffi.register_ffi_target("fusedopt", handler, platform=name)
    _check_norms_and_zeroing(platform)
    for op, case in checks.OPS.items():
        for weight, slot in checks.FORMATS:
            lists = checks.random_lists(engine, op, weight, slot)
            inputs = {name: list(map(_to_numpy, tensors)) for name, tensors in lists.items()}
            inputs |= {name: [np.asarray(value)] for name, value in case.inputs.items()}
            names, options = engine.interface(op)
            *results, applied = _call(
                platform,
                op,
                [inputs.get(name, []) for name in names],
                [DTYPES.index(weight), DTYPES.index(slot)]
                + [int((op, x) == ("FusedAdamW", "decoupled_weight_decay")) for x in options[2:]],
                [np.empty((), bool)],
                names.index("grad"),
            )
            engine.bind_step(op, slot, **lists, **case.inputs)()
            expected = [
                _to_numpy(tensor) for name in ["var", *case.slots] for tensor in lists[name]
            ]
            same = [a.tobytes() == b.tobytes() for a, b in zip(results, expected, strict=True)]
            assert applied and all(same), f"{op} differs, with {weight} weights and {slot} slots"
