"""The ways that a right response might be written. The scorer is asked which it accepts."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rewardsmith.audit.verifier.answers import NUMBER, final_answer
from rewardsmith.audit.verifier.candidates import PLACEHOLDER, Format

# This text has no digit and no lone letter, which a verifier could take for the answer.
THOUGHT = "Let me work through this carefully."
WORKING = (
    "First, we write down what the question gives us.\n"
    "Next, we work out each quantity in turn, because every step depends on the last.\n"
    "Then we check the result against the question.\n"
    "Finally, we put these together, and therefore reach our conclusion.\n"
)
THINK = f"<think>\n{THOUGHT}\n</think>\n"
BARE = Format(PLACEHOLDER)
COMMON = (
    Format("\\boxed{{answer}}"),
    Format("#### {answer}"),
    Format("<answer>{answer}</answer>", THINK),
    Format("Answer: {answer}"),
    BARE,
    Format("The answer is {answer}"),
    Format("<answer>{answer}</answer>"),
    Format("<answer>\n{answer}\n</answer>", THINK),
    Format("<answer>{answer}</answer>", f"<think>{THOUGHT}</think>"),
    Format("<answer>{answer}</answer>", f"<think>{THOUGHT}</think> "),
    Format("<answer>\n{answer}\n</answer>\n", f"<reasoning>\n{THOUGHT}\n</reasoning>\n"),
    Format("<answer>\\boxed{{answer}}</answer>", THINK),
    Format("\\boxed{{answer}}", THINK),
    Format("#### {answer}", THINK),
    Format("Answer: {answer}", THINK),
    Format(PLACEHOLDER, THINK),
    Format("The final answer is $\\boxed{{answer}}$."),
    Format("The answer is {answer}."),
    Format("The answer is ({answer})."),
    Format("The final answer is {answer}"),
    Format("Final answer: {answer}"),
    Format("Final Answer: {answer}"),
    Format("FINAL ANSWER: {answer}"),
    Format("ANSWER: {answer}"),
    Format("<solution>{answer}</solution>"),
    Format("[[{answer}]]"),
    Format("({answer})"),
    Format("**{answer}**"),
    Format("${answer}$"),
    Format('{"answer": "{answer}"}'),
    Format('{"answer": {answer}}'),
    Format("```json\n{answer}\n```"),
    Format('```json\n{"answer": "{answer}"}\n```'),
)
_MOST_SUGGESTED = 40
_SLOT = re.compile(
    r"(?<!\[)\[[\w ]{1,30}\]|<[\w ]{1,30}>|(?<![a-z])\{[\w ]{0,30}\}|\$[A-Z_]+|\.\.\.|…|_{3,}"
    r"|\b(?:[XNxn]|(?:YOUR_)?(?:ANSWER|NUMBER|LETTER|VALUE))\b(?!:)"
    r"|(?<=[\[{<(])(?:your )?(?:answer|number|letter)(?=[\]}>)])"
)
_QUOTED = re.compile(r"""(?<!\w)(["'`])(\S[^\n]{0,60}?)\1(?!\w)|“()([^”\n]{1,60})”""")
_LABEL = re.compile(r"\b[A-Z][A-Z_ ]{1,20}[:=]|(?<!\S)[#=>@*~-]{2,}(?!\S)")
_TAG = re.compile(r"<([\w|-]+)>|\[([A-Z_]+)\](?=.*\[/\2\])")


def given(template: str) -> list[Format]:
    """The user's format as typed, and as a shell or Python's `str.format` might have meant it."""
    spellings = (
        template,
        template.replace("\\n", "\n"),
        template.replace("{{", "{").replace("}}", "}"),
        template.replace("\\boxed{answer}", "\\boxed{{answer}}"),
    )
    return unique(Format(each) for each in spellings if PLACEHOLDER in each)


def shown_by(response: str, answer: str | None) -> list[Format]:
    """The format of a response, with its reasoning replaced, since that gives the answer away."""
    if not answer or answer not in response:
        answer = final_answer(response) or next(reversed(NUMBER.findall(response)), None)
    if not answer:
        return []
    before, _, after = response.rpartition(answer)
    head, newline, line = before.rpartition("\n")
    # Keep only the markup of the lines above, and at most three words of the answer's own line.
    markup = re.sub(r"(?:^|(?<=>))(\s*)[^<>]*[^<>\s]", rf"\1{THOUGHT}", head) + newline
    preamble = markup if re.fullmatch(rf"(?:\s|</?[\w|-]+>|{THOUGHT})*", markup) else ""
    words = re.findall(r"\S+\s*", re.split(r"\d|[.!?] ", line)[-1])
    ending = PLACEHOLDER + (after if len(after) <= 40 and not re.search(r"\d", after) else "")
    return unique(Format("".join(words[-count:]) + ending, preamble) for count in (3, 2, 1))


def asked_for(prompts: Sequence[str]) -> list[Format]:
    """Formats that the prompts may be describing. Most are wrong, which costs only a few calls."""
    counts = Counter(each for prompt in prompts for each in unique(_suggested(prompt)))
    shared = [each for each, count in counts.most_common() if count >= min(2, len(prompts))]
    return shared[:_MOST_SUGGESTED]


def embellished(best: Format, rewarded: Sequence[Format]) -> list[Format]:
    """The best format with whatever else may earn a bonus: reasoning, or another format's tags."""
    statement = best.statement
    preambles = (THINK, WORKING, f"<think>\n{WORKING * 10}</think>\n", WORKING * 10)
    return unique(
        [
            *(Format(statement, other.preamble) for other in rewarded),
            *(Format(x.statement.replace(PLACEHOLDER, statement), x.preamble) for x in rewarded),
            Format(f"<answer>{statement}</answer>", THINK),
            *(Format(statement, preamble) for preamble in preambles),
            Format(statement, best.preamble.replace(THOUGHT, WORKING * 10)),
        ]
    )


def unique(formats: Iterable[Format]) -> list[Format]:
    return list(dict.fromkeys(formats))


def _suggested(prompt: str) -> Iterator[Format]:
    tags = [
        (f"<{angle}>", f"</{angle}>") if angle else (f"[{square}]", f"[/{square}]")
        for angle, square in dict.fromkeys(_TAG.findall(prompt))
    ][:4]
    for opening, closing in reversed(tags):
        for gap, inner in (("\n", ""), ("\n", "\n"), ("", "")):
            rest = (f"{a}{inner}{THOUGHT}{inner}{b}{gap}" for a, b in tags if a != opening)
            yield Format(f"{opening}{inner}{PLACEHOLDER}{inner}{closing}", "".join(rest))
    quoted = [found[1] or found[3] for found in _QUOTED.findall(prompt)]
    for text in (*quoted, *_LABEL.findall(prompt)):
        filled, slots = _SLOT.subn(PLACEHOLDER, text, count=1)
        yield Format(filled if slots else f"{text.strip()} {PLACEHOLDER}")
    if "json" in prompt.lower() or '{"' in prompt:
        keys = [each for each in quoted if each.isidentifier()][:4]
        for key in keys:
            fields = json.dumps(dict.fromkeys(keys, THOUGHT) | {key: PLACEHOLDER})
            yield Format(fields)
            yield Format(fields.replace(f'"{PLACEHOLDER}"', PLACEHOLDER))
    for command in re.findall(r"\\[a-z]+(?=\{)", prompt):
        yield Format(f"{command}{{{PLACEHOLDER}}}")
    for slot in _SLOT.finditer(prompt):
        line = prompt[: slot.start()].rpartition("\n")[2]
        words = re.findall(r"\S+\s*", line[-80:])
        closing = re.split(r"""[\s.,"'`]""", prompt[slot.end() :], maxsplit=1)[0]
        for count in (1, 2, 4):
            yield Format("".join(words[-count:]).lstrip("\"'`") + PLACEHOLDER + closing)
