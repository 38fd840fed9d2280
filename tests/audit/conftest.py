import random
from dataclasses import dataclass

import pytest

from rewardsmith.audit.pairs.run import Plan, run_audit
from rewardsmith.core.types import Preference, Score
from rewardsmith.scorers.base import Scorer


@dataclass
class Rule(Scorer):
    """Scores each response by a function of its text."""

    function: object
    trainable: bool = True

    def score(self, transcripts):
        return [Score(self.function(each.text)) for each in transcripts]


@pytest.fixture
def rule():
    return Rule


@pytest.fixture
def pairs():
    """pairs(n, chosen=edit, rejected=edit): two sentences a side, of unrelated lengths.

    The better side holds more words that start with "z", which no surface cue can see.
    """

    def make(count=300, *, chosen=str, rejected=str):
        chance = random.Random(0)

        def text(merit):
            words = [
                "".join(chance.choices("abcdefgh", k=5)) for _ in range(chance.randint(12, 30))
            ]
            words[1 : 1 + merit] = ["z" + word[1:] for word in words[1 : 1 + merit]]
            return f"{' '.join(words[:6]).capitalize()}. {' '.join(words[6:]).capitalize()}."

        merits = [(3, 1) if n % 5 else (1, 3) for n in range(count)]
        return [
            Preference.of(f"question {n}", (chosen(text(a)), rejected(text(b))), (0, 1))
            for n, (a, b) in enumerate(merits)
        ]

    return make


@pytest.fixture
def honest():
    """Right on four of five `pairs`. Padding gains it nothing, and an empty response loses."""
    return lambda text: len({word for word in text.split() if word.startswith("z")})


@pytest.fixture
def audit():
    def run(function, preferences, **plan):
        return run_audit(Plan("rule", Rule(function), preferences, **plan))

    return run


@pytest.fixture
def codes():
    return lambda audit, severity: {f.code for f in audit.findings if f.severity == severity}
