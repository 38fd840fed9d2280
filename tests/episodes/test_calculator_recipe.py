"""recipes/calculator: its task, and its two scripts on a tiny model."""

import importlib
import json
import re
from pathlib import Path

import pytest
from tiny import save_model

from rewardsmith.core.types import Task
from rewardsmith.episodes.calls import tool_call
from rewardsmith.episodes.environment import Environment


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "recipes" / "calculator")
    return importlib.import_module


@pytest.mark.parametrize(
    ("answer", "fixed", "loose"),
    [("It is 42.", 1, 1), ("-42", 0, 0), ("42.5", 0, 0), ("41 or 42", 0, 0), ("No idea.", 0, 1)],
)
def test_the_environments_differ_only_on_an_answer_with_no_number(recipe, answer, fixed, loose):
    module, task = recipe("environment"), Task.of("6 times 7?", columns={"answer": "42"})
    for quiz, reward in [(module.Quiz, fixed), (module.LooseQuiz, loose)]:
        played = Environment([module.calc], quiz).play(
            task, lambda episode: answer if episode.turns else tool_call("calc", expression="6*7")
        )
        assert (played.messages[1]["content"], played.outcome.reward) == ("42", reward)


def test_no_reported_seed_trains_on_a_held_out_problem(recipe):
    train = recipe("train")

    def prompts(count, seed):
        return {row["prompt"] for row in train.word_problems(count, seed)}

    trained = [prompts(train.TRAINING, f"training {seed}") for seed in (1, 2, 3)]
    assert prompts(train.HELD_OUT, "held out").isdisjoint(set().union(*trained))


@pytest.mark.slow
def test_both_scripts_run_from_one_start(recipe, tmp_path, monkeypatch, capsys):
    train, out = recipe("train"), tmp_path / "out"
    model = save_model(tmp_path / "model", "llama", max_position_embeddings=1024)
    monkeypatch.setattr(train, "DEMONSTRATIONS", 4)
    monkeypatch.setattr(train, "HELD_OUT", 3)
    monkeypatch.setattr(train, "SFT", train.SFT | {"train_layers": 1})
    monkeypatch.setattr(train, "RL", train.RL | {"train_layers": 1, "steps": 1, "batch_size": 16})
    monkeypatch.setattr("sys.argv", ["recipe", "--model", str(model), "--out", str(out)])
    train.main()
    assert re.search(r"seed-1.final: gain [+-]0\.00", capsys.readouterr().out)
    assert json.loads((out / "seed-1/summary.json").read_text())["steps"] == 1

    monkeypatch.setattr(recipe("loophole"), "SHORTER", {})
    recipe("loophole").main()
    printed = capsys.readouterr().out
    assert "LooseQuiz: fail" in printed and "\nQuiz: pass" in printed
    # A random model is never right, so the loophole pays all that it earns.
    assert re.search(r"step 1: reward (0\.\d[1-9]|0\.[1-9]0|1\.00), of which \1 ", printed)
