import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from huggingface_hub import constants
from scoring import values

from rewardsmith import InputError, reward_export, reward_function
from rewardsmith.core.types import Task
from rewardsmith.scorers.load import load_scorer

CHAT = [{"role": "user", "content": "why"}]


def score(model, response):
    return values(load_scorer(str(model)), [Task.of(CHAT)], [response])[0]


def launch(folder, tmp_path, **variables):
    """The arguments that launch.sh gives to Python."""
    python = tmp_path / "python3"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", **variables}
    script = [folder / "launch.sh", "extra"]
    return subprocess.check_output(script, env=environment, text=True).splitlines()


def test_openrlhf_gets_a_reward_file_that_can_be_moved(trained, tiny, tmp_path):
    model, policy = trained("gpt2"), tiny("llama")
    settings = {"format": "openrlhf", "policy": policy, "prompts": [{"prompt": "why"}]}
    assert reward_export(model, out=tmp_path / "out", **settings).verified
    out = (tmp_path / "out").rename(tmp_path / "new place")
    prompt = "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n"
    reward_func = runpy.run_path(str(out / "reward.py"))["reward_func"]
    reply = reward_func([prompt + "good<|im_end|>"], [prompt], [""])
    assert reply["rewards"] == pytest.approx([score(model, "good")])
    assert json.loads((out / "prompts.jsonl").read_text()) == {"prompt": CHAT}
    arguments = launch(out, tmp_path)
    assert {policy, str(out / "reward.py"), str(out / "prompts.jsonl"), "extra"} <= {*arguments}
    config = json.loads((out / "model/config.json").read_text())
    assert config["std"] == load_scorer(str(model)).normalisation.std


def test_verl_gets_prompts_that_its_reward_file_can_read(trained, tmp_path):
    model, out = trained("bert"), tmp_path / "out"
    assert reward_export(model, out=out, format="verl", prompts=[{"prompt": "why"}]).verified
    (row,) = pyarrow.parquet.read_table(out / "prompts.parquet").to_pylist()
    compute_score = runpy.run_path(str(out / "reward.py"))["compute_score"]
    sample = {
        "data_source": row["data_source"],
        "ground_truth": row["reward_model"]["ground_truth"],
    }
    rewards = [
        compute_score(**sample, solution_str=text, extra_info=row["extra_info"])
        for text in ("good", "cat " * 300)
    ]
    assert rewards == pytest.approx([score(model, "good"), -10])
    with pytest.raises(InputError, match="extra_info"):
        compute_score(**sample, solution_str="good", extra_info={})
    assert "actor_rollout_ref.model.path=m" in launch(out, tmp_path, POLICY="m")


def test_trl_may_pass_strings_or_messages(trained):
    model = trained("llama")
    function, expected = reward_function(model), score(model, "good")
    answer = [{"role": "assistant", "content": "good"}]
    rewards = function(prompts=["why", CHAT, CHAT], completions=[" good", answer, "cat " * 300])
    assert rewards == [pytest.approx(expected), pytest.approx(expected), None]
    assert function.__name__ == "llama"


def test_trl_passes_on_columns_but_not_its_own_state(tmp_path):
    path = tmp_path / "rewards.py"
    path.write_text("def f(prompts, completions, **columns):\n [n] = columns.values()\n return n")
    extras = {"completion_ids": [[1]], "trainer_state": object(), "log_metric": print}
    assert reward_function(f"{path}:f")(prompts=["p"], completions=["c"], n=[3], **extras) == [3]


def test_the_example_takes_a_real_grpo_step(trained, tiny, jsonl, tmp_path):
    pytest.importorskip("trl")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/trl_grpo.py"))
    model, prompts = trained("bert"), jsonl([{"prompt": "why"}] * 2)
    trainer = example["build_trainer"](tiny("llama"), str(model), str(prompts), tmp_path, steps=1)
    (function,) = trainer.reward_funcs
    texts = []

    def recording(completions, **arguments):
        texts.extend(turns[0]["content"].strip() for turns in completions)
        return function(completions=completions, **arguments)

    trainer.reward_funcs = [recording]
    trainer.train()
    step = trainer.state.log_history[0]
    scores = values(load_scorer(str(model)), [Task.of(CHAT)] * len(texts), texts)
    scored = [value for value in scores if value is not None]
    assert step["rewards/bert/mean"] == pytest.approx(sum(scored) / len(scored), abs=1e-4)
    assert step["grad_norm"] > 0


def test_a_pinned_policy_is_launched_from_its_snapshot(trained, tiny, tmp_path, monkeypatch):
    snapshot = tmp_path / "hub/models--you--policy/snapshots" / ("a" * 40)
    shutil.copytree(tiny("llama"), snapshot)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    policy, out = f"you/policy@{snapshot.name}", tmp_path / "out"
    assert reward_export(trained("bert"), out=out, format="openrlhf", policy=policy).verified
    (line,) = re.findall("^POLICY=.*", (out / "launch.sh").read_text(), re.MULTILINE)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HF_HUB_CACHE": str(tmp_path / "hub")}
    found = subprocess.check_output(["bash", "-c", f'{line}; echo "$POLICY"'], env=environment)
    assert found.decode().strip() == str(snapshot)


@pytest.mark.parametrize(
    ("gpus", "rank", "asked", "expected"),
    [
        (4, "2", "auto", "cuda:2"),
        (4, "2", "cuda", "cuda:2"),
        (4, "2", "cuda:1", "cuda:1"),
        (1, "2", "auto", "cuda:0"),
        (4, "-1", "auto", "cuda:3"),
        (0, "2", "auto", "cpu"),
    ],
)
def test_under_a_launcher_each_rank_scores_on_its_own_gpu(
    trained, monkeypatch, gpus, rank, asked, expected
):
    model, asked_for = trained("bert"), []
    monkeypatch.setenv("LOCAL_RANK", rank)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, to: asked_for.append(str(to)) or self)
    reward_function(model, device=asked, precision="fp32")
    assert asked_for == [expected]
