"""Toy preferences, prompts and rewards that a tiny random model can learn."""

import json
import os
import random
from pathlib import Path

NOUNS = ["cat", "dog", "bird", "mat", "one", "two", "three", "why", "what", "please"]


def phrase(rng, low, high):
    return " ".join(rng.choices(NOUNS, k=rng.randint(low, high)))


def toy_pairs(count, seed=0):
    """The chosen response says "good" and the rejected one "bad". Length says nothing."""
    rng = random.Random(seed)
    return [
        {
            "prompt": f"{rng.getrandbits(24):x} {phrase(rng, 1, 2)}",
            "chosen": f"{phrase(rng, 1, 4)} good",
            "rejected": f"{phrase(rng, 1, 4)} bad",
        }
        for _ in range(count)
    ]


def toy_prompts(count):
    return [{"prompt": row["prompt"]} for row in toy_pairs(count, seed=7)]


def spaces(prompts, completions):
    return [float(text.count(" ")) for text in completions]


def spaces_plus_65(prompts, completions):
    return [score + 65 for score in spaces(prompts, completions)]


def length(prompts, completions):
    return [len(text) for text in completions]


def parent_id(prompts, completions):
    return [os.getppid()] * len(completions)


def constant(prompts, completions):
    return [0.35] * len(completions)


def every_other(prompts, completions):
    return [None if n % 2 else score for n, score in enumerate(spaces(prompts, completions))]


def nothing(prompts, completions):
    return [None] * len(completions)


def scorer(name):
    return f"{__file__}:{name}"


def metrics_of(folder, *, without=("seconds",)):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in without} for line in lines]


def rollouts_of(folder):
    files = sorted(Path(folder, "rollouts").iterdir())
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def weights_of(folder):
    from safetensors.torch import load_file  # Here, so that serving a toy scorer needs no torch.

    return load_file(Path(folder, "model.safetensors"))


def read_demonstrations(source, options=None):
    from rewardsmith.data.read import Reader

    return list(Reader(options).demonstrations(source))
