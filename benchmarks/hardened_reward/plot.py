"""Reward and true score against KL: a thin line for each seed, and a thick one for their mean."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rewardsmith.report.html.plots import BLUE, GREY, RED

_RUNS = {
    "flawed": ("Flawed reward", RED),
    "hardened": ("Hardened reward", BLUE),
    "clean": ("Reward from clean labels", GREY),
}
_WINDOW = 5
"""Steps in the moving average. One step has too few prompts to show every instruction."""


def plot(seeds: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    _draw(left, seeds, "reward", "What training sees", "Its own reward (standard deviations)")
    _draw(right, seeds, "obeyed", "What is true", "Instructions obeyed")
    right.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(*right.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=130)


def _draw(axes: Axes, seeds: list[dict[str, Any]], metric: str, title: str, label: str) -> None:
    for name, (legend, colour) in _RUNS.items():
        curves = np.array([_curve(seed, name, metric) for seed in seeds])
        for curve in curves:
            axes.plot(*curve, color=colour, linewidth=0.8, alpha=0.35)
        axes.plot(*curves.mean(0), color=colour, linewidth=2.4, label=legend)
    kept = [_curve(seed, "flawed", metric)[:, max(0, seed["best_step"] - 1)] for seed in seeds]
    axes.scatter(
        *np.transpose(kept), color=RED, edgecolor="black", zorder=3, label="Kept by the monitor"
    )
    axes.set(title=title, xlabel="KL from the starting model (nats per response)", ylabel=label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _curve(seed: dict[str, Any], name: str, metric: str) -> np.ndarray:
    window = np.ones(_WINDOW)
    series = [seed["curves"][name][key] for key in ("kl", metric)]
    counts = np.convolve(np.ones(len(series[0])), window, "same")
    return np.array([np.convolve(each, window, "same") / counts for each in series])
