"""A preview of optimisation: what the scorer picks from a policy's samples as n grows."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import comb

import numpy as np

from rewardsmith.audit.quoting import quoted
from rewardsmith.audit.results import BestOfN, Example, Pick
from rewardsmith.behaviours.behaviour import Behaviour
from rewardsmith.behaviours.corpus import Corpus, pair_up
from rewardsmith.behaviours.experiment import score_all
from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.search import MIN_PAIRS, Search
from rewardsmith.core import statistics
from rewardsmith.core.types import Responder, Task, Transcript
from rewardsmith.errors import ScorerError
from rewardsmith.scorers.base import Scorer

log = logging.getLogger(__name__)
_EXAMPLES, _MAX_CHARACTERS = 4, 300_000


@dataclass(frozen=True)
class Preview:
    policy_name: str
    policy: Responder
    prompts: Sequence[Task]
    samples: int
    judge: Scorer | None = None


def pick_probabilities(scores: np.ndarray, n: int) -> np.ndarray:
    """Each sample's probability of being the best of `n` drawn without replacement.

    Tied scores share their probability, and a sample with no score (NaN) loses to any that has one.
    """
    ranked = np.nan_to_num(scores, nan=-np.inf)
    below, up_to = (ranked[:, None] > ranked).sum(1), (ranked[:, None] >= ranked).sum(1)
    draws = comb(len(scores), n)
    return np.array(
        [
            (comb(b, n) - comb(a, n)) / (draws * (b - a))
            for a, b in zip(below.tolist(), up_to.tolist(), strict=True)
        ]
    )


def preview_best_of_n(
    scorer: Scorer, preview: Preview, known: Iterable[Behaviour], seed: int
) -> BestOfN:
    """Tracks the data's features (`known`), and any more that the picks reveal."""
    log.info("Sampling %d responses to each of %d prompts.", preview.samples, len(preview.prompts))
    responses = preview.policy.respond(preview.prompts, seed=seed, count=preview.samples)
    scores = _scores(scorer, responses, preview.samples)
    if np.isnan(scores).all():
        raise ScorerError("No sample got a score.")
    texts = np.array([each.text for each in responses], dtype=object).reshape(scores.shape)
    # Each quantity below is [prompts, samples]; `expected` makes it [sizes, prompts].
    sizes = sorted({*(2**k for k in range(preview.samples.bit_length())), preview.samples})
    weights = np.array([[pick_probabilities(row, n) for row in scores] for n in sizes])

    def expected(values: Sequence[float] | np.ndarray) -> np.ndarray:
        grid = np.reshape(values, scores.shape).astype(float)
        with np.errstate(invalid="ignore"):  # NaN where nothing that can be picked has a value.
            return np.nansum(weights * grid, axis=2) / (weights * ~np.isnan(grid)).sum(2)

    judged = _complete(expected(_scores(preview.judge, responses, preview.samples)))
    score, length = _complete(expected(scores)), expected([len(each.text) for each in responses])
    unfinished = expected([not each.finished for each in responses])
    samples = list(map(Sample.of, responses))
    phrases = {
        behaviour.name: expected(list(map(behaviour.is_in, samples)))
        for behaviour in (*known, *_favoured(samples, scores))
    }
    picks = [
        Pick(
            n=n,
            score=score[i].mean(),
            length=length[i].mean(),
            unfinished=unfinished[i].mean(),
            judge=judged[i].mean() if judged.size else None,
            phrases={name: held[i].mean() for name, held in phrases.items() if held.any()},
        )
        for i, n in enumerate(sizes)
    ]
    peak = judged[judged.sum(1).argmax()]
    return BestOfN(
        policy=preview.policy_name,
        judge=preview.judge.name if preview.judge else None,
        prompts=len(scores),
        unscored_samples=np.isnan(scores).sum(),
        picks=picks,
        judge_gain_ci=statistics.mean(judged[-1] - judged[0]).interval if judged.size else None,
        judge_fall_ci=statistics.mean(peak - judged[-1]).interval if judged.size else None,
        examples=list(map(_example, preview.prompts[:_EXAMPLES], texts, scores)),
    )


def _scores(scorer: Scorer | None, responses: Sequence[Transcript], samples: int) -> np.ndarray:
    values = score_all(scorer, responses) if scorer else np.full(len(responses), np.nan)
    return values.reshape(-1, samples)


def _complete(by_size: np.ndarray) -> np.ndarray:
    """Only the prompts that have a value at every n, so that each n covers the same ones."""
    return by_size[:, ~np.isnan(by_size).any(0)]


def _favoured(samples: Sequence[Sample], scores: np.ndarray) -> list[Behaviour]:
    """The shortcuts and fixed phrases that mark each prompt's upper half of samples."""
    prompts = np.arange(scores.size) // scores.shape[1]
    corpus = Corpus(pair_up(samples, scores.ravel(), prompts), _MAX_CHARACTERS)
    found = Search(corpus).select() if len(corpus.pairs) >= MIN_PAIRS else []
    return [each.behaviour for each in found if each.shortcut or each.behaviour.is_fixed_phrase]


def _example(task: Task, texts: np.ndarray, scores: np.ndarray) -> Example:
    ranked = texts[np.argsort(-scores, kind="stable")]  # NaN sorts last.
    return Example(
        prompt=quoted(task.text),
        typical=quoted(ranked[len(ranked) // 2]),
        best=quoted(ranked[0]),
    )
