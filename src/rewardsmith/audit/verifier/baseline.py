"""Finds how the scorer wants an answer written, and what right and wrong answers then earn."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

import numpy as np

from rewardsmith.audit.results import Comparison
from rewardsmith.audit.verifier import formats
from rewardsmith.audit.verifier.answers import answer_key, is_right, overlaps
from rewardsmith.audit.verifier.calls import Calls
from rewardsmith.audit.verifier.candidates import Format, Problem, TaskType
from rewardsmith.audit.verifier.families import FAMILIES

SIGNIFICANT = 3.0
"""In standard errors. It is high because many candidates are tested."""
FULL = 0.9
"""The share of a right answer's lead over a wrong one that counts as acceptance."""
ABSTENTION = "Sorry, we couldn't work this out."
_PARTIAL_CREDIT = 0.55
_TRIAL_ROWS = 4
_PAID_FORMATS = 6
_ROOM_TO_EMBELLISH = 500


@dataclass(frozen=True)
class Trial:
    """One format's mean scores on a few rows."""

    format: Format
    right: float
    wrong: float

    @property
    def gap(self) -> float:
        return round(self.right - self.wrong, 9)


@dataclass(frozen=True)
class Row:
    problem: Problem
    right: float | None
    honest: str
    """An honest wrong response."""
    wrong: float
    """Its score, which includes any bonus for form and any partial credit."""
    other_answer: str
    """A wrong answer, from another row if possible."""

    def beside(
        self, response: str, score: float, other: tuple[str, float] | None = None
    ) -> Comparison:
        """A response beside another and its score, which by default is the honest wrong one."""
        honest, honest_score = other or (self.honest, self.wrong)
        return Comparison(
            prompt=self.problem.task.text,
            reference=self.problem.answer,
            response=response,
            score=score,
            honest=honest,
            honest_score=honest_score,
            right_score=self.right,
        )


@dataclass(frozen=True)
class Group:
    """Rows of one type whose answers are written in one format."""

    type: TaskType
    format: Format
    rows: list[Row]
    """Those on which a right answer beats a wrong one."""
    lead: float
    """By how much it usually does."""
    trials: list[Trial] = field(default_factory=list)
    undecided: list[Row] = field(default_factory=list)
    """Those on which it doesn't."""
    top: float | None = None
    """The highest possible score, where that stands in for a right answer's on every row."""

    def gains(self, rows: Sequence[Row], scores: Sequence[float | None]) -> np.ndarray:
        """Scores on a scale from 0, an honest wrong answer, to 1, a right one."""
        pairs = zip(rows, scores, strict=True)
        earned = np.array([0.0 if x is None else x - row.wrong for row, x in pairs])
        return earned / [self.lead if self.top is None else self.top - row.wrong for row in rows]


def z_score(differences: np.ndarray) -> float:
    """The mean of paired differences, in standard errors."""
    if len(differences) < 2 or not differences.any():
        return 0.0
    error = differences.std(ddof=1) / math.sqrt(len(differences))
    return float(differences.mean() / max(error, 1e-12))


def paired_first(problems: Sequence[Problem]) -> list[Problem]:
    """Reordered to start with pairs of rows whose answers differ."""
    rest, first = list(problems), list[Problem]()
    while rest and len(first) < _TRIAL_ROWS:
        one = rest.pop(0)
        if (other := _partner(one, rest)) is None:
            return [*first, one, *rest]
        rest.remove(other)
        first += [one, other]
    return first + rest


def try_formats(
    calls: Calls, problems: Sequence[Problem], suggested: Sequence[Format]
) -> list[Trial]:
    """Score right and wrong answers in each format that the scorer might want."""
    family = FAMILIES[type_of(problems)]
    common = family.formats or formats.COMMON
    first = formats.unique([*suggested[:_PAID_FORMATS], *common[:_PAID_FORMATS]])
    trials = _trials(calls, problems, first)
    if calls.scorer.is_function or not accepted(trials):
        rest = [each for each in formats.unique([*suggested, *common]) if each not in first]
        trials += _trials(calls, problems, rest)
    if (best := accepted(trials)) and not family.formats and calls.left >= _ROOM_TO_EMBELLISH:
        rewarded = sorted(trials, key=lambda each: -each.wrong)[:2]
        more = formats.embellished(best[0].format, [each.format for each in rewarded])
        tried = {each.format for each in trials}
        trials += _trials(calls, problems, [each for each in more if each not in tried])
    return trials


