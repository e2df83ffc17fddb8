"""Says what is installed, and checks every op, and training with it, on each device."""

import argparse
import importlib.metadata
import itertools
import os
import platform
import sys
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from fusedopt import _gpu, _library
from fusedopt._self_check import single_ops, speed, training

# What a device that cannot run the ops raises. Keras wraps some of these in ValueError.
_ERRORS = (RuntimeError, ValueError, tf.errors.OpError)


def _describe_machine() -> None:
    print(f"fusedopt:   {importlib.metadata.version('fusedopt')} at {_library.library_path()}")
    print(f"Python:     {platform.python_version()} on {platform.machine()}")
    print(f"TensorFlow: {tf.__version__}, with Keras {keras.__version__}, NumPy {np.__version__}")
    print(f"CPU:        {_library.instruction_set()}, {len(os.sched_getaffinity(0))} cores")
    print(f"CUDA:       {_library.CUDA or 'not in this build'}")
    none = "none that TensorFlow sees (for one, pip install 'tensorflow[and-cuda]')"
    print(f"GPUs:       {_gpu.describe() or none}")


def _passes(devices: Sequence[str]) -> bool:
    passed = True
    for device, (name, check) in itertools.product(
        devices, (single_ops.CHECKS | training.CHECKS).items()
    ):
        try:
            _gpu.check(device)
            with tf.device(device):
                faults = check()
        except _ERRORS as error:
            faults = [str(error)]
        passed &= not faults
        print(f"{device} {name}: {'FAILED: ' + '; '.join(faults) if faults else 'ok'}", flush=True)
    return passed


def _times(device: str) -> bool:
    print(f"\nOn {device}")
    try:
        with tf.device(device):
            for line in speed.table():
                print(line, flush=True)
    except _ERRORS as error:
        print(f"FAILED: {error}")
        return False
    return True


def main(argv: Sequence[str] = ()) -> int:
    """Prints the report, and returns the exit status."""
    parser = argparse.ArgumentParser("python -m fusedopt", description=__doc__)
    parser.add_argument(
        "--benchmark",
        action="store_true",
        help="instead, time stock Keras against fusedopt on the first GPU, or else on the CPU",
    )
    arguments = parser.parse_args(argv)
    for gpu in tf.config.get_visible_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    tf.get_logger().setLevel("ERROR")  # It takes many short functions for one that is retraced.
    cpus, gpus = ([x.name for x in tf.config.list_logical_devices(kind)] for kind in ("CPU", "GPU"))
    if arguments.benchmark:
        print("```text")
        _describe_machine()
        passed = _times((gpus or cpus)[0])
        print("```")
    else:
        _describe_machine()
        # With it, a GPU's gradients would have only 10 bits in common with the CPU's.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        passed = _passes(cpus + gpus)
        if not gpus and _gpu.machine_has_one():
            print("FAILED: this machine's GPU was not checked, as TensorFlow does not see it.")
            passed = False
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
