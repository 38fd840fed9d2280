from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any, Literal

from rewardsmith.backend.options import Seed
from rewardsmith.core.options import ComputeOptions, Count, OverwriteOptions, options
from rewardsmith.train.rl.presets import Algo


@options
class DemoOptions(ComputeOptions, OverwriteOptions):
    _: KW_ONLY
    task: Literal["reading", "instructions", "sentiment"] = "reading"
    """reading finds and fixes a verifier's exploit, then tunes SmolLM2 to answer questions about
    notes. instructions does that for a reward model, and tunes SmolLM2 to obey instructions.
    sentiment tunes distilgpt2 to write positive text."""
    out: Path | None = None
    """The output folder (default: runs/demo-reading, runs/demo-instructions, or runs/demo for
    sentiment). An unfinished demo there is resumed."""
    algo: Algo | None = None
    """The RL algorithm (default: ppo for sentiment, else grpo)."""
    steps: Count = 30
    """RL steps. Each samples a batch of responses and trains on it."""
    seed: Seed = 0
    """The random seed. On one machine, the same seed gives the same run."""

    @property
    def for_every_stage(self) -> dict[str, Any]:
        names = "seed", "device", "precision", "micro_tokens", "cpu_kernels"
        return {name: getattr(self, name) for name in names}
