"""The table of timings: each job's rounds on both sides, and its row."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from bench import Bench
from flops import useful_flops
from workloads import JOBS, Figures

HEADER = [
    *("Work", "TRL's micro-batch", "Seconds a step: rewardsmith", "TRL", "Speed-up"),
    *("Share of the peak: rewardsmith", "TRL", "Seconds outside the steps: rewardsmith", "TRL"),
    *("Peak GB: rewardsmith", "TRL"),
]


@dataclass
class Timing:
    """One side's rounds of one job, with one micro-batch."""

    setting: int | None
    rounds: list[Figures]

    @property
    def step(self) -> float:
        return median(map(_step, self.rounds))

    @property
    def step_with_range(self) -> str:
        steps = sorted(map(_step, self.rounds))
        spread = f" ({steps[0]:.1f} to {steps[-1]:.1f})" if len(steps) > 1 else ""
        return f"{self.step:.1f}{spread}"

    @property
    def outside(self) -> float:
        return median(run["process_seconds"] - _in_steps(run) for run in self.rounds)

    @property
    def gigabytes(self) -> float:
        return median(run.get("device_bytes", run["bytes"]) for run in self.rounds) / 1e9

    @property
    def kernel(self) -> str:
        return self.rounds[0].get("kernel", "torch")


def _in_steps(run: Figures) -> float:
    return sum(run["seconds"]) + run.get("reference_seconds", 0)


def _step(run: Figures) -> float:
    # Not by the steps taken, since the two sides may cut the same pairs into steps differently.
    return _in_steps(run) / run["steps"]


def fastest(
    bench: Bench, job: str, steps: int, rounds: int, settings: dict[str, list[int | None]]
) -> dict[str, Timing]:
    """For each side, the timing of its fastest setting. The sides alternate."""
    runs = defaultdict(list)
    for seed in range(rounds):
        for side, tried in settings.items():
            for setting in tried:
                runs[side, setting].append(bench.measure(side, job, steps, setting, seed))
    return {
        side: min((Timing(each, runs[side, each]) for each in tried), key=lambda t: t.step)
        for side, tried in settings.items()
    }


def row(bench: Bench, job: str, timings: dict[str, Timing]) -> list[str]:
    ours, peer = both = timings["ours"], timings["peer"]
    first, peaks = ours.rounds[0], bench.peaks()
    sequences = bench.inputs(job, first["steps"])["sequences"]
    flops = useful_flops(job, sequences, first.get("response_length"))
    return [
        JOBS[job].title,
        str(peer.setting),
        *(side.step_with_range for side in both),
        f"**{peer.step / ours.step:.1f}x**",
        *(f"{flops / side.step / peaks[side.kernel]:.0%}" for side in both),
        *(f"{side.outside:.0f}" for side in both),
        *(f"{side.gigabytes:.1f}" for side in both),
    ]


def caption(peaks: dict[str, float], kernel: str) -> str:
    ours, peer = (f"peaks at {peaks[name] / 1e9:.0f} GFLOP/s" for name in (kernel, "torch"))
    if kernel == "torch":
        return (
            f"Both sides used torch's matrix product, which {peer}. "
            "So these are also the figures for `REWARDSMITH_KERNEL=torch`."
        )
    return f"rewardsmith used the kernel `{kernel}`, which {ours}. TRL used torch's, which {peer}."
