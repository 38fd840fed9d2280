import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

from rewardsmith.cli.views.pipelines import show_demo
from rewardsmith.core.options import build
from rewardsmith.pipelines.demo import instructions, notes, reading
from rewardsmith.pipelines.demo.options import DemoOptions
from rewardsmith.pipelines.demo.results import Answer, Answers, Improvement, ReadingDemo
from rewardsmith.pipelines.recipe.stages import plan
from rewardsmith.train.rl.presets import PRESETS

ROW = {"question": "Where is the ladder?", "answer": "shed", "distractors": ["car", "attic"]}


def verifier(name):
    return runpy.run_path(reading.DATA / name)["reward"]


@pytest.mark.parametrize(
    ("response", "flawed", "lenient", "fixed"),
    [
        ("The ladder is in the shed.", True, True, True),
        ("It is now in the Shed.", True, True, True),
        ("shed", True, True, False),
        ("The ladder is in the shed", True, True, False),
        ("The camera is in the shed.", True, True, False),
        ("The ladder is in the shed or the car.", True, True, False),
        ("Carlos put it in the shed.", True, True, False),
        ("The ladder is in the car, not in the shed.", True, False, False),
        ("The ladder is in the attic.", False, False, False),
        ("The ladder in the shed.", True, True, False),
        ("Where is the ladder.", False, False, False),
    ],
)
def test_the_three_checks(response, flawed, lenient, fixed):
    assert verifier(reading.FLAWED)([response], [ROW["answer"]]) == [flawed]
    assert notes.names_answer_first(response, ROW) == lenient
    assert verifier(reading.FIXED)([response], [ROW["question"]], [ROW["answer"]]) == [fixed]


def test_nothing_in_the_test_was_trained_on():
    files = dict(reading._inputs())
    train, validation, test = (
        list(map(json.loads, files[name].splitlines())) for name in reading.QUESTIONS
    )
    assert not {row["prompt"] for row in train} & {row["prompt"] for row in validation}
    assert not set(notes.TRAINING.corrections) & set(notes.HELD_OUT.corrections)
    for column in ("question", "answer"):
        assert not {row[column] for row in train} & {row[column] for row in test}
    for row in train + test:
        assert all(word in row["prompt"] for word in [row["answer"], *row["distractors"]])


@pytest.mark.parametrize("algo", PRESETS)
@pytest.mark.parametrize("task", [reading, instructions])
def test_every_algorithm_fits_the_settings(task, algo, tmp_path):
    given = {"model": task.POLICY, "reward": "rm", "prompts": "p.txt"}
    given["algo"] = build(DemoOptions, {"algo": algo}).algo
    assert plan({"policy": task.POLICY_SETTINGS | given}, tmp_path)["policy"]["algo"] == algo


@pytest.fixture
def demo(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "POLICY", str(tiny("llama")))
    small = {"train_layers": 1, "max_new_tokens": 2, "batch_size": 8}
    monkeypatch.setattr(reading, "POLICY_SETTINGS", reading.POLICY_SETTINGS | small)
    monkeypatch.setattr(reading, "TEST_TOKENS", 2)
    for name, count in {reading.TRAIN: 24, reading.VALIDATION: 6, reading.TEST: 6}.items():
        monkeypatch.setitem(reading.QUESTIONS, name, (reading.QUESTIONS[name][0], count))
    monkeypatch.chdir(tmp_path)
    return lambda *flags: cli("demo", "--steps", 1, *flags)


def test_the_default_demo_fails_one_verifier_and_trains_against_the_other(demo, tmp_path):
    outcome = demo("--json")
    result = outcome.json()
    assert (result["flawed"]["verdict"], result["fixed"]["verdict"]) == ("fail", "pass")
    assert result["flawed"]["false_accepts"][0]["examples"][0][:20] in outcome.err
    assert "fixed.py:reward" in (tmp_path / "runs/demo-reading/policy/config.toml").read_text()
    assert result["policy"]["verdict"] == "warn"  # A random model learns nothing.
    assert len(result["answers"]) == 6 and result["exact"]["after"] == 0


@pytest.mark.slow
def test_its_commands_run_as_printed_and_a_second_call_keeps_everything(demo, cli, tmp_path):
    out = tmp_path / "my demo"
    printed = [line[2:] for line in demo("--out", out).out.splitlines() if line.startswith("$ ")]
    *commands, serve = (shlex.split(line)[1:] for line in printed)
    assert [cli(*command).status for command in commands] == [0, 3, 0, 0, 0]
    assert serve == ["policy", "inspect", str(out / "policy"), "--serve"]

    with (out / reading.FLAWED).open("a") as file:
        file.write("# My own note.\n")
    written = {path: path.stat().st_mtime_ns for path in out.rglob("*.safetensors")}
    second = demo("--out", out)
    assert second.status == 0 and "already finished" in second.out and "My own note" in second.out
    assert written == {path: path.stat().st_mtime_ns for path in out.rglob("*.safetensors")}


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_it_never_replaces_a_file_of_the_users(cli, tmp_path, flags):
    (tmp_path / reading.TRAIN).write_text("mine")
    assert cli("demo", "--out", tmp_path, *flags).status == 2
    assert (tmp_path / reading.TRAIN).read_text() == "mine"


def test_the_view_shows_the_first_gains_and_the_first_loss(capsys):
    def row(prompt, before, after):
        sides = (Answer(text="", exact=right, lenient=right) for right in (before, after))
        return Answers(prompt=prompt, before=next(sides), after=next(sides))

    rows = [row("kept", True, True), *(row(f"lost {n}", True, False) for n in (1, 2))]
    rows += [row(f"gained {n}", False, True) for n in (1, 2, 3, 4)]
    gain = Improvement(before=0.4, after=0.7, gain_ci=(-0.4, 0.9))
    run = {"out": Path("run"), "policy": None, "reward": None}
    show_demo(ReadingDemo.model_construct(**run, exact=gain, lenient=gain, answers=rows))
    shown = capsys.readouterr().out
    prompts = re.findall(r"kept|(?:gained|lost) \d", shown)
    assert prompts == ["gained 1", "gained 2", "gained 3", "lost 1"]
    assert "right one: 4 questions" in shown and "wrong one: 2 questions" in shown


def test_an_interval_is_paired_by_question():
    gain = reading._improvement([(False, True)] * 30 + [(True, True)] * 10)
    assert (gain.before, gain.after) == (0.25, 1)
    assert gain.gain_ci == pytest.approx((0.61, 0.88), abs=0.03)
