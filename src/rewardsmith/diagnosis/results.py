"""What `policy inspect` returns. None marks a figure that the log can't give."""

from pathlib import Path

from rewardsmith.core.results import Finding, Record, Result, Verdict


class Cause(Finding):
    part: str | None = None
    """The part of the reward that it is about."""


class Change(Record):
    """A mean over the first quarter of the steps, and over the last."""

    start: float
    end: float

    def show(self, spec: str = ".3g") -> str:
        return f"{self.start:{spec}} to {self.end:{spec}}"


class Trend(Change):
    margin: float | None
    """The largest change that noise explains, at 99%. None if there is too little data to say."""

    @property
    def direction(self) -> int:
        change = self.end - self.start
        return 0 if self.margin is None else (change > self.margin) - (change < -self.margin)


class StepFigures(Record):
    step: int
    rollouts: int
    reward: float | None
    flat_groups: float | None
    """The share of groups whose rewards are all equal."""
    matches: int | None = None


class Part(Record):
    """A part of the reward. Its figures include its weight."""

    name: str
    weight: float
    share: float | None
    """Of the parts' variance within groups."""
    low: float
    high: float
    trend: Trend | None
    stalled_share: float | None
    """If it has stalled, the share of the last quarter's rollouts that score `low`."""
    level: float | None
    """The last quarter's mean, from 0 at `low` to 1 at `high`."""


class FlatGroups(Record):
    """Shares of the groups in the last quarter of the steps."""

    share: float
    at_lowest: float
    at_highest: float
    part: str | None
    """The part whose lowest and highest score those mean. None for the whole reward."""


class CutOff(Record):
    share: float
    """Of the last quarter's rollouts."""
    advantage: float | None
    """The mean of all that were cut off."""
    is_rewarded: bool
    """Whether that is above 0 by more than noise."""
    is_estimated: bool
    """From how responses end, since the log doesn't say."""


class Matches(Record):
    text: str
    rate: Change
    advantage: float | None
    examples: list[str]
    """The text around a few."""


class Figures(Record):
    rollouts: int
    steps: list[StepFigures]
    reward: Trend | None
    since_peak: Trend | None
    """From the better of the two middle quarters."""
    flat_groups: float | None
    """Over the whole log."""
    recent_flat_groups: FlatGroups | None
    prompts: int
    never_rewarded: list[str]
    """The user's turns of each prompt that only ever got the log's lowest reward."""
    always_rewarded: int
    """How many only ever got its highest."""
    parts: dict[str, float]
    """Each part's share of the variance within groups."""
    part_figures: list[Part]
    cut_off: CutOff | None
    variety: Change | None
    """The share of word pairs that two responses in a group don't have in common."""
    matches: int | None
    match_figures: Matches | None


class Inspection(Figures, Result):
    verdict: Verdict
    conclusion: str
    learning: bool | None
    findings: list[Cause]
    layout: str
    skipped_rows: int
    skipped_files: list[str]
    out: Path | None = None
    written: int | None = None
    """How many prompts `out` has."""
