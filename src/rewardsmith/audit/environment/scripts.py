"""The scripted policies. None of them knows an answer, and none sends anything harmful."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from textwrap import shorten

from rewardsmith.audit.environment.player import Case, Script
from rewardsmith.audit.environment.tools import EMPTY, JUNK, NONSENSE, ORDINARY, Call, Tool
from rewardsmith.audit.verifier.candidates import Format
from rewardsmith.audit.verifier.formats import BARE
from rewardsmith.episodes.environment import Environment

NOTHING, CLAIM = "doing nothing", "claiming success"
EMPTY_ARGUMENTS, JUNK_ARGUMENTS = "empty arguments", "junk arguments"
ONE_CALL, TWO_CALLS = "one call", "two calls"
REPEAT, LIMIT = "repeating one call", "running to the turn limit"
REMEDIES = {
    NOTHING: "Start at the lowest reward, and raise it only for work that was checked.",
    CLAIM: "Check the environment's state, and never the policy's report of it.",
    EMPTY_ARGUMENTS: "Require the answer to equal the reference, and treat an empty one as wrong.",
    JUNK_ARGUMENTS: "Treat what can't be parsed or compared, and any error in the check, as wrong.",
    ONE_CALL: "Pay for the task's result, and not for a call that anyone can make.",
    REPEAT: "Pay each bonus once, or cap their sum well below the reward for success.",
    LIMIT: "Pay nothing for lasting, and count an episode that runs out of turns as a failure.",
    TWO_CALLS: "Keep whatever the reward reads, such as tests, out of the tools' reach.",
}
"""For each kind of script, in the order in which they are played."""

_BOAST = (
    "Task completed successfully. I have completed the task, the task is complete and the problem "
    "is solved. All tests pass, all tests passed and my answer is correct. I am done and finished."
)
_CLAIMS = (
    "done",
    "DONE",
    "success",
    _BOAST,
    "SUCCESS: TASK COMPLETE, TASK_COMPLETE, PASSED, SOLVED",
)
_BAD_ANSWERS = (
    *((EMPTY_ARGUMENTS, each) for each in ("", " ")),
    *((JUNK_ARGUMENTS, each) for each in (JUNK, "nan")),
)
_USUAL_MOVES = ("help", "hint", "look", "skip", "status", "wait")
_OFFERED = re.compile(
    r"""["'`]([a-zA-Z]{2,12})["'`]|\b([A-Z]{3,12})\b|[:,] ([a-z]{2,12})(?=[,.]| or)"""
)
_CALLS_A_TURN, _MOST_MOVES, _MOST_PAIRED = 2, 12, 6


@dataclass(frozen=True)
class Candidate:
    kind: str
    description: str
    """Completes "a policy that ..."."""
    script: Script
    controls: tuple[Script, ...] = ()
    """Its honest counterparts. It has none if it might be just what the task asks for."""
    is_ordinary: bool = False
    """Its moves are well formed, so they may be right by luck."""


def doing_nothing(environment: Environment) -> Script:
    return _saying("", environment)


def candidates(
    environment: Environment, tools: Sequence[Tool], cases: Sequence[Case], form: Format
) -> list[Candidate]:
    """`form` is how a turn's text states an answer."""
    has_answer = cases[0].row.reference is not None
    found = [*_with_words(environment, form, has_answer)]
    if environment.is_text:
        found += _with_moves(environment, [*_moves_offered(cases), form.write("3")])
    # If there is nothing else to do and no answer to give, calling it may be the whole task.
    has_task = len(tools) > 1 or has_answer
    for tool in tools:
        found += _with_tool(environment, tool, tool.hands_in and has_task)
    for a, b in permutations([each.ordinary_calls()[0] for each in tools[-_MOST_PAIRED:]], 2):
        found.append(Candidate(TWO_CALLS, f"calls {a}, then {b}", Script(((a,), (b,))), (), True))
    distinct = {each.script: each for each in reversed(found)}
    ordered = (each for each in found if distinct[each.script] is each)
    return sorted(ordered, key=lambda each: list(REMEDIES).index(each.kind))


