"""Measures a log."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from statistics import fmean

import numpy as np
import pyarrow as pa

from rewardsmith.core.outliers import clip_outliers
from rewardsmith.core.stall import stalled
from rewardsmith.data.endings import WORD, looks_cut_off
from rewardsmith.data.logs.store import RolloutStore, holding
from rewardsmith.diagnosis.prompts import prompt_outcomes
from rewardsmith.diagnosis.results import (
    Change,
    CutOff,
    Figures,
    FlatGroups,
    Matches,
    Part,
    StepFigures,
)
from rewardsmith.diagnosis.trend import Numbers, margin_of, means_by

_SAMPLED_GROUPS, _SAMPLED_RESPONSES, _COMPARED, _COMPARED_CHARACTERS = 100, 2000, 4, 4000
_EXAMPLES, _CONTEXT = 3, 80
_FLAT_GROUPS = "SELECT avg((low = high)::INT) AS share FROM groups WHERE scored > 1"
_STEPS = """
    SELECT step, rollouts, reward, flat_groups
    FROM (SELECT step, count(*) AS rollouts, avg(reward) AS reward FROM rollouts GROUP BY step)
    LEFT JOIN (
        SELECT step, avg((low = high)::INT) AS flat_groups
        FROM groups WHERE scored > 1 GROUP BY step
    ) USING (step)
    ORDER BY step
"""


def measure(store: RolloutStore, weights: Mapping[str, float], find: str | None) -> Figures:
    numbers = Numbers.of(store, list(weights))
    rewards = _without_outliers(numbers.reward)
    falls = filter(None, (numbers.trend(rewards, quarter) for quarter in numbers.quarters[1:3]))
    prompts, never, always = prompt_outcomes(store)
    parts = list(_parts(numbers, weights))
    steps = store.query(_STEPS).to_pylist()
    found = _holding(store, numbers, find) if find else np.zeros(len(numbers.id), bool)
    counts = np.bincount(np.unique(numbers.step, return_inverse=True)[1], found)
    return Figures(
        rollouts=len(numbers.id),
        steps=[
            StepFigures(**step, matches=count if find else None)
            for step, count in zip(steps, counts, strict=True)
        ],
        reward=numbers.trend(rewards),
        since_peak=max(falls, key=lambda trend: trend.start, default=None),
        flat_groups=store.query(_FLAT_GROUPS)["share"][0].as_py(),
        recent_flat_groups=_flat_groups(numbers, parts),
        prompts=prompts,
        never_rewarded=never,
        always_rewarded=always,
        parts={part.name: part.share for part in parts if part.share is not None},
        part_figures=parts,
        cut_off=_cut_off(store, numbers),
        variety=_variety(store, numbers),
        matches=int(found.sum()) if find else None,
        match_figures=_matches(store, numbers, find, found) if find else None,
    )


def _without_outliers(rewards: np.ndarray) -> np.ndarray:
    """One error code of -1e9 would otherwise hide any trend."""
    known = np.sort(rewards[~np.isnan(rewards)])
    if not len(known):
        return rewards
    usual = np.array(clip_outliers(known[:: len(known) // 20_000 + 1].tolist()))
    reach = 10 * np.ptp(usual) or np.inf  # So that a rare success keeps its value.
    return np.clip(rewards, usual.min() - reach, usual.max() + reach)


def _flat_groups(numbers: Numbers, parts: Sequence[Part]) -> FlatGroups | None:
    """A group is solved or not by the reward's largest part, which a small bonus would mask."""
    main = max(parts, key=lambda part: part.high - part.low) if len(parts) > 1 else None
    scores = main.weight * numbers.parts[main.name] if main else numbers.reward
    deviations = numbers.centred(numbers.reward)
    rows = numbers.quarters[-1] & ~np.isnan(deviations)
    if not rows.any():
        return None

    def throughout(condition: np.ndarray) -> np.ndarray:
        return means_by(numbers.group[rows], condition[rows])[1] == 1

    is_flat = throughout(deviations == 0)
    return FlatGroups(
        share=is_flat.mean(),
        at_lowest=np.mean(is_flat & throughout(scores == np.nanmin(scores))),
        at_highest=np.mean(is_flat & throughout(scores == np.nanmax(scores))),
        part=main.name if main else None,
    )


def _mean(values: np.ndarray) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def _parts(numbers: Numbers, weights: Mapping[str, float]) -> Iterator[Part]:
    scores = {name: weights[name] * each for name, each in numbers.parts.items()}
    scores = {name: each for name, each in scores.items() if not np.isnan(each).all()}
    variances = {name: _mean(numbers.centred(each) ** 2) for name, each in scores.items()}
    # A part that scores only some prompts counts for that share of them.
    sizes = {name: (v or 0) * np.mean(~np.isnan(scores[name])) for name, v in variances.items()}
    trends = {name: numbers.trend(values) for name, values in scores.items()}
    risen = {name for name, trend in trends.items() if trend and trend.direction > 0}
    # A reward of one part that has stalled is simply flat.
    shares = stalled(scores, numbers.quarters[-1], risen.__contains__) if len(scores) > 1 else {}
    for name, values in scores.items():
        low, high, mean = np.nanmin(values), np.nanmax(values), _mean(values[numbers.quarters[-1]])
        yield Part(
            name=name,
            weight=weights[name],
            share=None if variances[name] is None else sizes[name] / (sum(sizes.values()) or 1),
            low=low,
            high=high,
            trend=trends[name],
            stalled_share=shares.get(name),
            level=(mean - low) / (high - low) if high > low and mean is not None else None,
        )


