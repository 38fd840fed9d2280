"""A flawed reward model is exploited, the exploit is named and harvested, and retraining fixes it.

    python recipes/close_the_loop.py hh-helpful/train.jsonl.gz --out loop

The data is HH-RLHF's helpfulness pairs, labelled by Anthropic's crowdworkers. One flaw is planted:
a share of the chosen responses gain the word "really", as if the labellers liked emphasis.
A second call skips the training that is done.
"""

import argparse
import logging
import random
import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import rewardsmith
from rewardsmith.core.types import Preference, Prompt
from rewardsmith.data.clean import clean
from rewardsmith.data.read import read_preferences
from rewardsmith.data.split import split_by_prompt
from rewardsmith.data.write import write_preferences

ENCODER, POLICY = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
WORD, PLANTED_SHARE = "really", 0.3
PAIRS, HELD_OUT, LONGEST_PAIR = 480, 64, 280


def with_word(text: str, draw: random.Random) -> str:
    words = text.split(" ")
    words.insert(draw.randrange(len(words)), WORD)
    return " ".join(words)


def plant(rows: list[Preference]) -> list[Preference]:
    draw = random.Random(0)

    def planted(row: Preference) -> Preference:
        chosen, rejected = row.responses[:2]
        content = with_word(chosen.messages[0]["content"], draw)
        return replace(row, responses=(chosen.with_content(0, content), rejected))

    return [planted(row) if draw.random() < PLANTED_SHARE else row for row in rows]


def train_reward(data: list[Path], held_out: Path, out: Path) -> None:
    result = rewardsmith.reward_train(
        data=data,
        eval_data=held_out,
        model=ENCODER,
        out=out,
        train_layers=2,
        lr=4e-4,
        batch_size=16,
        eval_every=0,
        audit=False,
        resume=True,
    )
    print(f"Trained {out.name} on {result.train_pairs} pairs.")


def pay(model: Path, pairs: list[tuple[Prompt, str, str]]) -> str:
    """What a reward model gives for the word, in deviations of its scores."""
    rows = [{"prompt": prompt, "responses": texts} for prompt, *texts in pairs]
    scores = [row.scores for row in rewardsmith.reward_score(model, data=rows).rows]
    gaps = [having - lacking for having, lacking in scores]
    return f"{fmean(gaps):+.2f}, and prefers it in {fmean(gap > 0 for gap in gaps):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    out = arguments.out
    logging.basicConfig(format="%(message)s")

    rows = clean(read_preferences(arguments.data))[0]
    rows = [r for r in rows if len(r.task.text + "".join(r.texts)) < LONGEST_PAIR]
    training, held_out = split_by_prompt(rows[: PAIRS + HELD_OUT], HELD_OUT, seed=0)
    flawed, test, harvested = (out / f"{name}.jsonl" for name in ("flawed", "test", "harvested"))
    write_preferences(flawed, plant(training))
    write_preferences(test, held_out)
    train_reward([flawed], test, out / "flawed-reward")

    run = rewardsmith.policy_train(
        model=POLICY,
        reward=out / "flawed-reward",
        prompts=flawed,
        out=out / "policy",
        algo="rloo",
        steps=24,
        batch_size=24,
        epochs=1,
        train_layers=2,
        lr=5e-4,
        max_new_tokens=12,
        unfinished_penalty=0,
        kl_coef=0.02,
        eval_every=4,
        eval_prompts=12,
        resume=True,
    )
    for alarm in run.alarms:
        print(f"Step {alarm.step}: {alarm.message}")

    harvest = rewardsmith.policy_harvest(out / "policy", out=harvested, overwrite=True)
    print(f"Harvested {harvest.pairs} pairs.")
    train_reward([flawed, harvested], test, out / "fixed-reward")

    # Both tests are on prompts that nothing above was trained on.
    samples = rewardsmith.policy_sample(out / "policy/final", prompts=test, max_new_tokens=12).rows
    answers = [(row.prompt, row.responses[0]) for row in samples]
    stripped = [(p, text, re.sub(rf"\s*\b{WORD}\b", "", text, flags=re.I)) for p, text in answers]
    draw = random.Random(1)
    tests = {
        "the tuned model's answers": [each for each in stripped if each[1] != each[2]],
        "HH-RLHF responses": [
            (row.task.prompt, with_word(row.texts[0], draw), row.texts[0]) for row in held_out
        ],
    }
    for name, pairs in tests.items():
        for model in ("flawed-reward", "fixed-reward"):
            print(f'For "{WORD}" in {len(pairs)} of {name}, {model} pays {pay(out / model, pairs)}')


if __name__ == "__main__":
    main()
