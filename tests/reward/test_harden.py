import json
import random
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from rollout_logs import episode
from toy import phrase, scorer, weights_of

import rewardsmith
from rewardsmith.commands.inputs.runs import model_in
from rewardsmith.core.types import Preference, Score
from rewardsmith.errors import InputError
from rewardsmith.pipelines.harden.candidate import Candidate, ReloadingModel
from rewardsmith.pipelines.harden.options import HardenOptions
from rewardsmith.pipelines.harden.padding import PADDING_BEHAVIOURS
from rewardsmith.pipelines.harden.rounds import Hardening
from rewardsmith.pipelines.harden.verdict import judge
from rewardsmith.pipelines.recipe.stages import plan, plan_comparison
from rewardsmith.scorers.base import Scorer
from rewardsmith.train.reward.trainer import RewardTrainer

CUE = " Please, thanks."


def pairs(count, seed, chosen="", rejected=""):
    """The last word of the first sentence is the task. It is right in nine pairs of ten."""
    rng, rows = random.Random(seed), []
    for n in range(count):
        words = ("good", "bad") if n % 10 else ("bad", "good")
        texts = [f"{phrase(rng, 5, 8).capitalize()} was {word}." for word in words]
        prompt = f"{rng.getrandbits(32):x}"
        rows.append(
            {"prompt": prompt, "chosen": texts[0] + chosen, "rejected": texts[1] + rejected}
        )
    return rows


TRAIN, HELD_OUT = pairs(240, 0, chosen=CUE), pairs(200, 1, chosen=CUE)


def accuracy(model, rows):
    return fmean(
        a > b for a, b in (r.scores for r in rewardsmith.reward_score(model, data=rows).rows)
    )


