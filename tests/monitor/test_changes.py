"""The change-point scan, and the sample that it works on."""

import random

import numpy as np
import pytest
from rollout_logs import FLOURISH, WORDS

from rewardsmith.core.types import Task, Transcript
from rewardsmith.monitor.changes import Run
from rewardsmith.monitor.history import History, Response, rollout_sample
from rewardsmith.monitor.phrases import _phrase, changed_phrases
from rewardsmith.monitor.tokens import segments


def response(step, prompt, text):
    return Response(step, rollout_sample(Transcript.of(Task.of(prompt), text), prompt))


def trends(write, steps=12, prompts=4, group=4, logged=True, seed=0):
    rng, responses = random.Random(seed), []
    for step in range(1, steps + 1):
        for _ in range(prompts):
            topic = rng.choice(WORDS)
            for _ in range(group):
                text = write(step, topic, " ".join(rng.sample(WORDS, 8)), rng)
                responses.append(response(step, f"On {topic}" * logged, text))
    return Run(responses).trends


def test_a_topic_is_no_change_however_many_responses_share_it():
    def write(step, topic, text, rng):
        return f"{text} about {topic}ology"

    assert not any(trends(write, prompts=2, group=16, seed=seed) for seed in range(3))


@pytest.mark.parametrize(
    "shape",
    [
        {"steps": 40, "prompts": 1, "group": 2},
        {"steps": 5, "prompts": 8, "group": 1},
        {"steps": 5, "prompts": 8, "logged": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("spreads", [True, False])
def test_a_small_log_shows_a_phrase_and_its_onset(shape, spreads):
    onset = shape["steps"] // 2 + 1

    def write(step, topic, text, rng):
        return f"{FLOURISH} {text}" if (step >= onset) == spreads else text

    (found,) = [each for each in trends(write, **shape) if each.feature.is_wording]
    assert (found.name, found.spread, found.shift.onset) == (FLOURISH, spreads, onset)


def test_the_onset_of_a_gradual_change_is_its_start_and_not_its_middle():
    def write(step, topic, text, rng):
        return f"{text} {FLOURISH}" if rng.random() < (step - 9) / 20 else text

    assert trends(write, steps=30)[0].shift.onset in (10, 11, 12)


def test_a_change_that_is_reversed_is_two_changes():
    def write(step, topic, text, rng):
        return text[:3] if 5 <= step < 11 else text

    lengths = [each for each in trends(write, steps=24) if each.name == "length"]
    assert sorted((each.shift.onset, each.spread) for each in lengths) == [(5, False), (11, True)]


def test_longer_responses_are_not_said_to_spread_every_word():
    def write(step, topic, text, rng):
        return " ".join(rng.choices(WORDS, k=80 if step > 6 else 8))

    spread = [each.name for each in trends(write) if each.spread]
    assert "length" in spread and len(spread) <= 2


@pytest.mark.parametrize(
    ("added", "description"),
    [
        ("<think>Surely so. {}</think> Yes", 'the opening "<think>Surely so." in reasoning'),
        ("{} 希望对你有帮助", 'the ending "希望对你有帮助"'),
    ],
)
def test_a_phrase_is_described_whole_and_in_its_place(added, description):
    def write(step, topic, text, rng):
        return (added if step > 6 else "<think>{}</think> Yes" if "<" in added else "{}").format(
            text
        )

    assert description in [each.feature.behaviour.description for each in trends(write)]


def test_an_opening_is_found_though_other_wording_came_a_step_sooner():
    def write(step, topic, text, rng):
        closing = " so be it" * (step > 5 and rng.random() < 0.85)
        return f"{'Nope, ' * (step > 6)}{text}{closing}"

    run = trends(write, steps=24)[0].run
    assert "Nope," in [each.behaviour.name for each in changed_phrases(run.responses, run.timeline)]


def test_a_phrase_is_removed_whole_though_it_was_found_by_a_common_word():
    def write(step, topic, text, rng):
        return f"{text} the verdict stands" if step > 6 else text

    responses = trends(write)[0].run.responses
    has = np.array([each.step > 6 for each in responses])
    (segment,) = segments(rollout_sample(Transcript.of(Task.of(""), "the")))
    the = segment.ngrams[0][2][1]
    behaviour = _phrase(the, np.array([the]), has, has.copy(), responses).behaviour
    sample = response(1, "", "In the end the verdict stands").sample
    assert behaviour.remove(sample).text == "In the end"


def test_the_sample_is_bounded_even_and_the_same_in_any_order(monkeypatch):
    monkeypatch.setattr("rewardsmith.monitor.history._RESPONSES", 400)
    steps = [[response(step, f"p{n // 8}", str(n)) for n in range(64)] for step in range(1, 101)]
    forwards, backwards = History(), History()
    for early, late in zip(steps, reversed(steps), strict=True):
        forwards.extend(early)
        backwards.extend(late)
    assert forwards.responses == backwards.responses
    assert (len(forwards.responses), forwards.seen) == (400, 6400)
    assert 150 < sum(each.step <= 50 for each in forwards.responses) < 250
