"""What `data split` does: clean the rows, apply the requested filters, and hold some out."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from rewardsmith.core.formatting import listed
from rewardsmith.core.types import Preference, message_text
from rewardsmith.data.clean import clean
from rewardsmith.data.faults import ROW_FAULTS, RowIndex
from rewardsmith.data.lengths import fit
from rewardsmith.data.options import SplitOptions
from rewardsmith.data.split import split_by_prompt
from rewardsmith.errors import InputError

if TYPE_CHECKING:
    from rewardsmith.backend.text.encoder import Encoder

Predicate = Callable[[Preference], bool]


def prepare_split(
    rows: list[Preference], options: SplitOptions, encoder: "Encoder | None"
) -> tuple[list[Preference], list[Preference], dict[str, int]]:
    """The training rows, the held-out rows, and how many were removed for each reason."""
    rows, removed = clean(rows)
    for reason, is_unwanted in _filters(rows, options):
        kept = [row for row in rows if not is_unwanted(row)]
        removed[reason], rows = len(rows) - len(kept), kept
    if encoder:
        rows, unusable = _fitting(rows, encoder)
        removed |= unusable
    size = options.eval_size
    if size >= len(rows) > 1:
        raise InputError(f"--eval-size is {size:g}, but {len(rows):,} rows remain. Lower it.")
    count = max(1, round(size * len(rows) if size < 1 else size))
    train, held_out = split_by_prompt(rows, count, options.seed)
    if not held_out:
        raise InputError(
            f"Splitting needs two different prompts, and the {len(rows):,} rows that remain "
            f"have fewer (removed: {listed(removed)}). Add rows, or remove fewer."
        )
    return train, held_out, removed


def _fitting(rows: list[Preference], encoder: "Encoder") -> tuple[list[Preference], Counter[str]]:
    """The rows that `fit` keeps, without their ids, and how many it drops for each cause."""
    kept, removed = list[Preference](), Counter(over_length=0)
    for fitted in (fit([row], encoder) for row in rows):
        kept += [usable for usable, _ in fitted.rows]
        if not fitted.rows:
            removed[next(iter(fitted.unusable), "over_length")] += 1
    return kept, removed


def _filters(rows: Sequence[Preference], options: SplitOptions) -> Iterator[tuple[str, Predicate]]:
    yield from ((code, predicate) for code, predicate in ROW_FAULTS.items() if code in options.drop)
    finders = {"contradiction": RowIndex.contradictions, "near_duplicate": RowIndex.near_duplicates}
    if codes := [code for code in finders if code in options.drop]:
        index = RowIndex()
        for row in rows:
            index.add(row, row)
        for code in codes:
            yield code, _is_among([rows[number] for number in finders[code](index)[:, 0]])
    if options.drop_pattern:
        yield "pattern", _matches_any(options.drop_pattern)
    if options.language:
        yield "language", _is_not_in([code.lower() for code in options.language])


def _texts(row: Preference) -> list[str]:
    return [*map(message_text, row.task.messages), *row.texts]


def _is_among(rows: Sequence[Preference]) -> Predicate:
    identities = set(map(id, rows))
    return lambda row: id(row) in identities


def _matches_any(patterns: Sequence[str]) -> Predicate:
    return lambda row: any(re.search(pattern, text) for pattern in patterns for text in _texts(row))


def _is_not_in(languages: Sequence[str]) -> Predicate:
    import py3langid

    known = sorted(code for code, _ in py3langid.rank("text"))
    if unknown := [code for code in languages if code not in known]:
        raise InputError(f"--language can't be '{unknown[0]}'. It takes {', '.join(known)}.")
    return lambda row: py3langid.classify(" ".join(_texts(row))[-4000:])[0] not in languages
