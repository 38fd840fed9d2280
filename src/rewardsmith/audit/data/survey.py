"""The one pass over the rows. It keeps numbers, hashes and a sample, never all the text."""

import random
from array import array
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from rewardsmith.audit.data.results import Agreement, RowExample, Side
from rewardsmith.core.statistics import wins
from rewardsmith.core.types import Preference
from rewardsmith.data.clean import fault_of, usable_part
from rewardsmith.data.endings import looks_cut_off
from rewardsmith.data.faults import ROW_FAULTS, Matches, RowIndex
from rewardsmith.data.prompts import user_turns

SAMPLE_ROWS = 20_000
"""Tokens and surface cues are measured on at most this many rows, drawn at random."""
EXAMPLES = 3
_EXCERPT = 70


def excerpt(text: str, *, ending: bool = False) -> str:
    """The start or the end of a text, on one line."""
    line = " ".join((text[-2 * _EXCERPT :] if ending else text[: 2 * _EXCERPT]).split())
    if len(line) <= _EXCERPT:
        return line
    return "…" + line[-_EXCERPT:] if ending else line[:_EXCERPT] + "…"


@dataclass
class Occurrences:
    count: int = 0
    examples: list[RowExample] = field(default_factory=list)

    def add(self, origin: str, text: str, *, ending: bool = False) -> None:
        self.count += 1
        if len(self.examples) < EXAMPLES:
            self.examples.append(RowExample(origin=origin, text=excerpt(text, ending=ending)))


@dataclass
class SideSurvey:
    """One entry for each pair."""

    lengths: array = field(default_factory=lambda: array("i"))
    cut_off: Occurrences = field(default_factory=Occurrences)

    def summary(self) -> Side | None:
        if not self.lengths:
            return None
        lengths = np.asarray(self.lengths)
        median, p95 = np.percentile(lengths, [50, 95])
        share = self.cut_off.count / len(lengths)
        return Side(mean=lengths.mean(), median=median, p95=p95, max=lengths.max(), cut_off=share)


class Survey:
    def __init__(self) -> None:
        self.origins: list[str] = []
        self.index = RowIndex()
        self.faults: defaultdict[str, Occurrences] = defaultdict(Occurrences)
        self.chosen, self.rejected = SideSurvey(), SideSurvey()
        self.sample: list[Preference] = []
        self.usable_rows = 0
        self._prompts: list[str] = []
        self._favourite_shares = array("d")
        self._random = random.Random(0)

    def add(self, row: Preference) -> None:
        prompt = user_turns(row.task)[0]
        self.origins.append(row.origin)
        self._prompts.append(excerpt(prompt))
        if row.votes and sum(row.votes) > 1 and row.pairs():
            self._favourite_shares.append(max(row.votes) / sum(row.votes))
        if fault := fault_of(row):
            self.faults[fault].add(row.origin, prompt)
            self.index.add(row, None)
            return
        usable = usable_part(row)
        self.index.add(row, usable)
        if usable is not row:
            self.faults["trimmed"].add(row.origin, prompt)
        for code, is_present in ROW_FAULTS.items():
            if code != "cut_off" and is_present(usable):  # That one is counted by side.
                self.faults[code].add(row.origin, prompt)
        self._add_pairs(usable)
        self._add_to_sample(usable)

    def occurrences(self, matches: Matches) -> Occurrences:
        """Each example also names the row that it matches."""
        found = Occurrences(len(matches))
        for number, other in matches[:EXAMPLES]:
            mine, theirs = self._prompts[number], self._prompts[other]
            text = f"{mine} (see {self.origins[other]}{'' if mine == theirs else ': ' + theirs})"
            found.examples.append(RowExample(origin=self.origins[number], text=text))
        return found

    def length_gaps(self) -> np.ndarray:
        return np.asarray(self.chosen.lengths) - np.asarray(self.rejected.lengths)

    def length_baseline(self) -> float | None:
        gaps = self.length_gaps()
        return float(wins(gaps).mean()) if len(gaps) else None

    def agreement(self) -> Agreement | None:
        shares = np.asarray(self._favourite_shares)
        if not len(shares):
            return None
        unanimous = (shares == 1).mean()
        return Agreement(rows=len(shares), unanimous=unanimous, ceiling=shares.mean())

    def _add_pairs(self, row: Preference) -> None:
        texts = row.texts
        cut = list(map(looks_cut_off, texts))
        for pair in row.pairs():
            for side, place in zip((self.chosen, self.rejected), pair, strict=True):
                side.lengths.append(len(texts[place]))
                if cut[place]:
                    side.cut_off.add(row.origin, texts[place], ending=True)

    def _add_to_sample(self, row: Preference) -> None:
        self.usable_rows += 1
        if len(self.sample) < SAMPLE_ROWS:
            self.sample.append(row)
        elif (place := self._random.randrange(self.usable_rows)) < SAMPLE_ROWS:
            self.sample[place] = row
