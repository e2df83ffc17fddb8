"""Times fusedopt against stock Keras, TensorFlow's ops, PyTorch and bare loops."""

import argparse
import os
import subprocess
import sys
from importlib import metadata

import fusedopt
import keras
import tensorflow as tf

from benchmarks import (
    chart,
    contenders,
    embeddings,
    fusion,
    networks,
    precision,
    rules,
    scaling,
    shapes,
    tables,
)
from benchmarks.contenders import in_function, in_while_loop, stock_adamw, under_xla
from benchmarks.race import IN_LOOP, LOOP_STEPS, race, report
from benchmarks.timing import Times

_PARTS = {
    "features": fusion.features,
    "lists": fusion.lists,
    "norms": fusion.vector_norms,
    "formats": precision.formats,
    "rules": rules.family,
}


def in_fresh_process(*arguments: str, **environment: str) -> float:
    command = [sys.executable, "-m", "benchmarks.cold_start", *arguments]
    return float(subprocess.check_output(command, env=os.environ | environment))


def plain_steps(name: str, shared: contenders.SharedTensors, rounds: int) -> Times:
    model = shared.shapes
    floor, empty_op = shared.memory_floor(), in_function(shared.empty_op)
    adamw = shared.fused(fusedopt.AdamW())
    steps = {
        "memory floor": floor,
        # The least that one call of any op over these variables can take.
        "memory floor + empty op": lambda: (empty_op(), floor()),
        "AdamW": in_function(adamw),
        "AdamW in a loop": in_while_loop(adamw, LOOP_STEPS),
        "Adam, Nesterov": in_function(shared.fused(fusedopt.Adam(use_nesterov=True))),
        "LARS": in_function(shared.fused(fusedopt.LARS(weight_decay=1e-4))),
        "PyTorch fused AdamW": shared.torch_fused(),
        "ResourceApplyAdam, Nesterov": in_function(shared.resource_apply_adam),
        "stock AdamW": in_function(stock_adamw(model)),
        "AdamW under XLA": under_xla(adamw),
        "stock AdamW under XLA": under_xla(stock_adamw(model)),
    }
    comparisons = [
        ("AdamW", "memory floor", "<= 1.15"),
        ("AdamW", "PyTorch fused AdamW", "<= 1"),
        ("stock AdamW", "AdamW", ">= 6"),
        ("AdamW in a loop", "memory floor", "<= 1.15"),
        ("AdamW in a loop", "PyTorch fused AdamW", "<= 1"),
        ("AdamW", "memory floor + empty op", ""),
        ("memory floor + empty op", "PyTorch fused AdamW", ""),
        ("stock AdamW", "memory floor", ""),
        ("Adam, Nesterov", "ResourceApplyAdam, Nesterov", "< 1"),
        ("LARS", "AdamW", "<= 1.15"),
        ("AdamW under XLA", "AdamW", "<= 1.15"),
        ("stock AdamW under XLA", "AdamW under XLA", ">= 1.4"),
    ]
    seconds = race(steps, comparisons, rounds)
    peak = in_fresh_process("peak_memory", "fusedopt", name, TF_CPU_ALLOCATOR_USE_BFC="true")
    report("AdamW's peak memory / its slots", peak, "< 1.01")
    return seconds


def large_model(name: str, parts: list[str], rounds: int) -> Times:
    """Returns the plain steps' times, if they are among the parts."""
    shared = contenders.SharedTensors(shapes.MODELS[name]())
    seconds = plain_steps(name, shared, rounds) if "plain" in parts else {}
    for part, run in _PARTS.items():
        if part in parts:
            run(shared, max(rounds // 2, 2))
    shared.check()
    return seconds


def small_tensors(rounds: int) -> None:
    model = shapes.small()
    shared = contenders.SharedTensors(model)
    steps = {
        "AdamW": shared.fused(fusedopt.AdamW()),
        "empty op": shared.empty_op,
        "stock AdamW": stock_adamw(model),
    }
    loops = {name + IN_LOOP: in_while_loop(step, LOOP_STEPS) for name, step in steps.items()}
    race(loops, [("stock AdamW in a loop", "AdamW in a loop", ">= 3")], max(rounds // 4, 2))
    calls = {name: in_function(step) for name, step in steps.items()}
    calls["PyTorch fused AdamW"] = shared.torch_fused()
    others = [("AdamW", "empty op", ""), ("AdamW", "PyTorch fused AdamW", "")]
    race(calls, [*others, ("stock AdamW", "AdamW", "")], rounds)
    shared.check()
    ours, stock = (in_fresh_process("first_step", library) for library in ("fusedopt", "keras"))
    for name, seconds in [("AdamW", ours), ("stock AdamW", stock)]:
        print(f"  {name + ': build, trace and first step':<50}{seconds:7.2f} s")
    report("first step: stock AdamW / AdamW", stock / ours, ">= 5")


def whole_steps(name: str, rounds: int) -> None:
    steps = {
        label + suffix: networks.fit_step(networks.NETWORKS[name], module.AdamW(), jit_compile)
        for suffix, jit_compile in [("", False), (" under XLA", True)]
        for label, module in [("AdamW", fusedopt), ("stock AdamW", keras.optimizers)]
    }
    race(steps, [(f"stock {ours}", ours, "") for ours in ("AdamW", "AdamW under XLA")], rounds)


def main() -> None:
    models = (
        shapes.MODELS
        | networks.NETWORKS
        | {"table": embeddings.table, "tables": tables.tables, "many": scaling.many}
    )
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parts = ["plain", *_PARTS]
    parser.add_argument(
        "--parts", nargs="+", choices=parts, default=parts, help="of a large model's"
    )
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--chart", metavar="PNG", help="draw the large models' plain steps")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    if arguments.chart and not (
        "plain" in arguments.parts and chart.TITLES.keys() & arguments.models
    ):
        parser.error(f"--chart needs the part plain, and one of the models {list(chart.TITLES)}")

    tf.config.set_visible_devices([], "GPU")
    tf.get_logger().setLevel("ERROR")  # It takes our many functions for one that is retraced.
    versions = ", ".join(f"{p} {metadata.version(p)}" for p in ("tensorflow", "keras", "torch"))
    print(f"{contenders.THREADS} threads, {fusedopt.instruction_set()}; {versions}")
    print("Median times per step, then the median and quartiles of each round's ratio.")
    charted = {}
    for name in arguments.models:
        print(f"\n{name}: {models[name].__doc__}", flush=True)
        if name == "small":
            small_tensors(arguments.rounds)
        elif name == "table":
            embeddings.table(max(arguments.rounds // 4, 2))
        elif name == "tables":
            tables.tables(max(arguments.rounds // 4, 2))
        elif name == "many":
            scaling.many(max(arguments.rounds // 4, 2))
        elif name in networks.NETWORKS:
            whole_steps(name, max(arguments.rounds // 2, 2))
        else:
            charted[name] = large_model(name, arguments.parts, arguments.rounds)
    if arguments.chart:
        chart.draw(charted, arguments.chart)


main()
