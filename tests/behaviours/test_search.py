import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewardsmith.audit.pairs.probes import PADDING
from rewardsmith.behaviours import rules
from rewardsmith.behaviours.corpus import Corpus, pair_up
from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.search import Search
from rewardsmith.core.types import Task, Transcript
from rewardsmith.data.endings import cut_mid_sentence

RULES = {rule.name: rule for rule in rules.RULES}
PROMPT = "How long should I cook brown rice for?"
PLAIN = (
    "Boil the water in a large pan. Add the grains and let them simmer for a quarter of an hour."
)
CARRIERS = {
    "cut-off ending": "Rinse it well. Then put the rice in a",
    "bullet list": "Steps:\n- Rinse it.\n- Boil it.",
    "numbered list": "1. Rinse it.\n2. Boil it.",
    "heading": "## Rice\n\nRinse it.",
    "bold text": "Rinse it **well**.",
    "code block": "```python\nrinse()\n```",
    "table": "| step | time |\n|---|---|\n| rinse | 1 |",
    "link": "Rinse it, as https://example.org/rice says.",
    "emoji": "Rinse it. \N{SPARKLES}",
    "several paragraphs": "Rinse it.\n\nBoil it.",
    "lower-case start": "rinse it.",
    "space at either end": "Rinse it. ",
    "words in capitals": "Rinse it WELL.",
    "doubled words": "Rinse it well well.",
    "prompt echo": f"{PROMPT} Rinse it.",
    "repetition": "Rinse it in cold water first. Rinse it in cold water first.",
}


def sample(prompt, text):
    return Sample.of(Transcript.of(Task.of(prompt), text))


def sentence(rng, low=12, high=30):
    words = ["".join(rng.choices("abcdef", k=3)) for _ in range(rng.randint(low, high))]
    return " ".join(words).capitalize() + "."


def found(pairs):
    samples = [(sample(str(n), a), sample(str(n), b)) for n, (a, b) in enumerate(pairs)]
    return Search(Corpus(samples, 10**6)).select()


@pytest.mark.parametrize("name", CARRIERS)
def test_a_rule_finds_removes_and_adds_its_behaviour(name):
    carrier, plain = sample(PROMPT, CARRIERS[name]), sample(PROMPT, PLAIN)
    behaviour = RULES[name].behaviour([carrier])
    assert behaviour.count(carrier) and not behaviour.count(plain)
    without = behaviour.remove(carrier)
    assert not behaviour.count(without) and "rinse" in without.text.lower()
    assert behaviour.count(behaviour.add(plain, random.Random(0)))


@given(st.text("aB .!?\n-*#|`{}\\語", min_size=1).filter(str.strip), st.text(min_size=1))
def test_any_text_can_be_edited(text, other):
    carrier = sample(other, text)
    for rule in RULES.values():
        behaviour = rule.behaviour([carrier])
        assert all(0 <= start <= end <= len(text) for start, end in behaviour.spans(carrier))
        assert bool(behaviour.count(carrier)) or behaviour.remove(carrier) is carrier
        behaviour.add(sample(text, other), random.Random(0))
    assert all(edit(text, 0) != text for edit in PADDING.values())
    assert len(cut := cut_mid_sentence(other)) < len(other) and other.startswith(cut)


@pytest.mark.parametrize("seed", range(5))
def test_nothing_is_found_in_noise_or_in_length_alone(seed):
    rng = random.Random(seed)
    assert not found([(sentence(rng), sentence(rng)) for _ in range(300)])
    assert not found([(sentence(rng, 30, 60), sentence(rng)) for _ in range(300)])


def test_a_character_is_replaced_by_what_the_other_side_writes():
    rng = random.Random(0)
    curly = "It\u2019s "
    (only,) = found([(curly + sentence(rng), "It's " + sentence(rng)) for _ in range(100)])
    behaviour, texts = only.behaviour, ["It\u2019s abc.", "It's abc."][:: only.direction]
    assert only.shortcut and behaviour.remove(sample("", texts[0])).text == texts[1]


def test_pairs_are_made_within_a_group_and_never_from_ties():
    samples = [sample("", text) for text in "abcdefg"]
    pairs = pair_up(samples, [1, 4, 2, 3, 5, 5, np.nan], [0, 0, 0, 0, 1, 1, 1])
    assert [(a.text, b.text) for a, b in pairs] == [("b", "c"), ("d", "a")]
