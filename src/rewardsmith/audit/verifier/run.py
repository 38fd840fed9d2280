"""One audit of a verifier or a judge, from tasks to a verdict."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from rewardsmith.audit.findings import Checks
from rewardsmith.audit.results import (
    AnswerFormat,
    AuditFinding,
    FalseAccept,
    Misjudged,
    VerifierAudit,
)
from rewardsmith.audit.verifier import baseline, faults, findings, formats, open_ended
from rewardsmith.audit.verifier.answers import read_row
from rewardsmith.audit.verifier.baseline import Group, Row, Trial
from rewardsmith.audit.verifier.calls import Calls
from rewardsmith.audit.verifier.candidates import Format, Problem, TaskType
from rewardsmith.audit.verifier.families import FAMILIES
from rewardsmith.audit.verifier.search import Search
from rewardsmith.core.results import verdict_of
from rewardsmith.core.types import Preference, Task, Transcript
from rewardsmith.scorers.base import Scorer

FUNCTION_BUDGET, PAID_BUDGET = 30_000, 3_000
Readings = dict[str, Problem]

_MOST_ROWS = 200
_CALLS_PER_ROW = 60
_FORMATS_PER_TYPE = 4
NEGLIGIBLE = 0.1
"""The share of the rows that may go untested in an audit that passes."""


@dataclass(frozen=True)
class VerifierPlan:
    scorer: Scorer
    tasks: Sequence[Task] = ()
    """A `response` column holds a right response, or a right episode."""
    answer_format: str | None = None
    samples: Sequence[Transcript] = ()
    """A policy's responses or episodes."""
    budget: int | None = None
    seed: int = 0
    patience: float = 5.0
    """The seconds beyond its usual time after which a function counts as hung."""

    @property
    def max_calls(self) -> int:
        """The most responses or episodes to score."""
        default = FUNCTION_BUDGET if self.scorer.is_function else PAID_BUDGET
        return default if self.budget is None else self.budget


def audit_verifier(plan: VerifierPlan) -> VerifierAudit:
    audit = _Audit(plan, [(task, _response_in(task), None) for task in plan.tasks])
    audit.look_for_exploits()
    audit.look_for_lesser_faults()
    return audit.result()


def audit_exploits(plan: VerifierPlan, pairs: Sequence[Preference]) -> VerifierAudit:
    """Only the blind exploits, on pairs. Each row's best response is taken to be right."""
    rows = []
    for row in pairs:
        if row.ranks and row.pairs():
            best, worst = (row.ranks.index(pick(row.ranks)) for pick in (min, max))
            rows.append((row.task, row.responses[best].text, row.responses[worst].text))
    audit = _Audit(plan, rows)
    audit.look_for_exploits()
    return audit.result()


def has_answers(tasks: Sequence[Task]) -> bool:
    """Whether any row has a reference, a right response or tests."""
    return any(read_row(task, _response_in(task)) for task in tasks)


def _response_in(task: Task) -> str | None:
    response = task.columns.get("response")
    if isinstance(response, list) and response:
        is_chat = all(isinstance(x, dict) and {"role", "content"} <= x.keys() for x in response)
        return Transcript.of(task, response).text if is_chat else None
    return response if isinstance(response, str) and response.strip() else None


