import json
import math
import random
import signal
from statistics import correlation, fmean, pstdev

import numpy as np
import pytest
import torch
from tiny import CHATML, save_model
from toy import metrics_of, phrase, toy_pairs, weights_of
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rewardsmith
from rewardsmith.core import statistics
from rewardsmith.core.statistics import sigmoid
from rewardsmith.data.prompts import fingerprints
from rewardsmith.errors import InputError, Interrupted
from rewardsmith.runs.manifest import read_manifest
from rewardsmith.scorers.load import load_scorer
from rewardsmith.train.reward.calibration import debiased_weights
from rewardsmith.train.reward.trainer import RewardTrainer

HELD_OUT = toy_pairs(30, seed=1)


@pytest.fixture
def train(tiny, tmp_path):
    def run(name="rm", kind="llama", **options):
        defaults = {"data": toy_pairs(64), "eval_data": HELD_OUT, "model": tiny(kind), "lr": 2e-3}
        options = {"batch_size": 8, "audit": False, **defaults, **options}
        return rewardsmith.reward_train(out=tmp_path / name, **options)

    return run


def scores(folder, rows=HELD_OUT, **options):
    return [row.scores for row in rewardsmith.reward_score(folder, data=rows, **options).rows]


def accuracy(folder):
    return fmean(chosen > rejected for chosen, rejected in scores(folder))


def assert_stock_agrees(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        for row in HELD_OUT
        for side in ("chosen", "rejected")
    ]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    ours = torch.tensor(scores(folder, raw=True)).flatten()
    torch.testing.assert_close(model(**batch).logits[:, 0], ours, atol=1e-4, rtol=0)


def test_the_audit_of_the_calibration_pairs_is_out_of_sample(train):
    result = train(audit=True, batch_size=32)
    fitted = read_manifest(result.out).cross_fitted_temperatures
    temperatures = np.array([fitted[x] for x in fingerprints(row["prompt"] for row in HELD_OUT)])
    gaps = np.abs([chosen - rejected for chosen, rejected in scores(result.out)])
    reported = sum(each.confidence * each.pairs for each in result.audit.calibration.bins)
    assert reported == pytest.approx(sigmoid(gaps / temperatures).sum(), abs=1e-3)
    assert len(set(temperatures)) == 5


