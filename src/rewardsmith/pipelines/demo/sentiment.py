"""The sentiment demo: a reward model learns from pairs, and then tunes distilgpt2."""

import logging
from pathlib import Path

from rewardsmith.pipelines.demo.options import DemoOptions
from rewardsmith.pipelines.recipe.command import run_stages
from rewardsmith.pipelines.recipe.results import Pipeline

log = logging.getLogger(__name__)
DATA = Path(__file__).parents[2] / "demo_data"
REWARD_BASE = "sentence-transformers/all-MiniLM-L6-v2"
POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english#POSITIVE"


def run_sentiment(options: DemoOptions) -> Pipeline:
    log.info(
        "The pairs are model-labelled: a sentiment classifier chose the more positive of two "
        "continuations. The policy sees only the reward model trained on them; the classifier "
        "judges the result. Every continuation stops at 16 tokens, which the data check will note."
    )
    recipe = {
        **options.for_every_stage,
        "reward": {
            "data": str(DATA / "pairs.jsonl"),
            "model": REWARD_BASE,
            "eval_fraction": 0.2,
            "batch_size": 16,
            "lr": 1e-4,
        },
        "policy": {
            "model": POLICY,
            "prompts": str(DATA / "prompts.txt"),
            "judge": JUDGE,
            "algo": options.algo or "ppo",
            "steps": options.steps,
            "max_new_tokens": 16,
            "train_layers": 2,
            "lr": 1e-4,
            "eval_every": 15,
            "eval_prompts": 150,
        },
    }
    return run_stages(recipe, options.out or Path("runs/demo"), {}, overwrite=options.overwrite)
