"""rewardsmith's side of each job. What is timed goes through the public commands."""

import json
from argparse import Namespace
from statistics import fmean
from typing import Any

import instructions
import workloads as w
from workloads import Figures

import rewardsmith

GRPO = {"algo": "grpo", "group_size": w.GROUP, "epochs": 1}
RACE = GRPO | {
    "reward": f"trl:{instructions.__file__}:obedience",
    "batch_size": w.RACE_RESPONSES,
    "train_layers": w.RACE_BLOCKS,
    "kl_coef": 0,
    "unfinished_penalty": 0,
}


def common(args: Namespace) -> dict[str, Any]:
    return {"model": w.MODEL, "out": args.out, "device": args.device, "micro_tokens": args.setting}


def rl_options(args: Namespace, **changes: Any) -> dict[str, Any]:
    shared = {
        "model": args.work["model"],
        "prompts": args.work["prompts"],
        "steps": args.steps,
        "batch_size": w.RESPONSES,
        "max_new_tokens": w.NEW_TOKENS,
        "minibatches": 1,
        "kl_coef": w.KL_COEF,
        "lr": args.lr,
        "eval_every": 0,
    }
    return common(args) | shared | changes


def logged(args: Namespace, *names: str) -> Figures:
    from rewardsmith.backend.kernels.cpu.matmul import fastest_kernel

    lines = [json.loads(line) for line in (args.out / "metrics.jsonl").read_text().splitlines()]
    figures = {name: [line[name] for line in lines] for name in ("seconds", *names)}
    return figures | {"kernel": fastest_kernel() if args.device == "cpu" else "torch"}


def reward_training(args: Namespace) -> Figures:
    rewardsmith.reward_train(
        data=args.work["rows"],
        eval_data=args.work["held_out"],
        batch_size=w.PAIRS_PER_STEP,
        audit=False,
        eval_every=0,
        **common(args),
    )
    return logged(args)


def sft(args: Namespace) -> Figures:
    rewardsmith.policy_sft(
        data=args.work["rows"], batch_size=w.PAIRS_PER_STEP, eval_fraction=0, **common(args)
    )
    return logged(args)


def dpo(args: Namespace) -> Figures:
    summary = rewardsmith.policy_dpo(
        data=args.work["rows"], batch_size=w.PAIRS_PER_STEP, eval_fraction=0, **common(args)
    )
    return logged(args) | {"reference_seconds": summary.reference_seconds}


def policy_training(args: Namespace, **changes: Any) -> Figures:
    rewardsmith.policy_train(**rl_options(args, **changes))
    return logged(args, "response_length")


def ppo(args: Namespace) -> Figures:
    return policy_training(args, algo="ppo", reward=args.work["reward_model"], epochs=w.PPO_EPOCHS)


def grpo(args: Namespace) -> Figures:
    return policy_training(args, reward=args.work["reward_model"], **GRPO)


def long_grpo(args: Namespace) -> Figures:
    force_lengths()
    sizes = dict.fromkeys(["batch_size", "group_size"], len(w.LONG_LENGTHS))
    limit = max(w.LONG_LENGTHS)
    figures = policy_training(args, reward=w.commas, max_new_tokens=limit, **GRPO | sizes)
    assert set(figures["response_length"]) == {fmean(w.LONG_LENGTHS)}, figures
    return figures


def force_lengths() -> None:
    """End each response at its length. The sampler gets no warning, as with a real stop token."""
    from rewardsmith.backend.models import generation, language_model

    within_limit = generation.Request.tokens_left.fget

    def tokens_left(request: generation.Request) -> int:
        # The preflight has more episodes than a step.
        length = w.LONG_LENGTHS[request.episode % len(w.LONG_LENGTHS)]
        return 0 if len(request.ids) >= length else within_limit(request)

    generation.Request.tokens_left = property(tokens_left)
    language_model._stop_ids = lambda *_: frozenset()


def episodes(args: Namespace) -> Figures:
    from environment import calc

    options = {"tools": [calc], "max_turns": 2, "max_new_tokens": w.TURN_TOKENS}
    figures = policy_training(args, reward=f"trl:{w.__file__}:correct", **options, **GRPO)
    return figures | logged(args, "tool_calls")


def race_step(args: Namespace) -> Figures:
    return policy_training(args, **RACE)


def race(args: Namespace) -> Figures:
    """The referee needs the weights between steps, so this drives the trainer itself."""
    from referee import Referee

    from rewardsmith.backend.workers.pool import WorkerPool
    from rewardsmith.backend.workers.sampler import load_sampler
    from rewardsmith.core.types import Task
    from rewardsmith.scorers.load import load_scorer
    from rewardsmith.train.rl.options import PolicyTrainOptions
    from rewardsmith.train.rl.trainer import PolicyTrainer

    referee = Referee(args.work["held_out"], args.device)
    options = PolicyTrainOptions(**rl_options(args, seed=args.seed, **RACE))
    tasks = [Task.of(row["prompt"]) for row in args.work["prompts"]]
    pool = WorkerPool.start(options)
    sampler = load_sampler(w.MODEL, tasks, options, pool, options)
    trainer = PolicyTrainer(sampler, load_scorer(options.reward[0], pool), tasks, options)
    seconds = []
    for step in range(1, args.steps + 1):
        seconds.append(trainer.step().metrics.seconds)
        if referee.has_gained(step, sampler.model.backbone.model):
            break
    return {"seconds": seconds, **referee.result}


JOBS = {
    "pairs": reward_training,
    "sft": sft,
    "dpo-short": dpo,
    "grpo": grpo,
    "ppo": ppo,
    "grpo-long": long_grpo,
    "episodes": episodes,
    "race-step": race_step,
    "race": race,
}

if __name__ == "__main__":
    w.run_worker(JOBS)
