"""Finished work is kept, and changed inputs are noticed."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from toy import metrics_of, toy_pairs
from transformers import GenerationConfig

import rewardsmith
from rewardsmith import InputError
from rewardsmith.commands.inputs.identity import read_inputs
from rewardsmith.runs.manifest import Manifest
from rewardsmith.train.rl.options import PolicyTrainOptions
from rewardsmith.train.rl.trainer import PolicyTrainer

RUN = {"model": "base", "reward": "rm", "prompts": "prompts.jsonl", "out": "run", "resume": True}
RUN |= {"batch_size": 4, "max_new_tokens": 3}


def swap_labels():
    rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in toy_pairs(12)]
    Path("data/pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_finished_run_without_checkpoints_is_reported_or_refused(project, contents):
    shutil.rmtree("run/checkpoints")
    before = contents("run")
    assert rewardsmith.policy_train(**RUN, steps=1).steps == 1
    with pytest.raises(InputError, match="no checkpoint"):
        rewardsmith.policy_train(**RUN, steps=2)
    assert contents("run") == before


def test_a_finished_reward_model_keeps_the_audit_that_it_was_given(project, contents):
    rewardsmith.reward_audit("rm", data="split", out="rm", overwrite=True, probes=0)
    before = contents("rm")
    assert rewardsmith.reward_train(data="data", model="base", out="rm", resume=True).failed
    assert contents("rm") == before


@pytest.mark.parametrize(("option", "folder"), [("--reward", "rm"), ("--model", "base")])
def test_changed_weights_are_refused_but_moved_ones_are_not(project, option, folder):
    shutil.copytree(folder, "moved")
    weights = Path(folder, "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match=f"weights or settings of {option}"):
        rewardsmith.policy_train(**RUN, steps=2)
    assert rewardsmith.policy_train(**RUN | {option[2:]: "moved"}, steps=2).steps == 2


def test_a_hub_model_is_identified_by_its_commit(project, monkeypatch):
    options, configs = PolicyTrainOptions(**RUN | {"model": "someone/model"}), []
    for commit in ("aaa", "bbb"):
        cached = f"cache/snapshots/{commit}/config.json"
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, c=cached, **__: c)
        configs.append(read_inputs(options)[0])
    with pytest.raises(InputError, match="not at the run's revision, @aaa"):
        configs[1].require_same_run(configs[0], options)


def test_an_edited_reward_file_warns_and_another_function_is_refused(project, caplog):
    settings = RUN | {"reward": "rewards.py:spaces", "out": "new"}
    rewardsmith.policy_train(**settings, steps=1)
    with Path("rewards.py").open("a") as file:
        file.write("other = spaces\n")
    with pytest.raises(InputError, match=r"was \S+spaces and is now \S+other"):
        rewardsmith.policy_train(**settings | {"reward": "rewards.py:other"}, steps=2)
    assert "has been edited" not in caplog.text
    assert rewardsmith.policy_train(**settings, steps=2).steps == 2
    assert "rewards.py:spaces has been edited" in caplog.text


@pytest.mark.parametrize("data", ["data", "data/*.jsonl"])
def test_a_recipe_notices_new_labels_in_a_folder_or_glob(project, cli, data):
    line = ["run", "recipe.toml", "--out", "all", "--set", f"reward.data={data}", "--json"]
    assert cli(*line).json()["skipped"] == ["reward", "policy"]
    swap_labels()
    outcome = cli(*line)
    assert (outcome.status, "the rows of --data have changed" in outcome.err) == (2, True)
    assert "--overwrite" in outcome.err and "--resume" not in outcome.err


def test_a_retrained_reward_makes_the_policy_stale(project):
    swap_labels()
    shutil.rmtree("all/reward")
    with pytest.raises(InputError, match=r"--reward all/reward have changed.*move all/policy away"):
        rewardsmith.run("recipe.toml", out="all")
    shutil.rmtree("all/policy")
    assert rewardsmith.run("recipe.toml", out="all").skipped == ["reward"]


def test_a_recipes_folder_may_move_or_be_named_another_way(project):
    moved = Path("all").rename("moved").resolve()
    result = rewardsmith.run("recipe.toml", out=moved)
    assert (result.skipped, result.policy.out) == (["reward", "policy"], moved / "policy")
    assert rewardsmith.run("recipe.toml", out=moved, set="policy.steps=2").skipped == ["reward"]
    assert len(metrics_of(moved / "policy")) == 2


def test_an_interrupted_recipe_is_not_told_to_use_resume(project, cli, monkeypatch):
    step = PolicyTrainer.step
    monkeypatch.setattr(
        PolicyTrainer, "step", lambda trainer: signal.raise_signal(signal.SIGTERM) or step(trainer)
    )
    errors = cli("run", "recipe.toml", "--out", "all", "--overwrite").err
    assert "the same command again, without --overwrite" in errors and "--resume" not in errors


def test_a_reward_model_without_its_manifest_is_unfinished(project, cli, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    settings = {"data": "data", "model": "base", "out": "new", "audit": False}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Manifest, "write", die)
        rewardsmith.reward_train(**settings)
    assert Path("new/model.safetensors").is_file()
    for line in ("reward score new --data data", "reward export new --out exported"):
        outcome = cli(*line.split())
        assert (outcome.status, "unfinished reward model" in outcome.err) == (2, True)
    rewardsmith.reward_train(**settings, resume=True)
    assert cli("reward", "score", "new", "--data", "data").status == 0


def test_generation_settings_that_transformers_would_not_save_are_saved(project):
    Path("base/generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9}')
    with pytest.MonkeyPatch.context() as patch:
        # Transformers 5.17 validates them strictly; later versions only if they were edited.
        validate, save = GenerationConfig.validate, GenerationConfig.save_pretrained
        patch.setattr(
            GenerationConfig,
            "save_pretrained",
            lambda self, *a, **k: (validate(self, strict=True), save(self, *a, **k)),
        )
        rewardsmith.policy_train(**RUN | {"out": "new"}, steps=1)
    assert GenerationConfig.from_pretrained("new/final").temperature == 0.6


@pytest.mark.parametrize("folder", ["run", "all"])
def test_a_run_or_recipe_folder_is_accepted_wherever_a_model_is(project, folder):
    asked = {"prompt": "the cat", "max_new_tokens": 3}
    best = rewardsmith.policy_sample("run/best", **asked)
    assert rewardsmith.policy_sample(folder, **asked) == best
    settings = RUN | {"model": folder, "reward": "all", "out": "new"}
    config = (rewardsmith.policy_train(**settings, steps=1).out / "config.toml").read_text()
    assert '/best"' in config and '"all/reward"' in config
