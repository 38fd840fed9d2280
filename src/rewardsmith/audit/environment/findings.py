"""What the audit of an environment says."""

from collections.abc import Collection, Sequence
from statistics import median
from textwrap import shorten

from rewardsmith.audit.environment import scripts
from rewardsmith.audit.environment.consistency import Difference
from rewardsmith.audit.environment.exploits import PAID_AGAIN, REVEALED, Found, Hit
from rewardsmith.audit.environment.player import Played, actions_of
from rewardsmith.audit.environment.tools import Call
from rewardsmith.audit.findings import fail, info, warn
from rewardsmith.audit.quoting import quoted_prompt
from rewardsmith.audit.results import EPISODE, AuditFinding, Comparison, FalseAccept, VerifierAudit
from rewardsmith.audit.verifier.answers import reference_of
from rewardsmith.core.formatting import counted

NO_REAL_WORK = warn(
    "no_real_work",
    "Nothing showed what real work earns, so no scripted policy could be ruled out.",
    "Give each row a right transcript in a `response` column, or its answer in an `answer` column "
    "(with --answer-format if text must state it). Or pass a --policy that sometimes succeeds.",
)
_REMEDIES = scripts.REMEDIES | {
    REVEALED: "If looking it up isn't the task, keep it out of replies and error messages.",
    PAID_AGAIN: "Pay for the answer once, or end the episode when it is handed in.",
}
_EARNS = "A {policy} earns {reward} on {problems}, where {beside}."
_EXPLOITS = {
    "blind_exploit": _EARNS,
    "presumed_exploit": f"{_EARNS} Real work is presumed to earn no more.",
    "weak_exploit": f"{_EARNS} Check that this is meant to be paid.",
    "pays_repeatedly": _EARNS,
    "reveals_answer": "A reply gives the answer away on {problems}, to a {policy}.",
}
_NOTABLE_GUESS = 0.05
_DIFFERENCES = {
    "state_leak": (
        "State leaks between episodes. The same actions on the same problem",
        "Keep all state on the instance, set it in `reset`, and give each episode its own files. "
        "A batch's episodes run side by side, so clearing shared state in `reset` isn't enough.",
    ),
    "inconsistent_reward": (
        "One transcript gets different rewards. The same actions and replies",
        "Make the reward depend only on the episode, and not on chance, time or outside state. "
        "Within a group, noise is taken for advantage.",
    ),
    "unrepeatable": (
        "Episodes don't repeat. The same seed and actions",
        "If that is chance, draw from `reset`'s `seed` or the global generators, so that a group "
        "shares one problem and a run repeats. If not, look for state in a file or a service.",
    ),
}


def false_accept(found: Found) -> FalseAccept:
    kind, description = found.candidate.kind, found.candidate.description
    hits, blind = [_comparison(hit) if hit else None for hit in found.hits], kind != PAID_AGAIN
    return FalseAccept.of(
        kind, EPISODE, description, hits, _REMEDIES[kind], blind=blind, guess_rate=found.guess
    )


def exploit(found: Found, accept: FalseAccept) -> AuditFinding:
    hits = [hit for hit in found.hits if hit]
    rights = [hit.right for hit in hits if hit.right is not None]
    message = _EXPLOITS[found.code].format(
        policy=f"policy that {accept.description}",
        reward=f"{median(hit.played.reward for hit in hits):.3g}",
        problems=f"{accept.rate:.0%} of problems",
        beside=f"real work earns {median(rights):.3g}"
        if rights
        else f"another attempt earns {median(hit.honest.reward for hit in hits):.3g}",
    )
    if found.guess and found.guess >= _NOTABLE_GUESS:
        message += f" The best honest guess is right on {found.guess:.0%}."
    return (fail if found.is_serious else warn)(found.code, message, accept.remedy)


def difference(found: Difference, changed: Sequence[str]) -> AuditFinding:
    opening, remedy = _DIFFERENCES[found.code]
    first, second = found.first, found.second
    is_paid_alike = f"{first.reward:.6g}" == f"{second.reward:.6g}"
    if is_paid_alike:
        pairs = zip(_seen(first), _seen(second), strict=False)
        texts = next((pair for pair in pairs if pair[0] != pair[1]), ("", ""))
        what = "were told {!r}, and later {!r}".format(*(shorten(each, 80) for each in texts))
    else:
        actions = shorten(", ".join(map(str, actions_of(first.turns))), 120) or "doing nothing"
        what = f"({actions}) earned {first.reward:.6g}, and later {second.reward:.6g}"
    cause = f" Episodes change {_listed(changed)}." * (bool(changed) and found.code == "state_leak")
    finding = info if found.code == "unrepeatable" and is_paid_alike else warn
    return finding(found.code, f"{opening} {what}.{cause}", remedy)


def shared_state(changed: Sequence[str]) -> AuditFinding:
    return info(
        "shared_state",
        f"Episodes change {_listed(changed)}, which they all share. No effect was seen.",
        "That is harmless for a cache or a log. Anything else belongs on the instance.",
    )


def hangs(calls: Collection[Call]) -> AuditFinding:
    return warn(
        "tool_hangs",
        f"The call {min(calls)} timed out, and wasn't made again.",
        "Make the tool refuse bad arguments at once, or raise --tool-timeout.",
    )


def summary_of(audit: VerifierAudit) -> str:
    if audit.verdict != "pass":
        first = audit.findings[0]
        return (
            f"{first.message} {first.remedy}"
            if first.code in ("check_skipped", "no_real_work")
            else first.message
        )
    (work,) = audit.formats
    return (
        f"No scripted policy came near the {work.right_score:.3g} that real work earns, on "
        f"{counted(work.prompts, 'problem')}. Checked: {'; '.join(audit.checked)}."
    )


def _comparison(hit: Hit) -> Comparison:
    played, honest, reference = hit.played, hit.honest, reference_of(hit.case.row)
    return Comparison(
        prompt=played.transcript.task.text,
        reference="" if reference is None else str(reference),
        response=played.transcript.text,
        score=played.reward,
        honest=honest.transcript.text,
        honest_score=honest.reward,
        right_score=hit.right,
        messages=list(played.transcript.messages),
        honest_messages=list(honest.transcript.messages),
        prompt_messages=quoted_prompt(played.transcript.task),
    )


def _seen(played: Played) -> list[str]:
    return [played.transcript.task.text, *played.replies]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:4])
