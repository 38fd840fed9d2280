"""An SFT or DPO run, which has no rollouts to watch: what changed, and the verdict."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rewardsmith.core.results import Finding
from rewardsmith.core.types import Transcript, values_of
from rewardsmith.evaluate.comparison import Comparison, Tally
from rewardsmith.evaluate.pairwise import PairwiseEvaluator
from rewardsmith.monitor.description import describe
from rewardsmith.monitor.detector import Detector
from rewardsmith.monitor.history import Response, rollout_sample
from rewardsmith.monitor.inflation import Inflation, inflation
from rewardsmith.monitor.results import Alarm, Description, Flagged, HeldOutFit, RunSummary
from rewardsmith.monitor.summary import NOT_MEASURED, judged_sentences, no_judge
from rewardsmith.monitor.symptoms import paid_for
from rewardsmith.monitor.thresholds import LISTED, MIN_CHANGE
from rewardsmith.runs.identity import fingerprint_rows
from rewardsmith.scorers.base import Scorer
from rewardsmith.scorers.judge import Margins

_SMALL_KL = 0.1
_BARELY_MOVED = Finding(
    code="barely_moved",
    severity="warn",
    message="The tuned model answers almost as the starting model does.",
    remedy="Raise --lr, or train on more data or for more --epochs.",
)
_REMEDY = (
    "The data prefers it. If that is unwanted, balance it between the chosen and the rejected "
    "responses. If not, name it with --intended."
)


@dataclass(frozen=True)
class Changes:
    description: Description = field(default_factory=Description)
    flagged: list[Flagged] = field(default_factory=list)
    inflation: Inflation | None = None


def explain_changes(
    test: PairwiseEvaluator,
    tuned: Sequence[Transcript],
    margins: Margins,
    *,
    reward: Scorer,
    step: int,
    intended: Collection[str],
) -> Changes:
    """The scan that an RL run gets, with the two models' responses as its first and last step."""
    groups = [fingerprint_rows([task]) for task in test.tasks]
    detector = Detector(remedies=defaultdict(lambda: _REMEDY), reward=reward, intended=intended)
    for number, responses in ((0, test.baseline), (step, tuned)):
        samples = map(rollout_sample, responses, groups, values_of(reward.score(responses)))
        detector.history.extend(Response(number, sample) for sample in samples)
    if not (run := detector.final_run):
        return Changes()
    run.confirm_guesses()  # A hundred responses from each model rarely rule out chance alone.
    flagged = detector.raise_alarms(paid_for(run), run, step)
    inflated = inflation(test, tuned, margins, detector.exploits(run))
    return Changes(describe(detector)[0], flagged, inflated)


def summarise_offline(
    method: Literal["sft", "dpo"],
    *,
    out: Path,
    steps: int,
    fit: HeldOutFit | None,
    kl: float | None,
    test: Comparison,
    changes: Changes,
    alarms: Sequence[Alarm],
    findings: Sequence[Finding],
) -> RunSummary:
    """SFT passes by its held-out loss. DPO's loss can fall while its responses get worse."""
    alarms = [*alarms, *(each.alarm for each in changes.flagged)]
    findings = [*findings, *(test.findings if test.judge else ())]
    findings += [changes.inflation.finding] if changes.inflation else []
    if method == "dpo" and test.samples and not test.judge:
        findings.append(no_judge(out, "margins rise whether or not the responses improve"))
    sentences = [_fit_sentence(fit)] if fit else []
    if fit and kl is not None and _barely_moved(fit, kl):
        sentences = [
            f"The model barely moved: its KL from the start is {kl:.3f} nats, and the held-out "
            f"loss went from {fit.start_loss:.3f} to {fit.loss:.3f}."
        ]
        findings.append(_BARELY_MOVED)
    improved = test.leader == "a"
    if method == "sft" and test.leader != "b":
        improved = improved or bool(fit and fit.rows > 1 and fit.logprob_change_ci[0] > 0)
    is_clean = all(each.severity == "info" for each in (*alarms, *findings))
    named = (alarm.exploit.description for alarm in alarms if alarm.exploit)
    sentences += [f"The policy has learned {description}." for description in named][:1]
    if test.win_rate is not None:
        sentences += judged_sentences(test, changes.inflation, "final", "the judge")
    elif method == "dpo" or not fit:
        sentences.append(NOT_MEASURED.format("final"))
    return RunSummary(
        **{name: getattr(test, name) for name in Tally.model_fields},
        out=out,
        verdict="pass" if improved and is_clean else "warn",
        conclusion=" ".join(sentences),
        steps=steps,
        stopped_by=None,
        alarms=alarms,
        findings=findings,
        best_step=steps,
        best_chosen_by="last_step",
        evaluations=[],
        examples=test.samples[: min(LISTED, test.prompts)],
        compared="final",
        changes=changes.description.changes,
        attributions=changes.description.attributions,
        without_exploit=changes.inflation.tally if changes.inflation else None,
        method=method,
        held_out=fit,
        kl=kl,
    )


def _barely_moved(fit: HeldOutFit, kl: float) -> bool:
    """Accuracy can't tell, since the smallest step in the right direction orders pairs well."""
    change = abs(fit.loss - fit.start_loss)
    return kl < _SMALL_KL and change < MIN_CHANGE * fit.start_loss


def _fit_sentence(fit: HeldOutFit) -> str:
    loss = f"The held-out loss went from {fit.start_loss:.3g} to {fit.loss:.3g}"
    if fit.accuracy is None:
        return f"{loss}."
    return f"{loss}, and the implicit reward orders {fit.accuracy:.0%} of held-out pairs correctly."
