"""The useful FLOPs of a step. A prefix that several sequences share counts once."""

from statistics import fmean

from workloads import LONG_LENGTHS, PPO_EPOCHS, RACE_BLOCKS

# SmolLM2-135M's shape
BLOCKS, WIDTH, BLOCK_WEIGHTS, VOCABULARY = 30, 576, 3_538_944, 49_152
# A backward pass costs two forward passes.
TRAINING = 3
# How many forward passes a step is worth: through the blocks, and through the language model head.
PASSES = {
    "pairs": (TRAINING, 0),
    "sft": (TRAINING, TRAINING),
    # The reference, then training
    "dpo-short": (1 + TRAINING, 1 + TRAINING),
    # Sampling and the reference, then training. `grpo` also runs a reward model.
    "grpo": (3 + TRAINING, 2 + TRAINING),
    "grpo-long": (2 + TRAINING, 2 + TRAINING),
    "episodes": (2 + TRAINING, 2 + TRAINING),
    # Sampling, the reference, the reward model and the critic, then training of two models
    "ppo": (4 + PPO_EPOCHS * 2 * TRAINING, 2 + PPO_EPOCHS * TRAINING),
    # Sampling, then training of the top blocks. The head is frozen, so its weights get no gradient.
    "race-step": (1 + TRAINING * RACE_BLOCKS / BLOCKS, 1 + 2),
}

Sequences = list[tuple[list[int], list[int]]]
"""The ids of prompts and of their responses."""


def useful_flops(job: str, steps: list[Sequences], sampled_lengths: list[float] | None) -> float:
    """The mean over the steps. In RL, `sampled_lengths` has each step's mean response length."""
    if sampled_lengths:
        steps = [_with_responses(job, *step) for step in zip(steps, sampled_lengths, strict=True)]
    blocks, head = PASSES[job]
    return fmean(blocks * _in_blocks(step) + head * _in_head(step) for step in steps)


def _with_responses(job: str, step: Sequences, mean_length: float) -> Sequences:
    """Stand-ins for the sampled responses, of which no two share a token."""
    lengths = LONG_LENGTHS if job == "grpo-long" else [round(mean_length)] * len(step)
    return [(prompt, [-1 - n] * lengths[n]) for n, (prompt, _) in enumerate(step)]


def _in_blocks(step: Sequences) -> int:
    sequences = [prompt + response for prompt, response in step]
    prefixes = {tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))}
    return sum(BLOCKS * (2 * BLOCK_WEIGHTS + 4 * WIDTH * len(prefix)) for prefix in prefixes)


def _in_head(step: Sequences) -> int:
    return 2 * WIDTH * VOCABULARY * sum(len(response) for _, response in step)
