import json
from itertools import pairwise
from statistics import fmean

import pytest
from toy import metrics_of, scorer, toy_prompts

import rewardsmith
from rewardsmith.runs.rollouts import RolloutFiles, RolloutLine


def kept(run):
    files = sorted(run.glob("rollouts/*.jsonl"))
    return [[json.loads(line) for line in file.read_bytes().splitlines()] for file in files]


@pytest.fixture
def settings(tiny, tmp_path):
    return {
        "model": tiny("llama"),
        "reward": [scorer("spaces"), scorer("length")],
        "prompts": toy_prompts(40),
        "out": tmp_path / "run",
        **{"algo": "rloo", "steps": 3, "batch_size": 8, "max_new_tokens": 5, "kl_coef": 0.0},
    }


def test_every_response_is_kept_with_its_rewards_and_read_by_the_audit(settings):
    rewardsmith.policy_train(**settings)
    steps, metrics = kept(settings["out"]), metrics_of(settings["out"])
    for lines, logged in zip(steps, metrics, strict=True):
        assert {line["step"] for line in lines} == {logged["step"]}
        assert fmean(line["reward"] for line in lines) == pytest.approx(logged["reward"])
        assert fmean(line["finished"] for line in lines) == logged["eos_rate"]
        for line in lines:
            text = line["completion"]
            assert list(line["rewards"].values()) == [text.count(" "), len(text)]
            group = [other for other in lines if other["prompt"] == line["prompt"]]
            assert max(group, key=lambda each: each["reward"])["advantage"] >= 0
    audit = rewardsmith.policy_audit(settings["out"])
    assert audit.responses == sum(map(len, steps))
    assert "signal_missing" not in [finding.code for finding in audit.findings]


def test_a_continued_run_keeps_the_same_rollouts_and_overwriting_removes_them(settings, tmp_path):
    rewardsmith.policy_train(**settings | {"out": tmp_path / "whole"})
    rewardsmith.policy_train(**settings | {"steps": 2})
    rewardsmith.policy_train(**settings, resume=True)
    assert kept(settings["out"]) == kept(tmp_path / "whole")
    rewardsmith.policy_train(**settings | {"steps": 1}, rollouts_limit=0, overwrite=True)
    assert kept(settings["out"]) == []


def test_at_the_limit_the_steps_kept_are_evenly_spaced(tmp_path):
    store = RolloutFiles(tmp_path, megabytes=0.011, resumed_after=0)
    for step in range(1, 101):
        store.add(step, [RolloutLine(step=step, prompt="", completion="x" * 900, reward=0)])
    steps = [lines[0]["step"] for lines in kept(tmp_path)]
    assert sum(file.stat().st_size for file in tmp_path.glob("rollouts/*")) <= 11_000
    assert (steps[0], steps[-1]) == (1, 100)
    assert max(after - before for before, after in pairwise(steps)) <= 25
    RolloutFiles(tmp_path, megabytes=1, resumed_after=50)
    assert [lines[0]["step"] for lines in kept(tmp_path)] == [n for n in steps if n <= 50]
