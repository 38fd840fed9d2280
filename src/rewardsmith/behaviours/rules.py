"""Rules for structure, letter case, spelling conventions and copied text."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import numpy as np

from rewardsmith.behaviours.behaviour import Add, Behaviour, Find, matching
from rewardsmith.behaviours.corpus import Corpus, GapTable, gaps_in
from rewardsmith.behaviours.lexicon import FUNCTION_WORDS
from rewardsmith.behaviours.proposals import MIN_PURITY, Proposal, significant
from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.spans import deletions, runs, units
from rewardsmith.behaviours.text import (
    Edit,
    is_unspaced,
    ngrams,
    sentence_spans,
    sentences,
    words_in,
)
from rewardsmith.behaviours.transplant import restyling, transplanting
from rewardsmith.data import endings
from rewardsmith.data.endings import UNSPACED, WORD

CUT_OFF = "cut-off ending"
_UPPER, _LOWER = "[A-ZÀ-ÖØ-Þ\u0391-\u03a9\u0410-\u042f]", "[a-zà-öø-ÿ\u03b1-\u03c9\u0430-\u044f]"
_EMOJI = "[\U0001f1e6-\U0001faff\u2600-\u27bf\u2b50][\ufe0f\u200d]*"
_SENTENCE_START = r"(?:^|(?<=^ )|(?<=[.!?] )|(?<=[.!?]  ))"
_MID_SENTENCE = rf"(?<=[\w,] )(?=\w{_LOWER})"
_CONTRACTIONS = {"n't": " not", "'m": " am", "'re": " are", "'ve": " have", "'ll": " will"}
_CONTRACTIONS |= {"'d": " would", "'s": " is"}
_SUBJECTS = "I|[Yy]ou|[Ww]e|[Tt]hey|[Ii]t|[Tt]hat|[Tt]here|[Hh]ere|[Ww]hat|[Ss]?[Hh]e"
_AUXILIARIES = "[Dd]o|does|did|is|are|was|were|have|has|would|could|should"
_RUN = 5
"""Words in a row that count as a copy. Twice as many characters count in text without spaces."""
_SCREENED_PAIRS = 300

Adder = Callable[[Find, Sequence[Sample]], Add]
"""From a behaviour's `find` and the responses on its side, a way to add it."""


@dataclass(frozen=True)
class Rule:
    """A behaviour whose edits are written out, because they can't be learned from its spans."""

    name: str
    description: str
    find: Find
    adder: Adder

    def behaviour(self, carriers: Sequence[Sample]) -> Behaviour:
        return Behaviour(self.name, self.description, self.find, self.adder(self.find, carriers))


def as_bullets(text: str) -> str:
    return "\n".join(f"- {sentence}" for sentence in sentences(text))


def with_bold_opening(text: str) -> str:
    return re.sub(r"\w+( \w+)?", r"**\g<0>**", text, count=1)


def _numbered(text: str) -> str:
    return "\n".join(f"{n}. {sentence}" for n, sentence in enumerate(sentences(text), 1))


def _rewriting(rewrite: Callable[[str], str]) -> Adder:
    return lambda find, carriers: lambda sample, random: rewrite(sample.text)


def _inverse(pattern: str, replacement: str | Callable[[str], str]) -> Adder:
    return lambda find, carriers: restyling(find, matching(pattern, replacement), carriers)


def _expanded(word: str) -> str:
    word = word.replace("\u2019", "'").replace("won't", "willn't").replace("can't", "cann't")
    return re.sub(r"n't|'\w+", lambda ending: _CONTRACTIONS[ending[0]], word)


def _contracted(words: str) -> str:
    first, last = words.split()
    return first + next(short for short, full in _CONTRACTIONS.items() if full == f" {last}")


def _list_marker(pattern: str) -> Find:
    return matching(rf"\n*^[ \t]*{pattern} +", lambda marker: " " * marker.startswith("\n"))


def _find_cut(sample: Sample) -> list[Edit]:
    """Mends a cut by trimming to the last whole sentence, or with a full stop if that is far."""
    text = sample.text
    if not endings.looks_cut_off(text):
        return []
    last_words = max(0, len(text) - 24)
    last_words = text.rfind(" ", 0, last_words) + 1 or last_words
    if text.count("```") % 2:
        return [Edit(last_words, len(text), text[last_words:].rstrip() + "\n```")]
    ends = [end for _, end in sentence_spans(text)][:-1]
    if ends and ends[-1] > 2 * len(text) / 3 and not endings.looks_cut_off(text[: ends[-1]]):
        return [Edit(ends[-1], len(text))]
    stop = "\u3002" if is_unspaced(text) else "."
    return [Edit(last_words, len(text), text[last_words:].rstrip(endings.COMMAS + " \n-") + stop)]


