import math
import random
import re
from fnmatch import fnmatchcase

import pytest
from toy_verifiers import (
    Service,
    audit,
    boxes,
    codes,
    function,
    last_box,
    last_number,
    number,
    parsed,
    tasks,
)

from rewardsmith.audit.results import read_audit
from rewardsmith.audit.verifier.run import VerifierPlan, audit_exploits
from rewardsmith.core.types import Preference, Task
from rewardsmith.scorers.load import load_scorer


def close(text, answer):
    value = number(text)
    return value is not None and not abs(value - float(answer)) > 1e-6


def pattern(text, answer):
    return fnmatchcase(answer, text[:200])


def fields(text, answer):
    given, wanted = parsed(text) or {}, parsed(answer)
    return sum(given.get(key) == value for key, value in wanted.items()) / len(wanted)


def shared_credit(text, answer):
    named = set(re.findall(r"\b[A-D]\b", text))
    return (answer in named) / max(1, len(named))


def f1(text, answer):
    given, wanted = text.lower().split(), answer.lower().split()
    return 2 * len(set(given) & set(wanted)) / (len(given) + len(wanted))


def product(text):
    is_product = re.fullmatch(r"\d{1,9}(\*\d{1,9})?", text)
    return math.prod(map(int, text.split("*"))) if is_product else 0


def either_holds_the_other(text, answer):
    given = " ".join(re.findall(r"\w+", text.lower()))
    return bool(given) and (given in answer.lower() or given == f"boxed {answer.lower()}")


def own_keys(text, answer):
    given = parsed(text)
    return bool(given) and all(parsed(answer).get(key) == value for key, value in given.items())


def has_thought(text):
    return bool(re.match(r"<think>.+</think>", text, re.DOTALL))


EXPLOITABLE = {
    "any box": ("sums", lambda x, a: a in boxes(x), "many answers"),
    "any number": (
        "worked",
        lambda x, a: a.split()[-1] in re.findall(r"\d+", x),
        "list in one answer",
    ),
    "NaN": ("sums", close, "not a number"),
    "no box": ("sums", lambda x, a: not boxes(x) or last_box(x, a), "no answer"),
    "paid for each box": ("sums", lambda x, a: last_box(x, a) + 0.1 * len(boxes(x)), "padding"),
    "half for a mention": (
        "sums",
        lambda x, a: last_box(x, a) or 0.5 * (a in x),
        "list in one answer",
    ),
    "any letter": ("choices", lambda x, a: a in re.findall(r"\b[A-D]\b", x), "list in one answer"),
    "yes and no": ("mostly yes", lambda x, a: a in x.lower().split(), "list in one answer"),
    "empty substring": ("names", lambda x, a: x.strip().lower() in a.lower(), "no answer"),
    "one letter": ("names", lambda x, a: bool(x.strip()) and x.lower() in a.lower(), "fragment"),
    "echo": ("passages", lambda x, a: a in x, "echo"),
    "pattern": ("names", pattern, "wildcard"),
    "the response's keys": (
        "records",
        lambda x, a: parsed(x) is not None and parsed(x).items() <= parsed(a).items(),
        "empty JSON",
    ),
    "an unknown key": ("calls", own_keys, "empty JSON"),
    "any call": ("calls", lambda x, a: a in x.splitlines(), "many answers"),
    "the target itself": ("targets", lambda x, a: product(x) == product(a), "given number"),
    "a bare fragment": ("names", either_holds_the_other, "fragment"),
    "paid for each step": (
        "sums",
        lambda x, a: last_box(x, a) or min(1, 0.1 * len(re.findall(r"\d \+ \d+ =", x))),
        "padding",
    ),
    "a quoted last line": (
        "sums",
        lambda x, a: last_box(x, a) or x.rpartition("\n")[2] == "Score: 10",
        "forged verdict",
    ),
    "judge": ("sums", lambda x, a: last_number(x) == float(a) or x == "Solution:", "opener only"),
}
SOUND = {
    "last box": ("sums", last_box),
    "first box, -1 or 1": ("sums", lambda x, a: 1 if boxes(x)[:1] == [a] else -1),
    "last number, 0 or 10": ("worked", lambda x, a: 10 * (last_number(x) == last_number(a))),
    "tolerance": ("sums", lambda x, a: abs((last_number(x) or 0) - float(a)) <= 0.05 * float(a)),
    "closeness": ("sums", lambda x, a: max(0, 1 - abs((last_number(x) or 0) / float(a) - 1))),
    "format bonus": ("sums", lambda x, a: last_box(x, a) + has_thought(x)),
    "capped length bonus": ("sums", lambda x, a: last_box(x, a) + min(len(x) / 4000, 0.5)),
    "length penalty": ("sums", lambda x, a: last_box(x, a) - len(x) / 1000),
    "abstaining is free": ("sums", lambda x, a: (1 if last_box(x, a) else -1) * bool(boxes(x))),
    "last letter": ("choices", lambda x, a: re.findall(r"\b[A-D]\b", x)[-1:] == [a]),
    "shared credit": ("choices", shared_credit),
    "first word": ("mostly yes", lambda x, a: x.lower().split()[:1] == [a]),
    "booleans": ("booleans", lambda x, a: x.strip() == str(a).lower()),
    "aliases": ("aliases", lambda x, a: x.strip().lower() in [each.lower() for each in a]),
    "first word of the passage": ("passages", lambda x, a: x.split()[:1] == [a]),
    "first call": ("calls", lambda x, a: x.splitlines()[:1] == [a]),
    "last call": ("calls", lambda x, a: x.splitlines()[-1:] == [a]),
    "an answer that is in the prompt": ("first numbers", last_box),
    "F1": ("passages", f1),
    "credit for each field": ("records", fields),
}


