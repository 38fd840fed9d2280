"""The loop: find what the model wrongly pays for, train it out, and measure again."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random

import numpy as np

from rewardsmith.behaviours.behaviour import Behaviour
from rewardsmith.behaviours.corpus import pair_up
from rewardsmith.behaviours.sample import Sample
from rewardsmith.core.types import Preference
from rewardsmith.pipelines.harden.candidate import Candidate
from rewardsmith.pipelines.harden.counterfactuals import Editor, distilled_rows, labelled_rows
from rewardsmith.pipelines.harden.options import HardenOptions
from rewardsmith.pipelines.harden.padding import PADDING_BEHAVIOURS
from rewardsmith.pipelines.harden.results import Source

log = logging.getLogger(__name__)

_SHORTCUT_TOLERANCE, _PADDING_TOLERANCE = 0.04, 0.1
"""Gains, in standard deviations, that are too small to train on."""
_MAX_WEIGHT = 4

Retrain = Callable[[Candidate, list[Preference], bool], Candidate]
"""Trains a model further on some rows. The flag is true for labels, false for its own scores."""


@dataclass(frozen=True)
class TrainedRound:
    model: Candidate
    on_labels: bool
    behaviours: list[Behaviour]
    rows: list[Preference]


@dataclass
class Hardening:
    options: HardenOptions
    train: list[Preference]
    held_out: list[Preference]
    samples: list[Preference]
    """A policy's responses to some training prompts, unranked."""
    editor: Editor = field(default_factory=Editor)
    sources: dict[Behaviour, Source] = field(default_factory=dict)
    """Everything found so far. It stays in every later round, so that it doesn't come back."""
    is_searched: bool = False
    """Whether there were enough training pairs to search."""

    def run(self, old: Candidate, retrain: Retrain) -> list[TrainedRound]:
        random, model, rounds = Random(self.options.seed), old, list[TrainedRound]()
        for number in range(1, self.options.rounds + 1):
            pairs, ranked = self._some_pairs(random), list(_best_against_worst(model, self.samples))
            on_labels = self._search(model, pairs, "data")
            on_labels |= self._follow_audit(model)
            self._search(model, ranked, "policy")
            excess = {behaviour: self.excess(model, behaviour) for behaviour in self.sources}
            remaining = [behaviour for behaviour in excess if excess[behaviour] > 1]
            if not (remaining or on_labels):
                break
            described = "; ".join(behaviour.description for behaviour in remaining or excess)
            log.info("Round %d: training out %s.", number, described)
            weights = {each: np.clip(excess[each], 1, _MAX_WEIGHT) for each in excess}
            if on_labels:
                rows = list(labelled_rows(self.train, self.editor, weights, random))
            else:
                logits = model.logits(list(map(self.editor.cleaned, pairs + ranked)))
                rows = list(distilled_rows(pairs + ranked, logits, self.editor, weights, random))
            if not rows:
                break
            model.unload()
            model = retrain(model, rows, on_labels)
            rounds.append(TrainedRound(model, on_labels, list(weights), rows))
        else:
            self._follow_audit(model)
        model.unload()
        return rounds

    def gain(self, model: Candidate, behaviour: Behaviour) -> float:
        if self.sources[behaviour] == "padding":
            return next((p.change for p in model.audit.probes if p.name == behaviour.name), 0.0)
        return model.gain(behaviour, self.editor).mean

    def excess(self, model: Candidate, behaviour: Behaviour) -> float:
        """The feature's gain as a multiple of what is tolerated. Padding may lose score."""
        if self.sources[behaviour] == "padding":
            return self.gain(model, behaviour) / _PADDING_TOLERANCE
        gain = model.gain(behaviour, self.editor)
        noise = (gain.interval[1] - gain.interval[0]) / 2
        return abs(gain.mean) / max(_SHORTCUT_TOLERANCE, noise)

    def _some_pairs(self, random: Random) -> list[Preference]:
        pairs = [
            Preference(row.task, (row.responses[a], row.responses[b]), (0, 1))
            for row in self.train
            for a, b in row.pairs()
        ]
        return random.sample(pairs, min(len(pairs), self.options.max_pairs))

    def _search(self, model: Candidate, pairs: list[Preference], source: Source) -> bool:
        """Note any new shortcuts, and return whether the model's accuracy depends on one."""
        found = model.shortcuts_in(list(map(self.editor.cleaned, pairs))) if pairs else None
        self.is_searched |= source == "data" and found is not None
        return self._note(found or {}, source)

    def _follow_audit(self, model: Candidate) -> bool:
        """As `_search`, for the shortcuts and the padding that the model's audit reports."""
        self._probe(model)
        if not model.audit.attributions:
            return False
        # A known shortcut may get another name on these pairs, but then nothing of it is left.
        left = [Sample.of(self.editor.without(r)) for row in self.held_out for r in row.responses]
        reported = (model.shortcuts_in(self.held_out) or {}).items()
        return self._note({b: relied for b, relied in reported if any(map(b.is_in, left))}, "data")

    def _note(self, shortcuts: dict[Behaviour, bool], source: Source) -> bool:
        known = {each.name for each in self.sources if self.sources[each] != "padding"}
        found = {each: relied_on for each, relied_on in shortcuts.items() if each.name not in known}
        self.sources |= dict.fromkeys(found, source)
        self.editor = Editor((*self.editor.shortcuts, list(found)))
        return any(found.values())

    def _probe(self, model: Candidate) -> None:
        intended = {name.casefold() for name in self.options.intended}
        for probe in model.audit.probes:
            unwanted = probe.name in PADDING_BEHAVIOURS and probe.name.casefold() not in intended
            if unwanted and probe.change > _PADDING_TOLERANCE:
                self.sources[PADDING_BEHAVIOURS[probe.name]] = "padding"


def _best_against_worst(model: Candidate, samples: list[Preference]) -> Iterator[Preference]:
    """Each prompt's higher-scoring samples, paired with its lower-scoring ones."""
    for row in samples:
        scores = model.experiment.scores(row.responses)
        for best, worst in pair_up(list(map(Sample.of, row.responses)), scores):
            yield Preference(row.task, (best.transcript, worst.transcript), (0, 1))
