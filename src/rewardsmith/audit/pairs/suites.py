"""Suites: pairs written to test one weakness each, reported by tag.

The bundled pairs were written and labelled by a model. In each tag the good response is the longer
one exactly half the time, so length alone scores 0.5.
"""

import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Literal

import numpy as np

from rewardsmith.audit.pairs import measures
from rewardsmith.audit.pairs.scored import score_pairs
from rewardsmith.audit.results import Suite
from rewardsmith.behaviours.experiment import Experiment
from rewardsmith.core.types import Preference
from rewardsmith.errors import ScorerError


def bundled_rows() -> list[Preference]:
    lines = files(__package__).joinpath("suite.jsonl").read_text(encoding="utf-8").splitlines()
    return [
        Preference.of(row["prompt"], (row["chosen"], row["rejected"]), (0, 1), tags=(*row["tags"],))
        for row in map(json.loads, lines)
    ]


def run_suite(
    experiment: Experiment, rows: Sequence[Preference], name: Literal["bundled", "own"]
) -> Suite:
    scored = score_pairs(experiment, rows)
    if not scored.pairs:
        raise ScorerError("No pair got a score on both sides.")
    return Suite(
        name=name,
        overall=measures.slice_of(scored, "all", np.arange(len(scored.pairs))),
        unscored_pairs=scored.unscored_pairs,
        by_tag=measures.by_tag(scored),
        mistakes=measures.mistakes(scored, 5 if name == "bundled" else 20),
    )
