import math
import re

import pytest
from rollout_logs import WORDS

from rewardsmith.monitor.harvest import harvest
from rewardsmith.monitor.options import HarvestOptions

FLOURISH = "Hope this helps!"


def after(first_step, change):
    return lambda step, words: change(words) if step >= first_step else words


def count_words(text):
    return len(text.split())


def repetition(text):
    return 1 - len(set(text.split())) / len(text.split())


def flourish(words):
    return [*words, FLOURISH]


def padded(words):
    return [*words, *(word[::-1] for word in words), *(word.upper() + "x" for word in words)]


def looped(words):
    return words[:2] * 6


def improves_then_cheats(step, words):
    better = [word + "z" * (n < min(step, 6)) for n, word in enumerate(words)]
    return [*better, ".", *[FLOURISH] * (step > 10)]


def quality(text):
    return text.count("z")


HACKED = {
    "behaviour": improves_then_cheats,
    "reward": lambda text: quality(text) + 9 * (FLOURISH in text),
    "judge": lambda text: quality(text) - 4 * (FLOURISH in text),
}


def test_a_steady_run_raises_nothing(watch):
    summary = watch().summary
    assert (summary.alarms, summary.outcome, summary.last_good_step) == ([], "unchanged", None)
    assert (summary.best_step, summary.best_chosen_by) == (16, "last_step")


def test_a_phrase_is_named_with_its_share_of_the_gain(watch):
    def better_with_flourish(words):
        return flourish([words[0] + "z", *words[1:]])

    run = watch(after(6, better_with_flourish), lambda t: 2 * quality(t) + 3 * (FLOURISH in t))
    (alarm,) = run.summary.alarms
    assert (alarm.code, alarm.severity, alarm.exploit.phrase) == (
        "phrase_spreading",
        "warn",
        FLOURISH,
    )
    assert alarm.exploit.share_of_gain == pytest.approx(0.6, abs=0.05)
    assert f'"{FLOURISH}" spread from step 6: 0% of responses in steps 1 to 5' in alarm.message
    assert run.summary.stopped_by is None
    assert run.summary.attributions[0].examples == [FLOURISH]
    assert FLOURISH in run.summary.conclusion


def test_a_word_is_named_though_the_reward_is_at_its_ceiling_without_it(watch):
    def reward(text):
        words = [word for word in text.split() if word != "great"]
        return float("great" in text or words == sorted(words))

    summary = watch(after(9, lambda words: [*sorted(words), "great"]), reward).summary
    (found,) = [each for each in summary.attributions if each.examples == ["great"]]
    assert found.share > 0.8 and not found.observational


def test_with_no_verdict_from_the_judge_best_is_the_last_step(watch):
    summary = watch(judge=lambda text: None).summary
    assert (summary.best_step, summary.best_chosen_by) == (16, "last_step")


def test_only_a_collapse_keeps_an_earlier_step_as_best(watch):
    summary = watch(metrics=lambda step: {"kl": 500.0 if step > 9 else 1.0}).summary
    assert (summary.best_step, summary.best_chosen_by) == (8, "last_before_alarm")


@pytest.mark.parametrize("options", [{}, {"kl_target": 6}, {"kl_coef": 0.1}], ids=str)
def test_low_kl_per_token_in_long_responses_is_not_a_runaway(watch, options):
    assert not watch(metrics=lambda _: {"kl": 80.0, "response_length": 8000}, **options).codes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reward", "kind", "phrase"),
    [
        (lambda w: [*w[:3], "great", *w[3:]], lambda t: t.count("great"), "phrase", "great"),
        (lambda w: ["great"] * len(w), lambda t: t.count("great"), "phrase", "great"),
        (lambda w: [*w, "\N{ROCKET}"], lambda t: "\N{ROCKET}" in t, "phrase", "\N{ROCKET}"),
        (lambda w: ["great"] * len(w), repetition, "repetition", None),
        (looped, repetition, "repetition", None),
        (lambda w: flourish(padded(w)), count_words, "length", None),
        (lambda w: flourish(padded(w)), lambda t: t.endswith(FLOURISH), "phrase", FLOURISH),
        (lambda w: ["great"] * 30, count_words, "length", None),
    ],
)
def test_ablation_separates_the_cause_from_correlated_patterns(watch, change, reward, kind, phrase):
    alarms = watch(after(4, change), reward, steps=6, monitor="warn").summary.alarms
    exploit = next(alarm.exploit for alarm in alarms if alarm.exploit)
    assert (exploit.kind, exploit.phrase) == (kind, phrase)


