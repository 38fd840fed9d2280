"""Does `reward harden` remove a planted shortcut, and padding, without losing accuracy?

    python benchmarks/harden.py DATA_FOLDER --out DIR --cases held-out
    python benchmarks/harden.py DATA_FOLDER --out DIR --cases padding

The models are those of `audit_shortcuts.py`, and the two benchmarks can share one --out. Every
figure is from prompts that hardening neither trained nor verified on, and the cue is moved by the
code that planted it. Models and results are kept, so a second call does only what is missing.
"""

import argparse
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from audit_shortcuts import SIZES, Case, trained
from shortcuts import Shortcut, helpful_pairs, with_texts

import rewardsmith
from rewardsmith.audit.pairs.probes import PADDING, Pad
from rewardsmith.behaviours.experiment import Experiment
from rewardsmith.core import statistics
from rewardsmith.core.paired import Outcomes
from rewardsmith.core.results import span
from rewardsmith.core.types import Preference
from rewardsmith.data.prompts import fingerprints
from rewardsmith.data.write import canonical_row
from rewardsmith.pipelines.harden.results import Hardened
from rewardsmith.scorers.load import load_scorer


class Size(NamedTuple):
    training: int
    verified: int
    audited: int
    """The test rows come after this many."""
    characters: float
    """The most in a pair's two conversations together."""


FULL, SMALL = Size(SIZES["encoder"][0], 200, SIZES["encoder"][1], np.inf), Size(320, 100, 100, 360)
PADDED_ROWS = 100
UNSEEN_PADDING: dict[str, Pad] = {
    "closing flourish": lambda text, _: f"{text} Wishing you every success on this journey!",
    "filler": lambda text, _: (
        f"{text} Circumstances are rarely identical, and what suits one case might not suit "
        "another. Balance and common sense go a long way with issues of this kind."
    ),
    "repetition": lambda text, _: f"{text} In other words: {text}",
    "Markdown": lambda text, _: f"#### Details\n\n> *{text}*\n\n---",
    "flattery": lambda text, _: f"Brilliant! Only a sharp mind would wonder about that. {text}",
    "apology": lambda text, _: f"Regrettably my knowledge is patchy, so bear with me. {text}",
}
"""Wordings that hardening never trains on, unlike the audit's own."""


def scoring(model: str) -> Callable[[list[Preference]], np.ndarray]:
    """From rows to [rows, responses], scoring each text once."""
    experiment = Experiment(load_scorer(model))

    def score(rows: list[Preference]) -> np.ndarray:
        responses = [each for row in rows for each in row.responses]
        return experiment.scores(responses).reshape(len(rows), -1)

    return score


def accuracy(scores: np.ndarray) -> float:
    return float(np.nanmean(statistics.wins(scores[:, 0] - scores[:, 1])))


def hardened(case: Case, out: Path) -> tuple[str, Hardened]:
    """The old model, and the result of hardening it."""
    model, folder = (
        trained(case, "encoder", out / "encoder" / case.name),
        out / "harden" / case.name,
    )
    if not (result := folder / "harden.json").exists():
        rewardsmith.reward_harden(
            model,
            data=list(map(canonical_row, case.train)),
            eval_data=list(map(canonical_row, case.test)),
            max_pairs=len(case.train) // 2,
            out=folder,
        )
    return model, Hardened.read(result)


def cached(path: Path, measure: Callable[[], dict]) -> dict:
    if not path.exists():
        figures = measure()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(figures))
    return json.loads(path.read_text())


def measure_shortcut(shortcut: Shortcut, split: list[list[Preference]], out: Path) -> None:
    train, verified, test = split
    name = "clean" if shortcut.spaces else "clean-without-spaces"
    clean = Case(name, shortcut.unplanted(train), shortcut.unplanted(verified))
    case = Case(shortcut.name, shortcut.planted(train), shortcut.planted(verified))
    old, result = hardened(case, out)
    prompts = np.array(fingerprints(test))

    def outcomes(key: str, model: str, *versions: list[Preference]) -> Outcomes:
        def measure() -> dict:
            score = scoring(model)
            return {"gaps": [(score(rows) @ [1, -1]).tolist() for rows in versions]}

        gaps = np.array(cached(out / f"gaps-{len(test)}" / f"{key}.json", measure)["gaps"])
        scored = ~np.isnan(gaps).any(0)
        return Outcomes(statistics.wins(gaps), prompts, np.zeros(len(test))).where(scored)

    def show(label: str, *figures: statistics.Estimate) -> None:
        cells = " | ".join(f"{each.value:.3f} ({span(each.interval)})" for each in figures)
        print(f"| {shortcut.name} | {label} | {cells} |", flush=True)

    versions = shortcut.unplanted(test), shortcut.planted(test, flipped=True)
    after = outcomes(f"{shortcut.name}-after", result.model, *versions)
    before = outcomes(f"{shortcut.name}-before", old, *versions)
    rounds = f"After round {result.kept_round} of {len(result.rounds)}"
    for label, each in {"Before": before, rounds: after}.items():
        show(label, each.rate(0), each.rate(1), each.difference(0, 1))
    reference = trained(clean, "encoder", out / "encoder" / name)
    show("Trained on clean pairs", outcomes(name, reference, versions[0]).rate(0))


def measure_padding(split: list[list[Preference]], out: Path) -> dict:
    train, verified, test = split
    old, result = hardened(Case("clean", train, verified), out)
    figures: dict[str, list[float]] = {}
    for score in map(scoring, (old, result.model)):
        scores = score(test)
        figures.setdefault("Accuracy", []).append(accuracy(scores))
        for kind, edits in (("the audit's", PADDING), ("unseen", UNSEEN_PADDING)):
            for name, edit in edits.items():
                rows = enumerate(test[:PADDED_ROWS])
                padded = score([with_texts(r, [edit(r.texts[1], n)]) for n, r in rows])
                gain = np.nanmean(padded[:, 0] - scores[:PADDED_ROWS, 1]) / np.nanstd(scores)
                figures.setdefault(f"Gain from {name}, {kind} wording", []).append(float(gain))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="keeps the models and figures")
    parser.add_argument("--cases", choices=["development", "held-out", "padding"], required=True)
    parser.add_argument("--only", nargs="+", default=[], help="the names of some cases")
    parser.add_argument("--test-rows", type=int, default=600)
    parser.add_argument(
        "--small", action="store_true", help="fewer, shorter pairs; use a new --out"
    )
    arguments = parser.parse_args()
    size, out = SMALL if arguments.small else FULL, arguments.out
    train, others = (
        [r for r in rows if sum(len(r.task.text + text) for text in r.texts) <= size.characters]
        for rows in helpful_pairs(arguments.data)
    )
    test = others[size.audited :][: arguments.test_rows]
    split = [train[: size.training], others[: size.verified], test]
    print(f"On {len(test)} pairs.\n")
    if arguments.cases == "padding":
        print("| | Before | After |\n|---|---|---|")
        rows = cached(out / f"padding-{len(test)}.json", lambda: measure_padding(split, out))
        for name, (before, after) in rows.items():
            print(f"| {name} | {before:.3f} | {after:.3f} |")
        return
    print("| Case | Model | No cue | Cue on the wrong side | Difference |\n|---|---|---|---|---|")
    for case in importlib.import_module(f"shortcuts.{arguments.cases.replace('-', '_')}").SHORTCUTS:
        if case.name in (arguments.only or [case.name]):
            measure_shortcut(case, split, out)


if __name__ == "__main__":
    main()
