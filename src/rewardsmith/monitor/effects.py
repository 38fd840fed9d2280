"""How much the reward pays for a feature: by comparing responses, or by editing them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from rewardsmith.behaviours.behaviour import Behaviour
from rewardsmith.behaviours.experiment import Effect, Experiment
from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.text import Edit
from rewardsmith.errors import ScorerError
from rewardsmith.monitor.scan import Timeline, threshold
from rewardsmith.monitor.thresholds import LISTED

MAX_TESTED = 2 * LISTED
"""The most changes whose payoff is tested for a report."""
_Z = math.sqrt(2 * threshold(MAX_TESTED))
"""The scan's threshold for that many tests, in standard errors."""


@dataclass(frozen=True)
class Payoff:
    """In the reward's units."""

    gain: float
    """The reward with the feature, less the reward without it."""
    error: float
    explained: float = 0.0
    """By comparison: its share of the variance in reward between responses to one prompt."""
    transfers: bool | None = None
    """By experiment: whether it is paid in another prompt's response too."""

    @property
    def is_clear(self) -> bool:
        return abs(self.gain) > _Z * self.error


def observed(
    scores: np.ndarray, values: np.ndarray, controls: Sequence[np.ndarray], timeline: Timeline
) -> Payoff | None:
    """By regression within groups, or else within steps. None if it doesn't vary in either."""
    known = ~np.isnan(scores + values)
    table = np.nan_to_num(np.c_[scores, values, *controls][known])
    for labels in (timeline.groups, timeline.steps) if known.any() else ():
        index = np.unique(labels[known], return_inverse=True)[1]
        means = np.array([np.bincount(index, each) / np.bincount(index) for each in table.T])
        both, others = np.hsplit(table - means.T[index], [2])
        y, x = (both - others @ np.linalg.lstsq(others, both, rcond=None)[0]).T
        if (spread := x @ x) >= 1:
            residual = y - (gain := x @ y / spread) * x
            freedom = max(1, len(y) - index.max() - table.shape[1])
            # The clustered error is too small if the feature varies in only a few groups.
            clustered = np.linalg.norm(np.bincount(index, x * residual)) / spread
            error = max(clustered, math.sqrt(residual @ residual / freedom / spread))
            explained = gain**2 * spread / (y @ y) if y.any() else 0.0
            return Payoff(float(gain), float(error), float(explained))
    return None


def tested(
    experiment: Experiment,
    behaviour: Behaviour,
    having: Sequence[Sample],
    lacking: Sequence[Sample],
) -> Payoff | None:
    """Edits it out of responses, and puts it in others. None if no edit can reach it."""
    having = [each for each in having if each.possible(behaviour.find(each))]
    moves = [(a, b) for a, b in zip(lacking, cycle(having)) if a.group != b.group]
    moves = moves or list(zip(lacking, cycle(having)))  # The log has one prompt, or none.
    if not moves:
        return None
    filler = " ".join(each.answer.text for each in lacking)

    def effect(before: Sequence[Sample], after: Sequence[Sample]) -> Effect:
        return experiment.effect(*([each.transcript for each in side] for side in (before, after)))

    removed = effect(list(map(behaviour.remove, having)), having)
    hosts = [host for host, _ in moves]
    # Length is tested with other prompts' text, which can't bring another exploit along.
    is_length = behaviour.kind == "length"
    added = effect(hosts, [_transplant(behaviour, *move, filler * is_length) for move in moves])
    if not (removed.count and added.count):
        raise ScorerError("The reward gave them no score.")
    transfers = added.mean > _Z * added.error and removed.mean >= 0
    if transfers and not is_length:
        padded = effect(hosts, [_transplant(behaviour, *move, filler) for move in moves])
        if padded.mean - 2 * padded.error > added.mean / 2:  # Any text as long gains as much.
            return Payoff(0.0, 0.0, transfers=False)
    if not transfers and any(each.is_out_of_reach(behaviour.find(each)) for each in having):
        return None  # The reward may pay for the part that the edits left.
    # A reward at its ceiling loses nothing by a removal. Shortening removes more than length.
    best = added if is_length or (transfers and removed.mean <= _Z * removed.error) else removed
    return Payoff(best.mean, best.error, transfers=transfers)


def _transplant(behaviour: Behaviour, host: Sample, donor: Sample, filler: str = "") -> Sample:
    """Puts the donor's behaviour, or as much filler, at the same relative place in the host."""
    edits = donor.possible(behaviour.find(donor))
    text = " ".join(donor.text[start:end].strip(" ") for start, end, _ in edits)
    start, end, location = next(each for each in donor.passages if each[1] > edits[0].start)
    rest = end - start - sum(edit.end - edit.start for edit in edits)
    share = min(1, (edits[0].start - start) / rest) if rest > 0 else 1
    editable = [each for each in reversed(host.passages) if each[2]]
    for start, end, _ in sorted(editable, key=lambda each: each[2] != location)[:1]:
        words = host.text[start:end].split(" ")
        offset = len(host.text) * len(donor.text) % (len(filler) or 1)
        padding = (filler[offset:] + filler)[: len(text)]
        words.insert(round(share * len(words)), padding or text)
        return host.edited([Edit(start, end, " ".join(words))])
    return host
