"""The data as a model will see it: what training would drop, and the tokens themselves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING

from rewardsmith.audit.data.results import DataFinding, LengthLimit, Piece, ShownResponse
from rewardsmith.audit.data.survey import Occurrences
from rewardsmith.backend.text.inlining import inline_tools
from rewardsmith.backend.text.markup import added_special_ids
from rewardsmith.backend.text.refusal import Refused
from rewardsmith.core.types import Preference, Task, Transcript, as_messages, message_text
from rewardsmith.data.lengths import Fitted

if TYPE_CHECKING:
    from rewardsmith.backend.text.encoder import Encoder

_CHARACTERS_A_TOKEN = 4


def measure_limit(
    rows: Sequence[Preference], encoder: "Encoder | None", model: str | None, max_length: int
) -> tuple[LengthLimit, list[DataFinding]]:
    """What training would drop. With no encoder, tokens are estimated from characters."""
    fitted, over = Fitted(), Occurrences()
    unusable: dict[str, Occurrences] = defaultdict(Occurrences)
    for row in rows:
        if encoder:
            before = fitted.unusable.copy()
            lengths = [len(encoded) for encoded in fitted.add(row, encoder).values()]
            for code in fitted.unusable - before:
                unusable[code].add(row.origin, row.texts[0])
        else:
            fitted.count(row, lengths := _estimated_lengths(row), max_length)
        if max(lengths, default=0) > max_length:
            over.add(row.origin, f"{max(lengths):,} tokens")
    limit = LengthLimit(
        model=model,
        max_length=max_length,
        pairs=fitted.pairs_total,
        dropped=fitted.pairs_dropped,
        dropped_share=fitted.pairs_dropped / max(1, fitted.pairs_total),
        chosen_too_long=fitted.chosen_too_long,
        rejected_too_long=fitted.rejected_too_long,
        length_for_95=fitted.length_for_95,
    )
    findings = [
        DataFinding(
            **dict(found), count=fitted.unusable[found.code], examples=unusable[found.code].examples
        )
        for found in fitted.findings()
    ]
    return limit, [*findings, _finding(limit, over)] if limit.dropped else findings


def _estimated_lengths(row: Preference) -> list[int]:
    prompt = len(row.task.text)
    return [(prompt + len(text)) // _CHARACTERS_A_TOKEN + 1 for text in row.texts]


def _finding(limit: LengthLimit, over: Occurrences) -> DataFinding:
    chosen, rejected = limit.chosen_too_long, limit.rejected_too_long
    uneven = abs(chosen - rejected) > max(5, 0.05 * limit.pairs)
    skew = " That is uneven, so the pairs that remain are skewed in length." if uneven else ""
    remedy = f"--max-length {limit.length_for_95} keeps 95% of the pairs. No response is ever cut."
    return DataFinding(
        code="over_length",
        severity="warn" if limit.dropped_share > 0.15 or uneven else "info",
        message=f"A limit of {limit.max_length:,} tokens drops {limit.dropped:,} of "
        f"{limit.pairs:,} pairs ({limit.dropped_share:.0%}). The chosen response is too long in "
        f"{chosen:,} and the rejected one in {rejected:,}.{skew}",
        remedy=remedy + ("" if limit.model else " This is an estimate: pass --model for a count."),
        count=limit.dropped,
        examples=over.examples,
    )


def as_seen(row: Preference, encoder: "Encoder | None") -> Iterator[ShownResponse]:
    """Each of a row's responses inside its whole conversation."""
    for place, response in enumerate(row.responses):
        ids: Sequence[int] = []
        pieces = _spelled(response)
        # A refusal has a finding of its own, and the row is shown as it was read.
        with suppress(Refused):
            if encoder:
                ids = encoder.encode(response).ids
                pieces = _decoded(row.task, ids, encoder)
        yield ShownResponse(
            origin=row.origin,
            rank=row.ranks[place] if row.ranks else None,
            tokens=len(ids) or None,
            too_long=bool(encoder and len(ids) > encoder.max_length),
            pieces=pieces,
        )


def _spelled(response: Transcript) -> list[Piece]:
    messages = inline_tools(as_messages(response.task.prompt))
    turns = "".join(f"{turn['role']}: {message_text(turn)}\n" for turn in messages)
    prompt = Piece(kind="text", text=f"{turns}assistant: ")
    return [prompt, Piece(kind="prompt_end"), Piece(kind="text", text=response.text)]


def _decoded(task: Task, ids: Sequence[int], encoder: "Encoder") -> list[Piece]:
    from rewardsmith.backend.text.encoder import shared_prefix_length

    # The response starts where two unlike responses would part from it.
    unlike = [encoder.encode(Transcript.of(task, text)).ids for text in ("A", "7")]
    end = shared_prefix_length([ids, *unlike])
    return [*_pieces(ids[:end], encoder), Piece(kind="prompt_end"), *_pieces(ids[end:], encoder)]


def _pieces(ids: Sequence[int], encoder: "Encoder") -> Iterator[Piece]:
    tokenizer = encoder.tokenizer
    special = {*added_special_ids(tokenizer), *tokenizer.all_special_ids}
    for is_special, run in groupby(ids, special.__contains__):
        if is_special:
            yield from (Piece(kind="special", text=tokenizer.decode([each])) for each in run)
        else:
            text = tokenizer.decode(list(run), clean_up_tokenization_spaces=False)
            yield Piece(kind="text", text=text)