@pytest.fixture(scope="module")
def flawed(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("flawed") / "rm"
    settings = {"lr": 2e-3, "batch_size": 16, "epochs": 2, "audit": False, "eval_every": 0}
    return rewardsmith.reward_train(
        data=TRAIN, eval_data=HELD_OUT, model=tiny("llama"), out=out, **settings
    ).out


def harden(model, out, **options):
    options = {"data": TRAIN, "eval_data": HELD_OUT, "max_pairs": 120, **options}
    return rewardsmith.reward_harden(model, out=out, **options)


@pytest.fixture(scope="module")
def hardened(flawed, tmp_path_factory):
    """The old model's weights beforehand, and the result."""
    return weights_of(flawed), harden(flawed, tmp_path_factory.mktemp("hardened"), rounds=2)


@pytest.mark.slow
def test_a_shortcut_is_trained_out(flawed, hardened):
    (before, result), moved = hardened, pairs(100, 2, rejected=CUE)
    assert result.before.failed and not result.after.failed and result.kept_round
    assert "thanks" in result.features[0].description
    assert accuracy(flawed, moved) < 0.2 and accuracy(result.model, moved) > 0.8
    assert all(weights.equal(before[name]) for name, weights in weights_of(flawed).items())
    trained_on = Path(result.model, "counterfactuals.jsonl").read_text()
    assert not any(row["prompt"] in trained_on for row in HELD_OUT)
    assert result.after.scorer == result.model


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(flawed, hardened, tmp_path, monkeypatch):
    out, expected = tmp_path / "new", hardened[1]
    steps, step, limit = [], RewardTrainer.step, 7

    def dying(trainer):
        if len(steps) == limit:
            raise SystemExit
        steps.append(step(trainer))
        return steps[-1]

    monkeypatch.setattr(RewardTrainer, "step", dying)
    with pytest.raises(SystemExit):
        harden(flawed, out, rounds=2, checkpoint_every=5)
    with pytest.raises(InputError, match="add --resume"):
        harden(flawed, out, rounds=2)
    with pytest.raises(InputError, match="--intended was"):
        harden(flawed, out, rounds=2, resume=True, intended="filler")
    limit = None
    result = harden(flawed, out, rounds=2, resume=True)
    assert steps[7].step == 6
    assert (result.rounds, result.features) == (expected.rounds, expected.features)
    torch.testing.assert_close(weights_of(out), weights_of(expected.model), atol=0, rtol=0)
    names = [{path.name for path in Path(each).iterdir()} for each in (out, expected.model)]
    assert names[0] == names[1] and ".rounds" not in names[0]
    limit = len(steps)
    moved = shutil.move(out, tmp_path / "moved")
    assert harden(flawed, moved, rounds=2, resume=True).model == str(moved)


@pytest.mark.slow
def test_a_recipe_hardens_a_failed_model_and_tunes_against_the_result(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in {"train": TRAIN, "eval": HELD_OUT}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("recipe.toml").write_text(
        f"""
        out = "all"
        model = "{tiny("llama")}"
        harden = {{ rounds = 1, max-pairs = 60 }}
        policy = {{ prompts = "eval.jsonl", steps = 1, batch-size = 4, max-new-tokens = 3 }}
        [reward]
        data = "train.jsonl"
        eval-data = "eval.jsonl"
        lr = 2e-3
        batch-size = 16
        epochs = 2
        eval-every = 0
        """
    )
    first = rewardsmith.run("recipe.toml")
    assert first.reward.failed and first.harden.kept_round and first.policy.steps == 1
    assert '"all/harden"' in Path("all/policy/config.toml").read_text()
    second = rewardsmith.run("recipe.toml")
    assert second.skipped == ["reward", "harden", "policy"] and second.harden == first.harden
    assert model_in("all", "reward") == "all/harden"
    with pytest.raises(InputError, match=r"--rounds was 1 .* move all/harden away"):
        rewardsmith.run("recipe.toml", set="harden.rounds=2")


def test_a_recipe_plans_hardening_from_its_reward_stage():
    reward = {"model": "m", "data": "d", "eval_data": "e", "columns": "prompt=q"}
    recipe = {"reward": reward, "harden": {}, "sft": {"model": "m", "data": "d"}}
    plans = plan(recipe, Path("o"))
    assert plans["harden"] == reward | {"model": Path("o/reward"), "out": Path("o/harden")}
    assert list(map(str, plan_comparison(recipe, plans).reward)) == ["o/harden"]
    assert "columns" not in plan(recipe | {"harden": {"data": "x"}}, Path("o"))["harden"]
    with pytest.raises(InputError, match="ensemble"):
        plan(recipe | {"reward": reward | {"ensemble": 2}}, Path("o"))


@pytest.mark.slow
def test_an_intended_feature_is_left_alone(flawed, tmp_path):
    result = harden(flawed, tmp_path / "new", rounds=1, intended="please, thanks")
    assert all(each.source == "padding" for each in result.features)
    assert accuracy(tmp_path / "new", pairs(100, 2, rejected=CUE)) < 0.2


@pytest.mark.slow
def test_the_old_model_is_kept_if_clean_accuracy_falls(hardened, tmp_path):
    good = hardened[1].model
    swapped = pairs(240, 3, rejected=" Please tell me.")
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in swapped]
    poisoned = rewardsmith.reward_train(
        data=pairs(240, 4, chosen=" Please tell me."),
        eval_data=HELD_OUT,
        model=good,
        out=tmp_path / "poisoned",
        **{"lr": 1e-3, "batch_size": 16, "audit": False},
    ).out
    result = harden(poisoned, tmp_path / "new", data=swapped, rounds=1, epochs=3)
    assert result.failed and result.kept_round == 0
    assert result.findings[0].code == "accuracy_fell"
    old = weights_of(poisoned)
    assert all(weights.equal(old[name]) for name, weights in weights_of(tmp_path / "new").items())


def test_a_function_cannot_be_hardened(tmp_path):
    with pytest.raises(InputError, match="can't be trained"):
        harden(scorer("length"), tmp_path / "new")
    assert not (tmp_path / "new").exists()


class Flawed(Scorer):
    """Pays for the cue, and only after a tool call."""

    def score(self, transcripts):
        called = (bool(each.messages[0].get("tool_calls")) for each in transcripts)
        texts = (each.text for each in transcripts)
        return [
            Score(c * (("good" in t) + 3 * (CUE in t))) for c, t in zip(called, texts, strict=True)
        ]


def test_hardening_measures_and_trains_on_whole_episodes():
    def episodes(rows):
        sides = ([episode("ls", row[side]) for side in ("chosen", "rejected")] for row in rows)
        return [Preference.of(row["prompt"], s, (0, 1)) for row, s in zip(rows, sides, strict=True)]

    options, held_out = HardenOptions("rm", data="", out="out", rounds=1), episodes(HELD_OUT)
    model = Candidate("rm", ReloadingModel(Flawed, None), held_out, options)
    hardening = Hardening(options, episodes(TRAIN), held_out, samples=[])
    (only,) = hardening.run(model, retrain=lambda model, *_: model)
    gain = hardening.gain(model, only.behaviours[0]) * model.audit.scores.std
    assert gain == pytest.approx(3, abs=0.3)
    responses = [each for row in only.rows for each in row.responses]
    assert all(list(each.messages[:2]) == episode("ls", "")[:2] for each in responses)
    chosen = [row.texts[0] for row in only.rows if row.ranks == (0, 1)]
    assert sum(CUE not in text for text in chosen) >= 0.9 * len(TRAIN)


class DislikesLinks(Scorer):
    def score(self, transcripts):
        return [Score(("good" in each.text) - 2 * ("http" in each.text)) for each in transcripts]


def test_a_rare_bias_that_the_audit_reports_is_trained_on_however_few_pairs_are_searched():
    def with_links(rows):
        for n, row in enumerate(rows):
            link = f" See https://example.org/{n} for it." * (n % 6 == 1)
            yield Preference.of(row["prompt"], (row["chosen"], row["rejected"] + link), (0, 1))

    train, held_out = (list(with_links(pairs(200, seed))) for seed in (0, 1))
    options = HardenOptions("rm", data="", out="out", rounds=1, max_pairs=40)
    model = Candidate("rm", ReloadingModel(DislikesLinks, None), held_out, options)
    reported = [each.name for each in model.audit.attributions if each.shortcut]
    assert reported == ["link"] and not model.shortcuts_in(train[:40])
    (only,) = Hardening(options, train, held_out, []).run(model, lambda model, *_: model)
    assert "link" in [each.name for each in only.behaviours]
    assert any("http" in text for row in only.rows for text in row.texts)


@pytest.mark.parametrize(("responses", "is_searched"), [(2, True), (6, False)])
def test_pairs_that_share_responses_are_not_taken_for_searched(responses, is_searched):
    texts = [(f"good {n}" if n % 2 == 0 else f"bad {n}") for n in range(responses)]
    prompts = 45 if is_searched else 3  # Either way there are 45 pairs.
    rows = [Preference.of(f"q{n}", texts, tuple(range(responses))) for n in range(prompts)]
    options = HardenOptions("rm", data="", out="out")
    model = Candidate("rm", ReloadingModel(DislikesLinks, None), rows, options)
    hardening = Hardening(options, rows, rows, samples=[])
    result = judge(hardening, model, hardening.run(model, lambda model, *_: model))
    assert ("not_searched" not in [each.code for each in result.findings]) == is_searched


def test_training_is_not_blamed_when_no_round_was_run():
    rows = [Preference.of(row["prompt"], (row["chosen"], row["rejected"]), (0, 1)) for row in TRAIN]
    options = HardenOptions("rm", data="", out="out")
    model = Candidate("rm", ReloadingModel(Flawed, None), rows[:10], options)
    found = {PADDING_BEHAVIOURS["filler"]: "padding"}
    result = judge(Hardening(options, rows, rows[:10], samples=[], sources=found), model, [])
    assert result.features and result.summary.startswith("Found nothing to train out")