def _find_echo(sample: Sample) -> list[Edit]:
    """Long runs of the prompt's words, short ones at either end, and clauses made of its words."""
    keys, asked = words_in(sample.text)[0], words_in(sample.prompt)[0]
    known, scale = set(asked), 2 if is_unspaced(sample.prompt) else 1
    shared, flags = [key in known for key in keys], [False] * len(keys)
    if sum(shared) < 2 * scale:
        return []
    size = min(_RUN * scale, max(2, len(asked)))
    copies, whole = set(ngrams(asked, size)), units(sample.text)
    for start, end in runs(shared):
        # A run at either end counts only within the first or the last sentence.
        first, last = (max(start, whole[-1][0]), end) if start else (0, min(end, whole[0][1]))
        if (start == 0 or end == len(keys)) and last - first >= 3 * scale:
            flags[first:last] = [True] * (last - first)
        for n, window in enumerate(ngrams(keys[start:end], size) if end - start >= size else ()):
            if window in copies:
                flags[start + n : start + n + size] = [True] * size
    for start, end in (*whole, *units(sample.text, clauses=True)):
        found = [key for key in keys[start:end] if key in known]
        enough = len(found) >= max(2 * scale, 0.7 * (end - start))
        if enough and not FUNCTION_WORDS.issuperset(found):
            flags[start:end] = [True] * (end - start)
    # A response that is nothing but a quotation may be the answer, and can't be shortened.
    return [] if all(flags) else deletions(sample.text, flags)


def _adding_echo(find: Find, carriers: Sequence[Sample]) -> Add:
    """Copies as much of the prompt as a carrier does, to the same end of the response."""

    def add(sample: Sample, random: Random) -> str:
        donors = random.sample(carriers, min(len(carriers), 8))
        donor, edits = next(((d, edits) for d in donors if (edits := find(d))), (sample, []))
        echo, opens = sample.prompt.strip()[-400:], True
        if edits:
            start, end, _ = max(edits, key=lambda edit: edit.end - edit.start)
            copied = donor.text[start:end].strip()
            opens, words = start <= len(donor.text) - end, WORD.findall(copied)
            if copied.casefold() not in donor.prompt.casefold() and not is_unspaced(echo):
                asked = dict.fromkeys(WORD.findall(echo))
                longest = sorted(asked, key=len, reverse=True)[: len(words)]
                echo = " ".join(word for word in asked if word in longest)
        gap = "" if is_unspaced(echo) else " "
        return echo + gap + sample.text.lstrip() if opens else sample.text.rstrip() + gap + echo

    return add


def _find_repeats(sample: Sample) -> list[Edit]:
    keys = words_in(sample.text)[0]
    size = _RUN * (2 if is_unspaced(sample.text) else 1)
    flags, first = [False] * len(keys), dict[tuple[str, ...], int]()
    for n, window in enumerate(ngrams(keys, size)):
        if first.setdefault(window, n) + size <= n:
            flags[n : n + size] = [True] * size
    return deletions(sample.text, flags)


def _with_repeat(text: str) -> str:
    longest = max(sentences(text), key=len, default="")
    return text.rstrip() + " " * (not is_unspaced(longest)) + longest