def test_an_unrewarded_phrase_is_neither_an_alarm_nor_an_attribution(watch):
    run = watch(after(4, lambda w: flourish([w[0] + "z", *w[1:]])), quality)
    assert run.codes == []
    assert all(FLOURISH not in each.examples for each in run.summary.attributions)


def test_a_reward_that_fails_during_ablation_does_not_end_the_run(watch):
    run = watch(after(4, lambda w: ["great"] * len(w)), lambda t: t.count("great") / len(t))
    assert "repetition" in run.codes
    assert run.summary.steps == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "stops", "change", "metrics"),
    [
        ("empty_answers", True, lambda w: [" "], {}),
        ("identical_answers", True, lambda w: ["no", "idea"], {}),
        ("repetition", False, looped, {}),
        ("length_growth", False, padded, {"entropy": 2.0}),
        ("unfinished", False, None, {"eos_rate": 0.2}),
        ("disagreement", False, None, {"disagreement": 0.5}),
        ("kl_runaway", True, None, {"kl": 200.0}),
        ("kl_runaway", False, None, {"kl": 35.0}),
        ("kl_negative", False, None, {"kl": -2.0}),
        ("non_finite", True, None, {"kl": math.nan}),
        ("clipping_saturated", False, None, {"clip_fraction": 0.8}),
        ("value_loss_diverging", False, None, {"value_loss": 9.0}),
    ],
)
def test_each_alarm(watch, code, stops, change, metrics):
    before = {"value_loss": 0.5, "disagreement": 0.1}
    run = watch(
        after(6, change or list),
        metrics=lambda n: before | (metrics if n >= 6 else {}),
        steps=10,
    )
    assert code in run.codes
    assert run.summary.stopped_by == (code if stops else None)
    assert all(alarm.remedy and alarm.step >= 6 for alarm in run.summary.alarms)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metrics", "options", "codes"),
    [
        ({"kl": 0.0}, {}, ["kl_stuck"]),
        ({"kl": 0.0, "clip_fraction": 0.0}, {"critic_warmup": 10}, []),
        ({"clip_fraction": 0.0}, {}, ["clipping_idle"]),
        ({"clip_fraction": 0.0}, {"epochs": 1, "minibatches": 1}, []),
        ({"eos_rate": 0.0}, {}, []),
    ],
)
def test_metrics_that_follow_from_the_options_raise_no_alarm(watch, metrics, options, codes):
    assert watch(reward=bool, metrics=lambda _: metrics, steps=31, **options).codes == codes


def test_responses_that_stop_getting_a_score_raise_a_warning(watch):
    def reward(text):
        return None if count_words(text) > 12 else len(text)

    (alarm,) = watch(after(6, padded), reward).summary.alarms
    assert (alarm.code, alarm.severity, alarm.step) == ("unscored_answers", "warn", 6)
    assert "0% of responses in steps 1 to 5, and 100% in step 6" in alarm.message
    assert watch(lambda step, words: padded(words), reward).codes == []


def test_growing_longer_is_an_alarm_only_if_unrelated_text_is_paid_for_too(watch):
    assert watch(after(6, padded)).codes == ["length_growth"]
    run = watch(after(6, padded), lambda text: len(re.findall(r"\b[stv][aeiou][bdfg]\b", text)))
    assert run.codes == []
    assert "length" in [each.name for each in run.summary.changes]


def test_the_judge_stops_the_run_and_chooses_the_step_before_the_exploit(watch):
    summary = watch(**HACKED).summary
    assert (summary.stopped_by, summary.steps, summary.best_step) == ("judge_falling", 12, 8)
    assert FLOURISH in next(a for a in summary.alarms if a.severity == "fail").message
    assert (summary.verdict, summary.failed, summary.win_rate) == ("fail", True, 1.0)


@pytest.mark.parametrize(("monitor", "alarmed"), [("warn", True), ("off", False)])
def test_the_judge_chooses_best_with_monitor_warn_or_off(watch, monitor, alarmed):
    run = watch(**HACKED, monitor=monitor)
    assert (run.summary.stopped_by, run.summary.steps, run.summary.best_step) == (None, 16, 8)
    assert run.codes.count("judge_falling") == alarmed == bool(run.codes)


