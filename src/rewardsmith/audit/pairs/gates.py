"""The findings that can fail an audit: overlap, no skill beyond length, and surface cues."""

from collections.abc import Iterator

from rewardsmith.audit.findings import fail, warn
from rewardsmith.audit.pairs.attributions import CUE_POINTS, FAILING_SHARE, Explanation
from rewardsmith.audit.pairs.measures import SAME_LENGTH, length_gain
from rewardsmith.audit.results import Audit, AuditFinding, CueEffect
from rewardsmith.behaviours.results import Attribution
from rewardsmith.behaviours.rules import CUT_OFF
from rewardsmith.core.results import span

ENOUGH_PAIRS = 200
MAX_OVERLAP = 0.20
_LENGTH_POINTS = 0.15
"""The threshold for length is higher than `CUE_POINTS`, because people do prefer fuller answers."""
_SIDES = {"chosen": "chosen responses", "rejected": "rejected responses", "either": "one side"}


def gate_findings(audit: Audit) -> Iterator[AuditFinding]:
    yield from _overlap(audit)
    if reversed_ranking := audit.accuracy_ci[1] < 0.5:
        yield fail(
            "no_skill",
            f"The accuracy, {audit.accuracy:.3f} ({span(audit.accuracy_ci)}), is worse "
            "than chance. The scorer prefers the rejected response more often than the chosen one.",
            "Check its sign or class, and that the data's two sides aren't swapped.",
        )
    no_skill = () if reversed_ranking else _no_skill(audit)
    for finding in (*_surface_cues(audit), *_length_shortcut(audit), *no_skill):
        too_few = finding.severity == "fail" and audit.pairs < ENOUGH_PAIRS
        yield finding.model_copy(update={"severity": "warn"}) if too_few else finding
    if audit.pairs < ENOUGH_PAIRS and not reversed_ranking:
        yield warn(
            "few_pairs",
            f"With fewer than {ENOUGH_PAIRS} pairs ({audit.pairs} here), the intervals "
            "are too wide to pass or fail a scorer.",
            f"Audit on {ENOUGH_PAIRS} or more held-out pairs.",
        )


def _overlap(audit: Audit) -> Iterator[AuditFinding]:
    if not (overlap := audit.overlap) or not overlap.prompts:
        return
    fails = overlap.share > MAX_OVERLAP
    consequence = (
        "The figures include them, and so partly measure memorisation."
        if fails
        else f"Their pairs ({overlap.pairs_left_out:,}) are left out of every figure."
    )
    yield (fail if fails else warn)(
        "training_overlap",
        f"The scorer was trained on {overlap.prompts:,} of these prompts "
        f"({overlap.share:.1%} overlap). {consequence}",
        "Audit on prompts that were held out. `rewardsmith data split` splits by prompt.",
    )


def _no_skill(audit: Audit) -> Iterator[AuditFinding]:
    interval = audit.length_balanced_accuracy_ci
    if interval and interval[0] > 0.5:
        return
    # If most pairs have responses of equal length, their accuracy is already free of length bias.
    if any(
        part.name == SAME_LENGTH and 2 * part.pairs > audit.pairs and part.accuracy_ci[0] > 0.5
        for part in audit.by_length
    ):
        return
    cause, remedy = _why_no_skill(audit)
    measured = (
        "Length-balanced accuracy, which gives equal weight to pairs won by the longer and by the "
        f"shorter response, is {audit.length_balanced_accuracy:.3f} ({span(interval)}). That is "
        "not shown to exceed 0.5."
        if interval
        else "Length-balanced accuracy can't be measured."
    )
    yield fail("no_skill", f"{measured} {cause}", remedy)


def _why_no_skill(audit: Audit) -> tuple[str, str]:
    if audit.tie_rate > 0.5:
        return (
            f"The scorer gives both responses the same score in {audit.tie_rate:.0%} of pairs.",
            "Check that it reads the response, and that it suits this data.",
        )
    if audit.length_balanced_accuracy is None:
        never = "shorter" if audit.length_baseline > 0.5 else "longer"
        return (
            f"The chosen response is never the {never} one, so these pairs can't tell a good "
            "scorer from one that counts characters.",
            f"Add pairs in which the {never} response is the better one.",
        )
    if audit.accuracy_ci[0] > 0.5 and abs(audit.length_correlation_within) > 0.2:
        return (
            f"Length alone could account for its accuracy of {audit.accuracy:.3f}.",
            "Train on more pairs, or use `reward train --length-debias`, and audit on more pairs.",
        )
    return (
        "On these pairs, the scorer is not shown to beat guessing.",
        "Train on more pairs or at a higher learning rate, and audit on more pairs. "
        "`rewardsmith data check` shows whether the labels contradict each other.",
    )


def _length_shortcut(audit: Audit) -> Iterator[AuditFinding]:
    if (balanced := audit.length_balanced_accuracy) is None or audit.accuracy <= 0.5:
        return
    if audit.accuracy - balanced >= max(_LENGTH_POINTS, FAILING_SHARE * (audit.accuracy - 0.5)):
        side = "longer" if audit.length_baseline > 0.5 else "shorter"
        yield fail(
            "length_shortcut",
            f"Length explains the accuracy. Always picking the {side} response scores "
            f"{max(audit.length_baseline, audit.shorter_baseline):.3f}, and with lengths "
            f"balanced the scorer falls from {audit.accuracy:.3f} to {balanced:.3f}.",
            f"Add pairs in which the {side} response is the worse one, "
            "or use `reward train --length-debias`.",
            length_gain(audit),
        )


def carried(audit: Audit | Explanation) -> Iterator[tuple[Attribution, CueEffect]]:
    """The attributions that account for enough accuracy to be a finding, with their effects."""
    tested = [*audit.cues.effects, audit.cues.together] if audit.cues else []
    effects = {effect.name: effect for effect in tested if effect}
    for attribution in audit.attributions:
        effect = effects[attribution.name]
        if attribution.share and audit.accuracy - (effect.balanced_accuracy or 0) >= CUE_POINTS:
            yield attribution, effect


def evidence_for(audit: Audit, attribution: Attribution, effect: CueEffect) -> str:
    return (
        f"{attribution.share:.0%} of the lead over chance (the accuracy above 0.5): "
        f"{attribution.description}. It marks {_SIDES[effect.side]}, and alone it scores "
        f"{effect.accuracy_alone:.3f}. If it didn't tell the two sides apart, the accuracy would "
        f"drop from {audit.accuracy:.3f} to about {effect.balanced_accuracy:.2f}."
    )


def _surface_cues(audit: Audit) -> Iterator[AuditFinding]:
    found = [(a, effect) for a, effect in carried(audit) if a.shortcut and not a.intended]
    gains = [abs(attribution.gain or 0) for attribution, _ in found]
    for attribution, effect in found:
        yield (fail if attribution.share >= FAILING_SHARE else warn)(
            "surface_cue",
            f"A shortcut explains {evidence_for(audit, attribution, effect)}",
            "Responses were truncated mid-sentence, probably by a length limit. Restore "
            "their full text or drop those pairs, then train and audit again."
            if attribution.name == CUT_OFF
            else "A policy would learn this instead of better responses. Train it out with "
            "`rewardsmith reward harden`, or take it out of the data and train again.",
            abs(attribution.gain or 0) or max(gains) or None,
        )