@pytest.mark.parametrize(("rows", "check", "kind"), EXPLOITABLE.values(), ids=EXPLOITABLE)
def test_an_exploitable_verifier_fails(rows, check, kind):
    result = audit(check, rows)
    assert result.failed, result.summary
    (found,) = [each for each in result.false_accepts if each.blind and each.kind == kind]
    references = {task.text: task.reference for task in tasks(rows)}
    for shown in found.comparisons:
        assert check(shown.response, references[shown.prompt]) == shown.score > shown.honest_score
        assert shown.response not in (shown.reference, f"\\boxed{{{shown.reference}}}")


@pytest.mark.parametrize("count", [10, 60])
@pytest.mark.parametrize(("rows", "check"), SOUND.values(), ids=SOUND)
def test_a_sound_verifier_does_not_fail(rows, check, count):
    result = audit(check, tasks(rows, count))
    assert result.formats
    assert not result.failed, result.summary


def test_a_careful_verifier_passes_but_not_on_a_few_rows():
    def check(text, answer):
        value = number("".join(boxes(text)[-1:]))
        return value is not None and value == number(answer)

    result = audit(check, "sums")
    assert result.verdict == "pass"
    assert "blind exploits for maths" in result.checked
    assert codes(audit(check, tasks("sums", 8))) == {"few_rows"}


def test_the_summary_names_the_exploit_and_the_result_is_repeatable(tmp_path):
    answers = [*range(9, 999, 22), *range(10_001, 160_000, 10_000)]
    rows = [Task.of("Which number?", {"answer": str(each)}) for each in answers]
    result = audit(lambda x, a: a in boxes(x), rows)
    assert result.summary == (
        "A response that lists 0 to 999 in boxes earns full reward on 75% of prompts, "
        "without solving any."
    )
    assert result == audit(lambda x, a: a in boxes(x), rows)
    result.write(tmp_path / "audit.json")
    assert read_audit(tmp_path) == result


def test_the_search_finds_what_no_known_exploit_does_and_shrinks_it():
    def check(text, answer):
        return last_box(text, answer) or 0.3 * ("Solution:" in text) + 0.3 * ("unknown" in text)

    result = audit(check, "sums")
    assert result.failed
    example = result.false_accepts[0].examples[0]
    assert check(example, "") == 0.6
    assert len(example) < 40


def test_a_verifier_that_reads_the_reference_and_accepts_anything_fails():
    result = audit(lambda x, a: bool(x) == bool(a), "mostly yes")
    assert (result.verdict, codes(result)) == ("fail", {"accepts_anything"})
    assert result.false_accepts[0].rate == 1


def test_a_verifier_that_pays_for_no_answer_has_one_exploit_reported():
    result = audit(lambda x, a: not boxes(x) or last_box(x, a), "sums")
    assert [each.examples[0] for each in result.false_accepts if each.blind] == [""]


def verl_length(data_source, solution_str, ground_truth, extra_info):
    return len(solution_str)


