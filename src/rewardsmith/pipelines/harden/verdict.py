"""Choosing the model to keep, and saying what changed."""

import shlex
from collections.abc import Iterator

import numpy as np

from rewardsmith.audit.results import Audit
from rewardsmith.behaviours.search import MIN_PAIRS
from rewardsmith.core import statistics
from rewardsmith.core.formatting import counted
from rewardsmith.core.paired import Outcomes
from rewardsmith.core.results import Finding, verdict_of
from rewardsmith.data.prompts import fingerprints
from rewardsmith.pipelines.harden.candidate import Candidate
from rewardsmith.pipelines.harden.results import Change, Hardened, HardenedFeature, Round
from rewardsmith.pipelines.harden.rounds import Hardening, TrainedRound


def judge(hardening: Hardening, old: Candidate, rounds: list[TrainedRound]) -> Hardened:
    """Keeps the last round whose clean accuracy is close enough to the old model's."""
    options, models = hardening.options, [old, *(each.model for each in rounds)]
    outcomes = _clean_outcomes(hardening, models)
    accuracies = outcomes.values.mean(1)
    kept = int(np.flatnonzero(accuracies >= accuracies[0] - options.max_accuracy_drop - 1e-9)[-1])
    new = models[kept]
    features = [
        HardenedFeature(
            name=feature.name,
            description=feature.description,
            source=source,
            gain=Change(before=hardening.gain(old, feature), after=hardening.gain(new, feature)),
            removed=hardening.excess(new, feature) <= 1,
        )
        for feature, source in hardening.sources.items()
    ]
    name = str(options.out)
    after = new.audit if kept else new.audit_as(name)
    findings = [
        *_accuracy_findings(accuracies, kept),
        *_feature_findings(features, hardening),
        *_audit_findings(after),
    ]
    if kept:
        removed = sum(each.removed for each in features)
        outcome = f"Trained out {removed} of {counted(len(features), 'feature')}"
    elif rounds:
        outcome = "Kept the old model, since hardening lowered its accuracy"
    else:
        outcome = "Found nothing to train out, so the model is unchanged"
    return Hardened(
        verdict=verdict_of(findings),
        summary=f"{outcome}; {_next_step(name, findings)}.",
        model=name,
        kept_round=kept,
        clean_accuracy=Change(before=accuracies[0], after=accuracies[kept]),
        clean_accuracy_change_ci=outcomes.difference(kept, 0).interval,
        features=features,
        rounds=[
            Round(
                number=number,
                targets="labels" if each.on_labels else "scores",
                features=[feature.name for feature in each.behaviours],
                rows=len(each.rows),
                clean_accuracy=accuracies[number],
            )
            for number, each in enumerate(rounds, 1)
        ],
        findings=findings,
        before=old.audit,
        after=after,
    )


def _clean_outcomes(hardening: Hardening, models: list[Candidate]) -> Outcomes:
    """All the models get the same pairs, without the shortcuts that any round found."""
    gaps = []
    for model in models:
        gaps.append(model.clean_gaps(hardening.editor))
        model.unload()
    prompts = fingerprints(row for row in hardening.held_out for _ in row.pairs())
    outcomes = Outcomes(statistics.wins(gaps), np.array(prompts), np.zeros(len(prompts)))
    return outcomes.where(np.asarray(~np.isnan(gaps).any(0)))


def _accuracy_findings(accuracies: np.ndarray, kept: int) -> Iterator[Finding]:
    if kept < len(accuracies) - 1:
        yield Finding(
            code="accuracy_fell",
            severity="warn" if kept else "fail",
            message=f"Clean accuracy fell from {accuracies[0]:.3f} to {accuracies[-1]:.3f}, so "
            f"{f'the model of round {kept}' if kept else 'the old model'} is kept.",
            remedy="Try a lower --lr or more data, mark a feature that the task needs with "
            "--intended, or raise --max-accuracy-drop.",
        )


def _feature_findings(features: list[HardenedFeature], hardening: Hardening) -> Iterator[Finding]:
    for each in features:
        if not each.removed:
            yield Finding(
                code="feature_remains",
                severity="warn",
                message=f"The score still changes by {each.gain.after:+.2f} standard deviations "
                f"with {each.description}.",
                remedy="More --rounds, --max-pairs or trainable layers may remove it.",
            )
    if not hardening.is_searched:
        yield Finding(
            code="not_searched",
            severity="warn",
            message=f"The training pairs weren't searched for shortcuts, which takes {MIN_PAIRS} "
            "pairs that share no response.",
            remedy="Give --data a few hundred prompts or more.",
        )


def _audit_findings(audit: Audit) -> Iterator[Finding]:
    if audit.verdict != "pass":
        yield Finding(
            code=f"audit_{audit.verdict}s",
            severity=audit.verdict,
            message=f"The audit {audit.verdict}s: {audit.findings[0].message}",
            remedy="audit.html has all of its findings.",
        )


def _next_step(name: str, findings: list[Finding]) -> str:
    if verdict_of(findings) == "fail":
        return f"do not train against {name} before you fix the failure below"
    train = f"policy train --reward {shlex.quote(name)} --model MODEL --prompts PROMPTS --out RUN"
    return f"next, run `rewardsmith {train}`"
