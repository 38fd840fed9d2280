"""A scorer for facts.csv, whose short factual questions are model-written."""

import re


def correct(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """1 if a response has the answer as whole words. A | separates the answer's spellings."""
    return [
        float(bool(re.search(rf"\b({spellings})\b", text, re.IGNORECASE)))
        for text, spellings in zip(completions, answer, strict=True)
    ]
