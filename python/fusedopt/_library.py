"""Loads the compiled library. That happens on import, so that a SavedModel finds its ops."""

import ctypes
import pathlib

import tensorflow as tf

_PATH = pathlib.Path(__file__).resolve().with_name("libfusedopt.so")


def library_path() -> str:
    """Returns the path of the shared library, for `tf.load_op_library`."""
    return str(_PATH)


def instruction_set() -> str:
    """Returns the one that the CPU kernels use: `"sse2"`, `"avx2"`, `"avx512"` or `"neon"`.

    It is the widest that the processor has, unless the environment variable `FUSEDOPT_CPU_ISA`
    names another when the first op runs.

    Raises:
        ValueError: If `FUSEDOPT_CPU_ISA` names one that the processor lacks.
    """
    library = ctypes.CDLL(library_path())
    name, error = library.fusedopt_instruction_set, library.fusedopt_instruction_set_error
    name.restype = error.restype = ctypes.c_char_p
    if error():
        raise ValueError(error().decode(errors="replace"))
    return str(name().decode())


if not _PATH.exists():
    raise ImportError(f"{_PATH} has not been built. Run `make build` in the fusedopt checkout.")
raw_ops = tf.load_op_library(library_path())