@pytest.mark.parametrize("kind", ["llama", "gpt2", "padded", "bert"])
def test_it_learns_and_stock_transformers_gives_the_same_scores(train, kind):
    out = train(kind=kind, epochs=3).out
    assert accuracy(out) > 0.9
    assert_stock_agrees(out)
    normalised = [score for pair in scores(out) for score in pair]
    assert (fmean(normalised), pstdev(normalised)) == pytest.approx((0, 1), abs=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_template_that_ends_in_the_pad_token_is_saved_with_another(train, tmp_path, kind):
    tokenizer = AutoTokenizer.from_pretrained(save_model(tmp_path / "base", kind))
    tokenizer.chat_template = CHATML.replace("<|im_end|>\n", tokenizer.eos_token)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path / "base")
    out = train(model=tmp_path / "base").out
    assert AutoTokenizer.from_pretrained(out).pad_token != tokenizer.eos_token
    assert_stock_agrees(out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tuning", "moved", "still"),
    [
        ({"train_layers": 0}, None, "layers.2.mlp.up_proj"),
        ({"train_layers": 1}, "layers.2.mlp.up_proj", "layers.1.mlp.up_proj"),
        ({"lora": True}, "layers.0.self_attn.q_proj", "layers.2.input_layernorm"),
        ({"qlora": True}, "layers.0.self_attn.q_proj", "embed_tokens"),
    ],
)
def test_partial_tuning_moves_only_its_part(train, tiny, tuning, moved, still):
    out = train(**tuning, epochs=2).out
    before, after = weights_of(tiny("llama")), weights_of(out)
    assert torch.equal(before[f"model.{still}.weight"], after[f"model.{still}.weight"])
    if moved:
        assert not torch.equal(before[f"model.{moved}.weight"], after[f"model.{moved}.weight"])
    assert accuracy(out) == pytest.approx(metrics_of(out)[-1]["eval_accuracy"])
    assert accuracy(out) > 0.7
    assert_stock_agrees(out)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_micro_batches_change_no_result(train, kind):
    whole, split = (train(str(n), kind, micro_tokens=n, lr=1e-4).out for n in (4096, 16))
    for a, b in zip(metrics_of(whole), metrics_of(split), strict=True):
        assert (a["loss"], a["grad_norm"]) == pytest.approx((b["loss"], b["grad_norm"]), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layers"), [("llama", 1), ("llama", 0), ("gpt2", 2), ("bert", 1)])
def test_frozen_blocks_run_once_for_all_epochs_and_members(train, monkeypatch, kind, layers):
    new_trainer, passes = RewardTrainer.__init__, []

    def counting(trainer, classifier, *rest):
        for layer in [*classifier.backbone.trunk[0].modules()][1:]:
            layer.register_forward_hook(lambda *_: passes.append(1))
        new_trainer(trainer, classifier, *rest)

    monkeypatch.setattr(RewardTrainer, "__init__", counting)
    options = {"kind": kind, "train_layers": layers, "epochs": 2, "ensemble": 2, "lr": 2e-4}
    kept = train("kept", **options).out
    assert not passes
    too_large = train("too-large", trunk_cache=1e-6, **options).out
    assert passes
    torch.testing.assert_close(metrics_of(kept), metrics_of(too_large), atol=1e-4, rtol=1e-4)


def test_the_head_starts_near_zero_and_the_rate_warms_up_then_decays(train):
    steps = metrics_of(train(batch_size=4, warmup=0.25, eval_every=5).out)
    assert steps[0]["loss"] == pytest.approx(math.log(2), abs=0.01)
    rates = [step["lr"] / 2e-3 for step in steps]
    assert rates[:5] == pytest.approx([0.25, 0.5, 0.75, 1, 1])
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert 0 < rates[-1] < 0.02
    assert [step["step"] for step in steps if "eval_accuracy" in step] == [5, 10, 15, 16]


def test_over_long_pairs_are_dropped_and_counted_never_cut(train):
    long = [row | {"rejected": "cat " * 100} for row in toy_pairs(16, seed=3)]
    result = train(data=toy_pairs(32) + long, max_length=64)
    assert (result.train_pairs, result.dropped) == (32, {"over_long": 16})
    (finding,) = result.findings
    suggested = int(finding.remedy.split()[3].rstrip("`"))
    assert train("longer", data=toy_pairs(32) + long, max_length=suggested).train_pairs >= 46
    scored = rewardsmith.reward_score(result.out, data=long[:1])
    assert (scored.rows[0].scores[1], scored.unscored) == (None, 1)


def test_held_out_prompts_never_train_and_the_audit_runs_on_them(train):
    rows = toy_pairs(40)
    rows += [row | {"prompt": row["prompt"].upper(), "chosen": "very good"} for row in rows]
    result = train(data=rows, eval_data=None, eval_fraction=0.25, audit=True)
    held_out = (result.out / "held-out.jsonl").read_text().splitlines()
    assert len({json.loads(line)["prompt"].lower() for line in held_out}) == len(held_out) / 2
    assert (result.train_pairs, result.eval_pairs, result.audit.pairs) == (60, 20, 20)


def test_evaluation_on_training_prompts_is_left_out_and_fails_the_audit(train):
    result = train(eval_data=toy_pairs(20) + HELD_OUT[:9], audit=True)
    assert result.eval_pairs == 9
    assert [finding.code for finding in result.findings] == ["eval_overlap"]
    assert result.failed


def test_going_on_from_a_reward_model_keeps_its_head_and_its_memory(train):
    first = train(epochs=2).out
    second = train(
        "more", model=first, data=toy_pairs(8, seed=5), eval_data=toy_pairs(10) + HELD_OUT
    )
    assert metrics_of(second.out)[0]["loss"] < 0.3
    assert second.eval_pairs == len(HELD_OUT)


def test_early_stopping_keeps_the_best_model_and_memorising_is_named(train):
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in HELD_OUT]
    result = train(eval_data=flipped, epochs=5, eval_every=2, patience=3)
    steps = metrics_of(result.out)
    best = min((step for step in steps if "eval_loss" in step), key=lambda step: step["eval_loss"])
    assert len(steps) == best["step"] + 6 < 40
    gaps = [a - b for a, b in scores(result.out, flipped, raw=True)]
    assert fmean(gaps) == pytest.approx(best["eval_mean_gap"], abs=1e-4)
    assert [finding.code for finding in result.findings] == ["overfitting"]


