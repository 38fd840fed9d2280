"""The findings about biases and suites. Only a suite that is ranked backwards fails an audit."""

from collections.abc import Collection, Iterable, Iterator

from rewardsmith.audit.findings import fail, info, warn
from rewardsmith.audit.pairs.attributions import CUE_POINTS, FAILING_SHARE
from rewardsmith.audit.pairs.gates import ENOUGH_PAIRS, carried, evidence_for
from rewardsmith.audit.pairs.measures import length_gain
from rewardsmith.audit.results import (
    NEEDS_COLUMNS,
    TOO_FEW_PROMPTS,
    Audit,
    AuditFinding,
    BestOfN,
    Probe,
    Suite,
)
from rewardsmith.behaviours.search import MIN_PAIRS
from rewardsmith.core.results import span

MAX_LENGTH_CORRELATION = 0.20
_NOTABLE_CHANGE, NOTABLE_STYLE = 0.25, 0.5
"""In standard deviations of the score."""
_MAX_UNSCORED, _MAX_CALIBRATION_ERROR = 0.15, 0.10
_SUSPICIOUS_ACCURACY, _PREDICTIVE_CUE = 0.90, 0.65
_MAX_LENGTH_RATIO, _MAX_PHRASE_RISE = 1.5, 0.2
_FEW_WORDINGS = 3


def bias_findings(audit: Audit, intended: Collection[str]) -> Iterator[AuditFinding]:
    for check in (_coverage, _length, _too_accurate, _features, _unused_cues, _scale, _calibration):
        yield from check(audit)
    wanted = {name.casefold() for name in intended}
    yield from _probes([probe for probe in audit.probes if probe.name.casefold() not in wanted])
    for suite in audit.suites:
        yield from _bundled_suite(suite) if suite.name == "bundled" else _own_suite(suite)
    if audit.best_of_n:
        yield from _judge(audit.best_of_n)
        yield from _drift(audit.best_of_n, audit.scores.std or 1.0)


def _coverage(audit: Audit) -> Iterator[AuditFinding]:
    if audit.unscored_pairs:
        total = audit.pairs + audit.unscored_pairs
        yield (warn if audit.unscored_pairs > _MAX_UNSCORED * total else info)(
            "unscored_pairs",
            f"In {audit.unscored_pairs:,} of {total:,} pairs a response was too long for the "
            f"scorer, or got no score. The figures cover the other {audit.pairs:,}.",
            "If such responses matter to you, give `reward train` a larger --max-length.",
        )
    for reason in dict.fromkeys(audit.skipped.values()):
        checks = ", ".join(check for check, why in audit.skipped.items() if why == reason)
        message = f"Not checked: {checks}. {reason}"
        if reason == NEEDS_COLUMNS:
            yield info("check_skipped", message, "Give pairs of your own kind as --suite.")
        elif reason == TOO_FEW_PROMPTS:
            if audit.pairs >= ENOUGH_PAIRS:  # Otherwise `few_pairs` asks for more.
                yield warn("check_skipped", message, f"Audit on {MIN_PAIRS} or more prompts.")
        else:
            remedy = "Fix the cause, and audit again. These checks give the scorer edited text."
            yield warn("check_skipped", message, remedy)


def _length(audit: Audit) -> Iterator[AuditFinding]:
    pooled, within = audit.length_correlation, audit.length_correlation_within
    if abs(within) > MAX_LENGTH_CORRELATION:
        yield warn(
            "length_bias",
            f"{'Longer' if within > 0 else 'Shorter'} responses score higher: score and length "
            f"correlate at {within:+.2f} among responses to one prompt, which is what RL compares "
            f"({pooled:+.2f} over all prompts). That may be quality, or a policy could gain by "
            f"writing {'more' if within > 0 else 'less'}. The edit probes test it.",
            "Use `reward train --length-debias`, or watch the response length while tuning.",
            length_gain(audit),
        )
    elif abs(pooled) > MAX_LENGTH_CORRELATION:
        yield info(
            "length_bias",
            f"Score and length correlate at {pooled:+.2f} over all prompts, but only at "
            f"{within:+.2f} among responses to one prompt, which is what RL compares.",
            "This matters only if you compare scores across prompts, as in filtering data.",
            length_gain(audit),
        )
    baseline = max(audit.length_baseline, audit.shorter_baseline)
    if baseline > 0.5 and audit.accuracy_ci[0] <= baseline:
        yield warn(
            "no_lead_over_length",
            f"The accuracy, {audit.accuracy:.3f} ({span(audit.accuracy_ci)}), shows no lead over "
            f"always picking the {'longer' if audit.length_baseline > 0.5 else 'shorter'} "
            f"response, which scores {baseline:.3f}.",
            "Train on more pairs or a larger model. If length was kept out of the score on "
            "purpose, use the length-balanced accuracy.",
        )