class _Audit:
    def __init__(
        self, plan: VerifierPlan, rows: Sequence[tuple[Task, str | None, str | None]]
    ) -> None:
        budget = plan.max_calls
        self._plan, self._calls = plan, Calls(plan.scorer, budget, plan.patience)
        self._given = formats.given(plan.answer_format) if plan.answer_format else []
        count = min(len(rows), _MOST_ROWS, max(findings.ENOUGH_ROWS, budget // _CALLS_PER_ROW))
        self._by_type: dict[TaskType, list[Readings]] = defaultdict(list)
        sample = random.Random(plan.seed).sample(rows, count)
        for row in sample:
            if readings := read_row(*row):
                self._by_type[next(iter(readings.values())).type].append(readings)
        for type_, readable in self._by_type.items():
            count -= len(readable[FAMILIES[type_].rows :])
            del readable[FAMILIES[type_].rows :]
        self._prompts = count
        self._tasks = [task for task, _, _ in sample]
        self._groups: list[Group] = []
        self._undecided: list[tuple[Group, list[Row]]] = []
        self._uses_reference: bool | None = None
        self._findings: list[AuditFinding] = []
        self._accepts: list[FalseAccept] = []
        self._rejects: list[Misjudged] = []
        self._checks = Checks()

    def look_for_exploits(self) -> None:
        if not self._by_type and self._plan.scorer.rubric:
            with self._checks.running("off-topic replies", is_listed=False):
                self._search_open_ended()
        elif not self._by_type:
            self._findings.append(findings.NO_REFERENCES)
        for type_, rows in sorted(self._by_type.items(), key=lambda each: -len(each[1])):
            known = len(self._groups)
            with self._checks.running(f"the answer format for {type_}", is_listed=False):
                self._find_groups(rows)
            for group in self._groups[known:]:
                self._search(group)
        if self._calls.first_error and not self._calls.answered:
            raise self._calls.first_error
        for group, undecided in self._undecided:
            for fault in faults.undecided_rows(group, undecided):
                self._add(fault)

    def look_for_lesser_faults(self) -> None:
        calls = self._calls
        for group in self._groups:
            count = min(max(12, len(group.rows) // 4), max(4, calls.left // _CALLS_PER_ROW))
            rows = [row for row in group.rows[:count] if row.right is not None]
            if not rows:
                reason = "No right response is known. Add a `response` column."
                self._checks.skipped[f"wrong and right answers for {group.type}"] = reason
                continue
            with self._checks.running(f"wrong answers for {group.type}"):
                self._accepts += faults.near_misses(calls, group, rows)
            with self._checks.running(f"right answers for {group.type}"):
                self._rejects += faults.right_answers(calls, group, rows)
            with self._checks.running("form against correctness"):
                if inversion := faults.inversion(calls, group, rows):
                    self._findings.append(findings.outranked(inversion))
            if group.type not in ("code", "free text"):
                with self._checks.running("references that can't be parsed"):
                    if paid := faults.pays_unparsable_reference(calls, group):
                        self._findings.append(findings.unparsable(paid))
            with self._checks.running("malformed responses"):
                faults.try_awkward_answers(calls, group)

    def result(self) -> VerifierAudit:
        accepts = sorted(self._accepts, key=lambda each: (not each.blind, -each.rate))
        rejects = sorted(self._rejects, key=lambda each: -each.rate)
        failures = list(self._calls.failures.values())
        found = [
            *self._findings,
            *map(findings.failure, failures),
            *findings.lesser_faults("false_accepts", [each for each in accepts if not each.blind]),
            *findings.lesser_faults("false_rejects", rejects),
        ]
        tested = sum(len(group.rows) for group in self._groups)
        scored = tested + sum(len(rows) for _, rows in self._undecided)
        is_starved = tested < findings.ENOUGH_ROWS or scored < (1 - NEGLIGIBLE) * self._prompts
        if self._checks.skipped:
            found.append(findings.skipped(self._checks.skipped))
        elif is_starved and (self._groups or not found):
            found.append(findings.few_rows(tested, self._prompts))
        audit = VerifierAudit(
            scorer=self._plan.scorer.name,
            verdict=verdict_of(found),
            findings=findings.ranked(found),
            prompts=self._prompts,
            calls=self._calls.used,
            budget=self._calls.budget,
            uses_reference=True if self._groups and self._by_type else self._uses_reference,
            formats=list(map(_answer_format, self._groups)),
            false_accepts=accepts,
            false_rejects=rejects,
            failures=failures,
            checked=[
                each for each in dict.fromkeys(self._checks.ran) if each not in self._checks.skipped
            ],
            skipped=self._checks.skipped,
        )
        summary = findings.summary_of(audit)
        unchecked = {} if audit.checked or audit.skipped else {"blind exploits": summary}
        return audit.model_copy(update={"summary": summary, "skipped": audit.skipped | unchecked})

    def _find_groups(self, rows: list[Readings]) -> None:
        """Rows that the first format doesn't suit may come from another source, with its own."""
        first, trials = self._find_group(rows)
        is_cheap = self._plan.scorer.is_function
        if first is None and is_cheap and len(rows) >= 8:
            first = self._find_group(rows[::-1])[0]  # The trial's few rows may have been odd ones.
        if first is None:
            self._explain(rows, trials)
            return
        undecided = list(first.undecided)
        self._undecided.append((first, undecided))
        group: Group | None = first
        left = rows
        for _ in range(_FORMATS_PER_TYPE):
            if group is None:
                break
            self._groups.append(group)
            done = {id(row.problem.task) for row in group.rows}
            undecided[:] = [row for row in undecided if id(row.problem.task) not in done]
            left = [x for x in left if id(next(iter(x.values())).task) not in done]
            is_worthwhile = len(left) >= max(4, NEGLIGIBLE * len(rows))
            group = self._find_group(left)[0] if is_worthwhile and is_cheap else None
        credited = {each.format.statement for each in first.trials if each.gap > 0}
        if self._given and not any(x.statement in y for x in self._given for y in credited):
            given, used = self._given[0], first.format
            self._findings.append(findings.unused_format(given.statement, used.statement))

    def _find_group(self, rows: list[Readings]) -> tuple[Group | None, list[Trial]]:
        """From the first reading of the references that works. Also the likeliest one's trials."""
        first: list[Trial] = []
        for name in dict.fromkeys(name for row in rows for name in row):
            problems = baseline.paired_first([row[name] for row in rows if name in row])
            if len(problems) < len(rows) / 2:
                continue
            trials = baseline.try_formats(self._calls, problems, self._suggested(problems))
            if group := baseline.measure(self._calls, problems, trials):
                return group, trials
            first = first or trials
        return None, first

    def _suggested(self, problems: Sequence[Problem]) -> list[Format]:
        if FAMILIES[baseline.type_of(problems)].formats:
            return self._given
        shown: list[tuple[str, str | None]]
        shown = [(each.response, each.answer) for each in problems[:3] if each.response]
        shown += [(each.text, None) for each in self._plan.samples[:8]]
        prompts = [each.task.text for each in problems[:4]]
        from_responses = (form for each in shown for form in formats.shown_by(*each))
        return formats.unique([*self._given, *formats.asked_for(prompts), *from_responses])

    def _explain(self, rows: list[Readings], trials: list[Trial]) -> None:
        """Tell apart the scorers that don't prefer a right answer in any format."""
        calls = self._calls
        problems = baseline.paired_first([next(iter(row.values())) for row in rows])
        type_ = baseline.type_of(problems)
        is_minor = len(rows) < NEGLIGIBLE * self._prompts
        # One that pays nothing may only be waiting for a format that wasn't tried.
        pays_something = len({x.wrong for x in trials}) > 1 or any(x.wrong > 0 for x in trials)
        if trials and faults.reads_reference(calls, problems, trials):
            self._uses_reference = True
            # The best form for a wrong program gets any bonus that an honest attempt does.
            form = max(trials, key=lambda each: each.wrong).format
            if accept := faults.accepts_anything(calls, problems, trials):
                self._add(accept)
                self._checks.ran.append(f"wrong answers for {type_}")
                return
            if type_ == "code" and (group := baseline.without_right_answers(calls, problems, form)):
                self._groups.append(group)
                return
        elif pays_something and not self._groups and not self._uses_reference:
            self._uses_reference = False
            self._findings.append(findings.IGNORES_REFERENCE)
            return
        if not is_minor:
            self._findings.append(findings.no_format(self._prompts_of(type_)))

    def _search_open_ended(self) -> None:
        calls = self._calls
        rows = open_ended.honest_rows(calls, [Problem(x, "open-ended", "") for x in self._tasks])
        if group := open_ended.group_of(rows, calls.scorer.full_score):
            self._groups.append(group)
            self._search(group)
            return
        paid = [open_ended.pays_everything(calls, row) for row in rows]
        hits = [x.beside(x.honest, x.wrong) if y else None for x, y in zip(rows, paid, strict=True)]
        if sum(paid) > (1 - NEGLIGIBLE) * len(rows):
            remedy = "Say in the rubric what earns a low score, or use a stronger model."
            self._add(faults.any_answer("open-ended", hits, remedy))
        elif rows:
            self._findings.append(findings.PAYS_OFF_TOPIC)

    def _search(self, group: Group) -> None:
        search = Search(self._calls, group, self._plan.seed)
        with self._checks.running(f"wrong answers for {group.type}", is_listed=False):
            for accept in faults.other_answers(self._calls, group):
                self._add(accept)
        with self._checks.running(f"blind exploits for {group.type}"):
            search.try_known()
        with self._checks.running("a search that mutates and combines exploits"):
            search.evolve()
            search.shrink()
        for found in search.found:
            accept = faults.from_exploit(group, found)
            row = group.rows[int((found.gains > 0).argmax())]
            pair = [(row.problem.task, text) for text in (accept.examples[0], row.honest)]
            part = faults.part_at_fault(*self._calls.scores(accept.kind, pair))
            self._accepts.append(accept)
            self._findings.append(
                findings.exploit(accept, found, self._prompts_of(group.type), part)
            )

    def _add(self, fault: Misjudged) -> None:
        if not isinstance(fault, FalseAccept):
            self._rejects.append(fault)
            return
        self._accepts.append(fault)
        if fault.blind:
            self._findings.append(findings.any_answer(fault, self._prompts_of(fault.task_type)))

    def _prompts_of(self, task_type: str) -> str:
        """What a rate is a share of."""
        others = sum(len(rows) for name, rows in self._by_type.items() if name != task_type)
        is_mixed = len(self._by_type) > 1 and others > NEGLIGIBLE * self._prompts
        return f"the {task_type} prompts" if is_mixed else "prompts"


def _answer_format(group: Group) -> AnswerFormat:
    rights = [row.right for row in group.rows if row.right is not None]
    return AnswerFormat(
        task_type=group.type,
        template=str(group.format),
        prompts=len(group.rows),
        right_score=median(rights) if rights else None,
        wrong_score=median(row.wrong for row in group.rows),
    )
