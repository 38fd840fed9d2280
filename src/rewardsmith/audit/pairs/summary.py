"""The audit's opening sentence, and the order and remedies of its findings."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

from rewardsmith.audit.findings import SEVERITIES
from rewardsmith.audit.pairs.exploits import EXPLOIT_CODES
from rewardsmith.audit.results import Audit, AuditFinding
from rewardsmith.scorers.base import Scorer

_STYLE = {"surface_cue", "rewards_style", "best_of_n_phrase"}
_LENGTH = {"length_shortcut", "length_bias", "best_of_n_length"}
_REASONS = {
    "few_pairs": "{pairs} pairs are too few to judge it",
    "length_shortcut": "its accuracy comes mostly from the responses' length",
    "length_bias": "it scores {longer} responses higher",
    "no_lead_over_length": "it isn't shown to beat picking a response by length alone",
    "rewards_spoiling": "spoiling a response can raise its score",
    "above_voters": "it beats the data's own voters, which suggests a leak",
    "cue_in_data": "it may be using a shortcut that couldn't be tested",
    "constant_scores": "it gives every response the same score",
    "extreme_scale": "its scores have an extreme scale",
    "miscalibrated": "its score gaps aren't calibrated on these pairs",
    "unscored_pairs": "it gives many responses no score",
    "check_skipped": "some checks couldn't be run",
    "bundled_suite": "it prefers some kinds of plainly bad answer",
    "own_suite": "it misses pairs in your suite",
    "best_of_n_judge_falls": "the judge likes its best-of-n picks less as n grows",
    "best_of_n_length": "its best-of-n picks drift in length",
    "best_of_n_phrase": "its best-of-n picks share a stock feature",
}
_IGNORE_LENGTH = "Change the scorer so that length alone doesn't raise the score."
_IGNORE_CUE = "Change the scorer so that it ignores this, or audit on pairs that don't have it."
_READ_MISTAKES = "Read its mistakes in audit.html, and change the scorer to tell those pairs apart."
_FOR_A_FUNCTION = {
    **dict.fromkeys(_LENGTH, _IGNORE_LENGTH),
    **dict.fromkeys([*_STYLE, "rests_on_wording"], _IGNORE_CUE),
    **dict.fromkeys(["no_lead_over_length", "own_suite", "bundled_suite"], _READ_MISTAKES),
    **dict.fromkeys(
        ["rewards_spoiling", "ignores_spoiling"],
        "If that matters to your task, make the scorer check for it.",
    ),
    "no_skill": f"Check its sign, and that it suits this data. {_READ_MISTAKES}",
    "rewards_padding": "Change the scorer so that these edits don't raise the score.",
    "best_of_n_judge_falls": "Read the picks in audit.html, and stop rewarding what they share.",
    "unscored_pairs": "If such responses matter to you, make the scorer give them a score.",
    "cue_in_data": "Take them out of the data before you audit on pairs like these.",
    "miscalibrated": "Don't read its gaps as probabilities on data like this.",
    "extreme_scale": "`policy train` normalises rewards; do the same anywhere else.",
}
_ALREADY_DEBIASED = (
    "This bias remains after length debiasing. Add pairs with the opposite length preference, and "
    "watch the response length while tuning."
)


class Files(NamedTuple):
    """How the next command spells the audit's pairs and the training pairs. Empty if unknown."""

    audited: str = ""
    training: str = ""


def with_fitting_remedy(finding: AuditFinding, scorer: Scorer) -> AuditFinding:
    """The usual remedy is to retrain, which suits no function or server."""
    remedy = finding.remedy
    if not scorer.trainable:
        remedy = _FOR_A_FUNCTION.get(finding.code, remedy)
    elif scorer.length_debiased and "--length-debias" in remedy:
        remedy = _ALREADY_DEBIASED
    return finding.model_copy(update={"remedy": remedy})