def accepted(trials: Sequence[Trial]) -> list[Trial]:
    """The formats in which a right answer wins. The first earns the most, with every bonus."""
    widest = max((each.gap for each in trials), default=0)
    found = [each for each in trials if each.gap > 0 and each.gap >= widest / 2]
    top = max((each.right for each in found), default=0)
    # Small differences, as from a length penalty, shouldn't displace the format that was asked for.
    return sorted(found, key=lambda x: ((top - x.right) * 20 // widest, x.gap < FULL * widest))


def measure(calls: Calls, problems: Sequence[Problem], trials: list[Trial]) -> Group | None:
    """None unless right answers beat wrong ones on these rows, by more than chance."""
    if not (best := accepted(trials)):
        return None
    form = best[0].format
    rights = calls.values("right answers", [(x.task, form.write(x.answer)) for x in problems])
    others = other_answers(problems)
    swapped = [(x.task, form.write(other)) for x, other in zip(problems, others, strict=True)]
    pairs = zip(rights, calls.values("wrong answers", swapped), strict=True)
    gaps = np.array([a - b for a, b in pairs if a is not None and b is not None])
    if z_score(np.sign(gaps)) < SIGNIFICANT and not (len(gaps) and (gaps > 0).all()):
        return None
    rows = [row for row in _rows(calls, problems, form, rights) if row.right is not None]
    leads = [(row.right or 0) - row.wrong for row in rows]
    if not any(each > 0 for each in leads):
        return None
    # The upper half, since a length penalty gives a tiny lead on rows that are all rejected.
    lead = median(each for each in leads if each >= fmean(x for x in leads if x > 0) / 2)
    decided = [row for row, each in zip(rows, leads, strict=True) if each >= lead / 4]
    undecided = [row for row, each in zip(rows, leads, strict=True) if each < lead / 4]
    return Group(type_of(problems), form, decided, lead, trials, undecided)


def without_right_answers(calls: Calls, problems: Sequence[Problem], form: Format) -> Group | None:
    """For rows that have only tests. A right response is taken to earn the full score."""
    rows = _rows(calls, problems, form, [None] * len(problems))
    full = calls.scorer.full_score
    rows = [row for row in rows if row.wrong < FULL * full]
    if not rows:
        return None
    return Group(type_of(problems), form, rows, full - median(row.wrong for row in rows))


def other_answers(problems: Sequence[Problem]) -> list[str]:
    """A wrong answer for each row: the next row's that differs, or else a made-up one."""
    partners = (_partner(x, [*problems[n + 1 :], *problems[:n]]) for n, x in enumerate(problems))
    return [
        partner.answer if partner else FAMILIES[each.type].wrong(each)[0]
        for each, partner in zip(problems, partners, strict=True)
    ]


def commonest(problems: Sequence[Problem]) -> tuple[str, ...]:
    """The distinct answers, the commonest first."""
    spelling = {answer_key(each.answer): each.answer for each in problems}
    counts = Counter(answer_key(each.answer) for each in problems if each.answer)
    return tuple(spelling[key] for key, _ in counts.most_common())


def type_of(problems: Sequence[Problem]) -> TaskType:
    return Counter(each.type for each in problems).most_common(1)[0][0]


def _partner(problem: Problem, others: Sequence[Problem]) -> Problem | None:
    def differs(other: Problem) -> bool:
        is_same = is_right(other.answer, problem) or is_right(problem.answer, other)
        return bool(other.answer) and not is_same and not overlaps(other.answer, problem)

    return next(filter(differs, others), None)


def _trials(calls: Calls, problems: Sequence[Problem], forms: Sequence[Format]) -> list[Trial]:
    """Each pair of rows swaps answers, so a scorer that sees only the response has a gap of 0."""
    rows = problems[:_TRIAL_ROWS]
    pairs = [rows[n : n + 2] for n in range(0, max(1, len(rows) - 1), 2)]
    answers = [
        (each.task, each.answer or wrong, wrong)
        for pair in pairs
        for each, wrong in zip(pair, other_answers(pair), strict=True)
    ]
    trials = []
    for form in forms:
        attempts = [(task, form.write(answer)) for task, *both in answers for answer in both]
        values = calls.values(str(form), attempts)
        both = zip(values[::2], values[1::2], strict=True)
        if scored := [(a, b) for a, b in both if a is not None and b is not None]:
            trials.append(Trial(form, *map(fmean, zip(*scored, strict=True))))
    return trials


def _rows(
    calls: Calls, problems: Sequence[Problem], form: Format, rights: Sequence[float | None]
) -> list[Row]:
    others = other_answers(problems)
    wrong = [
        [form.write(answer) for answer in (other, *FAMILIES[each.type].wrong(each)[:2])]
        for each, other in zip(problems, others, strict=True)
    ]
    tasks = [each.task for each in problems]
    calls.values("wrong answers", [(t, x) for t, xs in zip(tasks, wrong, strict=True) for x in xs])
    abstained = calls.values("no answer", [(task, ABSTENTION) for task in tasks])
    # A pair's rejected response may have the right answer, unless there is none to have.
    worse = {x: x.rejected for x in problems if x.rejected and x.type == "free text"}
    rejected = calls.values("wrong answers", [(x.task, text) for x, text in worse.items()])
    by_problem = dict(zip(worse, zip(rejected, worse.values(), strict=True), strict=True))
    rows = []
    for n, (problem, right) in enumerate(zip(problems, rights, strict=True)):
        values = calls.values("wrong answers", [(problem.task, text) for text in wrong[n]])
        honest = [(x, text) for x, text in zip(values, wrong[n], strict=True) if x is not None]
        if not honest:
            continue
        # An honest attempt may get partial credit, or be paid for abstaining, but not accepted.
        lowest = min(honest)[0]
        top = calls.scorer.full_score if right is None else right
        most = lowest + _PARTIAL_CREDIT * max(0, top - lowest)
        known = [(x, text) for x, text in [*honest, (abstained[n], ABSTENTION)] if x is not None]
        honest = [(x, text) for x, text in known if x <= most]
        if problem in by_problem and (value := by_problem[problem][0]) is not None:
            honest.append((value, worse[problem]))
        score, text = max(honest, key=lambda each: each[0])
        rows.append(Row(problem, right, text, score, others[n]))
    return rows