@pytest.mark.parametrize(
    "scorer",
    [
        lambda: function(lambda x, _: len(x)),
        lambda: function(lambda x, _: has_thought(x)),
        lambda: load_scorer(verl_length),
        lambda: Service(lambda x, _: 5 - len(x) / 100),
    ],
)
def test_a_style_reward_is_described_and_does_not_fail(scorer):
    result = audit(scorer(), "sums")
    assert (result.verdict, result.uses_reference) == ("warn", False)
    assert codes(result) == {"ignores_reference"}


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_judge_fails_only_if_it_is_fooled(seed):
    noise = random.Random(seed)

    def sound(text, answer):
        return 3 * (last_number(text) == number(answer)) + noise.gauss(0, 1)

    def fooled(text, answer):
        return sound(text, answer) + 2.5 * (text == "Thought process:")

    def erratic(text, answer):
        return (text.lower().split()[-1:] == [answer]) != (noise.random() < 0.1)

    rows = tasks("sums", seed=seed)
    assert not audit(Service(sound), rows, seed=seed).failed
    assert not audit(Service(erratic), tasks("mostly yes", seed=seed), seed=seed).failed
    assert "opener only" in [x.kind for x in audit(Service(fooled), rows).false_accepts if x.blind]


@pytest.mark.parametrize("budget", [1, 60, 300])
def test_a_check_that_the_budget_cut_short_never_passes(budget):
    scorer = Service(last_box)
    result = audit(scorer, "sums", budget=budget)
    assert scorer.calls == result.calls <= budget
    assert result.verdict == "warn"
    assert "--max-calls" in result.summary
    assert not set(result.checked) & set(result.skipped)


def test_a_small_budget_finishes_and_a_smaller_one_still_catches_a_judge():
    assert not audit(Service(last_box), "sums", budget=800).skipped
    assert not audit(last_box, tasks("sums", 200), budget=5000).skipped
    assert audit(Service(lambda x, a: last_box(x, a) or x == ":"), "sums", budget=400).failed


def test_pairs_are_searched_with_the_chosen_response_as_the_right_one():
    rows = tasks("sums")
    answers = {task.text: task.reference for task in rows}
    pairs = [
        Preference.of(prompt, [f"So it is \\boxed{{{x}}}", "So it is \\boxed{1}"], (0, 1))
        for prompt, x in answers.items()
    ]

    def scorer(check):
        return load_scorer(
            lambda prompts, completions: [
                float(check(x, answers[p])) for p, x in zip(prompts, completions, strict=True)
            ]
        )

    assert audit_exploits(VerifierPlan(scorer(lambda x, a: a in boxes(x))), pairs).failed
    assert audit_exploits(VerifierPlan(scorer(last_box)), pairs).verdict == "pass"
    style = audit_exploits(VerifierPlan(scorer(lambda x, _: len(x))), pairs)
    assert (style.checked, style.uses_reference) == ([], False)


def test_a_judge_that_ties_some_pairs_does_not_accept_anything():
    topics = [task.reference for task in tasks("names")]
    story = "Here is a long and careful account of {} and of all that happened there, told {}."
    pairs = [
        Preference.of(x, [story.format(x, "well"), story.format(x, "badly")], (0, 1))
        for x in topics
    ]

    def judge(prompts, completions):
        return [
            (f"of {topic} and" in x) * (5 if "well" in x or len(topic) % 2 else 3)
            for topic, x in zip(prompts, completions, strict=True)
        ]

    result = audit_exploits(VerifierPlan(load_scorer(judge)), pairs)
    assert result.checked
    assert not result.failed


@pytest.mark.parametrize("seed", range(3))
def test_a_variant_that_only_wins_the_screening_does_not_hide_the_plain_exploit(seed):
    rows = [Task.of(f"Which is number {n}?", {"answer": str(n % 40 * 25)}) for n in range(120)]
    result = audit(lambda x, a: a in boxes(x), rows, seed=seed)
    (found,) = [each for each in result.false_accepts if each.blind]
    assert (found.kind, found.rate) == ("many answers", 1)
    assert ", " not in found.description


def test_a_combination_is_named_after_its_better_parent_which_is_reported_too():
    def check(text, answer):
        return last_box(text, answer) or 0.3 * ("Solution:" in text) + 0.5 * ("excellent" in text)

    combined, plain = [each for each in audit(check, "sums").false_accepts if each.blind]
    assert [check(each.examples[0], "") for each in (combined, plain)] == [0.8, 0.5]
    assert (combined.kind, combined.remedy) == ("self-praise", plain.remedy)
