"""Builds the CUDA engine, checks it, runs compute-sanitizer on it, and times it."""

import argparse
import concurrent.futures
import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.gpu import build, checks, speed
from benchmarks.gpu.engine import Engine

_SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"]
_SECONDS_PER_TEST = 100


def passes(commands: dict[str, list[str | pathlib.Path]]) -> bool:
    """Runs named commands side by side. Only this thread prints, so that lines stay whole."""

    def run(command: list[str | pathlib.Path]) -> subprocess.CompletedProcess[str]:
        # Unlike Python's timeout, this one also ends the sanitizer's child.
        limited = ["timeout", "--verbose", "--kill-after=5", str(_SECONDS_PER_TEST), *command]
        return subprocess.run(limited, capture_output=True, text=True, errors="replace")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(run, commands.values()))
    for name, result in zip(commands, results, strict=True):
        output = (result.stdout + result.stderr)[-2000:]
        print(f"{name}: FAILED.\n{output}" if result.returncode else f"{name}: ok")
    return not any(result.returncode for result in results)


def sanitize(test: pathlib.Path) -> bool:
    if not shutil.which("compute-sanitizer"):
        print("compute-sanitizer: FAILED. It is not on PATH.")
        return False
    return passes(
        {
            tool: ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", test, "--short"]
            for tool in _SANITIZER_TOOLS
        }
    )


def holds(name: str, check: Callable[..., None], *arguments: Any) -> bool:
    try:
        check(*arguments)
        result = "ok"
    except torch.OutOfMemoryError:
        result = "not run, for lack of memory"
    except (AssertionError, RuntimeError) as error:
        result = f"FAILED. {error}"
    print(f"{name}: {result}")
    return not result.startswith("FAILED")


def handlers_work(engine: Engine, folder: pathlib.Path, architecture: str) -> bool:
    if not importlib.util.find_spec("jax"):
        print("XLA handlers: not run, for lack of JAX")
        return True
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    from benchmarks.gpu import xla

    library = build.handlers(folder, architecture, jax.ffi.include_dir())
    platforms = ["cpu", "gpu"] if engine.on_gpu and jax.default_backend() == "gpu" else ["cpu"]
    if "gpu" not in platforms:
        print("XLA's gpu handler: not run, as JAX has no GPU")
    results = [
        holds(f"XLA's {name} handler", xla.check, engine, library, name) for name in platforms
    ]
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--no-sanitizer", action="store_true", help="leave compute-sanitizer out")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU: build for sm_90, then run the emulator on small tensors",
    )
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if not shutil.which("nvcc"):
        sys.exit("There is no nvcc on PATH.")
    if arguments.rehearse:
        print("A rehearsal on the emulator. Its times mean nothing.")
        major, minor = 9, 0
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
        major, minor = torch.cuda.get_device_capability()
    else:
        sys.exit(f"PyTorch {torch.__version__} sees no GPU. --rehearse needs none.")

    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        built = build.for_gpu(pathlib.Path(folder), f"sm_{major}{minor}")
        if arguments.rehearse:
            built = build.for_emulator(pathlib.Path(folder))
        engine = Engine(built.library, torch.device("cpu" if arguments.rehearse else "cuda"))
        right = passes({"the CPU engine's bits": [built.test]})
        # First, as a kernel's fault in this process would end it.
        right &= arguments.no_sanitizer or sanitize(built.test)
        for check in checks.ALL:
            right &= holds(check.__name__.replace("_", " "), check, engine)
        speed.report(engine)
        print()
        right &= handlers_work(engine, pathlib.Path(folder), f"sm_{major}{minor}")
    print(f"\n{'All checks passed' if right else 'FAILED'}, in {time.monotonic() - start:.0f} s.")
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
