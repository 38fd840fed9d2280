"""What each speed-up contributes: `python benchmarks/speed/ablate.py DATA`.

A shared machine's speed drifts by more than most of these effects. So the runs with and without a
speed-up are alive together and take the same steps in turn, and each step gives one ratio.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import workloads as w
from ablations import take_out

SHARED = ["prefix sharing", "fused blocks", "choice of matrix kernel", "allocator settings"]
JOBS = {
    "reward": ["packing", "gradients in place", *SHARED],
    "grpo": ["the sampler's frozen blocks", "prepacked weights", *SHARED],
}
PAIRS_PER_STEP = 8


def train(job: str, folder: Path, steps: int, without: str | None) -> None:
    """Report each step on the standard output, and take the next when a line comes in."""
    import rewardsmith

    def wait_for_a_turn(metrics: Any) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps([metrics.seconds, peak]), flush=True)
        if not sys.stdin.readline():
            os._exit(0)

    if without:
        take_out(without)
    shared: dict[str, Any] = {"model": w.MODEL, "eval_every": 0, "callbacks": [wait_for_a_turn]}
    shared["out"] = folder / str(os.getpid())
    if job == "reward":
        work = json.loads(w.inputs_path(folder, "pairs", steps).read_text())
        rows, held_out = work["rows"], work["held_out"]
        rewardsmith.reward_train(data=rows, eval_data=held_out, batch_size=PAIRS_PER_STEP, **shared)
    else:
        prompts = json.loads(w.inputs_path(folder, "race", steps).read_text())["prompts"]
        grpo = {"algo": "grpo", "group_size": w.GROUP, "epochs": 1, "minibatches": 1, "lr": 1e-9}
        limits = {"train_layers": w.RACE_BLOCKS, "max_new_tokens": w.NEW_TOKENS}
        rewardsmith.policy_train(reward=w.commas, prompts=prompts, **grpo, **limits, **shared)


class Run:
    """A run that has taken its first step, which is slowed by touching fresh memory."""

    def __init__(self, job: str, folder: str, steps: int, without: str | None) -> None:
        command = [sys.executable, __file__, folder, f"--train={job}", f"--steps={steps}"]
        command += [f"--without={without}"] * bool(without)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process: Any = subprocess.Popen(command, text=True, bufsize=1, **pipes)
        self.seconds: list[float] = []
        _, self.peak = json.loads(self.process.stdout.readline())

    def step(self) -> None:
        print(file=self.process.stdin)
        seconds, self.peak = json.loads(self.process.stdout.readline())
        self.seconds.append(seconds)


def compare(job: str, folder: str, ablations: list[str], steps: int) -> None:
    whole, *others = runs = [Run(job, folder, steps, without) for without in (None, *ablations)]
    for step in range(steps):
        for run in reversed(runs) if step % 2 else runs:
            run.step()
    for run in runs:
        run.process.communicate()
    for without, run in zip(ablations, others, strict=True):
        ratios = sorted(a / b for a, b in zip(run.seconds, whole.seconds, strict=True))
        time = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"| {job} | {without} | {time} | {run.peak / whole.peak:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for `make bench`")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--together", type=int, default=3, help="ablations in memory at once")
    parser.add_argument("--train", choices=JOBS, help=argparse.SUPPRESS)
    parser.add_argument("--without", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args.train, args.data, args.steps, args.without)
        return
    print("| Job | Without | Time of a step | Peak memory |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for job in args.jobs:
            inputs = ["pairs" if job == "reward" else "race", args.data, folder, str(args.steps)]
            prepare = Path(__file__).with_name("prepare.py")
            subprocess.run([sys.executable, prepare, *inputs], check=True)
            for start in range(0, len(JOBS[job]), args.together):
                compare(job, folder, JOBS[job][start : start + args.together], args.steps)


if __name__ == "__main__":
    main()
