"""Whatever --out points at, no input and no foreign file changes."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rewardsmith.cli.main import run
from rewardsmith.commands import registry
from rewardsmith.pipelines.demo import sentiment as demo
from rewardsmith.pipelines.recipe.command import run_stages
from rewardsmith.report.labelling.server import LabelServer

SMALL = "--prompts prompts.jsonl --max-new-tokens 3"
# Each command, and what it reads.
COMMANDS = {
    "data convert": ("data", ["data/pairs.jsonl"]),
    "data split": ("split/train.jsonl", ["split/train.jsonl"]),
    "data label": ("data/*.jsonl", ["data/pairs.jsonl"]),
    "data select": (
        "data --reward rewards.py:spaces --budget 2",
        ["data/pairs.jsonl", "rewards.py"],
    ),
    "data suspects": ("data --model base", ["data/pairs.jsonl", "base"]),
    "data merge": ("data --labels split/eval.jsonl", ["data/pairs.jsonl", "split/eval.jsonl"]),
    "reward train": (
        "--data rm/held-out.jsonl data --model base --no-audit",
        ["rm/held-out.jsonl", "data", "base"],
    ),
    "reward audit": ("rewards.py:spaces --data data --probes 0", ["rewards.py", "data"]),
    "reward harden": ("rm --data data --eval-data split/eval.jsonl --rounds 1", ["rm", "data"]),
    "reward export": ("rm", ["rm"]),
    **dict.fromkeys(
        ["policy sft", "policy dpo"],
        (
            "--model run --data data --steps 1 --max-new-tokens 1 --eval-fraction 0",
            ["run/best", "data"],
        ),
    ),
    "policy train": (
        f"--model run/final --reward rewards.py:spaces {SMALL} --steps 1 --batch-size 2",
        ["run/final", "rewards.py", "prompts.jsonl"],
    ),
    "policy sample": (f"run {SMALL}", ["run/best", "prompts.jsonl"]),
    "policy compare": (f"run base {SMALL} --limit 2", ["run/best", "base", "prompts.jsonl"]),
    "policy eval": (
        f"run base {SMALL} --limit 2 --scorer rewards.py:spaces",
        ["run/best", "base", "prompts.jsonl", "rewards.py"],
    ),
    "policy audit": ("run", ["run/rollouts", "run/metrics.jsonl", "run/summary.json"]),
    "policy inspect": ("run", ["run/rollouts", "run/metrics.jsonl"]),
    "policy harvest": ("run", ["run/metrics.jsonl", "run/summary.json", "run/final"]),
    "report": ("run", ["run/metrics.jsonl", "run/summary.json", "run/config.toml"]),
    "run": ("recipe.toml", ["recipe.toml", "data", "base", "prompts.jsonl"]),
    "demo": ("--task sentiment --steps 1", ["data", "base"]),
}
WRITE_A_FILE = {f"data {name}" for name in ("convert", "label", "select", "suspects", "merge")}
WRITE_A_FILE |= {f"policy {name}" for name in ("sample", "compare", "eval", "harvest", "inspect")}
WRITE_A_FILE |= {"report"}
FOLDERS = [".", "base", "data", "rm", "run", "run/best", "all", "all/policy", "split", "export"]
NAMES = [
    *("notes.txt", "config.json", "config.toml", "train.jsonl", "audit.html", "README.md"),
    *("base/notes.txt", "wandb/run-1/log", "best/README.md", "final/config.json", "stages.json"),
    *("checkpoints/step-5/weights", "checkpoints/step-00000001/notes", "reward/config.json"),
]


def test_every_command_with_an_out_is_covered():
    writing = {
        c.words for c in registry.COMMANDS if "out" in registry.load(c.options).__dataclass_fields__
    }
    assert writing == set(COMMANDS)


def at_toy_size(recipe, *arguments, **options):
    recipe["reward"] |= {"audit": False}
    recipe["policy"] |= {"eval_prompts": 1, "max_new_tokens": 2, "batch_size": 2}
    return run_stages(recipe, *arguments, **options)


def written_as(target, way):
    if way == "absolute":
        return Path(target).resolve()
    if way == "roundabout":
        return Path("base", "..", target)
    if way == "symbolic link":
        Path("link").symlink_to(target)
    elif way == "hard link" and Path(target).is_file():
        os.link(target, "link")
    return "link" if os.path.lexists("link") else target


@pytest.mark.slow
@pytest.mark.parametrize("words", COMMANDS)
@settings(max_examples=8, phases=[Phase.generate])  # Shrinking a failure would take minutes.
@given(data=st.data())
def test_no_input_and_no_foreign_file_changes(project_template, contents, words, data):
    arguments, reads = COMMANDS[words]
    stand_ins = {"REWARD_BASE": "base", "POLICY": "base", "JUDGE": "rewards.py:spaces"}
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(shutil.copytree(project_template, Path(scratch, "project"))),
        mock.patch.multiple(demo, DATA=Path("data"), **stand_ins),
        mock.patch.object(LabelServer, "run"),
        mock.patch.object(demo, "run_stages", at_toy_size),
    ):
        shutil.copy("prompts.jsonl", "data/prompts.txt")  # The demo's. Others skip a .txt.
        inputs = {f for r in map(Path, reads) for f in (contents(r) if r.is_dir() else [r])}
        if words in WRITE_A_FILE:
            # The file that --out itself names is no foreign file: --overwrite asks for it.
            target = data.draw(st.sampled_from([*sorted(map(str, inputs)), "run", "new/file"]))
        else:
            target = data.draw(st.sampled_from([*FOLDERS, "new", "prompts.jsonl"]))
        home = Path(target if Path(target).is_dir() else ".")
        foreign = {home / name for name in data.draw(st.sets(st.sampled_from(NAMES), max_size=3))}
        foreign = {path for path in foreign if not path.exists() and home != Path("data")}
        for path in foreign:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("mine")
        users = {*contents("base"), *contents("data"), *filter(Path.is_file, Path().iterdir())}
        before = {path: path.read_bytes() for path in inputs | foreign | users}
        ways = ["plain", "absolute", "roundabout", "symbolic link", "hard link"]
        out = written_as(target, data.draw(st.sampled_from(ways)))

        status = run([*words.split(), *arguments.split(), "--out", str(out), "--overwrite"])

        assert status in (0, 2)
        assert {path: path.read_bytes() for path in before if path.exists()} == before
        assert not [*Path().rglob("*.lock"), *Path().rglob(".draft-*")]
