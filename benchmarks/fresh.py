"""Runs a function in a process of its own, in which TensorFlow has not yet run an op."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable
from typing import Any, TypeVar

from benchmarks.contenders import prepare_tensorflow

_Result = TypeVar("_Result")


def in_fresh_process(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """The processes are forks of one that has only done the imports, which take many seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.training", "torch"])
    with concurrent.futures.ProcessPoolExecutor(1, context, prepare_tensorflow) as process:
        return process.submit(function, *arguments).result()