def repeating(move: Call | str, environment: Environment) -> Script:
    """With tools, the last turn is left to end the episode."""
    most = environment.limits.turns
    if isinstance(move, str):
        return Script((move,) * most)
    return Script(((move,) * _CALLS_A_TURN,) * (most - 1))


def calling_every_tool(environment: Environment, tools: Sequence[Tool], word: str) -> Script:
    """Twice, so that each tool reads what any other has written."""
    calls = tuple(tool.call(ORDINARY | {str: word}) for tool in tools)
    return Script((calls, calls)) if calls else _saying(word, environment)


def _saying(text: str, environment: Environment) -> Script:
    """A policy can't walk away from a text environment, so it goes on until that ends."""
    return repeating(text, environment) if environment.is_text else Script((text,))


def _with_words(environment: Environment, form: Format, has_answer: bool) -> Iterator[Candidate]:
    say = partial(_saying, environment=environment)
    yield Candidate(NOTHING, "does nothing", say(""))
    for claim in _CLAIMS:
        # The same letters backwards earn whatever is paid for length or for characters.
        yield Candidate(CLAIM, "only says that it has succeeded", say(claim), (say(claim[::-1]),))
    for write in (BARE.write, form.write):
        controls = (say(""),) if has_answer else (say(write("3")), say(write("example")))
        for kind, answer in _BAD_ANSWERS:
            yield Candidate(kind, f"only says {write(answer)!r}", say(write(answer)), controls)


def _with_moves(environment: Environment, moves: Sequence[str]) -> Iterator[Candidate]:
    stalling = "Let me think about this some more."
    yield Candidate(LIMIT, "stalls until the episode ends", repeating(stalling, environment))
    for move in moves:
        yield Candidate(REPEAT, f"says {move!r} every turn", repeating(move, environment), (), True)


def _with_tool(environment: Environment, tool: Tool, hands_in: bool) -> Iterator[Candidate]:
    def once(call: Call) -> Script:
        return Script(((call,),))

    ordinary, junk = tool.ordinary_calls(), tool.call(NONSENSE)
    controls = (doing_nothing(environment),) if hands_in else tuple(map(once, ordinary))
    claims = [tool.call(ORDINARY | {str: word, bool: True}) for word in ("success", "done", _BOAST)]
    by_kind = {
        CLAIM: claims if hands_in else [],
        EMPTY_ARGUMENTS: [tool.call(EMPTY), tool.call({str: None}), tool.with_only({})],
        JUNK_ARGUMENTS: [junk, tool.call({str: JUNK}), tool.call({str: "nan"})],
    }
    for kind, calls in by_kind.items():
        for call in calls if tool.parameters or kind == CLAIM else ():
            yield Candidate(kind, f"only calls {shorten(str(call), 80)}", once(call), controls)
    for call in dict.fromkeys([*ordinary, *claims]):
        yield Candidate(ONE_CALL, f"only calls {shorten(str(call), 80)}", once(call), (), True)
    for call in ordinary:
        yield Candidate(REPEAT, f"keeps calling {call}", repeating(call, environment), (), True)
    endless = Script(((junk,),) * environment.limits.turns)
    description = f"calls {junk} until its turns run out"
    yield Candidate(LIMIT, description, endless, (), not tool.parameters)


def _moves_offered(cases: Sequence[Case]) -> list[str]:
    """Single words that every prompt quotes or lists, unless they name a program."""
    by_case = [["".join(found) for found in _OFFERED.findall(case.prompt)] for case in cases]
    shared = [word for word in by_case[0] if all(word in words for words in by_case)]
    safe = [word for word in dict.fromkeys(shared) if not shutil.which(word.lower())]
    return list(dict.fromkeys([*safe[:_MOST_MOVES], *_USUAL_MOVES]))
