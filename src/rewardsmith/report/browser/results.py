"""One page of the selected rollouts: as a list, in their groups, or by prompt."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from rewardsmith.data.logs.rollout import Rollout, rollouts_of
from rewardsmith.data.logs.store import RolloutStore
from rewardsmith.report.browser.selection import ADVANTAGE, matched_texts
from rewardsmith.report.browser.view import ORDERS, View

PAGE_SIZES = {"rollouts": 25, "groups": 8, "prompts": 50}
_GROUP_MEMBERS, _EXPORTED_AT_ONCE = 64, 1000


@dataclass
class Card:
    id: int
    rollout: Rollout
    advantage: float | None
    is_selected: bool
    copies: int = 1
    """How many responses in its group are the same."""


@dataclass(frozen=True)
class Item:
    """A rollout, a group or a prompt."""

    cards: list[Card]
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def first(self) -> Rollout:
        return self.cards[0].rollout

    @property
    def shared_columns(self) -> dict[str, Any]:
        """Those that are the same in every card, such as a group's reference answer."""
        return {
            name: value
            for name, value in self.first.columns.items()
            if name not in self.first.parts
            and all(card.rollout.columns.get(name) == value for card in self.cards)
        }


class Results:
    def __init__(self, store: RolloutStore, view: View, selection: pa.Table) -> None:
        self._store, self._view = store, view
        first, last = view.step_range()
        self._selected = store.query(
            "FROM selection WHERE step BETWEEN $first AND $last "
            'AND ($only IS NULL OR "group" = $only)',
            selection=selection,
            first=first,
            last=last,
            only=view.group,
        )
        self.totals = self._rows("""
            SELECT count(*) AS rollouts, count(DISTINCT prompt_id) AS prompts,
                count(DISTINCT (step, "group")) FILTER ("group" IS NOT NULL) AS groups,
                avg(reward) AS reward, avg(advantage) AS advantage
            FROM selected
        """)[0]
        self.marks: list[str] = []
        self.pages = -(-self.totals[view.show] // PAGE_SIZES[view.show])

    def items(self) -> list[Item]:
        listers = {"rollouts": self._rollouts, "groups": self._groups, "prompts": self._prompts}
        return listers[self._view.show]()

    def exported(self) -> Iterator[str]:
        """Every selected rollout as a line of JSON, in the log's order."""
        ids = self._selected["id"].sort().to_pylist()
        for start in range(0, len(ids), _EXPORTED_AT_ONCE):
            for rollout in rollouts_of(self._fetch(ids[start : start + _EXPORTED_AT_ONCE])):
                row = {
                    "step": rollout.step,
                    "prompt": rollout.transcript.task.prompt,
                    "completion": rollout.transcript.response,
                    "reward": rollout.reward,
                    "advantage": rollout.advantage,
                    "finished": rollout.finished,
                }
                logged = {name: value for name, value in row.items() if value is not None}
                for name, value in rollout.columns.items():
                    if logged.setdefault(name, value) != value:
                        logged[f"columns.{name}"] = value
                yield json.dumps(logged, ensure_ascii=False) + "\n"

    def _rollouts(self) -> list[Item]:
        ids = [row["id"] for row in self._page("FROM selected", "id")]
        cards = self._cards(ids)
        return [Item([cards[id]]) for id in ids if id in cards]

    def _groups(self) -> list[Item]:
        page = self._page(
            """
            SELECT step, "group", min(id) AS id, avg(reward) AS reward,
                avg(advantage) AS advantage, avg(characters) AS characters
            FROM selected WHERE "group" IS NOT NULL GROUP BY ALL
            """,
            'step, "group"',
        )
        if not page:
            return []
        groups = self._rows(
            f"""
            SELECT step, "group", count(*) AS size, avg(reward) AS mean,
                min(reward) = max(reward) AND count(reward) > 1 AS is_flat,
                list(id ORDER BY reward DESC, id)[:{_GROUP_MEMBERS}] AS ids, any_value(n) AS n
            FROM rollouts JOIN page USING (step, "group") GROUP BY step, "group" ORDER BY n
            """,
            page=pa.Table.from_pylist([{"n": n, **row} for n, row in enumerate(page)]),
        )
        cards = self._cards([id for group in groups for id in group["ids"]])
        members = ([cards[id] for id in group["ids"] if id in cards] for group in groups)
        return [Item(_merged(each), g) for each, g in zip(members, groups, strict=True) if each]

    def _prompts(self) -> list[Item]:
        page = self._page(
            """
            SELECT prompt_id, min(id) AS id, sum(n)::BIGINT AS rollouts, count(*) AS steps,
                max(at_step) AS step, arg_min(mean, at_step) AS first,
                arg_max(mean, at_step) AS last, weighted_avg(mean, scored) AS reward,
                weighted_avg(advantage, n) AS advantage, weighted_avg(characters, n) AS characters
            FROM (
                SELECT prompt_id, step AS at_step, min(id) AS id, count(*) AS n,
                    count(reward) AS scored, avg(reward) AS mean, avg(advantage) AS advantage,
                    avg(characters) AS characters
                FROM selected WHERE prompt_id IS NOT NULL GROUP BY ALL
            ) GROUP BY prompt_id
            """,
            "*",
        )
        cards = self._cards([row["id"] for row in page])
        return [Item([cards[row["id"]]], row) for row in page if row["id"] in cards]

    def _page(self, sql: str, columns: str) -> list[dict[str, Any]]:
        size, view = PAGE_SIZES[self._view.show], self._view
        return self._rows(
            f"SELECT {columns} FROM ({sql}) ORDER BY {ORDERS[view.sort]}, id "
            "LIMIT $size OFFSET $skip",
            size=size,
            skip=size * (view.page - 1),
        )

    def _rows(self, sql: str, **values: Any) -> list[dict[str, Any]]:
        return self._store.query(sql, selected=self._selected, **values).to_pylist()

    def _fetch(self, ids: Sequence[int]) -> pa.Table:
        sql = f"""
            SELECT rollouts.*, {ADVANTAGE} AS shown_advantage
            FROM rollouts LEFT JOIN groups USING (step, "group") WHERE id IN $ids ORDER BY id
        """
        return self._store.query(sql, ids=list(ids))

    def _cards(self, ids: Sequence[int]) -> dict[int, Card]:
        """A live run's file may have been replaced since the selection, so some may be missing."""
        table = self._fetch(ids)
        self.marks = matched_texts(self._store, self._view, table)
        rows = self._rows(
            "SELECT id, shown_advantage, id IN (SELECT id FROM selected) FROM shown ORDER BY id",
            shown=table,
        )
        cards = zip(map(dict.values, rows), rollouts_of(table), strict=True)
        return {id: Card(id, rollout, *figures) for (id, *figures), rollout in cards}


def _merged(cards: Sequence[Card]) -> list[Card]:
    distinct: dict[str, Card] = {}
    for card in cards:
        if (kept := distinct.setdefault(repr(card.rollout), card)) is not card:
            kept.copies += 1
    return list(distinct.values())
