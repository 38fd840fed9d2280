import re

FILLER = "it of in on now currently located scheduled for"


def reward(completions: list[str], question: list[str], answer: list[str]) -> list[bool]:
    return list(map(states_answer, completions, question, answer))


def states_answer(text: str, question: str, answer: str) -> bool:
    """A sentence that adds only the answer to the question's words."""
    known = re.findall(r"\w+", f"{question} {FILLER}".lower())
    words = re.findall(r"\w+", text.lower())
    added = [word for word in words if word not in known]
    return added == [answer.lower()] and "is" in words and text.endswith(".")
