"""From rows to the samples that SFT and DPO train on."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rewardsmith.backend.text.refusal import Refused
from rewardsmith.backend.workers.sampler import Sampler
from rewardsmith.core.formatting import listed
from rewardsmith.core.results import Finding
from rewardsmith.core.types import Preference, TrainingSample
from rewardsmith.data.clean import PARTED, clean, with_responses
from rewardsmith.data.prompts import KnownPrompts
from rewardsmith.data.split import Grouping, by_question, split_by_prompt
from rewardsmith.errors import InputError
from rewardsmith.train.offline.options import OfflineTrainingOptions

DEFAULT_MAX_LENGTH = 4096
_MAX_HELD_OUT = 500
_WORRYING_SHARE_DROPPED = 0.15


@dataclass(frozen=True)
class OfflineExample:
    row: Preference
    episodes: list[list[TrainingSample]]
    """Each response's samples. There is one, unless the template rewrites earlier turns."""

    @property
    def samples(self) -> list[TrainingSample]:
        return [sample for episode in self.episodes for sample in episode]

    @property
    def tokens(self) -> list[int]:
        """For each response, the number of tokens that it is trained to predict."""
        return [sum(sum(sample.loss_mask[1:]) for sample in each) for each in self.episodes]

    @property
    def chosen(self) -> list[int]:
        ranks = self.row.ranks or (0,)
        return [index for index, rank in enumerate(ranks) if rank == min(ranks)]

    @property
    def size(self) -> int:
        """What it counts for in --batch-size."""
        return len(self.row.pairs()) or 1


def digest_of(examples: Iterable[OfflineExample]) -> str:
    """Identifies the ids and the loss masks, on which stored log-probabilities depend."""
    digest = hashlib.sha256()
    for example in examples:
        for sample in example.samples:
            digest.update(array("i", sample.ids))
            digest.update(bytes(sample.loss_mask))
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Split:
    given: list[Preference]
    """Every row of --data, usable or not."""
    train: list[Preference]
    held_out: list[Preference]
    dropped: Counter[str]
    overlap: int
    """The rows of --eval-data that were left out because their prompts are trained on."""

    @classmethod
    def of(
        cls,
        given: list[Preference],
        held_out: list[Preference] | None,
        options: OfflineTrainingOptions,
        grouping: Grouping = by_question,
    ) -> "Split":
        usable = _pairs if options.kind == "dpo" else _chosen_sides
        rows, dropped = usable(given)
        if not rows:
            raise InputError(f"No row of --data can be trained on ({listed(dropped)}).")
        if held_out is None:
            wanted = max(1, round(len(rows) * options.eval_fraction)) * bool(options.eval_fraction)
            sides = split_by_prompt(rows, min(_MAX_HELD_OUT, wanted), options.seed, grouping)
            return cls(given, *sides, dropped, 0)
        held_out = usable(held_out)[0]
        unseen = KnownPrompts.of(rows).others(held_out)
        return cls(given, rows, unseen, dropped, len(held_out) - len(unseen))


@dataclass(frozen=True)
class OfflineData:
    train: list[OfflineExample]
    held_out: list[OfflineExample]
    dropped: Counter[str]
    findings: list[Finding]

    @classmethod
    def of(cls, split: Split, sampler: Sampler, max_length: int | None) -> "OfflineData":
        context = sampler.model.encoder.max_length
        if max_length and max_length > context:
            raise InputError(
                f"--max-length is {max_length}, but the model reads at most {context}."
            )
        limit, unusable = max_length or min(context, DEFAULT_MAX_LENGTH), Counter[str]()
        train = list(_encoded(split.train, sampler, limit, unusable))
        remedy = f"The limit is --max-length {limit}, and a conversation is never cut."
        remedy = remedy if unusable["over-long"] else "Change the turns, or the model."
        if not train:
            raise InputError(f"No row of --data can be trained on ({listed(unusable)}). {remedy}")
        findings = []
        if unusable.total() > _WORRYING_SHARE_DROPPED * len(split.train):
            message = f"Of {len(split.train):,} rows, these are dropped: {listed(unusable)}."
            findings.append(
                Finding(code="rows_dropped", severity="warn", message=message, remedy=remedy)
            )
        if split.overlap:
            findings.append(
                Finding(
                    code="eval_overlap",
                    severity="info",
                    message=f"{split.overlap:,} rows of --eval-data have prompts that are in "
                    "--data too, so they are left out of evaluation.",
                    remedy="`data split` makes files that share no prompt.",
                )
            )
        held_out = list(_encoded(split.held_out, sampler, limit, Counter()))
        return cls(train, held_out, split.dropped + unusable, findings)


def _pairs(rows: Sequence[Preference]) -> tuple[list[Preference], Counter[str]]:
    cleaned, dropped = clean(rows)
    kept = [row for row in cleaned if row.pairs()]
    return kept, Counter(dropped) + Counter(tied=len(cleaned) - len(kept))


def _chosen_sides(rows: Sequence[Preference]) -> tuple[list[Preference], Counter[str]]:
    """Repeated rows are kept, since repeating is how a data set gives an example more weight."""
    kept, dropped = [], Counter[str]()
    for row in rows:
        best = row.ranks.index(min(row.ranks)) if row.ranks else 0
        if PARTED in row.tags:
            dropped["parted"] += 1
        elif len(set(row.texts)) > 1 and not row.pairs():
            dropped["tied" if row.ranks else "unlabelled"] += 1
        elif not row.responses[best].text.strip():
            dropped["empty"] += 1
        else:
            kept.append(with_responses(row, [best]))
    return kept, dropped


def _encoded(
    rows: Sequence[Preference], sampler: Sampler, limit: int, dropped: Counter[str]
) -> Iterator[OfflineExample]:
    encoder = sampler.training_encoder
    for group, row in enumerate(rows):
        try:
            responses = encoder.encode(row.responses, group)
        except Refused as refusal:
            dropped[f"refused by the chat template ({refusal.cause})"] += 1
            continue
        fitting = [n for n, each in enumerate(responses) if each and max(map(len, each)) <= limit]
        kept = with_responses(row, fitting)
        if fitting and (len(responses) == 1 or kept.pairs()):
            yield OfflineExample(kept, [responses[n] for n in fitting])
        else:
            dropped["over-long" if all(responses) else "marked as not to be trained on"] += 1
