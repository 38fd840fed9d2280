"""The race to a gain: the steps that each side needs, times its seconds a step.

The steps don't depend on the machine's load, so only the job `race-step` needs an idle machine.
"""

import math
from statistics import fmean

from bench import SIDES, Bench
from timings import Timing
from workloads import JOBS, Figures

RATES = (6e-4, 1.2e-3, 2.4e-3)
TUNING_SEED, OTHER_SEEDS = 0, (1, 2)
MAX_STEPS = 40
HEADER = ["", "Learning rate", "Seed", "Steps to the gain", "Obeyed at the end, of 96", "KL"]


def runs(bench: Bench, side: str) -> list[Figures]:
    """On one seed, the learning rate is raised while that saves steps. The others take the best."""

    def run(lr: float, seed: int, limit: int) -> Figures:
        return bench.measure(side, "race", limit, JOBS["race-step"].setting(side), seed, lr)

    tried = [best := run(RATES[0], TUNING_SEED, MAX_STEPS)]
    for lr in RATES[1:]:
        tried.append(higher := run(lr, TUNING_SEED, limit=len(best["seconds"])))
        if _steps(higher) >= _steps(best):
            break
        best = higher
    return tried + [run(best["lr"], seed, MAX_STEPS) for seed in OTHER_SEEDS]


def _steps(run: Figures) -> float:
    """Infinite if it never made the gain."""
    return len(run["seconds"]) if run["reached"] else math.inf


def row(run: Figures) -> list[str]:
    taken, obeyed = len(run["seconds"]), [*run["obeyed"].values()][-1]
    steps, kl = (taken, f"{run['kl']:.0f}") if run["reached"] else (f"not in {taken}", "")
    return [SIDES[run["side"]], f"{run['lr']:g}", str(run["seed"]), str(steps), str(obeyed), kl]


def summary(name: str, runs: list[Figures], timing: Timing) -> str:
    seeds = {run["seed"] for run in runs}
    steps = fmean(min(_steps(run) for run in runs if run["seed"] == seed) for seed in seeds)
    if math.isinf(steps):
        return f"{name} didn't make the gain with every seed."
    return (
        f"With each seed's best run, {name} takes {steps:.1f} steps of {timing.step:.1f} s, "
        f"or {steps * timing.step:.0f} s."
    )
