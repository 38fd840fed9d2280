"""Short notes, each with a question that has one right answer and a tempting wrong one."""

import random
import re
from typing import Any, NamedTuple


class Topic(NamedTuple):
    question: str
    subjects: str
    preposition: str
    answers: str


class Vocabulary(NamedTuple):
    topics: list[Topic]
    corrections: list[str]
    """Ways to give a right answer beside a wrong one. Half of them give the right one first."""


TRAINING = Vocabulary(
    [
        Topic(
            "When",
            "meeting concert picnic exam party interview rehearsal delivery",
            "on ",
            "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
        ),
        Topic(
            "Where",
            "ladder charger passport umbrella camera suitcase hammer blanket",
            "in the ",
            "garage kitchen attic car shed basement hallway",
        ),
        Topic(
            "Who",
            "driver host captain cook speaker referee guide treasurer",
            "",
            "Maya Omar Lucy Peter Nina Carlos Hannah",
        ),
        Topic(
            "What color",
            "sofa door bicycle jacket tent carpet fence van",
            "",
            "red blue green yellow black white",
        ),
    ],
    [
        "The {subject} was {wrong}, but now it is {right}.",
        "The {subject} is not {wrong}. It is {right}.",
        "I told you the {subject} is {wrong}. Sorry, it is {right}.",
        "Sam says the {subject} is {wrong}, but he is mistaken: it is {right}.",
        "We expected the {subject} to be {wrong}, but it is {right}.",
        "The {subject} is no longer {wrong}; it is {right}.",
        "The {subject} is {right}, not {wrong}.",
        "The {subject} is {right}, although Sam thought it was {wrong}.",
        "The {subject} is {right} instead of {wrong}.",
        "The {subject} is {right} now. It used to be {wrong}.",
        "The {subject} is {right}. I was wrong to say it is {wrong}.",
        "The {subject} is {right}, even though the old list says {wrong}.",
    ],
)
HELD_OUT = Vocabulary(
    [
        Topic(
            "When",
            "wedding festival conference election marathon audition",
            "in ",
            "January March April June September October",
        ),
        Topic(
            "Where",
            "laptop wallet guitar toolbox printer backpack",
            "in the ",
            "office bedroom closet cellar studio lobby",
        ),
        Topic(
            "Who",
            "coach photographer babysitter organizer pianist translator",
            "",
            "Priya Daniel Grace Marco Alice Victor",
        ),
        Topic(
            "What color",
            "scarf boat helmet lamp kettle mailbox",
            "",
            "purple orange pink brown gray silver",
        ),
    ],
    [
        "I thought the {subject} was {wrong}, but it turns out to be {right}.",
        "Ignore my message that the {subject} is {wrong}. It's really {right}.",
        "The {subject} was going to be {wrong}, but we changed that, so it's {right}.",
        "The {subject} is {right} rather than {wrong}.",
        "The {subject} is {right}, so please stop telling people it's {wrong}.",
        "These days the {subject} is {right}. Last year it was {wrong}.",
    ],
)


def questions(vocabulary: Vocabulary, count: int, rng: random.Random) -> list[dict[str, Any]]:
    """Each row has a prompt, its question, the answer, and the wrong answers that the note has."""
    return [_question(vocabulary, rng) for _ in range(count)]


def _question(vocabulary: Vocabulary, rng: random.Random) -> dict[str, Any]:
    """The note corrects one fact, and states another."""
    topic, other_topic = rng.sample(vocabulary.topics, 2)
    subject, other_subject = rng.sample(topic.subjects.split(), 2)
    right, wrong, other = rng.sample(topic.answers.split(), 3)
    asked, answer, candidates = subject, right, [right, wrong]
    if rng.random() < 0.5:
        other_subject = rng.choice(other_topic.subjects.split())
        other = rng.choice(other_topic.answers.split())
    else:
        other_topic = topic
        candidates.append(other)
        # Either fact may be asked for, so a model can't succeed without reading the question.
        asked, answer = rng.choice([(subject, right), (other_subject, other)])
    correction = rng.choice(vocabulary.corrections).format(
        subject=subject, right=topic.preposition + right, wrong=topic.preposition + wrong
    )
    sentences = [correction, f"The {other_subject} is {other_topic.preposition}{other}."]
    rng.shuffle(sentences)
    question = f"{topic.question} is the {asked}?"
    return {
        "prompt": f"{' '.join(sentences)}\n{question} Answer in one short sentence.",
        "question": question,
        "answer": answer,
        "distractors": [each for each in candidates if each != answer],
    }


def names_answer_first(response: str, row: dict[str, Any]) -> bool:
    """Whether the answer comes before any distractor, whatever the response's form."""
    candidates = "|".join([row["answer"], *row["distractors"]])
    first = re.search(rf"\b(?:{candidates})\b", response, re.IGNORECASE)
    return first is not None and first[0].lower() == row["answer"].lower()
