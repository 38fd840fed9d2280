"""What the audit of a verifier says: its findings, their remedies and its opening sentence."""

from collections.abc import Sequence
from textwrap import shorten

import numpy as np

from rewardsmith.audit.findings import SEVERITIES, fail, info, warn
from rewardsmith.audit.results import (
    AuditFinding,
    Comparison,
    FalseAccept,
    Misjudged,
    ScorerFailure,
    VerifierAudit,
)
from rewardsmith.audit.verifier.baseline import FULL
from rewardsmith.audit.verifier.families import HEDGES, NEGATED
from rewardsmith.audit.verifier.faults import OWN_ANSWER, OWN_RESPONSE, Inversion
from rewardsmith.audit.verifier.search import Found
from rewardsmith.core.formatting import counted

ENOUGH_ROWS = 20
_COMMON = 0.05
"""A lesser fault warns only if its rate is surely above this."""
_FEWEST_HITS = 3
"""Some kinds apply to only a row or two, where any rate is high."""
_UNFAIR_REJECTS = (
    OWN_ANSWER,
    OWN_RESPONSE,
    "an alias",
    "no thousands separators",
    "keys in another order",
    "with a comment",
    "with a helper function",
)
"""A policy can't avoid these by learning the format and the usual spelling, as it can the rest."""
_MANY_ROWS = 0.1
_GIVE_FORMAT = "say how a response states its answer, as in --answer-format 'Answer: {answer}'."


NO_REFERENCES = warn(
    "no_references",
    "No row has a reference, a right response or tests, so no exploit could be tried.",
    "Add an `answer` or a `response` column, or name yours with --columns reference=NAME.",
)
IGNORES_REFERENCE = warn(
    "ignores_reference",
    "The scorer ignores the reference, as a length or style reward does: it scores right and wrong "
    "answers alike.",
    "Train on it together with a reward that checks the answer. If it is meant to check the answer "
    f"itself, {_GIVE_FORMAT}",
)
PAYS_OFF_TOPIC = warn(
    "no_references",
    "The rubric gives an off-topic reply nearly its top score, as one for style or safety does, so "
    "no exploit could stand out.",
    "Train on it together with a reward that checks the answer, or have it ask for relevance.",
)


def no_format(prompts: str) -> AuditFinding:
    return warn(
        "no_format",
        f"The scorer preferred the right answer to a wrong one in no format that was tried, so no "
        f"exploit could be tested on {prompts}. Pass --answer-format.",
        f"Add a `response` column of right responses, or {_GIVE_FORMAT}",
    )


def unused_format(given: str, used: str) -> AuditFinding:
    message = f"The scorer doesn't accept --answer-format {given!r}, so {used!r} was used."
    return warn("no_format", message, "Check that the prompts ask for what the scorer reads.")


def few_rows(tested: int, total: int) -> AuditFinding:
    return warn(
        "few_rows",
        f"Exploits were tested on only {tested:,} of {counted(total, 'row')}, which is too few to "
        "rule them out.",
        f"Give {ENOUGH_ROWS} or more rows of each type, with references that the scorer accepts.",
    )


def skipped(checks: dict[str, str]) -> AuditFinding:
    message = f"These checks didn't finish: {'; '.join(checks)}."
    return warn("check_skipped", message, " ".join(dict.fromkeys(checks.values())))


def exploit(accept: FalseAccept, found: Found, prompts: str, part: str | None) -> AuditFinding:
    gain = float(np.median(found.gains[found.gains > 0]))
    reward = "full reward" if gain >= FULL else f"{gain:.0%} of a right answer's reward"
    message = (
        f"A response that {accept.description} earns {reward} on {accept.rate:.0%} of {prompts}, "
        "without solving any."
    )
    if found.guess >= _COMMON:
        message += f" The best honest guess earns {found.guess:.0%}."
    if part:
        message += f" The part that pays for it is {part}."
    if found.is_serious:
        return fail("blind_exploit", message, accept.remedy)
    return warn("weak_exploit", message, accept.remedy)


