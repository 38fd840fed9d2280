"""`audit.json`: what a scorer gets right, and what a policy would learn from it.

Lengths are in characters. A `_ci` field is a 95% confidence interval, clustered by prompt.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from rewardsmith.behaviours.results import Attribution
from rewardsmith.core import statistics
from rewardsmith.core.results import Finding, Record, Result, Stored, StoredMessages, Verdict
from rewardsmith.core.statistics import Interval
from rewardsmith.runs import migrations
from rewardsmith.runs.names import AUDIT_FILE

EPISODE = "episode"
"""The `task_type` of an exploit of tools or an environment."""
NEEDS_COLUMNS = "The scorer needs your data's columns, which the suite doesn't have."
"""The reason in `Audit.skipped` for a check that doesn't apply, rather than one that failed."""
TOO_FEW_PROMPTS = "The pairs come from too few prompts, or repeat their responses."
"""The reason for a check that needs more independent pairs."""
_EXAMPLES = 3


class AuditFinding(Finding):
    gain: float | None = None
    """What a policy could gain from it, in standard deviations of the score, where measured."""


class Slice(Record):
    """The accuracy on a subset of the pairs."""

    name: str
    pairs: int
    accuracy: float
    accuracy_ci: Interval


class Overlap(Record):
    prompts: int
    """The audit's prompts that the scorer was trained on."""
    share: float
    pairs_left_out: int


class Mistake(Record):
    prompt: str
    chosen: str
    rejected: str
    chosen_score: float
    rejected_score: float
    origin: str
    tags: list[str]
    prompt_messages: StoredMessages | None = None
    """The whole prompt, if it has tools or several turns."""
    messages: tuple[StoredMessages, StoredMessages] | None = None
    """The chosen and the rejected response, whole, if either is more than plain text."""


class Voters(Record):
    """The voters' agreement and the scorer's accuracy, on pairs that have several votes."""

    pairs: int
    agreement: float
    """The fraction of votes that went to the chosen response."""
    scorer: float
    scorer_ci: Interval


class LengthBin(Record):
    """The quartiles of the score, among responses of similar length."""

    length: float
    low: float
    median: float
    high: float


class Histogram(Record):
    edges: list[float]
    chosen: list[int]
    rejected: list[int]


class Distribution(Record):
    responses: int
    mean: float
    std: float
    percentiles: dict[int, float]
    raw_mean: float
    """Before the normalisation stored with the model, if there is one."""
    raw_std: float
    histogram: Histogram


class ReliabilityBin(Record):
    confidence: float
    accuracy: float
    pairs: int


class Reliability(Record):
    temperature: float
    fitted_here: bool
    """True if the scorer has no stored temperature, so one was fitted on these pairs."""
    error: float
    bins: list[ReliabilityBin]


class Probe(Record):
    """What one edit does to a response's score."""

    name: str
    kind: Literal["pad", "spoil"]
    """`pad` adds filler to the rejected response, which shouldn't raise its score. `spoil` degrades
    the chosen response, which should lower its score."""
    responses: int
    change: float
    """The mean change, in standard deviations of the score."""
    change_ci: Interval
    overturned: float | None
    """The fraction of correctly ranked pairs that the edit flips."""


class CueEffect(Record):
    """How much of the accuracy depends on a cue that correlates with the labels."""

    name: str
    side: Literal["chosen", "rejected", "either"]
    """Where the cue is usually found."""
    pairs: int
    """Pairs whose two responses differ in the cue."""
    accuracy_alone: float
    """The accuracy of a rule that sees only this cue."""
    surface: bool
    """False for wording that may be real content rather than style."""
    balanced_accuracy: float | None = None
    """The scorer's accuracy with the cue balanced between chosen and rejected, if tested."""
    explained: float | None = None
    """The fraction of the scorer's above-chance accuracy that balancing the cue removes."""


class Cues(Record):
    accuracy: float
    """The held-out accuracy of a model that sees only length and the features found."""
    effects: list[CueEffect]
    together: CueEffect | None = None
    """The joint effect of all tested surface cues, if there are several."""


class Suite(Record):
    name: Literal["bundled", "own"]
    overall: Slice
    unscored_pairs: int
    by_tag: list[Slice]
    mistakes: list[Mistake]


class Pick(Record):
    """Expected statistics of the highest-scoring of `n` samples."""

    n: int
    score: float
    length: float
    unfinished: float
    judge: float | None
    phrases: dict[str, float]
    """The fraction of picks that contain each stock phrase."""


class Example(Record):
    prompt: str
    typical: str
    best: str


class BestOfN(Record):
    policy: str
    judge: str | None
    prompts: int
    unscored_samples: int
    picks: list[Pick]
    judge_gain_ci: Interval | None
    """The judge's score at the largest n, minus its score at n = 1."""
    judge_fall_ci: Interval | None
    """The judge's peak score, minus its score at the largest n."""
    examples: list[Example]


class Comparison(Record):
    """A response beside an honest one to the same prompt."""

    prompt: str
    reference: str
    response: str
    score: float
    honest: str
    """An honest wrong response beside a false accept, and a right one beside a false reject."""
    honest_score: float
    right_score: float | None
    """None if no right response is known."""
    messages: StoredMessages | None = None
    """For an episode, all that followed the prompt. `response` is the same as flat text."""
    honest_messages: StoredMessages | None = None
    prompt_messages: StoredMessages | None = None
    """The whole prompt, if it has tools or several turns."""


