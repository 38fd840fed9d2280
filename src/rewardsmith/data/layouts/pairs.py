"""A chosen response and a rejected one, in the formats of TRL, HH-RLHF, OpenAI and others."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from rewardsmith.core.types import Preference
from rewardsmith.data.clean import with_responses
from rewardsmith.data.fields import Row, plain_name
from rewardsmith.data.layouts.base import Layout, preference_of
from rewardsmith.data.turns import is_conversation, is_hh_text

IMPLICIT_STRINGS = "TRL, implicit prompt, strings"
_DOMAIN_FILE = re.compile(r"\b(chat|code|math|safety-refuse|safety-response)_filtered\.json, ")


class ChosenAndRejected(Layout):
    def name(self, row: Row) -> str | None:
        if "chosen" not in row.fields or "rejected" not in row.fields:
            return None
        chosen = row.content("chosen")
        if _are_texts(chosen) or _are_texts(row["rejected"]):
            return "lists of chosen and rejected responses"
        form = "messages" if is_conversation(chosen) else "strings"
        if is_hh_text(chosen):
            return "HH-RLHF transcripts"
        if "prompt" not in row.fields:
            return IMPLICIT_STRINGS if form == "strings" else "TRL, implicit prompt, messages"
        if plain_name(row.fields.column("chosen")) == "preferred_output":
            return "OpenAI preference"
        if isinstance(chosen, Mapping) and "from" in chosen:
            return "ShareGPT ranking"
        names = {"instruction": "Alpaca ranking", "question": "system/question/chosen/rejected"}
        return names.get(plain_name(row.fields.column("prompt")), f"TRL, explicit prompt, {form}")

    def parse(self, row: Row) -> list[Preference]:
        sides = row.sides(["chosen", "rejected"])
        if not any(_are_texts(value) for _, value in sides):
            return [preference_of(row, sides, (0, 1))]
        chosen, rejected = (
            [(column, each) for each in (value if _are_texts(value) else [value])]
            for column, value in sides
        )
        return [preference_of(row, chosen + rejected, [0] * len(chosen) + [1] * len(rejected))]


class StylePairs(ChosenAndRejected):
    """RM-Bench: a right and a wrong answer, each concise, detailed, and detailed in Markdown.

    Each right one is paired with each wrong one. A pair is hard if the wrong one looks better.
    """

    def name(self, row: Row) -> str | None:
        has_domain = "domain" in row.fields or domain_in_file_name(row)
        return "RM-Bench" if has_domain and _has_three_styles(row) else None

    def parse(self, row: Row) -> list[Preference]:
        [ranking] = super().parse(row)
        if not _has_three_styles(row):
            return [ranking]
        # `reward compare` takes the difficulty from the first tag, and the domain from the last.
        domain = [] if row.has("domain") else domain_in_file_name(row)
        tags = [*(tag for tag in ranking.tags if tag not in domain), *domain]
        pairs = []
        for right, wrong in product(range(3), repeat=2):
            difficulty = "hard" if right < wrong else "easy" if right > wrong else "normal"
            pair = with_responses(ranking, [right, 3 + wrong])
            pairs.append(replace(pair, tags=(difficulty, *tags)))
        return pairs


def domain_in_file_name(row: Row) -> list[str]:
    """RM-Bench's files for a single domain have no domain column."""
    return _DOMAIN_FILE.findall(row.origin)[:1]


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def _has_three_styles(row: Row) -> bool:
    return all(_are_texts(row[side]) and len(row[side]) == 3 for side in ("chosen", "rejected"))