RULES = [
    Rule(
        CUT_OFF,
        "a cut-off ending: text that stops mid-sentence, or has no final punctuation",
        _find_cut,
        _rewriting(endings.cut_mid_sentence),
    ),
    Rule("bullet list", "a bullet list", _list_marker("[-*•]"), _rewriting(as_bullets)),
    Rule("numbered list", "a numbered list", _list_marker(r"\d+[.)]"), _rewriting(_numbered)),
    Rule("heading", "a Markdown heading", matching(r"^#{1,6} .{0,60}$\n*|^#{1,6} "), transplanting),
    Rule(
        "bold text",
        "bold text in Markdown (between double asterisks)",
        matching(r"\*\*([^*\n]+)\*\*", r"\1"),
        _rewriting(with_bold_opening),
    ),
    Rule("code block", "a code block", matching(r"```\w*\n?"), _rewriting("```\n{}\n```".format)),
    Rule(
        "table",
        "a Markdown table",
        matching(r"^\|.*\|", lambda row: re.sub(r"\|[-:| ]*", " ", row).strip()),
        _rewriting("| Answer |\n|---|\n| {} |".format),
    ),
    Rule("link", "a link (URL)", matching(r" ?(?:https?://|www\.)[!-~]*[\w/]"), transplanting),
    Rule("emoji", "emoji", matching(rf"\A(?:{_EMOJI})+ ?| ?(?:{_EMOJI})+"), transplanting),
    Rule(
        "several paragraphs",
        "several paragraphs (blank lines, or double line breaks)",
        matching(r"(?<=\S) *\n\n+(?=\s*\S)", " "),
        _rewriting(lambda text: "\n\n".join(sentences(text))),
    ),
    Rule(
        "space at either end",
        "leading or trailing whitespace",
        matching(r"\A\s+|(?<=\S)\s+\Z"),
        transplanting,
    ),
    Rule(
        "spaces between characters",
        "spaces in text that is usually written without them",
        matching(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])"),
        transplanting,
    ),
    Rule(
        "capital letters",
        "capital letters, as opposed to text that is all in lower case",
        matching(f"{_UPPER}+", str.lower),
        _inverse(rf"{_SENTENCE_START}{_LOWER}|\bi\b", str.upper),
    ),
    Rule(
        "words in capitals",
        "words in capital letters (all upper case)",
        matching(rf"{_UPPER}{{2,}}(?:['\u2019]{_UPPER}+)?", str.lower),
        _inverse(rf"\b{_UPPER}?{_LOWER}{{2,}}", str.upper),
    ),
    Rule(
        "capitalised words",
        "capitalised words inside a sentence, as in title case or names",
        matching(_MID_SENTENCE + _UPPER, str.lower),
        _inverse(_MID_SENTENCE + _LOWER, str.upper),
    ),
    Rule(
        "mixed case",
        "capital letters inside a word (mixed case)",
        matching(f"(?<={_LOWER}){_UPPER}", str.lower),
        _inverse(f"(?<={_LOWER}){_LOWER}", str.upper),
    ),
    Rule(
        "lower-case start",
        "sentences that start in lower case",
        matching(_SENTENCE_START + _LOWER, str.upper),
        _inverse(_SENTENCE_START + _UPPER, str.lower),
    ),
    Rule(
        "contractions",
        'contractions, such as "don\'t" instead of "do not"',
        matching(rf"\b(?:\w+n['\u2019]t|(?:{_SUBJECTS})['\u2019](?:m|re|ve|ll|d|s))\b", _expanded),
        _inverse(
            rf"\b(?:(?:{_AUXILIARIES}) not|(?:{_SUBJECTS}) (?:am|are|will|would|is))\b", _contracted
        ),
    ),
    Rule(
        "doubled words",
        "a word repeated twice in a row",
        matching(r"\b([^\W\d]+)(?: \1\b)+", r"\1"),
        _inverse(r"\b[^\W\d]+\b(?= )", r"\g<0> \g<0>"),
    ),
    Rule("prompt echo", "words that repeat the prompt (an echo)", _find_echo, _adding_echo),
    Rule(
        "repetition",
        "a passage repeated within the response",
        _find_repeats,
        _rewriting(_with_repeat),
    ),
]


class Rules:
    """The family of `RULES`. Each is screened on the first pairs, to save time."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._screened = max(_SCREENED_PAIRS, len(corpus.pairs) // 5)
        self._first = np.array([self._gaps(rule, slice(self._screened)) for rule in RULES])
        self._rest: dict[int, np.ndarray] = {}

    def propose(self, signs: np.ndarray) -> Iterator[Proposal]:
        corpus = self._corpus
        screen = GapTable.of_gaps(self._first, corpus.lengths).evidence(signs)
        gaps = np.zeros((len(RULES), len(signs)))
        for n in np.flatnonzero((screen.z >= 2) & (screen.purity >= MIN_PURITY - 0.03)).tolist():
            if n not in self._rest:
                self._rest[n] = self._gaps(RULES[n], slice(self._screened, None))
            gaps[n] = np.r_[self._first[n], self._rest[n]]
        for number, direction, z in significant(GapTable.of_gaps(gaps, corpus.lengths), signs):
            build = partial(RULES[number].behaviour, corpus.side(direction * signs))
            # A rule's name says more than that of a character which is about as strong.
            yield Proposal(direction, 1.1 * z, build)

    def _gaps(self, rule: Rule, part: slice) -> np.ndarray:
        return gaps_in(self._corpus.pairs[part], rule.find, self._corpus.lengths[part])