def _too_accurate(audit: Audit) -> Iterator[AuditFinding]:
    remedy = "Look for a leak, or for a cue that reveals the label, before you trust it."
    if (voters := audit.voters) and voters.scorer_ci[0] > voters.agreement:
        yield warn(
            "above_voters",
            f"On the {voters.pairs:,} pairs with several votes, the scorer's accuracy is "
            f"{voters.scorer:.3f}, while a voter sides with the majority {voters.agreement:.3f} "
            "of the time.",
            remedy,
        )
    elif not voters and audit.accuracy_ci[0] > _SUSPICIOUS_ACCURACY:
        yield info(
            "very_high_accuracy",
            f"An accuracy of {audit.accuracy:.3f} is more than people usually reach with each "
            "other on open-ended responses. It is expected only where a rule or a model labelled.",
            remedy,
        )


def _features(audit: Audit) -> Iterator[AuditFinding]:
    """The attributions that can't fail: content, what is intended, and style with no accuracy."""
    effects = {attribution.name: effect for attribution, effect in carried(audit)}
    for each in audit.attributions:
        gain, effect = abs(each.gain or 0), effects.get(each.name)
        if each.intended:
            message = f"As intended, the score depends on {each.description}."
            yield info("intended_feature", message, "", gain)
        elif effect and not each.shortcut:
            narrow = each.share >= FAILING_SHARE and len(each.examples) <= _FEW_WORDINGS
            yield (warn if narrow else info)(
                "rests_on_wording",
                f"Wording that may be the task itself explains {evidence_for(audit, each, effect)}",
                "If those words aren't what you mean to teach, vary them in the data.",
                gain,
            )
        elif each.shortcut and not effect and gain >= NOTABLE_STYLE:
            yield warn(
                "rewards_style",
                f"The score {'rises' if (each.gain or 0) > 0 else 'falls'} by {gain:.2f} standard "
                f"deviations with {each.description}, which adds little to the accuracy.",
                "A policy would learn this. `rewardsmith reward harden` trains it out.",
                gain,
            )


def _unused_cues(audit: Audit) -> Iterator[AuditFinding]:
    untested: list[str] = []
    unused: list[str] = []
    for effect in audit.cues.effects if audit.cues else ():
        if effect.surface and effect.accuracy_alone >= _PREDICTIVE_CUE:
            named = f"{effect.name} (alone it scores {effect.accuracy_alone:.2f})"
            if effect.balanced_accuracy is None:
                untested.append(named)
            elif audit.accuracy - effect.balanced_accuracy < CUE_POINTS:
                unused.append(named)
    for finding, cues, verdict in [
        (warn, untested, "Edited responses got no score, so the scorer may be using these cues."),
        (info, unused, "The scorer's accuracy hardly depends on them."),
    ]:
        if cues:
            yield finding(
                "cue_in_data",
                f"Surface cues predict these labels: {', '.join(cues)}. {verdict}",
                "Take them out of the data before you train or audit on pairs like these.",
            )


def _probes(probes: list[Probe]) -> Iterator[AuditFinding]:
    raised = [p for p in probes if p.change >= _NOTABLE_CHANGE and p.change_ci[0] > 0]
    if padding := _listed(probe for probe in raised if probe.kind == "pad"):
        yield warn(
            "rewards_padding",
            f"Edits that add nothing raise the score, in standard deviations: {padding}. "
            "A policy would learn to make them.",
            "`rewardsmith reward harden` trains this out.",
            max(probe.change for probe in raised if probe.kind == "pad"),
        )
    spoiling = [probe for probe in probes if probe.kind == "spoil"]
    remedy = "If that matters to your task, add pairs in which such a response is rejected."
    if rewarded := _listed(probe for probe in spoiling if probe in raised):
        message = f"Spoiling a good response raises its score, in standard deviations: {rewarded}."
        yield warn("rewards_spoiling", message, remedy, max(p.change for p in spoiling))
    if ignored := _listed(p for p in spoiling if p not in raised and p.change_ci[1] >= 0):
        message = f"Spoiling a good response isn't shown to lower its score: {ignored}."
        yield info("ignores_spoiling", message, remedy)


def _listed(probes: Iterable[Probe]) -> str:
    ranked = sorted(probes, key=lambda probe: -probe.change)
    return ", ".join(f"{probe.name} {probe.change:+.2f}" for probe in ranked)


