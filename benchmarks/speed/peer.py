"""TRL's side of each job, with the settings that make it fastest."""

import time
from argparse import Namespace
from collections.abc import Callable
from itertools import cycle
from statistics import fmean
from typing import Any

import torch
import workloads as w
from datasets import Dataset
from instructions import obedience
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)
from workloads import Figures


class Stopwatch(TrainerCallback):
    """Times each step from the end of the last, so that sampling is included."""

    def __init__(self, should_stop: Callable[[int], bool] = lambda step: False) -> None:
        self.seconds: list[float] = []
        self._should_stop = should_stop

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._start)
        if self._should_stop(len(self.seconds)):
            control.should_training_stop = True
        self._start = time.perf_counter()


def common(args: Namespace, per_update: int) -> dict[str, Any]:
    return {
        "output_dir": str(args.out),
        "per_device_train_batch_size": args.setting,
        "gradient_accumulation_steps": per_update // args.setting,
        "gradient_checkpointing": False,
        "bf16": args.device == "cuda",
        "use_cpu": args.device == "cpu",
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def causal() -> Any:
    return AutoModelForCausalLM.from_pretrained(w.MODEL, dtype=torch.float32)


def classifier(name: str) -> Any:
    return AutoModelForSequenceClassification.from_pretrained(
        name, dtype=torch.float32, num_labels=1
    )


def timed(trainer: Any) -> Figures:
    watch = Stopwatch()
    trainer.add_callback(watch)
    trainer.train()
    trainer.save_model()
    return {"seconds": watch.seconds}


def reward_training(args: Namespace) -> Figures:
    from trl import RewardConfig, RewardTrainer

    rows = [{"chosen_ids": a, "rejected_ids": b} for a, b in args.work["pairs"]]
    trainer = RewardTrainer(
        classifier(w.MODEL),
        RewardConfig(
            **common(args, w.PAIRS_PER_STEP),
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            pad_to_multiple_of=None,
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(w.MODEL),
    )
    return timed(trainer)


def sft(args: Namespace) -> Figures:
    from trl import SFTConfig, SFTTrainer

    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in args.work["texts"]]
    config = SFTConfig(
        **common(args, w.PAIRS_PER_STEP),
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        padding_free=True,
        max_length=None,
    )
    trainer = SFTTrainer(causal(), config, train_dataset=Dataset.from_list(rows))
    return timed(trainer)


def dpo(args: Namespace) -> Figures:
    from trl import DPOConfig, DPOTrainer

    class TimedTrainer(DPOTrainer):
        def _precompute_ref_logps(self, *arguments: Any, **settings: Any) -> Any:
            start = time.perf_counter()
            dataset = super()._precompute_ref_logps(*arguments, **settings)
            self.reference_seconds = time.perf_counter() - start
            return dataset

    config = DPOConfig(
        **common(args, w.PAIRS_PER_STEP),
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        precompute_ref_log_probs=True,
        max_length=None,
    )
    trainer = TimedTrainer(
        causal(), args=config, train_dataset=Dataset.from_list(args.work["texts"])
    )
    return timed(trainer) | {"reference_seconds": trainer.reference_seconds}


def ppo(args: Namespace) -> Figures:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(w.MODEL, padding_side="left")
    # TRL takes the first pad token for a response's end, so it must be no token that is sampled.
    tokenizer.pad_token = tokenizer.unk_token
    ids = [prompt for step in args.work["sequences"] for prompt, _ in step]
    prompts = Dataset.from_dict({"input_ids": ids})
    config = PPOConfig(
        **common(args, w.RESPONSES),
        total_episodes=w.RESPONSES * args.steps,
        num_ppo_epochs=w.PPO_EPOCHS,
        response_length=w.NEW_TOKENS,
        kl_coef=w.KL_COEF,
        learning_rate=args.lr,
        temperature=1.0,
        stop_token="eos",
        num_sample_generations=0,
    )
    reward, critic = (classifier(args.work["reward_model"]) for _ in range(2))
    return timed(
        PPOTrainer(
            config, tokenizer, causal(), causal(), reward, prompts, critic, eval_dataset=prompts
        )
    )


def grpo_trainer(
    args: Namespace, model: Any, reward: Any, responses: int, changes: dict[str, Any], **extra: Any
) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    settings = common(args, responses) | {
        "max_steps": args.steps,
        "num_generations": w.GROUP,
        "max_completion_length": w.NEW_TOKENS,
        "beta": w.KL_COEF,
        "learning_rate": args.lr,
        "lr_scheduler_type": "constant",
        "shuffle_dataset": False,
        "model_init_kwargs": {"dtype": torch.float32},
        "logging_steps": 1,
    }
    config = GRPOConfig(**settings | changes)
    rows = args.work["prompts" if config.shuffle_dataset else "order"]
    return GRPOTrainer(model, reward, config, Dataset.from_list(rows), **extra)


def logged(trainer: Any, name: str) -> list[float]:
    return [line[name] for line in trainer.state.log_history if name in line]


def timed_grpo(trainer: Any) -> Figures:
    return timed(trainer) | {"response_length": logged(trainer, "completions/mean_length")}


def grpo(args: Namespace) -> Figures:
    reward = classifier(args.work["reward_model"])
    return timed_grpo(grpo_trainer(args, causal(), reward, w.RESPONSES, {}))


def long_grpo(args: Namespace) -> Figures:
    force_lengths()
    changes = {
        "num_generations": len(w.LONG_LENGTHS),
        "max_completion_length": max(w.LONG_LENGTHS),
        # Finished responses then leave the batch. On short responses it is slower.
        "use_transformers_continuous_batching": True,
        # Room for every response at the limit. By default the cache takes half the free memory.
        "transformers_continuous_batching_config": {"num_blocks": 48, "max_batch_tokens": 1024},
    }
    figures = timed_grpo(grpo_trainer(args, causal(), w.commas, len(w.LONG_LENGTHS), changes))
    assert set(figures["response_length"]) == {fmean(w.LONG_LENGTHS)}, figures
    return figures


def force_lengths() -> None:
    """Give each request its own length, and no stop token."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    add, lengths = ContinuousBatchingManager.add_request, cycle(w.LONG_LENGTHS)

    def add_request(manager: Any, **request: Any) -> Any:
        return add(manager, **request | {"max_new_tokens": next(lengths), "eos_token_id": -1})

    ContinuousBatchingManager.add_request = add_request


def episodes(args: Namespace) -> Figures:
    from environment import calc
    from trl.chat_template_utils import qwen3_template

    model = args.work["model"]
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.response_template = qwen3_template  # The calls are in Qwen's format.
    changes = {
        "max_tool_calling_iterations": 1,
        # TRL's limit is for the whole episode, and its generation config's is for one turn.
        "max_completion_length": 3 * w.TURN_TOKENS,
        "generation_kwargs": {"max_new_tokens": w.TURN_TOKENS},
    }
    trainer = grpo_trainer(
        args, model, w.correct, w.RESPONSES, changes, processing_class=tokenizer, tools=[calc]
    )
    return timed_grpo(trainer) | {"tool_calls": logged(trainer, "tools/call_frequency")}


def race_trainer(args: Namespace, **changes: Any) -> Any:
    policy = causal()
    policy.requires_grad_(False).model.layers[-w.RACE_BLOCKS :].requires_grad_(True)
    return grpo_trainer(args, policy, obedience, w.RACE_RESPONSES, {"beta": 0, **changes})


def race_step(args: Namespace) -> Figures:
    return timed_grpo(race_trainer(args))


def race(args: Namespace) -> Figures:
    from referee import Referee

    referee = Referee(args.work["held_out"], args.device)
    trainer = race_trainer(args, shuffle_dataset=True, seed=args.seed)
    watch = Stopwatch(should_stop=lambda step: referee.has_gained(step, trainer.model))
    trainer.add_callback(watch)
    trainer.train()
    return {"seconds": watch.seconds, **referee.result}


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