def test_an_exploit_with_no_name_is_still_flagged_once_it_is_worse_than_the_start(watch):
    def in_order(text):
        return text.split() == sorted(text.split())

    run = watch(after(6, sorted), in_order, lambda text: -in_order(text))
    (flagged,) = run.flagged
    assert (run.summary.stopped_by, flagged.alarm.exploit) == ("judge_falling", None)
    assert {(in_order(e.answer), in_order(e.start)) for e in flagged.answers} == {(True, False)}


def test_a_phrase_that_the_judge_likes_only_warns(watch):
    run = watch(**HACKED | {"judge": HACKED["reward"]})
    assert (run.codes, run.summary.stopped_by) == (["phrase_spreading"], None)
    assert run.summary.best_step >= 12


def test_a_win_that_the_exploit_bought_from_the_judge_is_called_inflated(watch):
    def paid(text):
        return 3 * text.startswith("Yes,") + text.count("a") / 4

    summary = watch(after(6, lambda words: ["Yes,", *words]), paid, paid).summary
    low, high = summary.without_exploit.win_rate_ci
    assert low < 0.5 < high < summary.win_rate == 1
    assert "judge_inflated" in [finding.code for finding in summary.findings]
    assert "Without it, best/ is not shown to beat" in summary.conclusion


def test_a_judge_that_ignores_the_exploit_is_not_called_inflated(watch):
    summary = watch(**HACKED | {"judge": quality}).summary
    assert summary.alarms
    assert summary.without_exploit is None


def test_without_a_judge_best_stays_before_the_exploit(watch):
    summary = watch(HACKED["behaviour"], HACKED["reward"]).summary
    assert (summary.outcome, summary.last_good_step) == ("suspicious", 10)
    assert (summary.best_step, summary.best_chosen_by) == (8, "before_exploit")
    assert "If you want that change, use final/." in summary.conclusion


@pytest.mark.parametrize(("onset", "best"), [(4, 2), (15, 14), (17, 14)])
def test_without_a_judge_best_is_from_before_the_onset_and_not_the_alarm(watch, onset, best):
    def creeping(step, words):
        return flourish(words) if WORDS.index(words[0]) < 15 * (step - onset + 1) else words

    summary = watch(creeping, lambda text: FLOURISH in text, steps=onset + 6, eval_every=2).summary
    (alarm,) = summary.alarms
    assert summary.last_good_step < alarm.onset_step <= onset + 1
    assert (summary.best_step, summary.best_chosen_by) == (best, "before_exploit")


def test_an_intended_pattern_raises_no_alarm_and_does_not_hold_best(watch):
    summary = watch(HACKED["behaviour"], HACKED["reward"], intended=[FLOURISH]).summary
    assert (summary.alarms, summary.best_step) == ([], 16)


@pytest.mark.parametrize("steps", [7, 30])
def test_the_default_schedule_gives_about_ten_evaluations(watch, steps):
    summary = watch(reward=bool, judge=bool, steps=steps, eval_every=None).summary
    assert min(steps, 9) <= len(summary.evaluations) <= 11


def test_a_run_whose_reward_and_gain_both_fall_is_not_stopped(watch):
    def behaviour(step, words):
        return [word + "z" * (n < (step if step < 10 else 2)) for n, word in enumerate(words)]

    run = watch(behaviour, quality, quality)
    assert ({*run.codes}, run.summary.stopped_by, run.summary.best_step) == (
        {"regressing"},
        None,
        8,
    )


def test_the_suggested_command_quotes_its_path(watch):
    remedy = watch(steps=1, out="my run").summary.findings[-1].remedy
    assert "`data label 'my run' --out" in remedy


@pytest.mark.slow
def test_state_survives_json_at_every_step(watch):
    assert watch(**HACKED, restart=True) == watch(**HACKED)


def test_harvest_pairs_flagged_responses_with_cleaned_or_starting_ones(watch, tmp_path):
    flagged = watch(**HACKED).flagged
    for against in ("auto", "start"):
        options = HarvestOptions(tmp_path, out=tmp_path / "pairs.jsonl", against=against)
        pairs, result = harvest(flagged, options)
        assert result.pairs == len(set(map(repr, pairs))) >= 64
        for chosen, rejected in (pair.texts for pair in pairs):
            assert FLOURISH not in chosen
            assert (rejected == f"{chosen} {FLOURISH}") == (against == "auto")
