"""The work that both sides of the speed benchmark do, and how a worker reports on it."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 1024
PAIRS_PER_STEP = 16
RESPONSES, NEW_TOKENS, GROUP, PPO_EPOCHS = 16, 48, 8, 2
KL_COEF, LR = 0.05, 1e-6
# The quartiles and the maximum of the response lengths in a veRL run on logic puzzles
# (meta-reasoning-zhiyuan/experiments), scaled so that the maximum is 2,000.
LONG_LENGTHS = (584, 715, 908, 2000)
TURN_TOKENS = 36
RACE_RESPONSES, RACE_BLOCKS = 32, 6
# The job `episodes` is the calculator recipe's task.
sys.path.append(str(Path(__file__).parents[2] / "recipes" / "calculator"))

Figures = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A row of the table."""

    title: str
    micro_batch: int
    """TRL's fastest."""
    steps: int = 2

    def setting(self, side: str) -> int | None:
        """rewardsmith keeps its default."""
        return self.micro_batch if side == "peer" else None


JOBS = {
    "pairs": Job("Reward training, 16 pairs", micro_batch=1),
    "sft": Job("SFT, 16 rows", micro_batch=4),
    "dpo-short": Job("DPO, 16 pairs, with the reference's pass", micro_batch=1),
    "grpo": Job("GRPO, 2 groups of 8 responses of 48 tokens", micro_batch=4),
    "ppo": Job("PPO, 16 responses of 48 tokens, 2 epochs", micro_batch=4, steps=1),
    "grpo-long": Job("GRPO, 4 responses of 584 to 2,000 tokens", micro_batch=1, steps=1),
    "episodes": Job("GRPO, 2 groups of 8 episodes with a tool", micro_batch=2, steps=1),
    "race-step": Job("GRPO of the top six blocks, 4 groups of 8", micro_batch=4, steps=3),
}


def commas(completions: list[Any], **_: Any) -> list[float]:
    """The reward for long responses, which a reward model would drop."""
    return [float(str(completion).count(",")) for completion in completions]


def correct(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """The reward for episodes."""
    pairs = zip(completions, answer, strict=True)
    return [float(messages[-1].get("content") == right) for messages, right in pairs]


def inputs_path(folder: Path, job: str, steps: int) -> Path:
    return folder / f"{job}-{steps}.json"


def run_worker(jobs: Mapping[str, Callable[[argparse.Namespace], Figures]]) -> None:
    """Do the job named on the command line, and write its figures where the parent reads them."""
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--setting", type=int, help="TRL's micro-batch, or our --micro-tokens")
    parser.add_argument("--lr", type=float, default=LR, help="for RL")
    parser.add_argument("--seed", type=int, default=0, help="for the race")
    args = parser.parse_args()
    args.work = json.loads(inputs_path(args.folder, args.job, args.steps).read_text())
    args.out = args.folder / "out"
    figures = jobs[args.job](args)
    if args.device == "cuda":
        import torch

        figures["device_bytes"] = torch.cuda.max_memory_allocated()
    (args.folder / "figures.json").write_text(json.dumps(figures))