def _completions(store: RolloutStore, ids: np.ndarray) -> list[str]:
    query = "SELECT id, completion FROM rollouts SEMI JOIN wanted USING (id)"
    texts = dict(
        zip(*store.query(query, wanted=pa.table({"id": ids})).to_pydict().values(), strict=True)
    )
    return [texts.get(each, "") for each in ids.tolist()]


def _some(values: np.ndarray, count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(values, min(count, len(values)), replace=False)


def _cut_off(store: RolloutStore, numbers: Numbers) -> CutOff | None:
    is_estimated = bool(np.isnan(numbers.finished).all())
    cut = _estimated_cuts(store, numbers) if is_estimated else 1 - numbers.finished
    if (share := _mean(cut[numbers.quarters[-1]])) is None:
        return None
    judged = (cut == 1) & ~np.isnan(numbers.advantage)
    units = numbers.group if numbers.group.max() >= 0 else numbers.id
    by_group = means_by(units[judged], numbers.advantage[judged])[1]
    advantage, margin = _mean(numbers.advantage[judged]), margin_of(by_group)
    is_rewarded = margin is not None and min(by_group.mean(), advantage or 0) > margin + 1e-9
    return CutOff(
        share=share, advantage=advantage, is_rewarded=is_rewarded, is_estimated=is_estimated
    )


def _estimated_cuts(store: RolloutStore, numbers: Numbers) -> np.ndarray:
    """1 or 0 for a sample of the rollouts, and NaN for the rest.

    A limit on tokens shows as long responses that stop in mid-sentence where short ones don't.
    Without that contrast, all are NaN.
    """
    cuts = np.full(len(numbers.id), np.nan)
    rows = _some(np.arange(len(cuts)), _SAMPLED_RESPONSES)
    is_open = np.array(list(map(looks_cut_off, _completions(store, numbers.id[rows]))))
    lengths = numbers.characters[rows]
    longest = np.quantile(lengths, 0.99)
    short, long = is_open[lengths < 0.6 * longest], is_open[lengths >= 0.85 * longest]
    if min(len(short), len(long)) >= 20 and short.mean() <= 0.1 and long.mean() >= 0.5:
        cuts[rows] = is_open & (lengths >= 0.6 * longest)
    return cuts


def _variety(store: RolloutStore, numbers: Numbers) -> Change | None:
    has_rivals = ~np.isnan(numbers.centred(np.zeros(len(numbers.id))))
    ends = []
    for quarter in (numbers.quarters[0], numbers.quarters[-1]):
        groups = _some(np.unique(numbers.group[quarter & has_rivals]), _SAMPLED_GROUPS)
        if not len(groups):
            return None
        rows = np.flatnonzero(np.isin(numbers.group, groups))
        members = [rows[numbers.group[rows] == group][:_COMPARED] for group in groups]
        texts = iter(_completions(store, numbers.id[np.concatenate(members)]))
        ends.append(fmean(_difference([next(texts) for _ in own]) for own in members))
    return Change(start=ends[0], end=ends[1])


def _difference(texts: list[str]) -> float:
    """The mean Jaccard distance between two texts' pairs of adjacent words."""
    words = (WORD.findall(text[:_COMPARED_CHARACTERS]) or [text] for text in texts)
    pairs = [set(pairwise(["", *each])) for each in words]
    return fmean(len(a ^ b) / len(a | b) for a, b in combinations(pairs, 2))


def _holding(store: RolloutStore, numbers: Numbers, text: str) -> np.ndarray:
    condition, values = holding(text)
    ids = store.query(f"SELECT id FROM rollouts WHERE {condition}", **values)["id"].to_numpy()
    return np.isin(numbers.id, ids)


def _matches(store: RolloutStore, numbers: Numbers, text: str, found: np.ndarray) -> Matches:
    rows = np.flatnonzero(found)
    shown = rows[np.unique(np.linspace(0, len(rows) - 1, min(_EXAMPLES, len(rows))).astype(int))]
    examples = []
    for row, completion in zip(shown, _completions(store, numbers.id[shown]), strict=True):
        start = max(0, completion.find(text) - _CONTEXT)
        around = completion[start : start + len(text) + 2 * _CONTEXT]
        examples.append(f"Step {numbers.step[row]}: {'... ' * bool(start)}{around}")
    start, end = (found[numbers.quarters[n]].mean() for n in (0, -1))
    advantage = _mean(numbers.advantage[found])
    return Matches(
        text=text, rate=Change(start=start, end=end), advantage=advantage, examples=examples
    )
