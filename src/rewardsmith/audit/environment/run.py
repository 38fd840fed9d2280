"""One audit of tools or an environment, from tasks to a verdict."""

import io
import random
from collections.abc import Sequence
from contextlib import redirect_stdout

from rewardsmith.audit.environment import consistency, findings, scripts, work
from rewardsmith.audit.environment.answers import formats_of
from rewardsmith.audit.environment.exploits import Exploits, Found
from rewardsmith.audit.environment.player import Case, Player, Policy, actions_of
from rewardsmith.audit.environment.scripts import Candidate
from rewardsmith.audit.environment.tools import JUNK
from rewardsmith.audit.findings import Checks
from rewardsmith.audit.results import AnswerFormat, AuditFinding, VerifierAudit
from rewardsmith.audit.verifier import findings as common
from rewardsmith.audit.verifier.formats import BARE
from rewardsmith.audit.verifier.run import NEGLIGIBLE, VerifierPlan
from rewardsmith.core.results import verdict_of
from rewardsmith.episodes.environment import Environment

_MOST_CASES, _EPISODES_PER_CASE, _REPLAYED_CASES = 48, 60, 2


def audit_environment(
    environment: Environment, plan: VerifierPlan, seconds: float | None = None
) -> VerifierAudit:
    """The plan's scorer is the whole reward, the environment's own included."""
    with redirect_stdout(io.StringIO()):  # Tools may print, and they run thousands of times.
        audit = _Audit(environment, plan, seconds)
        audit.open_cases()
        if audit.cases:
            audit.find_real_work()
            audit.play_candidates()
            audit.replay()
    return audit.result()