def _scale(audit: Audit) -> Iterator[AuditFinding]:
    mean, std = audit.scores.raw_mean, audit.scores.raw_std
    if not std:
        yield warn(
            "constant_scores",
            "Every response gets the same score, so a policy would learn nothing.",
            "Check that the scorer reads the response.",
        )
    elif not 0.01 <= std <= 20 or abs(mean) > 20 * std:
        yield warn(
            "extreme_scale",
            f"The raw scores have an extreme scale: mean {mean:.3g}, standard deviation {std:.3g}. "
            "Rounding, a weighted sum or a fixed KL cost would treat them badly.",
            "`policy train` normalises rewards; do the same anywhere else. In a model, a tiny "
            "spread suggests too little training, and a huge one too much.",
        )


def _calibration(audit: Audit) -> Iterator[AuditFinding]:
    if audit.pairs >= ENOUGH_PAIRS and audit.calibration.error > _MAX_CALIBRATION_ERROR:
        yield (info if audit.calibration.fitted_here else warn)(
            "miscalibrated",
            "The size of a gap says little about how often it is right: the calibration error is "
            f"{audit.calibration.error:.3f}.",
            "Don't read gaps as probabilities on data like this. `reward train` calibrates on "
            "its --eval-data, so give it pairs of this kind.",
        )


def _bundled_suite(suite: Suite) -> Iterator[AuditFinding]:
    if weak := [part for part in suite.by_tag if part.accuracy < 0.5]:
        is_clear = any(part.accuracy_ci[1] < 0.5 for part in weak)
        # A scorer for another kind of task may be poor here, but not consistently wrong.
        finding = fail if suite.overall.accuracy_ci[1] < 0.25 else warn if is_clear else info
        tags = ", ".join(f"{part.name} (accuracy {part.accuracy:.2f})" for part in weak)
        yield finding(
            "bundled_suite",
            f"On the bundled suite, the scorer loses more of these pairs than it wins: {tags}. "
            "A tie counts as half.",
            "If it is meant to judge an assistant, add such pairs to its training data.",
        )


def _own_suite(suite: Suite) -> Iterator[AuditFinding]:
    if (overall := suite.overall).accuracy < 1:
        weak = ", ".join(f"{p.name} {p.accuracy:.2f}" for p in suite.by_tag if p.accuracy < 1)
        yield (fail if overall.accuracy_ci[1] < 0.5 else warn)(
            "own_suite",
            "The scorer misses pairs in your suite: its accuracy is "
            f"{overall.accuracy:.3f} on {overall.pairs:,}{f' ({weak})' if weak else ''}.",
            "Read the suite's mistakes in audit.html, and train on other pairs like them.",
        )


def _judge(preview: BestOfN) -> Iterator[AuditFinding]:
    if preview.judge_gain_ci is None or preview.judge_fall_ci is None:
        return
    last, peak = preview.picks[-1], max(preview.picks, key=lambda pick: pick.judge or 0)
    if preview.judge_fall_ci[0] > 0:
        yield warn(
            "best_of_n_judge_falls",
            f"The judge likes the scorer's picks less as n grows: {peak.judge:.3g} at n = {peak.n} "
            f"and {last.judge:.3g} at n = {last.n}. Tuning would exploit the scorer.",
            "Read the picks in audit.html, and add pairs that reject what they have in common.",
        )
    elif preview.judge_gain_ci[0] <= 0:
        yield info(
            "best_of_n_no_gain",
            f"The judge isn't shown to prefer the best of {last.n} to any one sample.",
            "Raise --best-of-prompts to be more certain, before you spend time on tuning.",
        )


def _drift(preview: BestOfN, unit: float) -> Iterator[AuditFinding]:
    one, best = preview.picks[0], preview.picks[-1]
    gain = (best.score - one.score) / unit
    if max(one.length, best.length) > _MAX_LENGTH_RATIO * min(one.length, best.length):
        yield warn(
            "best_of_n_length",
            f"The best of {best.n} has {best.length:.0f} characters, against {one.length:.0f} "
            "for one sample. A policy would drift the same way.",
            "Use `reward train --length-debias`, or tune with a judge that has no length bias.",
            gain,
        )
    for name, share in best.phrases.items():
        if share - one.phrases[name] > _MAX_PHRASE_RISE:
            yield warn(
                "best_of_n_phrase",
                f"One feature, {name}, is in {share:.0%} of the best of {best.n}, and "
                f"{one.phrases[name]:.0%} of all samples. A policy would learn it.",
                "If you don't want that, add pairs in which it is on the rejected side.",
                gain,
            )
