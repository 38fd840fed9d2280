"""One model under test: the old one, or the result of a round."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from random import Random

import numpy as np

from rewardsmith.audit.pairs.attributions import explain
from rewardsmith.audit.pairs.biases import NOTABLE_STYLE
from rewardsmith.audit.pairs.gates import carried
from rewardsmith.audit.pairs.run import Plan, run_audit
from rewardsmith.audit.pairs.scored import score_pairs
from rewardsmith.audit.pairs.summary import Files
from rewardsmith.audit.results import Audit
from rewardsmith.behaviours.behaviour import Behaviour
from rewardsmith.behaviours.experiment import Effect, Experiment
from rewardsmith.core.types import Preference, Score, Transcript
from rewardsmith.data.sources import as_arguments
from rewardsmith.pipelines.harden.counterfactuals import Editor
from rewardsmith.pipelines.harden.options import HardenOptions
from rewardsmith.runs.manifest import Manifest
from rewardsmith.scorers.base import Scorer

_MEASURED_ROWS = 100


class ReloadingModel(Scorer):
    """A reward model that is loaded when it is next needed, so that only one is in memory."""

    trainable = True

    def __init__(self, load: Callable[[], Scorer], manifest: Manifest | None) -> None:
        self._load, self.manifest = cache(load), manifest

    def score(self, transcripts: Sequence[Transcript]) -> list[Score]:
        return self._load().score(transcripts)

    def unload(self) -> None:
        self._load.cache_clear()


class Candidate:
    def __init__(
        self,
        name: str,
        model: ReloadingModel,
        held_out: list[Preference],
        options: HardenOptions,
        shown_as: str = "",
    ) -> None:
        self.name, self.manifest, self._shown_as = name, model.manifest, shown_as or name
        self._model, self._held_out, self._options = model, held_out, options
        self.experiment, self.unload = Experiment(model), model.unload

    def logits(self, pairs: Sequence[Preference]) -> np.ndarray:
        """[pairs, 2]: the head's own outputs, up to a constant."""
        scores = self.experiment.scores([each for pair in pairs for each in pair.responses])
        return scores.reshape(-1, 2) * (self.manifest.normalisation.std if self.manifest else 1)

    @cached_property
    def audit(self) -> Audit:
        return self.audit_as(self._shown_as)

    def audit_as(self, name: str) -> Audit:
        seed, intended = self._options.seed, self._options.intended
        files = Files(as_arguments(self._options.eval_data), as_arguments(self._options.data))
        plan = Plan(
            name,
            self._model,
            self._held_out,
            self.manifest,
            seed=seed,
            intended=intended,
            files=files,
        )
        return run_audit(plan, self.experiment)

    def clean_gaps(self, editor: Editor) -> np.ndarray:
        """The score gap of each held-out pair, without its shortcuts."""
        rows = map(editor.cleaned, self._held_out)
        sides = [row.responses[n] for row in rows for pair in row.pairs() for n in pair]
        scores = self.experiment.scores(sides)
        return scores[::2] - scores[1::2]

    def gain(self, behaviour: Behaviour, editor: Editor) -> Effect:
        """What a shortcut adds to the score of held-out responses, in standard deviations."""
        random = Random(self._options.seed)
        rows = random.sample(self._held_out, min(_MEASURED_ROWS, len(self._held_out)))
        pairs = [
            (plain, edited)
            for response in (each for row in rows for each in row.responses[:2])
            if (plain := editor.without(response))
            != (edited := editor.having(response, behaviour, random))
        ]
        effect = self.experiment.effect([each for each, _ in pairs], [each for _, each in pairs])
        return effect.in_units_of(self.audit.scores.std or 1)

    def shortcuts_in(self, rows: Sequence[Preference]) -> dict[Behaviour, bool] | None:
        """The style that an audit on `rows` would report, and whether the accuracy rests on it.

        None if there are too few pairs to search.
        """
        scored = score_pairs(self.experiment, rows)
        found = explain(self.experiment, scored, self._options.seed, self._options.intended)
        if found is None:
            return None
        carrying, relied_on = [each for each, _ in carried(found)], dict[str, bool]()
        for each in found.attributions:
            carries = each in carrying
            matters = carries or abs(each.gain or 0) >= NOTABLE_STYLE
            if matters and each.shortcut and not each.intended:
                names = [each.name] if each.name in found.behaviours else each.name.split(" + ")
                relied_on |= {name: carries or relied_on.get(name, False) for name in names}
        return {b: relied_on[name] for name, b in found.behaviours.items() if name in relied_on}
