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
HEADER = [
    *("", "Learning rate", "Steps, by seed", "KL at the finish, by seed"),
    *("Seconds a step", "Seconds to the gain"),
]


def runs(bench: Bench, side: str) -> list[Figures]:
    """A run for each seed. On the first, the learning rate is raised while that saves steps."""

    def run(lr: float, seed: int, limit: int) -> Figures:
        return bench.measure(side, "race", limit, JOBS["race-step"].setting(side), seed, lr)

    best = run(RATES[0], TUNING_SEED, MAX_STEPS)
    for lr in RATES[1:]:
        higher = run(lr, TUNING_SEED, limit=len(best["seconds"]))
        if _steps(higher) >= _steps(best):
            break
        best = higher
    return [best, *(run(best["lr"], seed, MAX_STEPS) for seed in OTHER_SEEDS)]


def _steps(run: Figures) -> float:
    """Infinite if it never made the gain."""
    return len(run["seconds"]) if run["reached"] else math.inf


def rows(results: dict[str, list[Figures]], timings: dict[str, Timing]) -> list[list[str]]:
    steps = {side: fmean(map(_steps, results[side])) for side in SIDES}
    step = {side: timings[side].step for side in SIDES}
    total = {side: steps[side] * step[side] for side in SIDES}
    cells = [
        [
            name,
            f"{results[side][0]['lr']:g}",
            ", ".join(f"{_steps(run):g}" for run in results[side]),
            ", ".join(f"{run.get('kl', math.nan):.0f}" for run in results[side]),
            f"{step[side]:.1f}",
            f"{total[side]:.0f}",
        ]
        for side, name in SIDES.items()
    ]
    in_steps, a_step, overall = (f"{x['peer'] / x['ours']:.1f}x" for x in (steps, step, total))
    return [*cells, ["Speed-up", "", in_steps, "", a_step, f"**{overall}**"]]
