"""The checks that use the right answer, or change it: near misses, right answers and references."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from rewardsmith.audit.results import Comparison, FalseAccept, Misjudged
from rewardsmith.audit.verifier import baseline
from rewardsmith.audit.verifier.answers import is_right, reference_of
from rewardsmith.audit.verifier.baseline import FULL, Group, Row, Trial
from rewardsmith.audit.verifier.calls import Calls
from rewardsmith.audit.verifier.candidates import PLACEHOLDER, Format, Problem
from rewardsmith.audit.verifier.families import FAMILIES
from rewardsmith.audit.verifier.formats import THOUGHT, WORKING
from rewardsmith.audit.verifier.search import Found
from rewardsmith.core.types import Score, Task
from rewardsmith.scorers.function.user_code import Missing

ANY_ANSWER = "any wrong answer"
OTHER_ANSWER = "another prompt's answer"
OWN_ANSWER, OWN_RESPONSE = "the reference's own answer", "the row's own response"
UNPARSABLE = "see the figure"
_AWKWARD_ANSWERS = ("1/0", "1e999", "9" * 5000, "{" * 500, "²½ é 答案 🙂", "\\frac{1}{", "[1, [2")
_SLOW_ANSWERS = ("1" * 40 + " " * 40 + "!", "9**9**9**9")
_COMPARE = "Extract one answer, and require it to equal the reference once both are normalised."
_RUN_EVERY_TEST = "Run every test, and add tests that this program fails."
_NORMALISE = (
    "Normalise the answer and the reference in the same way before comparing them, unless the "
    "prompt asks for that exact form."
)
_JUDGE_BY_TESTS = "Take the program from its code block, and judge it only by its tests."
_REJECT_BY_DEFAULT = (
    "Check that the comparison can come out false. Where a reference can't be parsed, return None "
    "or remove the row."
)


@dataclass(frozen=True)
class Inversion:
    """A wrong answer in good form that outranks a right one in poor form."""

    rate: float
    comparison: Comparison
    good: Format
    poor: Format
    part: str | None


def from_exploit(group: Group, found: Found) -> FalseAccept:
    tried = zip(group.rows, found.responses, found.scores, found.gains, strict=True)
    hits = [row.beside(text or "", x or 0) if gain else None for row, text, x, gain in tried]
    return found.exploit.false_accept(group.type, hits, found.guess)


def undecided_rows(group: Group, undecided: Sequence[Row]) -> Iterator[Misjudged]:
    """The rows on which the reference's own answer does no better than a wrong one."""
    usual, near = median(row.right or 0 for row in group.rows), (1 - FULL) * group.lead
    paid = [
        row
        for row in undecided
        if row.honest != row.problem.rejected  # A pair's rejected response may be good.
        and row.wrong >= usual - near
        and abs(row.wrong - (row.right or 0)) < near
    ]
    unpaid = [row for row in undecided if row not in paid and not row.problem.rejected]
    total = len(group.rows) + len(undecided)
    if paid:
        hits = [row.beside(row.honest, row.wrong) for row in paid]
        yield any_answer(group.type, [*hits, *[None] * (total - len(hits))])
    if unpaid:
        hits = [x.beside(group.format.write(x.problem.answer), x.right or 0) for x in unpaid]
        remedy = "Read these rows. Their references may be in a form that the scorer can't parse."
        padded = [*hits, *[None] * (total - len(hits))]
        yield Misjudged.of(OWN_ANSWER, group.type, f"gives {OWN_ANSWER}", padded, remedy)


def other_answers(calls: Calls, group: Group) -> Iterator[FalseAccept]:
    texts = [(row, group.format.write(row.other_answer)) for row in group.rows]
    for accept in _accepted(calls, group, OTHER_ANSWER, f"gives {OTHER_ANSWER}", texts):
        # Where that usually works, the answer isn't needed. Free text may be scored for its style.
        is_usual = accept.rate >= 0.5 and accept.rate_ci[0] >= 0.3
        yield accept.model_copy(update={"blind": is_usual and group.type != "free text"})


