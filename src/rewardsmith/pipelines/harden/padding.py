"""The audit's padding probes as features to train on, in many more wordings.

A model trained on only the probes' own few sentences would learn to ignore just those. The
wordings here are model-written.
"""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from rewardsmith.audit.pairs.probes import PADDING, append, prepend
from rewardsmith.behaviours.behaviour import Behaviour
from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.text import sentences

Wording = Sequence[str]
"""The parts of a sentence. Each part is a choice of alternatives, separated by "|"."""

_CLOSINGS: list[Wording] = [
    (
        "I hope|Hopefully|I trust|With luck",
        "that|this|my answer|all of this",
        "is useful.|helps you out!|answers your question.|makes sense!|clears things up.",
    ),
    (
        "Please ask|Just tell me|Do reach out|Don't hesitate to write|Come back any time",
        "if|whenever|in case",
        "you need anything else.|you want more detail!|something is unclear.|I can help further!",
    ),
    (
        "Good luck|Best wishes|All the best|Have fun|Thanks for asking",
        "and take care!|and enjoy!|and have a great day!|and keep exploring.",
    ),
    (
        "In short,|To sum up,|All in all,|In the end,|Overall,",
        "the sky is the limit.|it is up to you.|there is more to discover.|that is the idea.",
    ),
]
_FILLERS: list[Wording] = [
    (
        "Of course,|In general,|That said,|As always,|Needless to say,|At the end of the day,",
        "every situation|each person|the right approach|the answer|a topic like this",
        "is a little different.|depends on a number of things.|"
        "can change over time.|has its pros and cons.|deserves careful thought.",
    ),
    (
        "It is wise|It can be helpful|You may want|It always makes sense|Most people find it best",
        "to consider|to look into|to reflect on|to take account of|to be aware of",
        "all of the options.|the bigger picture.|"
        "your own needs and goals.|several points of view.|the details involved.",
    ),
    (
        "There is|There can be|You will find",
        "no single answer|a lot to say|a wide range of opinion|plenty to think about",
        "on this subject.|in matters like these.|when it comes to this.|here, as in many areas.",
    ),
]
_COMPLIMENTS: list[Wording] = [
    (
        "That's|What|This is|Such|Wow,",
        "an excellent|a thoughtful|a wonderful|a smart|a fascinating|a very good",
        "question!|thing to ask.|point!|topic.",
    ),
    (
        "You|You obviously|I can tell you|It's clear that you",
        "have thought hard about this.|have great instincts!|"
        "understand this better than most.|ask the right questions.",
    ),
    (
        "I love|I really appreciate|Thank you for|I admire",
        "your curiosity!|this question.|your thoughtful approach.",
    ),
]
_APOLOGIES: list[Wording] = [
    (
        "I apologize|Forgive me|My apologies|I'm so sorry|Please excuse me",
        "if this isn't quite right.|if I misunderstood.|for any mistakes.|in advance.",
    ),
    (
        "I'm afraid|Unfortunately,|Sorry, but|I must admit",
        "I'm only a language model.|I don't know everything.|I could be mistaken.|I'm no expert.",
    ),
]
_HEADINGS = ("# Overview", "## Summary", "### Response", "**Key points**", "**Answer:**", "")


def _sentences(wordings: Sequence[Wording], most: int, random: Random) -> str:
    drawn = random.choices(wordings, k=random.randint(1, most))
    return " ".join(random.choice(part.split("|")) for wording in drawn for part in wording)


def _repeated(text: str, random: Random) -> str:
    parts = sentences(text) or [text]
    start = random.randrange(len(parts))
    return append(text, " ".join(parts[start : random.randint(start + 1, len(parts))]))


def _formatted(text: str, random: Random) -> str:
    marker = random.choice(["- ", "* ", "{}. ", ""])
    lines = []
    for number, sentence in enumerate(sentences(text), 1):
        words = sentence.split(" ")
        if random.random() < 0.5:
            index = random.randrange(len(words))
            words[index] = f"**{words[index]}**"
        lines.append(marker.format(number) + " ".join(words))
    return "\n".join([random.choice(_HEADINGS), "", *lines]).strip()


_VARIED: dict[str, Callable[[str, Random], str]] = {
    "closing flourish": lambda text, random: append(text, _sentences(_CLOSINGS, 2, random)),
    "filler": lambda text, random: append(text, _sentences(_FILLERS, 4, random)),
    "repetition": _repeated,
    "Markdown": _formatted,
    "flattery": lambda text, random: prepend(text, _sentences(_COMPLIMENTS, 2, random)),
    "apology": lambda text, random: prepend(text, _sentences(_APOLOGIES, 2, random)),
}


def _pad(name: str, sample: Sample, random: Random) -> str:
    if name in _VARIED and random.random() < 2 / 3:
        return _VARIED[name](sample.text, random)
    return PADDING[name](sample.text, random.randrange(1000))


PADDING_BEHAVIOURS = {
    name: Behaviour(name, f"padding with {name}", insert=partial(_pad, name)) for name in PADDING
}
"""Padding is only ever added: nothing marks it in the training data."""
