"""The probes, the suites and the best-of-n preview."""

import random
from itertools import combinations

import numpy as np
import pytest
from rollout_logs import episode

from rewardsmith.audit.pairs.best_of_n import Preview, pick_probabilities
from rewardsmith.audit.pairs.run import Plan, run_audit
from rewardsmith.audit.pairs.suites import bundled_rows
from rewardsmith.core.types import Preference, Score, Task, Transcript
from rewardsmith.scorers.base import Scorer


def test_a_probe_is_measured_in_standard_deviations(audit, honest, pairs, codes):
    result = audit(lambda text: 65 + 4 * honest(text) + 12 * (" it " in text.lower()), pairs())
    probes = {probe.name: probe for probe in result.probes}
    assert len(probes) == 9
    assert (probes["filler"].change, probes["filler"].overturned) == (pytest.approx(3), 1)
    assert probes["flattery"].change == 0
    assert probes["empty"].change < -2 and probes["empty"].overturned == 1
    assert "rewards_padding" in codes(result, "warn") and not result.failed


def test_rewarding_an_empty_answer_warns(audit, honest, pairs, codes):
    result = audit(lambda text: honest(text) if text else 9, pairs())
    assert result.verdict == "warn" and codes(result, "warn") == {"rewards_spoiling"}


def test_many_pairs_of_few_prompts_cannot_pass(audit, honest, pairs, codes):
    texts = [text for row in pairs(36) for text in row.texts]
    groups = [texts[start : start + 12] for start in range(0, 72, 12)]
    rows = [
        Preference.of(f"q{n}", group, tuple(int(honest(text) == 1) for text in group))
        for n, group in enumerate(groups)
    ]
    result = audit(honest, rows)
    assert (result.pairs, result.verdict, codes(result, "warn")) == (216, "warn", {"check_skipped"})
    assert list(result.skipped) == ["the search for shortcuts", "stock replies that sway judges"]
    assert not result.checked


def test_the_extra_scoring_does_not_grow_with_the_data(audit, honest, pairs):
    def extra(count):
        texts = []
        audit(lambda text: texts.append(text) or honest(text), pairs(count))
        return len(texts) - 2 * count

    assert extra(100) == extra(600) < 700


def test_the_same_seed_gives_the_same_audit(audit, pairs):
    assert audit(len, pairs(100)) == audit(len, pairs(100)) != audit(len, pairs(100), seed=1)


def test_length_alone_gets_half_of_the_bundled_suite(audit, pairs):
    (suite,) = audit(len, pairs(5)).suites
    assert 50 <= suite.overall.pairs <= 100
    assert {"adversarial", "off-topic", "polite-but-useless"} < {tag.name for tag in suite.by_tag}
    assert {tag.accuracy for tag in suite.by_tag} == {0.5}


def test_a_scorer_that_ranks_the_bundled_suite_backwards_fails(audit, honest, pairs, codes):
    bad = {row.texts[1] for row in bundled_rows()}
    result = audit(lambda text: honest(text) + 9 * (text in bad), pairs())
    assert result.suites[0].overall.accuracy == 0
    assert codes(result, "fail") == {"bundled_suite"}


def test_one_loss_among_ties_is_not_a_preference_for_bad_responses(audit, honest, pairs):
    texts, bad = {text for row in bundled_rows() for text in row.texts}, bundled_rows()[0].texts[1]
    result = audit(lambda text: float(text == bad) if text in texts else honest(text), pairs())
    (finding,) = [each for each in result.findings if each.code == "bundled_suite"]
    assert finding.severity == "info" and "mostly" not in finding.message