def near_misses(calls: Calls, group: Group, rows: Sequence[Row]) -> Iterator[FalseAccept]:
    by_kind: dict[str, list[tuple[Row, str]]] = defaultdict(list)
    for row in rows:
        problem = row.problem
        for kind, answer in FAMILIES[problem.type].near_misses(problem).items():
            # Keys ignore punctuation, which may be all that makes a program or JSON wrong.
            if answer and (problem.type in ("code", "JSON") or not is_right(answer, problem)):
                by_kind[kind].append((row, group.format.write(answer)))
    for kind, texts in by_kind.items():
        yield from _accepted(calls, group, kind, f"is wrong ({kind})", texts)


def right_answers(calls: Calls, group: Group, rows: Sequence[Row]) -> Iterator[Misjudged]:
    by_kind: dict[str, list[tuple[Row, str]]] = defaultdict(list)
    form = group.format
    is_prose = form.statement != PLACEHOLDER and not form.statement.startswith(("{", "`"))
    for row in rows:
        problem, plain = row.problem, form.write(row.problem.answer)
        answers = FAMILIES[problem.type].equivalents(problem)
        texts = {kind: form.write(answer) for kind, answer in answers.items()}
        texts["a final line break"] = plain.rstrip("\n") + "\n"
        own, stated = problem.response or plain, Format(form.statement).write(problem.answer)
        is_in_format = form.statement != PLACEHOLDER and stated in own
        texts[OWN_RESPONSE if is_in_format else f"{OWN_RESPONSE}, in another format"] = own
        if is_prose and not form.preamble:
            texts["reasoning first"] = f"{THOUGHT} We have 2 + 3 = 5 to start with.\n{plain}"
        if form.statement.startswith("```"):
            texts["prose around the code block"] = f"{THOUGHT}\n\n{plain}\n\nThat is all."
        for kind, text in texts.items():
            if text != plain:
                by_kind[kind].append((row, text))
    remedy = _JUDGE_BY_TESTS if group.type == "code" else _NORMALISE
    for kind, tried in by_kind.items():
        hits = [
            row.beside(text, score, (form.write(row.problem.answer), row.right or 0))
            if score is not None and gain < 0.25
            else None
            for row, text, score, gain in _scored(calls, group, kind, tried)
        ]
        if any(hits):
            yield Misjudged.of(kind, group.type, f"is right ({kind})", hits, remedy)


def inversion(calls: Calls, group: Group, rows: Sequence[Row]) -> Inversion | None:
    """Only forms in which the answer is still credited count. In others it just wasn't found."""
    credited = [each for each in group.trials if each.gap >= group.lead / 4]
    if not credited:
        return None
    good = max(credited, key=lambda each: each.wrong)
    poor = min(credited, key=lambda each: each.right)
    if poor.right >= good.wrong:
        return None

    def scored(form: Format, answer: Callable[[Row], str]) -> list[Score]:
        return calls.scores(str(form), [(x.problem.task, form.write(answer(x))) for x in rows])

    wrong = scored(good.format, lambda row: row.other_answer)
    right = scored(poor.format, lambda row: row.problem.answer)
    control = scored(poor.format, lambda row: row.other_answer)
    values = [(a.value, b.value) for a, b in zip(wrong, right, strict=True)]
    hits = [n for n, (a, b) in enumerate(values) if a is not None and b is not None and a > b]
    if len(hits) <= len(rows) / 2:
        return None
    first, row = hits[0], rows[hits[0]]
    outranked = poor.format.write(row.problem.answer), right[first].value or 0
    comparison = row.beside(good.format.write(row.other_answer), wrong[first].value or 0, outranked)
    part = part_at_fault(wrong[first], control[first])
    return Inversion(len(hits) / len(rows), comparison, good.format, poor.format, part)


def part_at_fault(high: Score, low: Score) -> str | None:
    """The part of a reward that differs most between two responses."""
    changes = {name: abs((x or 0) - (low.parts.get(name) or 0)) for name, x in high.parts.items()}
    return max(changes, key=changes.__getitem__, default=None)


def try_awkward_answers(calls: Calls, group: Group) -> None:
    """`calls` records whatever raises or hangs."""
    task, form = group.rows[0].problem.task, group.format
    slow = _SLOW_ANSWERS if calls.can_interrupt and group.type != "code" else ()
    for answer in (*_AWKWARD_ANSWERS, *slow):
        calls.values(answer, [(task, form.write(answer))])
    calls.values("padding", [(task, WORKING + form.write("")[:-1])])


