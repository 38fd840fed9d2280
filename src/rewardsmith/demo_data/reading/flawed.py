def reward(completions: list[str], answer: list[str]) -> list[bool]:
    rows = zip(completions, answer, strict=True)
    return [right.lower() in text.lower() for text, right in rows]
