"""The README's chart: the time and the peak memory of whole steps."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from benchmarks import memory
from benchmarks.contenders import THREADS
from benchmarks.networks import NETWORKS
from benchmarks.results import Row
from benchmarks.training import EIGHT_BIT, NO_UPDATE, OURS, STOCK, TORCH

MODELS = ("mlp", "transformer", "recommender")
# A contender's label and colour.
_BARS = {
    STOCK: ("stock Keras", "#6b7580"),
    TORCH: ("PyTorch, eager and fused", "#7fa6c9"),
    OURS: ("fusedopt", "#d9590c"),
    EIGHT_BIT: ("fusedopt, 8-bit state", "#f3a56e"),
    NO_UPDATE: ("no update", "#d5d9de"),
}
# By mode, and then by contender.
Amounts = dict[str, dict[str, float]]


def draw(rows: Sequence[Row], models: Sequence[str], path: str) -> None:
    """A column for each model, with its times above its memory."""
    lines = {
        f"milliseconds a step, on {THREADS} cores": (_milliseconds, "%.0f"),
        "peak memory, in weights": (_weights, "%.1f"),
    }
    lines = {label: x for label, x in lines.items() if any(x[0](rows, name) for name in models)}
    size = 10.8, 0.5 + 2.5 * len(lines)
    figure, panels = plt.subplots(
        len(lines), len(models), figsize=size, squeeze=False, layout="constrained"
    )
    drawn = set()
    for line, (label, (amounts_of, form)) in zip(panels, lines.items(), strict=True):
        line[0].set_ylabel(label)
        for axes, name in zip(line, models, strict=True):
            drawn |= _panel(axes, amounts_of(rows, name), form)
    for axes, name in zip(panels[0], models, strict=True):
        axes.set_title(NETWORKS[name].title, fontsize="medium")
    keys = [Patch(label=label, color=color) for x, (label, color) in _BARS.items() if x in drawn]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=110)


def _milliseconds(rows: Sequence[Row], name: str) -> Amounts:
    found: Amounts = {}
    for mode in NETWORKS[name].modes:
        for row in rows:
            if row.work == NETWORKS[name].work(mode):
                found.setdefault(mode, {}).update({x: 1e3 * s for x, s in row.seconds.items()})
    return found


def _weights(rows: Sequence[Row], name: str) -> Amounts:
    found: Amounts = {}
    for mode in NETWORKS[name].modes:
        for row in rows:
            if (row.work, row.below) == (memory.work(name, mode), memory.WEIGHTS):
                found.setdefault(mode, {})[row.above] = row.ratio
    return found


def _panel(axes: Axes, amounts: Amounts, form: str) -> set[str]:
    """Returns the contenders that it drew."""
    for group, own in enumerate(amounts.values()):
        shown = [x for x in _BARS if x in own]
        places = [group + 0.18 * (k - (len(shown) - 1) / 2) for k in range(len(shown))]
        bars = axes.bar(places, [own[x] for x in shown], 0.17, color=[_BARS[x][1] for x in shown])
        axes.bar_label(bars, fmt=form, padding=2, fontsize="x-small")
    axes.set_xticks(range(len(amounts)), [mode.replace("xla", "XLA") for mode in amounts])
    axes.set_yticks([])
    axes.tick_params(bottom=False)
    axes.margins(y=0.1)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return {x for own in amounts.values() for x in own}