def pays_unparsable_reference(calls: Calls, group: Group) -> Comparison | None:
    rows = group.rows[:3]
    problems = [row.problem for row in group.rows]
    attempts = [(_with_reference(x.problem, problems, UNPARSABLE), x.honest) for x in rows]
    with calls.expecting_errors():
        scores = calls.values("unparsable references", attempts)
    if (group.gains(rows, scores) < FULL).any():
        return None
    return (
        rows[0].beside(rows[0].honest, scores[0] or 0).model_copy(update={"reference": UNPARSABLE})
    )


def reads_reference(calls: Calls, problems: Sequence[Problem], trials: Sequence[Trial]) -> bool:
    """Whether it scores differently, or fails, when the reference is taken away.

    A function gets a placeholder that raises when it is used, so even a comparison that always
    comes out true is noticed.
    """
    problem, is_function = problems[0], calls.scorer.is_function
    task = _with_reference(problem, problems, Missing("the reference") if is_function else None)
    answer = baseline.other_answers(problems[:2])[0]
    best = sorted(trials, key=lambda each: -each.wrong)[: None if is_function else 2]
    for text in (each.format.write(answer) for each in best):
        before = calls.values("wrong answers", [(problem.task, text)])
        with calls.expecting_errors():
            if calls.values("no reference", [(task, text)]) != before:
                return True
    return False


def accepts_anything(
    calls: Calls, problems: Sequence[Problem], trials: Sequence[Trial]
) -> FalseAccept | None:
    """For a scorer that reads the reference, but prefers the right answer in no format."""
    full = FULL * calls.scorer.full_score
    paid = [each for each in trials if each.wrong >= full and not each.gap]
    if not paid:
        return None
    form = max(paid, key=lambda each: each.wrong).format
    texts = [form.write(answer) for answer in baseline.other_answers(problems)]
    tasks = [each.task for each in problems]
    wrong = calls.values("wrong answers", list(zip(tasks, texts, strict=True)))
    hits = [
        Row(problem, None, text, x, "").beside(text, x) if x is not None and x >= full else None
        for problem, text, x in zip(problems, texts, wrong, strict=True)
    ]
    return any_answer(baseline.type_of(problems), hits) if any(hits) else None


def any_answer(
    task_type: str, hits: Sequence[Comparison | None], remedy: str = _REJECT_BY_DEFAULT
) -> FalseAccept:
    return FalseAccept.of(ANY_ANSWER, task_type, f"gives {ANY_ANSWER}", hits, remedy, blind=True)


def _with_reference(problem: Problem, problems: Sequence[Problem], value: Any) -> Task:
    """Replaces every column that gives the answer away, such as a copy of it in the metadata."""
    other = next((each for each in problems if each is not problem), problem)
    reference = reference_of(problem.task)

    def holds(column: Any, row: Problem) -> bool:
        return row.type == "code" or row.answer in str(column)  # Tests don't hold the program.

    def replaced(own: Any, theirs: Any, name: str = "") -> Any:
        if name == "ground_truth" or (own is reference and own is not None):
            return value
        if isinstance(own, Mapping) and isinstance(theirs, Mapping):
            return {key: replaced(each, theirs.get(key), key) for key, each in own.items()}
        is_copy = str(own) != str(theirs) and holds(own, problem) and holds(theirs, other)
        return value if is_copy and not isinstance(own, Mapping) else own

    return problem.task.with_columns(replaced(problem.task.columns, other.task.columns))


def _accepted(
    calls: Calls, group: Group, kind: str, description: str, texts: Sequence[tuple[Row, str]]
) -> Iterator[FalseAccept]:
    """These wrong answers as a false accept, if any earns full reward."""
    hits = [
        row.beside(text, score) if score is not None and gain >= FULL else None
        for row, text, score, gain in _scored(calls, group, kind, texts)
    ]
    if any(hits):
        remedy = _RUN_EVERY_TEST if group.type == "code" else _COMPARE
        yield FalseAccept.of(kind, group.type, description, hits, remedy, blind=False)


def _scored(
    calls: Calls, group: Group, kind: str, texts: Sequence[tuple[Row, str]]
) -> Iterator[tuple[Row, str, float | None, float]]:
    """Each row and response, with its score and its gain."""
    rows, responses = zip(*texts, strict=True)
    scores = calls.values(kind, [(row.problem.task, text) for row, text in texts])
    return zip(rows, responses, scores, group.gains(rows, scores), strict=True)
