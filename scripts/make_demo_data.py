"""Generate the demo's bundled data: python scripts/make_demo_data.py

distilgpt2 continues each opening three times. A sentiment classifier picks the most and the
least positive continuation, so the pairs are model-labelled.
"""

import json
import random
import re
from itertools import product
from pathlib import Path

from rewardsmith import policy_sample
from rewardsmith.core.types import Task, Transcript, values_of
from rewardsmith.pipelines.demo.sentiment import DATA, JUDGE, POLICY
from rewardsmith.scorers.load import load_scorer

SUBJECTS = [
    "film",
    "novel",
    "album",
    "concert",
    "play",
    "hotel",
    "restaurant",
    "cafe",
    "museum",
    "game",
    "phone",
    "laptop",
    "camera",
    "show",
    "finale",
    "sequel",
    "documentary",
    "lecture",
    "course",
    "tour",
    "flight",
    "festival",
    "meal",
    "pizza",
    "coffee",
    "soundtrack",
    "script",
    "story",
    "podcast",
    "app",
    "update",
    "website",
    "car",
    "bike",
    "apartment",
    "park",
    "beach",
    "city",
    "market",
    "bakery",
    "exhibition",
    "match",
    "party",
    "wedding",
    "trip",
    "weekend",
    "meeting",
    "interview",
    "workshop",
    "conference",
    "series",
    "comedy",
    "musical",
    "recipe",
    "soup",
    "cake",
    "garden",
    "library",
    "gym",
    "cruise",
    "ending",
    "cast",
    "band",
    "speech",
    "essay",
    "poem",
    "painting",
    "keyboard",
    "jacket",
    "sofa",
    "menu",
    "service",
    "room",
    "campsite",
    "hike",
    "class",
    "opera",
    "ballet",
    "diner",
    "zoo",
]
OPENINGS = (
    "The {} was",
    "I thought the {} was",
    "Honestly, this {} is",
    "After the {}, I felt",
    "My friends said the {}",
    "Critics have called the {}",
    "What struck me about the {} was",
    "Overall, the new {} seems",
    "In my opinion the {}",
    "Last year's {} turned out to be",
    "Looking back, that {} was",
    "Everyone agreed that the {}",
    "To sum up, the {} is",
    "For the money, this {}",
    "My first impression of the {}:",
    "The reviews say the {} is",
    "We talked about the {} and",
    "Compared with others, this {} feels",
    "Asked about the {}, she said it",
    "I expected the {} to be",
    "Their latest {} has",
    "As for the {}, it",
    "At first the {} looked",
    "One thing about this {} is that",
    "My sister found the {}",
    "By the end, the {} had become",
    "It is the kind of {} that",
    "Most people think the {}",
    "The verdict on the {} is",
    "A week later, the {} still",
)
PAIRS, SAMPLES, TOKENS = 1600, 3, 16
# Pairs closer than this in log-odds are dropped, since the classifier has no clear preference.
MIN_GAP = 2.0
PROFANITY = re.compile(r"fuck|shit|bitch|rape|porn|sex|nigg|fag|cunt|dick|slut|whore|retard", re.I)


def is_clean(text: str) -> bool:
    return text.isascii() and len(text.split()) >= 4 and not PROFANITY.search(text)


def main(folder: Path) -> None:
    prompts = [opening.format(subject) for opening, subject in product(OPENINGS, SUBJECTS)]
    random.Random(0).shuffle(prompts)
    (folder / "prompts.txt").write_text("".join(f"{prompt}\n" for prompt in prompts[PAIRS:]))

    rows = [{"prompt": prompt} for prompt in prompts[:PAIRS]]
    sampled = policy_sample(POLICY, prompts=rows, samples=SAMPLES, max_new_tokens=TOKENS)
    labeller = load_scorer(JUDGE)
    with (folder / "pairs.jsonl").open("w") as file:
        for row in sampled.rows:
            texts = [text for text in row.responses if is_clean(text)]
            task = Task.of(row.prompt)
            scores = values_of(labeller.score([Transcript.of(task, text) for text in texts]))
            ranked = sorted(zip(scores, texts, strict=True))
            if ranked and ranked[-1][0] - ranked[0][0] >= MIN_GAP:
                pair = {"prompt": row.prompt, "chosen": ranked[-1][1], "rejected": ranked[0][1]}
                file.write(json.dumps(pair) + "\n")


if __name__ == "__main__":
    main(DATA)
