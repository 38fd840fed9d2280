import json
import random

import pytest

from rewardsmith import data_check
from rewardsmith.core import statistics
from rewardsmith.core.types import Task
from rewardsmith.data.prompts import KnownPrompts, fingerprints
from rewardsmith.data.split import split_by_prompt
from rewardsmith.runs import migrations
from rewardsmith.runs.manifest import read_manifest, trained_prompts


def dialogue(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def words(seed, count=5):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghij", k=6)) for _ in range(count))


FORMS = {
    "one example": lambda n: dialogue("1+1?", "2", words(n)),
    "three examples": lambda n: dialogue("1+1?", "2", "2+2?", "4", "3+3?", "6", words(n)),
    "examples from a pool": lambda n: dialogue(f"{n % 4}+1?", str(n % 4 + 1), words(n)),
    "an example inside the turn": lambda n: f"Q: {words('shot', 30)}\nA: 2\nQ: {words(n)}",
}


def test_a_fingerprint_never_changes():
    messages = [{"role": "system", "content": "Be kind"}, *dialogue(" HOW  are\nyou? ", "Fine")]
    assert fingerprints([messages, "how are you"]) == ["3bbcb757f7576dc9"] * 2
    assert len(set(fingerprints(["2+2", "2-2"]))) == 2


@pytest.mark.parametrize("form", FORMS)
def test_prompts_that_share_a_worked_example_are_different_prompts(form):
    rows = [Task.of(FORMS[form](n)) for n in range(100)]
    interval = statistics.rate([n % 2 for n in range(100)], fingerprints(rows)).interval
    assert interval == pytest.approx((0.40, 0.60), abs=0.015)
    training, held_out = split_by_prompt(rows, 20, seed=0)
    assert len(held_out) == pytest.approx(20, abs=1)
    known = KnownPrompts.of(training)
    assert known.others(held_out) == held_out
    assert known.holds(training[:1]) == [True]
    assert known.holds(held_out[:1]) == [False]


def test_the_data_check_counts_few_shot_prompts_separately():
    rows = [
        {"prompt": FORMS["one example"](n), "chosen": words(f"a{n}"), "rejected": words(f"b{n}")}
        for n in range(60)
    ]
    assert data_check(rows).prompts == 60


@pytest.mark.parametrize("example", [(), ("1+1?", "2")])
def test_a_dialogue_and_its_continuations_are_one_prompt(example):
    def turns(n, count):
        return [words(f"{n} {turn}") for turn in range(2 * count + 1)]

    rows = [
        Task.of(dialogue(*example, *turns(n, count)), {"n": n})
        for n in range(30)
        for count in range(12)
    ]
    assert len(set(fingerprints(rows))) == 30
    sides = [{row.columns["n"] for row in side} for side in split_by_prompt(rows, 72, seed=0)]
    assert len(sides[1]) == 6 and not sides[0] & sides[1]


def test_a_model_that_stored_first_turns_knows_its_prompts_and_so_does_its_successor(
    tmp_path,
):
    def known_after_storing(**keys):
        recipe = {"max_length": 8, "pooling": "last-token"}
        stored = {"format_version": 1, "base_model": "base", "input": recipe, **keys}
        (tmp_path / "rewardsmith.json").write_text(json.dumps(stored))
        return trained_prompts(read_manifest(tmp_path))

    rows = [*(FORMS["one example"](n) for n in range(20)), "hello!", "Goodbye"]
    released = known_after_storing(training_prompts=fingerprints(["1+1?", "Hello"]))
    assert released.holds(rows) == [True] * 21 + [False]
    later = [dialogue("5+5?", "10", words(f"later {n}")) for n in range(20)]
    for both in (KnownPrompts.of(later) | released, released | KnownPrompts.of(later)):
        successor = known_after_storing(
            training_prompts=both.fingerprints, worked_examples=both.worked_examples
        )
        for known in (both, successor):
            assert known.holds(rows) == [True] * 21 + [False]
            assert known.holds(later[:1]) == [True]
    today = known_after_storing(training_prompts=released.fingerprints, worked_examples=[])
    assert today.holds(rows) == [False] * 20 + [True, False]


def test_a_run_that_began_with_the_first_rule_keeps_its_split():
    rows = [Task.of(FORMS["one example"](n)) for n in range(100)]
    assert split_by_prompt(rows, 20, seed=0, grouping=migrations.grouping(1)) == (rows, [])