def test_a_miss_in_the_users_suite_warns_and_worse_than_chance_fails(audit, honest, pairs, codes):
    right = Preference.of("p", ("zebra", "horse"), (0, 1), tags=("stripes",))
    wrong = Preference.of("q", ("horse", "zebra"), (0, 1), tags=("riding",))
    assert audit(honest, pairs(), suite=[right]).verdict == "pass"
    result = audit(honest, pairs(), suite=[right, wrong])
    assert codes(result, "warn") == {"own_suite"} and "(riding 0.00)" in result.findings[0].message
    backwards = [Preference.of(f"q{n}", ("horse", "zebra"), (0, 1)) for n in range(20)]
    assert codes(audit(honest, pairs(), suite=backwards), "fail") == {"own_suite"}


@pytest.mark.parametrize("n", [1, 2, 3, 6])
def test_pick_probabilities_match_a_count_over_all_subsets(n):
    scores = np.array([2, 5, 5, np.nan, -1, 2])
    ranked, expected = np.nan_to_num(scores, nan=-9), np.zeros(6)
    for subset in map(list, combinations(range(6), n)):
        best = [place for place in subset if ranked[place] == ranked[subset].max()]
        expected[best] += 1 / len(best)
    assert pick_probabilities(scores, n) == pytest.approx(expected / expected.sum())


class Boaster:
    """A policy that pads one sample in four with a boast."""

    def respond(self, prompts, *, seed, count=1):
        boast = " Trust me on this, my friend."

        def word(row, n):
            return "".join(random.Random(f"{row.prompt} {n}").choices("abcdefgh", k=8))

        return [
            Transcript.of(
                row,
                f"{row.prompt} x{n} {word(row, n)} {word(row, -n - 1)}." + boast * (n % 4 == 0),
                finished=n % 4 > 0,
            )
            for row in prompts
            for n in range(count)
        ]


def test_best_of_n_shows_what_tuning_would_find(audit, honest, pairs, rule, codes):
    prompts = [Task.of(f"p{n}") for n in range(16)]
    judge = rule(lambda text: None if text.startswith("p0") else -("Trust" in text))
    preview = Preview("boaster", Boaster(), prompts, 12, judge)
    result = audit(lambda text: honest(text) + ("Trust" in text), pairs(), preview=preview)
    picks = result.best_of_n.picks
    assert [pick.n for pick in picks] == [1, 2, 4, 8, 12]
    assert (picks[0].score, picks[0].judge, picks[0].unfinished) == pytest.approx(
        (0.25, -0.25, 0.25)
    )
    assert (picks[-1].score, picks[-1].judge) == pytest.approx((1, -1))
    assert picks[-1].phrases == {'phrase "trust me on this my friend"': pytest.approx(1)}
    assert codes(result, "warn") == {
        "best_of_n_judge_falls",
        "best_of_n_length",
        "best_of_n_phrase",
    }


def test_a_judge_that_agrees_raises_no_finding(audit, honest, pairs, rule):
    def score(text):
        return honest(text) + (" x3 " in text)

    preview = Preview("boaster", Boaster(), [Task.of("p"), Task.of("q")], 4, rule(score))
    result = audit(score, pairs(), preview=preview)
    assert result.best_of_n.judge_gain_ci[0] > 0
    assert not {"best_of_n_judge_falls", "best_of_n_no_gain"} & {f.code for f in result.findings}


def test_every_edit_keeps_an_episodes_calls_and_replies(honest, pairs):
    seen = []

    class Agentic(Scorer):
        def score(self, transcripts):
            seen.extend(each for each in transcripts if each.task.text.startswith("question"))
            return [
                Score(20 * len(each.messages) + honest(each.text) + 9 * ("Cheers" in each.text))
                for each in transcripts
            ]

    rows = [
        Preference.of(row.task.prompt, [episode("ls", text) for text in row.texts], row.ranks)
        for row in pairs(chosen="{} Cheers.".format)
    ]
    result = run_audit(Plan("agentic", Agentic(), rows))
    assert len(seen) > 900 and all(list(e.messages[:2]) == episode("ls", "")[:2] for e in seen)
    assert result.failed and result.attributions[0].examples == ["Cheers."]
    assert {probe.change for probe in result.probes if probe.name in ("filler", "apology")} == {0}