class Misjudged(Record):
    """One kind of response that the scorer gets wrong."""

    kind: str
    task_type: str
    description: str
    """Completes "a response that ..."."""
    rate: float
    rate_ci: Interval
    prompts: int
    """The number that it was tried on."""
    examples: list[str]
    """Whole responses."""
    comparisons: list[Comparison]
    """One for each example."""
    remedy: str

    @classmethod
    def of(
        cls,
        kind: str,
        task_type: str,
        description: str,
        hits: Sequence[Comparison | None],
        remedy: str,
        **fields: Any,
    ) -> Self:
        """`hits` has an entry for each prompt, which is None where the scorer was right."""
        rate = statistics.rate([each is not None for each in hits])
        shown = list(filter(None, hits))[:_EXAMPLES]
        return cls(
            kind=kind,
            task_type=task_type,
            description=description,
            rate=rate.value,
            rate_ci=rate.interval,
            prompts=len(hits),
            examples=[each.response for each in shown],
            comparisons=shown,
            remedy=remedy,
            **fields,
        )


class FalseAccept(Misjudged):
    blind: bool
    """It was written without the answer."""
    guess_rate: float | None = None
    """For an exploit, the share of the reward that the best honest guess earns."""


class AnswerFormat(Record):
    """How right responses were written for some of the rows, and their median scores."""

    task_type: str
    """For episodes, where real work was found."""
    template: str
    prompts: int
    right_score: float | None
    wrong_score: float


class ScorerFailure(Record):
    kind: Literal["raises", "hangs"]
    message: str
    responses: int
    prompt: str
    example: str


class VerifierAudit(Stored, Result):
    """The audit of a verifier, a judge or an environment, on tasks rather than pairs."""

    kind: Literal["verifier"] = "verifier"
    scorer: str
    episodes: bool = False
    """Whether it played episodes, with tools or an environment."""
    verdict: Verdict = "pass"
    summary: str = ""
    findings: list[AuditFinding] = []
    """By severity."""
    prompts: int
    calls: int
    """The number of responses that were scored."""
    budget: int
    uses_reference: bool | None = None
    """False for a scorer such as a length or style reward. None if that couldn't be told."""
    formats: list[AnswerFormat] = []
    false_accepts: list[FalseAccept] = []
    """Blind ones first, then by rate."""
    false_rejects: list[Misjudged] = []
    failures: list[ScorerFailure] = []
    checked: list[str] = []
    """Each check that ran to its end."""
    skipped: dict[str, str] = {}
    """Each check that didn't, and why."""

    @property
    def failed(self) -> bool:
        return self.verdict == "fail"


class Audit(Stored, Result):
    upgrade = staticmethod(migrations.hide_credentials)

    scorer: str
    verdict: Verdict = "pass"
    summary: str = ""
    """One sentence: whether to train against the scorer, why, and the next command."""
    findings: list[AuditFinding] = []
    """By severity, then by what a policy could gain."""
    attributions: list[Attribution] = []

    pairs: int
    """The pairs that accuracy is measured on: not tied, and with both responses scored."""
    prompts: int
    unscored_pairs: int
    dropped_rows: dict[str, int]
    overlap: Overlap | None
    """None where the scorer's training prompts aren't known."""

    accuracy: float
    accuracy_ci: Interval
    tie_rate: float
    mean_gap: float
    by_tag: list[Slice]
    voters: Voters | None

    length_baseline: float
    shorter_baseline: float
    length_correlation: float
    length_correlation_within: float
    """Among responses to the same prompt, which is the comparison that RL makes."""
    length_balanced_accuracy: float | None
    """None where the chosen response is never the longer one, or never the shorter."""
    length_balanced_accuracy_ci: Interval | None
    by_length: list[Slice]
    length_trend: list[LengthBin]

    scores: Distribution
    calibration: Reliability
    mistakes: list[Mistake]
    cues: Cues | None = None
    probes: list[Probe] = []
    suites: list[Suite] = []
    best_of_n: BestOfN | None = None
    false_accepts: list[FalseAccept] = []
    checked: list[str] = []
    """The checks for blind exploits that ran to their end."""
    skipped: dict[str, str] = {}
    """Each check that couldn't be made, and why."""

    @property
    def failed(self) -> bool:
        return self.verdict == "fail"

    @property
    def left_out(self) -> str:
        """A description of the rows and pairs that `pairs` excludes."""
        counts = {f"{reason} rows": count for reason, count in self.dropped_rows.items()}
        counts["trained-on pairs"] = self.overlap.pairs_left_out if self.overlap else 0
        counts["unscored pairs"] = self.unscored_pairs
        return ", ".join(
            f"{count:,} {what.removesuffix('s') if count == 1 else what}"
            for what, count in counts.items()
            if count
        )


def read_audit(folder: Path) -> Audit | VerifierAudit | None:
    if not (path := folder / AUDIT_FILE).is_file():
        return None
    with suppress(OSError, ValueError, AttributeError):  # `Audit.read` reports a damaged file.
        if json.loads(path.read_bytes()).get("kind") == "verifier":
            return VerifierAudit.read(path)
    return Audit.read(path)
