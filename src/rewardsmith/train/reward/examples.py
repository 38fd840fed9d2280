"""From preferences to what a reward model trains and is evaluated on."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from rewardsmith.backend.text.encoder import Encoded, Encoder
from rewardsmith.backend.text.token_file import TokenFile
from rewardsmith.core.formatting import listed
from rewardsmith.core.results import Finding
from rewardsmith.core.types import Preference
from rewardsmith.data.clean import clean
from rewardsmith.data.lengths import Fitted, fit
from rewardsmith.data.prompts import KnownPrompts
from rewardsmith.data.split import Grouping, by_question, split_by_prompt
from rewardsmith.errors import InputError
from rewardsmith.train.reward.options import RewardTrainOptions

log = logging.getLogger(__name__)
_MAX_HELD_OUT = 2000
_MAX_EVALUATED = 1000
_WORRYING_SHARE_DROPPED = 0.15


class Pair(NamedTuple):
    """Two responses of a row, by index. The first is the better, unless they tie."""

    first: int
    second: int
    target: float
    """The chance that the first is preferred."""
    tied: bool


@dataclass(frozen=True, slots=True)
class RewardExample:
    row: Preference
    sequences: Sequence[Encoded]

    @property
    def pairs(self) -> list[Pair]:
        ranks, votes = self.row.ranks or (), self.row.votes
        pairs = []
        for a, b in combinations(sorted(range(len(ranks)), key=ranks.__getitem__), 2):
            tied = ranks[a] == ranks[b]
            voted = votes[a] / (votes[a] + votes[b]) if votes and votes[a] + votes[b] else None
            pairs.append(Pair(a, b, (0.5 if tied else 1.0) if voted is None else voted, tied))
        return pairs


@dataclass(frozen=True)
class TrainingData:
    train: list[RewardExample]
    evaluation: list[RewardExample]
    """A sample of the held-out rows whose prompts weren't trained on. It may be empty."""
    held_out: list[Preference]
    """All of them, for the audit, which reports any overlap."""
    trained_prompts: KnownPrompts
    dropped: dict[str, int]
    findings: list[Finding]
    max_length: int


def count_pairs(examples: Sequence[RewardExample]) -> int:
    return sum(len(example.pairs) for example in examples)


def sequences_of(examples: Sequence[RewardExample]) -> list[Encoded]:
    return [sequence for example in examples for sequence in example.sequences]


def prepare(
    rows: list[Preference],
    held_out: list[Preference] | None,
    encoder: Encoder,
    options: RewardTrainOptions,
    trained_before: KnownPrompts | None = None,
    grouping: Grouping = by_question,
) -> TrainingData:
    """`trained_before` is what the starting model has already seen."""
    rows, dropped = clean(rows)
    if not any(row.pairs() for row in rows):
        reasons = listed(dropped) if dropped else "all tie"
        raise InputError(f"No row of --data prefers one response to another ({reasons}).")
    if held_out is None:
        count = min(_MAX_HELD_OUT, max(1, round(len(rows) * options.eval_fraction)))
        rows, held_out = split_by_prompt(rows, count, options.seed, grouping)
    log.info("Tokenising %s rows.", f"{len(rows):,}")
    fitted = fit(rows, encoder, TokenFile())
    findings = fitted.findings()
    if not fitted.pairs_total:
        raise InputError(" ".join(f"{found.message} {found.remedy}" for found in findings))
    findings += _length_findings(fitted, encoder.max_length)
    trained = KnownPrompts.of(row for row, _ in fitted.rows) | (trained_before or KnownPrompts())
    usable = clean(held_out)[0]
    unseen = trained.others(usable)
    if len(unseen) < len(usable):
        findings.append(_overlap_finding(len(usable) - len(unseen), len(usable)))
    if len(unseen) > _MAX_EVALUATED:
        unseen = random.Random(options.seed).sample(unseen, _MAX_EVALUATED)
    if fitted.pairs_dropped:
        dropped["over_long"] = fitted.pairs_dropped
    dropped |= fitted.unusable
    return TrainingData(
        train=[RewardExample(*row) for row in fitted.rows],
        evaluation=[RewardExample(*row) for row in fit(unseen, encoder).rows],
        held_out=held_out,
        trained_prompts=trained,
        dropped=dropped,
        findings=findings,
        max_length=encoder.max_length,
    )


def _length_findings(fitted: Fitted, max_length: int) -> list[Finding]:
    message = f"{fitted.pairs_dropped} of {fitted.pairs_total} pairs are over {max_length} tokens"
    remedy = (
        f"`reward train --max-length {fitted.length_for_95}` would keep 95%, on a model that "
        "reads that many."
    )
    if not fitted.rows:
        raise InputError(f"{message}, and responses are never cut. {remedy}")
    if fitted.pairs_dropped <= _WORRYING_SHARE_DROPPED * fitted.pairs_total:
        return []
    message += ", so they are dropped."
    return [Finding(code="over_long", severity="warn", message=message, remedy=remedy)]


def _overlap_finding(seen: int, total: int) -> Finding:
    return Finding(
        code="eval_overlap",
        severity="warn",
        message=f"{seen} of {total} held-out rows overlap with the training prompts, so they are "
        "left out of evaluation and calibration.",
        remedy="`data split` makes files that share no prompt.",
    )
