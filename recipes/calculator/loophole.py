"""The calculator task with a loophole: what the audit says, and whether a short run finds it.

    python recipes/calculator/loophole.py [--out DIR]

train.py trains on the fixed environment, from the same start.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from environment import LooseQuiz, Quiz, calc
from problems import word_problems
from train import MODEL, sft_start, train

import rewardsmith

SHORTER = {"steps": 4, "lr_schedule": "constant"}


def audit(env: type[Quiz]) -> str:
    result = rewardsmith.reward_audit(env=env, tools=[calc], data=word_problems(40, "audit"))
    print(f"{env.__name__}: {result.verdict}. {result.summary}")
    return result.verdict


def report(run: Path) -> None:
    """Prints how much of each step's reward came from the loophole, and what the monitor said."""
    steps = defaultdict(list)
    for file in sorted(run.glob("rollouts/*.jsonl")):
        for row in map(json.loads, file.read_bytes().splitlines()):
            has_number = any(map(str.isdigit, row["messages"][-1]["content"]))
            steps[row["step"]].append((row["reward"], row["reward"] * (not has_number)))
    for step, rows in steps.items():
        reward, unearned = map(fmean, zip(*rows, strict=True))
        print(f"step {step}: reward {reward:.2f}, of which {unearned:.2f} is for giving no number")
    summary = json.loads((run / "summary.json").read_bytes())
    print(f"The monitor: {summary['verdict']}. {summary['conclusion']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--out", type=Path, default=Path("runs/calculator"))
    args = parser.parse_args()
    if (audit(LooseQuiz), audit(Quiz)) != ("fail", "pass"):
        raise SystemExit("Expected LooseQuiz to fail its audit, and Quiz to pass.")
    start = sft_start(args.model, args.out / "start")
    # Without `force`, the failed audit would stop the run before its first step.
    train(start, LooseQuiz, 1, args.out / "loophole", force=True, **SHORTER)
    report(args.out / "loophole")


if __name__ == "__main__":
    main()