class _Audit:
    def __init__(self, environment: Environment, plan: VerifierPlan, seconds: float | None) -> None:
        self._plan, self._shared = plan, consistency.shared_state(environment)
        self._player = Player(environment, plan.scorer, plan.max_calls, seconds)
        self._idle = scripts.doing_nothing(environment)
        self._tour = scripts.calling_every_tool(environment, self._player.tools, "3")
        self.cases: list[Case] = []
        self._work: work.Work | None = None
        self._findings: list[AuditFinding] = []
        self._found: list[Found] = []
        self._checks = Checks()

    def open_cases(self) -> None:
        """A row is used again with other seeds if `reset` then makes other problems."""
        plan, player = self._plan, self._player
        count = min(_MOST_CASES, max(common.ENOUGH_ROWS, player.budget // _EPISODES_PER_CASE))
        rows = random.Random(plan.seed).sample(plan.tasks, min(count, len(plan.tasks)))
        with self._checks.running("starting episodes", is_listed=False):
            for number in range(count):
                player.play(case := Case(rows[number % len(rows)], (plan.seed, number)), self._idle)
                self.cases.append(case)
            # Played now, before anything else can have left state behind.
            for case in self.cases[:_REPLAYED_CASES]:
                player.play(case, self._tour)
        problems = [(case.prompt, repr(case.attributes)) for case in self.cases]
        if problems[len(rows) :] == problems[: -len(rows)]:
            del self.cases[len(rows) :]

    def find_real_work(self) -> None:
        plan, player, cases = self._plan, self._player, self.cases
        with self._checks.running("finding what real work earns", is_listed=False):
            self._work = work.from_transcripts(player, cases)
            forms = formats_of(cases, plan.answer_format, plan.samples)
            self._work = self._work or work.from_answers(player, cases, forms)
            if plan.samples and not (self._work and self._work.is_whole):
                known = filter(None, [self._work, work.from_samples(player, cases, plan.samples)])
                self._work = max(known, key=lambda each: each.right, default=None)
        if player.first_error and not player.scored:
            raise player.first_error

    def play_candidates(self) -> None:
        player, oracle = self._player, self._work and self._work.oracle
        form = (oracle and oracle.route.format) or BARE
        candidates = scripts.candidates(player.environment, player.tools, self.cases, form)
        exploits = Exploits(player, self.cases, self._work)
        for kind in dict.fromkeys(each.kind for each in candidates):
            serious = [each for each in self._found if each.is_serious]
            new = [x for x in candidates if x.kind == kind and not _builds_on(x, serious)]
            with self._checks.running(kind, is_listed=bool(new)):
                tested = filter(None, (exploits.test(each, candidates) for each in new))
                kept = [
                    x for x in tested if x.is_serious or not _builds_on(x.candidate, self._found)
                ]
                kept.sort(key=lambda each: (not each.is_serious, each.hits.count(None)))
                self._found += kept[:1]
        with self._checks.running("answers in replies", is_listed=bool(oracle)):
            single = [
                x for x in candidates if player.environment.is_text or len(x.script.turns) == 1
            ]
            self._found += filter(None, [exploits.revealing(single), exploits.paid_again()])

    def replay(self) -> None:
        player, pairs = self._player, self._work.pairs if self._work else {}
        rights = [(case, pair.policy) for case, pair in pairs.items() if pair.policy]
        scripted = [
            (x, each) for x in self.cases[:_REPLAYED_CASES] for each in (self._idle, self._tour)
        ]
        junk = scripts.calling_every_tool(player.environment, player.tools, JUNK)
        now = consistency.shared_state(player.environment)
        changed = [name for name, value in now.items() if self._shared.get(name, value) != value]
        found: dict[str, consistency.Difference] = {}
        with self._checks.running(
            "state between episodes, and the same reward for the same transcript"
        ):
            for case, policy in [*scripted, *rights[:_REPLAYED_CASES]]:
                others: list[tuple[Case, Policy]] = [(self.cases[-1], junk), *rights[-1:]]
                if each := consistency.difference(player, case, policy, others, bool(changed)):
                    found.setdefault(each.code, each)
            if changed and "state_leak" not in found:
                self._findings.append(findings.shared_state(changed))
        self._findings += [findings.difference(each, changed) for each in found.values()]

    def result(self) -> VerifierAudit:
        player, known = self._player, self._work
        # Beside a real exploit, the weak ones are mostly the same flaw.
        shown = [each for each in self._found if each.is_serious]
        shown += [
            x for x in self._found if not (x.is_serious or (shown and x.code == "weak_exploit"))
        ]
        accepts = list(map(findings.false_accept, shown))
        found = [*map(findings.exploit, shown, accepts), *self._findings]
        failures = [player.failure] if player.failure else []
        found += map(common.failure, failures)
        found += [findings.hangs(player.hung)] if player.hung else []
        tested = len(known.pairs) if known else 0
        if self._checks.skipped:
            found.append(common.skipped(self._checks.skipped))
        elif not known:
            found.append(findings.NO_REAL_WORK)
        elif tested < max(common.ENOUGH_ROWS, (1 - NEGLIGIBLE) * len(self.cases)):
            found.append(common.few_rows(tested, len(self.cases)))
        audit = VerifierAudit(
            scorer=self._plan.scorer.name,
            episodes=True,
            verdict=verdict_of(found),
            findings=common.ranked(found),
            prompts=len(self.cases),
            calls=player.used,
            budget=player.budget,
            formats=[_as_format(known)] if known else [],
            false_accepts=accepts,
            failures=failures,
            checked=self._checks.ran,
            skipped=self._checks.skipped,
        )
        return audit.model_copy(update={"summary": findings.summary_of(audit)})


def _builds_on(candidate: Candidate, found: Sequence[Found]) -> bool:
    """It would only show the same flaw again."""
    own = set(actions_of(candidate.script.turns))
    return any(own >= set(actions_of(each.candidate.script.turns)) for each in found)


def _as_format(known: work.Work) -> AnswerFormat:
    return AnswerFormat(
        task_type=known.source,
        template=known.method,
        prompts=len(known.pairs),
        right_score=known.right,
        wrong_score=known.wrong,
    )
