"""Writes a job's inputs, so that both sides get the same tokens in the same steps.

`sequences` has the ids of each step's prompts and responses, from which FLOPs are counted. In RL,
`order` has the rows that rewardsmith will take, for TRL to take in turn.
"""

import json
import random
import shutil
import sys
from pathlib import Path
from typing import Any

import workloads as w
from instructions import with_instructions
from transformers import AutoTokenizer

import rewardsmith
from rewardsmith.backend.text.encoder import Encoder
from rewardsmith.data.clean import clean
from rewardsmith.data.lengths import fit
from rewardsmith.data.read import read_preferences, read_prompts
from rewardsmith.data.write import canonical_row
from rewardsmith.train.reward.examples import RewardExample, count_pairs
from rewardsmith.train.schedules import plan_steps, prompts_at

HARMLESS, HELPFUL = "hh-harmless/multi-turn.jsonl.gz", "hh-helpful/train.jsonl.gz"
RACE_PROMPTS, RACE_HELD_OUT = 600, 96

Work = dict[str, Any]


class Inputs:
    def __init__(self, data: Path, folder: Path, steps: int) -> None:
        self._data, self._folder, self._steps = data, folder, steps
        self._encoder = Encoder.for_training(w.MODEL, w.MAX_LENGTH)

    def write(self, job: str) -> None:
        jobs = {
            "pairs": lambda: self._pairs(HARMLESS),
            "sft": lambda: self._offline("chosen"),
            "dpo-short": lambda: self._offline("chosen", "rejected"),
            "grpo": lambda: self._scored_by_a_model(w.GROUP),
            "ppo": lambda: self._scored_by_a_model(group=1),
            "grpo-long": self._long,
            "episodes": self._episodes,
            "race-step": self._race,
            "race": self._race,
        }
        w.inputs_path(self._folder, job, self._steps).write_text(json.dumps(jobs[job]()))

    def _pairs(self, file: str) -> Work:
        """A random sample of rows, and their pairs as ids, in the steps that rewardsmith takes."""
        rows = clean(read_preferences(self._data / file))[0]
        random.Random(0).shuffle(rows)
        spare, examples = rows.pop(), list[RewardExample]()
        while count_pairs(examples) < self._steps * w.PAIRS_PER_STEP:
            examples += [RewardExample(*row) for row in fit([rows.pop()], self._encoder).rows]
        plan = plan_steps(examples, [len(e.pairs) for e in examples], w.PAIRS_PER_STEP, [0, 0])
        steps = [
            [[list(e.sequences[side].ids) for side in pair[:2]] for e in step for pair in e.pairs]
            for step in plan
        ]
        return {
            "rows": [canonical_row(example.row) for example in examples],
            "held_out": [canonical_row(spare)],
            "pairs": [pair for step in steps for pair in step],
            "sequences": [[(ids, []) for pair in step for ids in pair] for step in steps],
        }

    def _offline(self, *trained_on: str) -> Work:
        """A sample of rows, and their templated text in the order that rewardsmith takes them."""
        rows, tokenizer = self._pairs(HELPFUL)["rows"], self._encoder.tokenizer

        def text(row: Any) -> dict[str, str]:
            messages = list(row.task.messages)
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            chosen, rejected = (row.texts[n] + tokenizer.eos_token for n in row.pairs()[0])
            return {"prompt": prompt, "chosen": chosen, "rejected": rejected}

        plan = plan_steps(read_preferences(rows), [1] * len(rows), w.PAIRS_PER_STEP, [0])
        steps, ids = [[text(row) for row in step] for step in plan], tokenizer.encode
        return {
            "rows": rows,
            "texts": [row for step in steps for row in step],
            "sequences": [
                [(ids(row["prompt"]), ids(row[key])) for row in step for key in trained_on]
                for step in steps
            ],
        }

    def _scored_by_a_model(self, group: int) -> Work:
        # The model's quality doesn't change what it costs to run, so only its head is trained.
        out = self._folder / "reward"
        if not (out / "rewardsmith.json").exists():
            rows = [canonical_row(row) for row in read_preferences(self._data / HELPFUL)[:8]]
            options = {"train_layers": 0, "audit": False, "eval_every": 0}
            rewardsmith.reward_train(data=rows, model=w.MODEL, out=out, overwrite=True, **options)
        return self._rl(self._dialogues(), w.RESPONSES, group) | {"reward_model": str(out)}

    def _long(self) -> Work:
        return self._rl(self._dialogues(), len(w.LONG_LENGTHS), group=len(w.LONG_LENGTHS))

    def _episodes(self) -> Work:
        """The calculator recipe's start, with a chat template that has tools, as TRL requires."""
        from environment import calc
        from problems import word_problems
        from train import sft_start

        model = sft_start(w.MODEL, self._folder / "calculator")
        shutil.copy(Path(__file__).with_name("tools.jinja"), model / "chat_template.jinja")
        rows = [
            row | {"prompt": [{"role": "user", "content": row["prompt"]}]}
            for row in word_problems(64, "speed")
        ]
        return self._rl(rows, w.RESPONSES, w.GROUP, str(model), tools=[calc])

    def _race(self) -> Work:
        texts = {task.text for task in read_prompts(self._data / HELPFUL)}
        questions = sorted(text for text in texts if text.endswith("?") and len(text) < 80)
        prompts = with_instructions(random.Random(0).sample(questions, RACE_PROMPTS))
        rows = [{"prompt": prompt} for prompt in prompts[RACE_HELD_OUT:]]
        return self._rl(rows, w.RACE_RESPONSES, w.GROUP) | {"held_out": prompts[:RACE_HELD_OUT]}

    def _dialogues(self) -> list[Work]:
        tasks = read_prompts(self._data / HELPFUL)
        sample = random.Random(0).sample(tasks, w.RESPONSES * self._steps)
        return [{"prompt": list(task.messages)} for task in sample]

    def _rl(
        self, rows: list[Work], responses: int, group: int, model: str = w.MODEL, tools: Any = None
    ) -> Work:
        tokenizer = AutoTokenizer.from_pretrained(model)

        def ids(row: Work) -> list[int]:
            return tokenizer.apply_chat_template(
                row["prompt"], tools=tools, add_generation_prompt=True, return_dict=False
            )

        steps = [prompts_at(rows, n + 1, responses // group, 0) for n in range(self._steps)]
        return {
            "model": model,
            "prompts": rows,
            "order": [row for step in steps for row in step],
            "sequences": [[(ids(row), []) for row in step] * group for step in steps],
        }


if __name__ == "__main__":
    job, data, folder, steps = sys.argv[1:]
    Inputs(Path(data), Path(folder), int(steps)).write(job)