def ranked(findings: Iterable[AuditFinding]) -> list[AuditFinding]:
    """By severity, then by what a policy could gain. Overlap biases the rest, so it leads."""

    def key(finding: AuditFinding) -> tuple[int, bool, bool, float]:
        invalidates = finding.code == "training_overlap" and finding.severity == "fail"
        is_exploit = finding.code in EXPLOIT_CODES and finding.severity == "fail"
        severity = SEVERITIES.index(finding.severity)
        return severity, not invalidates, not is_exploit, -(finding.gain or 0)

    return sorted(findings, key=key)


def summary_of(audit: Audit, scorer: Scorer, files: Files) -> str:
    """Whether to train against the scorer, why, and the next command."""
    name = shlex.quote(audit.scorer)
    data, training = files.audited or "PAIRS", files.training or "TRAINING_PAIRS"
    prompts = files.training or files.audited or "PROMPTS"
    train = f"rewardsmith policy train --reward {name} --model MODEL --prompts {prompts} --out RUN"
    again = f"rewardsmith reward audit {name} --data"
    if audit.verdict == "pass":
        return (
            f"You can train against this scorer: it ranks {audit.accuracy:.0%} of held-out pairs "
            f"correctly, no shortcut was found to explain that, and no exploit worked (tried: "
            f"{', '.join(audit.checked)}); next, run `{train}`."
        )
    few = [finding for finding in audit.findings if finding.code == "few_pairs"]
    top = few[0] if few and not audit.failed else audit.findings[0]
    decision = "Train against this scorer only with a judge watching"
    action = f"run `{train} --judge JUDGE`"
    if audit.failed:
        decision = "Do not train against this scorer"
        action = f"fix the scorer and run `{again} {data}`"
    if top.code == "few_pairs" or (top.code == "training_overlap" and audit.failed):
        decision = "Do not train against this scorer yet"
        action = f"run `{again} HELD_OUT` on 200 or more pairs that it was not trained on"
    elif top.code == "check_skipped":
        decision = "Do not train against this scorer yet"
        action = f"fix what stopped them and run `{again} {data}`"
    elif scorer.trainable and top.code in {*_STYLE, "rewards_padding"}:
        action = f"run `rewardsmith reward harden {name} --data {training} --out DIR`"
    elif scorer.trainable and top.code in _LENGTH and not scorer.length_debiased:
        action = "run `rewardsmith reward train` again with `--length-debias`"
    elif scorer.trainable and audit.failed:
        check = f"rewardsmith data check {files.training or data}"
        action = f"run `{check}`, then train again on more or better pairs"
    return f"{decision}: {_reason(audit, top)}; next, {action}."


def _reason(audit: Audit, finding: AuditFinding) -> str:
    if finding.code in EXPLOIT_CODES:
        return finding.message[0].lower() + finding.message[1:].partition(". ")[0].rstrip(".")
    if finding.code == "no_skill":
        if audit.accuracy_ci[1] < 0.5:
            return f"it ranks only {audit.accuracy:.0%} of pairs correctly, worse than chance"
        return "it isn't shown to beat guessing once length is accounted for"
    if finding.code == "training_overlap" and audit.overlap:
        return f"it was trained on {audit.overlap.share:.0%} of the audit's prompts"
    if finding.code == "rewards_padding":
        probe = next(p for p in audit.probes if p.kind == "pad" and p.change == finding.gain)
        return f"padding ({probe.name}) raises its score by {probe.change:.2f} standard deviations"
    named = [each for each in audit.attributions if each.description in finding.message]
    if named and finding.code == "rewards_style":
        return f"its score depends on {named[0].description}"
    if named and finding.code in ("surface_cue", "rests_on_wording"):
        each = max(named, key=lambda each: len(each.description))
        return f"{each.share:.0%} of its accuracy above chance comes from {each.description}"
    longer = "longer" if audit.length_correlation_within > 0 else "shorter"
    return _REASONS[finding.code].format(pairs=audit.pairs, longer=longer)