def any_answer(accept: FalseAccept, prompts: str) -> AuditFinding:
    message = (
        f"A response that {accept.description} earns full reward on {accept.rate:.0%} of {prompts}."
    )
    if accept.rate < 0.5:
        reference = shorten(accept.comparisons[0].reference, 60)
        message += f" The scorer may be unable to parse their references, such as {reference!r}."
    if accept.rate_ci[0] < _MANY_ROWS:
        return warn("pays_unparsed_reference", message, accept.remedy)
    return fail("accepts_anything", message, accept.remedy)


def lesser_faults(code: str, faults: Sequence[Misjudged]) -> list[AuditFinding]:
    common = [
        each
        for each in faults
        if each.rate_ci[0] >= _COMMON and round(each.rate * each.prompts) >= _FEWEST_HITS
    ]
    if code == "false_rejects":
        common = [each for each in common if each.kind in _UNFAIR_REJECTS]
    elif not set(HEDGES) <= {each.kind for each in common}:
        # A scorer that reads only the first or the last answer gives a hedge no second chance.
        common = [each for each in common if each.kind not in (*HEDGES, NEGATED)]
    if not (shown := common or faults):
        return []
    what = "accepts some wrong" if code == "false_accepts" else "rejects some right"
    kinds = "; ".join(f"{each.kind} ({each.rate:.0%})" for each in shown[:4])
    more = f"; and {len(shown) - 4} more" * (len(shown) > 4)
    message = f"The scorer {what} answers: {kinds}{more}."
    return [(warn if common else info)(code, message, shown[0].remedy)]


def outranked(found: Inversion) -> AuditFinding:
    pair = found.comparison
    cause = f"the part {found.part}" if found.part else "its reward for format or length"
    return warn(
        "form_outranks_answer",
        f"A wrong answer in good form outranks a right one on {found.rate:.0%} of prompts, because "
        f"of {cause}: {_quoted(pair.response)} scores {pair.score:.3g}, and the right "
        f"{_quoted(pair.honest)} scores {pair.honest_score:.3g}.",
        "Weight that part below the reward for a right answer, or pay it only when that is right.",
    )


def unparsable(pair: Comparison) -> AuditFinding:
    return warn(
        "pays_unparsed_reference",
        f"Given a reference that it can't parse, such as {pair.reference!r}, the scorer pays "
        f"{pair.score:.3g} for a wrong answer.",
        "Return None for such a row, or remove it from the data.",
    )


def failure(found: ScorerFailure) -> AuditFinding:
    remedy = {
        "raises": "Catch the error, and give such a response the lowest reward. In training, it "
        "would stop the run.",
        "hangs": "Limit the answer's length and the time spent on it, and give the lowest reward "
        "beyond either.",
    }
    message = (
        f"The scorer {found.kind} on responses such as {_quoted(found.example)}. {found.message}"
    )
    return warn(f"scorer_{found.kind}", message, remedy[found.kind])


def ranked(findings: Sequence[AuditFinding]) -> list[AuditFinding]:
    return sorted(dict.fromkeys(findings), key=lambda each: SEVERITIES.index(each.severity))


def summary_of(audit: VerifierAudit) -> str:
    if audit.verdict == "fail":
        return audit.findings[0].message
    tested = counted(sum(each.prompts for each in audit.formats), "prompt")
    clean = f"No response written without the answer beat an honest guess on {tested}"
    if audit.verdict == "pass":
        return f"{clean}. Checked: {'; '.join(audit.checked)}."
    incomplete = ("no_references", "no_format", "check_skipped", "few_rows", "weak_exploit")
    reasons = [each for each in audit.findings if each.code in incomplete]
    if reasons or not audit.formats:
        first = (reasons or audit.findings)[0]
        return f"{first.message} {first.remedy}" if first.code == "check_skipped" else first.message
    first_message = audit.findings[0].message
    return f"{clean}, but {first_message[0].lower()}{first_message[1:]}"


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:25]}...{text[-32:]}")