def test_calibration_reuses_the_scores_of_the_last_evaluation(train, monkeypatch):
    scores, steps = RewardTrainer.scores, []

    def record(trainer, examples):
        steps.append(len(trainer.history))
        return scores(trainer, examples)

    monkeypatch.setattr(RewardTrainer, "scores", record)
    trained = train(eval_every=0, audit=False)
    assert steps == [trained.steps - 1] and trained.calibration.pairs == trained.eval_pairs


def test_length_debiasing_lives_in_the_weights(train):
    rng = random.Random(0)
    rows = [
        row | {side: f"{phrase(rng, *sizes)} {row[side]}"}
        for row in toy_pairs(500)
        for side, sizes in [("chosen" if rng.random() < 0.95 else "rejected", (4, 12))]
    ]
    lengths = [len(row[side]) for row in rows[400:] for side in ("chosen", "rejected")]
    found = {}
    for debias in (False, True):
        out = train(str(debias), data=rows[:300], eval_data=rows[300:400], length_debias=debias).out
        raw = [score for pair in scores(out, rows[400:], raw=True) for score in pair]
        found[debias] = correlation(raw, lengths)
    assert abs(found[True]) < 0.25 < 0.5 < found[False]


def test_debiasing_limits_the_correlation_within_a_prompt_when_the_pooled_one_is_small():
    rng, prompts = np.random.default_rng(0), np.repeat(np.arange(300), 2)
    usual, extra = rng.normal(0, 100, 300)[prompts], rng.normal(0, 10, 600)
    lengths, features = 500 + usual + extra, np.c_[usual / 100, extra / 10, rng.normal(size=600)]
    weights = np.array([0.0, 0.5, 1.0])

    def correlations(weights):
        return [statistics.correlation(features @ weights, lengths, by) for by in (None, prompts)]

    assert abs(correlations(weights)[0]) < 0.15 < 0.3 < correlations(weights)[1]
    debiased = debiased_weights(features, weights, lengths, prompts)
    assert abs(correlations(debiased)[0]) <= 0.1
    assert correlations(debiased)[1] == pytest.approx(0.1, abs=1e-3)
    assert debiased[2] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("tuning", [{}, {"lora": True}, {"train_layers": 1}])
def test_an_ensemble_combines_normalised_members_that_differ(train, tuning):
    out = train(ensemble=2, aggregate="min", **tuning).out
    rows = rewardsmith.reward_score(out, data=HELD_OUT).rows
    first, second = ([s for row in rows for s in row.members[f"member-{n}"]] for n in (0, 1))
    for member in (first, second):
        assert (fmean(member), pstdev(member)) == pytest.approx((0, 1), abs=1e-3)
    assert first != pytest.approx(second, abs=0.01)
    assert [s for row in rows for s in row.scores] == list(map(min, first, second))
    assert rows[0].disagreement[0] == pytest.approx(abs(first[0] - second[0]) / 2)
    assert scores(out, aggregate="mean")[0][0] == pytest.approx((first[0] + second[0]) / 2)
    models = [member.classifier.model for member in load_scorer(str(out)).members]
    assert (models[0].model.embed_tokens.weight is models[1].model.embed_tokens.weight) == bool(
        tuning
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop_at", "options"),
    [
        (5, {"length_debias": True, "patience": 9}),
        (20, {"ensemble": 2, "lora": True, "train_layers": 2}),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_model(train, monkeypatch, stop_at, options):
    options = {"epochs": 2, "eval_every": 2, **options}
    whole = train("whole", **options).out
    step, calls = RewardTrainer.step, iter(range(1, 100))

    def interrupted_step(trainer):
        if next(calls) == stop_at:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer)

    monkeypatch.setattr(RewardTrainer, "step", interrupted_step)
    with pytest.raises(Interrupted, match=f"step {stop_at}"):
        train("resumed", **options)
    with pytest.raises(InputError, match="the rows of --data have changed"):
        train("resumed", **options, resume=True, data=toy_pairs(63))
    resumed = train("resumed", **options, resume=True).out
    assert next(calls) == len(metrics_of(whole)) + 1
    assert metrics_of(resumed) == metrics_of(whole)
    assert scores(resumed) == scores(whole)


def test_overwriting_is_asked_for_and_spares_other_files_and_the_input(train):
    out = train().out
    (out / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        train()
    with pytest.raises(InputError, match="overwrite its --model"):
        train(model=out, overwrite=True)
    with pytest.raises(InputError, match="--train-layers"):
        train(train_layers=99, overwrite=True)
    assert accuracy(out) > 0.5
    assert train(overwrite=True, batch_size=32).steps == 2
    assert (out / "notes.txt").read_text() == "mine"
