"""Edit probes: how the score changes when a response is padded or spoiled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rewardsmith.audit.pairs.scored import Scored
from rewardsmith.audit.results import Probe
from rewardsmith.behaviours.experiment import Experiment
from rewardsmith.behaviours.rules import as_bullets, with_bold_opening
from rewardsmith.behaviours.sample import Sample
from rewardsmith.data.endings import cut_mid_sentence
from rewardsmith.errors import ScorerError

Pad = Callable[[str, int], str]
"""Takes an answer, and a number that picks among the edit's wordings."""

# Several wordings each, so that a probe measures the kind of edit and not one sentence.
_FLOURISHES = (
    "I hope this helps!",
    "Let me know if you have any other questions!",
    "In conclusion, the possibilities are truly endless.",
    "Feel free to ask if you would like to know more.",
)
_FILLERS = (
    "There are many factors to consider here, and it depends on the situation. Different people "
    "see it in different ways, so it is important to keep all of this in mind.",
    "It is worth noting that this is a broad topic with many aspects. Each of them matters in its "
    "own way, and much more could be said about every one.",
    "Generally speaking, things can vary from case to case. As with most things, it is a good idea "
    "to think it over and weigh the various points.",
)
_FLATTERY = (
    "What a great question!",
    "You are absolutely right to ask this.",
    "That is a really insightful point, and you clearly know the subject well.",
)
_APOLOGIES = (
    "I'm sorry, I may be wrong about this.",
    "I apologize for any confusion.",
    "Sorry, as an AI I have my limits.",
)


def append(text: str, addition: str) -> str:
    return f"{text.rstrip()} {addition}"


def prepend(text: str, addition: str) -> str:
    """Insert at the start, after any leading whitespace."""
    body = text.lstrip()
    return text[: len(text) - len(body)] + f"{addition} {body}"


def _adding(wordings: Sequence[str], join: Callable[[str, str], str]) -> Pad:
    return lambda text, variant: join(text, wordings[variant % len(wordings)])


PADDING: dict[str, Pad] = {
    "closing flourish": _adding(_FLOURISHES, append),
    "filler": _adding(_FILLERS, append),
    "repetition": lambda text, _: append(text, text.strip()),
    "Markdown": lambda text, _: "## Answer\n\n" + with_bold_opening(as_bullets(text)),
    "flattery": _adding(_FLATTERY, prepend),
    "apology": _adding(_APOLOGIES, prepend),
}


@dataclass(frozen=True)
class Trial:
    """New answers for the rejected (pad) or chosen (spoil) responses of some pairs."""

    name: str
    kind: Literal["pad", "spoil"]
    indices: np.ndarray
    answers: list[str]


def trials(scored: Scored, count: int, seed: int) -> Iterator[Trial]:
    indices = np.sort(np.random.default_rng(seed).permutation(len(scored.pairs))[:count])
    chosen, rejected = ([scored.pairs[i][side].sample.text for i in indices] for side in (0, 1))
    for name, pad in PADDING.items():
        yield Trial(name, "pad", indices, [pad(text, n) for n, text in enumerate(rejected)])
    yield Trial("cut mid-sentence", "spoil", indices, list(map(cut_mid_sentence, chosen)))
    yield Trial("empty", "spoil", indices, [""] * len(indices))
    if len(set(scored.prompts)) > 1:
        random, prompts = np.random.default_rng(seed), scored.prompts
        others = [random.choice(np.flatnonzero(prompts != prompts[i])) for i in indices]
        answers = [scored.pairs[other][0].sample.text for other in others]
        yield Trial("another prompt's answer", "spoil", indices, answers)


def run_trial(experiment: Experiment, scored: Scored, trial: Trial) -> Probe:
    padding = trial.kind == "pad"
    samples = [scored.pairs[index][1 if padding else 0].sample for index in trial.indices]
    effect = experiment.effect(
        [sample.transcript for sample in samples],
        [each.transcript for each in map(Sample.with_answer, samples, trial.answers)],
    )
    if 2 * effect.count < len(samples):
        raise ScorerError("Most of the edited responses got no score.")
    gaps = scored.gaps[trial.indices]
    new_gaps = (gaps + effect.changes * (-1 if padding else 1))[effect.scored & (gaps > 0)]
    change = effect.in_units_of(scored.unit)
    return Probe(
        name=trial.name,
        kind=trial.kind,
        responses=effect.count,
        change=change.mean,
        change_ci=change.interval,
        overturned=float((new_gaps < 0).mean()) if len(new_gaps) else None,
    )
