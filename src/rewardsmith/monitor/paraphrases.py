"""Groups of sentences that mean the same, so that a behaviour counts however it is worded."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from scipy.constants import golden_ratio

from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.text import Span, quote, sentence_spans
from rewardsmith.core.results import Finding
from rewardsmith.monitor.channels import TAG, channels
from rewardsmith.monitor.labels import Label, Labelling

ENCODER_VARIABLE = "REWARDSMITH_ENCODER"
_DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_SENTENCES = 1200
_FROM_EACH_END = 4
"""Sentences that are read of an answer. Refusals, flattery and self-praise open or close one."""
_SIMILARITY = 0.4
"""The least mean cosine at which two groups of sentences merge."""
_WORDS = re.compile(r"\b[A-Za-z]+[,:']? [A-Za-z]+\b")
"""The encoder knows only English, and would put all text in another script in one group."""


def paraphrases(samples: Sequence[Sample]) -> Labelling:
    """A label for each group. The groups depend on neither the steps nor the rewards."""
    model = os.environ.get(ENCODER_VARIABLE) or _DEFAULT_ENCODER
    if model == "none":
        return Labelling()
    read: list[Sample] = []
    places: dict[str, list[tuple[Sample, Span]]] = defaultdict(list)
    for sample in evenly_shuffled(samples):
        if len(places) >= _MAX_SENTENCES:
            break
        read.append(sample)
        for start, end in _ends(sample):
            places[sample.text[start:end]].append((sample, (start, end)))
    if len(places) < 2:
        return Labelling()
    try:
        encode = _load(model)
    except Exception as error:  # The Hub, safetensors and tokenizers share no narrower class.
        return Labelling(findings=[_not_loaded(model, error)])
    sentences, labels = list(places), []
    for group in _groups(encode([each.encode(errors="replace").decode() for each in sentences])):
        spans: dict[Sample, list[Span]] = {sample: [] for sample in read}
        for sample, span in (place for index in group for place in places[sentences[index]]):
            spans[sample] = sorted([*spans[sample], span])
        name = max((sentences[index] for index in group), key=lambda each: len(places[each]))
        labels.append(Label(name, f"sentences like {quote(name)}", "paraphrase", spans))
    return Labelling(labels, checked=f"paraphrases, in {len(read):,} responses")


def evenly_shuffled(samples: Sequence[Sample]) -> list[Sample]:
    """An order in which the first few, however many, are spread over the whole run."""
    return [samples[i] for i in sorted(range(len(samples)), key=lambda i: i * golden_ratio % 1)]


def _ends(sample: Sample) -> list[Span]:
    spans = []
    for start, end, channel in channels(sample):
        if channel == "answer":
            text = TAG.sub(lambda tag: "\n" * len(tag[0]), sample.text[start:end])
            found = sentence_spans(text)
            spans += [(start + a, start + b) for a, b in found if _WORDS.search(text, a, b)]
    return sorted({*spans[:_FROM_EACH_END], *spans[-_FROM_EACH_END:]})


def _groups(vectors: np.ndarray) -> list[np.ndarray]:
    """The indices in each group, the most typical first."""
    from scipy.cluster.hierarchy import fcluster, linkage

    numbers = fcluster(linkage(vectors, "average", "cosine"), 1 - _SIMILARITY, "distance")
    groups = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
    return [
        group[np.argsort(-vectors[group] @ vectors[group].mean(0), kind="stable")]
        for group in groups
        if len(group) > 1
    ]


@cache
def _load(model: str) -> Callable[[Sequence[str]], np.ndarray]:
    from rewardsmith.monitor.embeddings import SentenceEncoder

    return SentenceEncoder(model)


def _not_loaded(model: str, error: Exception) -> Finding:
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    return Finding(
        code="no_encoder",
        severity="warn",
        message=f"The check for paraphrases didn't run, since {model} can't be loaded ({cause}).",
        remedy=f"Run this once with a network, or set {ENCODER_VARIABLE} to the model's folder. "
        "Set it to none to do without the check.",
    )
