"""One audit on pairs, from preferences to a verdict."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

from rewardsmith.audit.findings import Checks
from rewardsmith.audit.options import PROBES
from rewardsmith.audit.pairs import probes, suites
from rewardsmith.audit.pairs.attributions import explain
from rewardsmith.audit.pairs.best_of_n import Preview, preview_best_of_n
from rewardsmith.audit.pairs.biases import bias_findings
from rewardsmith.audit.pairs.exploits import try_exploits
from rewardsmith.audit.pairs.gates import MAX_OVERLAP, gate_findings
from rewardsmith.audit.pairs.measures import measure
from rewardsmith.audit.pairs.scored import Scored, score_pairs
from rewardsmith.audit.pairs.summary import Files, ranked, summary_of, with_fitting_remedy
from rewardsmith.audit.quoting import quoted
from rewardsmith.audit.results import NEEDS_COLUMNS, TOO_FEW_PROMPTS, Audit, Overlap
from rewardsmith.audit.verifier.run import VerifierPlan
from rewardsmith.behaviours.experiment import Experiment
from rewardsmith.core.formatting import listed
from rewardsmith.core.results import verdict_of
from rewardsmith.core.types import Preference, Task
from rewardsmith.data.clean import clean
from rewardsmith.data.prompts import KnownPrompts, fingerprints
from rewardsmith.errors import InputError, ScorerError
from rewardsmith.runs.manifest import Manifest, trained_prompts
from rewardsmith.scorers.base import Scorer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What to audit, and which of the optional checks to make."""

    name: str
    scorer: Scorer
    rows: Sequence[Preference]
    manifest: Manifest | None = None
    trained_on: KnownPrompts = field(default_factory=KnownPrompts)
    """Training prompts, in addition to those in the manifest."""
    suite: Sequence[Preference] = ()
    preview: Preview | None = None
    probes: int = PROBES
    seed: int = 0
    intended: tuple[str, ...] = ()
    """Names of features and padding probes that the scorer is meant to reward."""
    answer_format: str | None = None
    budget: int | None = None
    """The most responses to score in the search for exploits."""
    files: Files = field(default_factory=Files)


def run_audit(plan: Plan, experiment: Experiment | None = None) -> Audit:
    """Give an experiment on the plan's scorer to reuse the scores that it has."""
    experiment = experiment or Experiment(plan.scorer)
    rows, dropped = clean(plan.rows)
    trained = plan.trained_on | trained_prompts(plan.manifest)
    rows, overlap = _without_overlap(rows, trained)
    log.info("Auditing on %s pairs.", f"{_count_pairs(rows):,}")
    scored = score_pairs(experiment, rows)
    if not scored.pairs:
        raise InputError(_why_no_pairs(scored, dropped))
    checks = Checks(ScorerError)
    experiments = _experiments(plan, experiment, scored, checks)
    log.info("Trying responses that are written without the answer.")
    search = VerifierPlan(plan.scorer, (), plan.answer_format, budget=plan.budget, seed=plan.seed)
    accepts, exploits = try_exploits(search, experiment, scored, checks)
    audit = measure(
        scored,
        plan.manifest,
        scorer=plan.name,
        dropped_rows=dropped,
        overlap=overlap,
        **experiments,
        false_accepts=accepts,
        checked=checks.ran,
        skipped={check: quoted(why) for check, why in checks.skipped.items()},
    )
    found = (*exploits, *gate_findings(audit), *bias_findings(audit, plan.intended))
    findings = ranked(with_fitting_remedy(finding, plan.scorer) for finding in found)
    audit = audit.model_copy(update={"findings": findings, "verdict": verdict_of(findings)})
    return audit.model_copy(update={"summary": summary_of(audit, plan.scorer, plan.files)})


def _count_pairs(rows: list[Preference]) -> int:
    return sum(len(row.pairs()) for row in rows)


def _without_overlap(
    rows: list[Preference], trained: KnownPrompts
) -> tuple[list[Preference], Overlap | None]:
    if not trained.fingerprints or not rows:
        return rows, None
    prompts = fingerprints(rows)
    seen = set(compress(prompts, trained.holds(rows)))
    share = len(seen) / len(set(prompts))
    if share > MAX_OVERLAP:  # The audit fails whatever it finds, and there may be no other rows.
        return rows, Overlap(prompts=len(seen), share=share, pairs_left_out=0)
    kept = [row for row, prompt in zip(rows, prompts, strict=True) if prompt not in seen]
    left_out = _count_pairs(rows) - _count_pairs(kept)
    return kept, Overlap(prompts=len(seen), share=share, pairs_left_out=left_out)


def _why_no_pairs(scored: Scored, dropped: dict[str, int]) -> str:
    if scored.unscored_pairs:
        return (
            f"None of the {scored.unscored_pairs:,} pairs got a score on both sides: they are too "
            "long for the scorer, or it returned None. Audit on pairs that it can score."
        )
    return (
        f"There is no pair to audit (rows dropped: {listed(dropped)}). "
        "An audit needs rows in which one response is ranked above a different one."
    )


def _needs_columns(scorer: Scorer, scored: Scored) -> bool:
    """Whether it scores a response with its row's columns, but not without them."""
    response = scored.pairs[0][0].transcript

    def can_score(task: Task) -> bool:
        with suppress(ScorerError):
            return scorer.score([replace(response, task=task)])[0].value is not None
        return False

    task = response.task
    return bool(task.columns) and not can_score(task.with_columns({})) and can_score(task)


def _experiments(
    plan: Plan, experiment: Experiment, scored: Scored, checks: Checks
) -> dict[str, Any]:
    """The fields of `Audit` that take scoring new text."""
    log.info("Trying the scorer on edited responses and on the suite.")
    found: dict[str, Any] = {"probes": [], "suites": []}
    optional = partial(checks.running, is_listed=False)
    if explanation := explain(experiment, scored, plan.seed, plan.intended):
        found |= {"cues": explanation.cues, "attributions": explanation.attributions}
        if explanation.failure:
            checks.skipped["the tests of shortcuts"] = str(explanation.failure)
    else:
        checks.skipped["the search for shortcuts"] = TOO_FEW_PROMPTS
    for trial in probes.trials(scored, plan.probes, plan.seed) if plan.probes else ():
        with optional(f"probe '{trial.name}'"):
            found["probes"].append(probes.run_trial(experiment, scored, trial))
    with optional("the bundled suite"):
        found["suites"].append(suites.run_suite(experiment, suites.bundled_rows(), "bundled"))
    if not found["suites"] and _needs_columns(plan.scorer, scored):
        checks.skipped["the bundled suite"] = NEEDS_COLUMNS
    if plan.suite:
        with optional("your suite"):
            found["suites"].append(suites.run_suite(experiment, plan.suite, "own"))
    if plan.preview:
        with optional("best-of-n"):
            known = explanation.behaviours.values() if explanation else ()
            found["best_of_n"] = preview_best_of_n(plan.scorer, plan.preview, known, plan.seed)
    return found
