"""Turns the responses that alarms flagged into preference pairs."""

from collections.abc import Sequence

from rewardsmith.core.results import Finding
from rewardsmith.core.types import Preference
from rewardsmith.monitor.options import HarvestOptions
from rewardsmith.monitor.results import Flagged, FlaggedAnswer, Harvest


def harvest(
    flagged: Sequence[Flagged], options: HarvestOptions
) -> tuple[list[Preference], Harvest]:
    """Each response gives one pair, however many alarms flagged it."""
    named = [each for each in flagged if each.alarm.code in options.alarm]
    wanted = named if options.alarm else _confirmed(flagged) or flagged
    answers = {(str(a.prompt), a.answer): (a, each.alarm) for each in wanted for a in each.answers}
    pairs = []
    for answer, alarm in answers.values():
        if source := _better(answer, options.against):
            chosen, rejected = answer.transcript(source), answer.transcript("answer")
            tags = ("harvested", alarm.code, source)
            pairs.append(Preference(rejected.task, (chosen, rejected), (0, 1), tags=tags))
    cleaned = sum("cleaned" in pair.tags for pair in pairs)
    return pairs, Harvest(
        out=options.out,
        pairs=len(pairs),
        against_cleaned=cleaned,
        against_start=len(pairs) - cleaned,
        left_out=len(answers) - len(pairs),
        findings=_findings(flagged, len(pairs)),
    )


def _confirmed(flagged: Sequence[Flagged]) -> list[Flagged]:
    """Alarms that stop a run, and warnings of the same exploit. Other patterns may be good."""

    def cause(each: Flagged) -> object:
        exploit = each.alarm.exploit
        return (exploit.kind, exploit.phrase) if exploit else each.alarm.code

    causes = {cause(each) for each in flagged if each.alarm.severity == "fail" and each.answers}
    return [each for each in flagged if cause(each) in causes]


def _better(answer: FlaggedAnswer, against: str) -> str | None:
    for source, text in (("cleaned", answer.cleaned), ("start", answer.start)):
        if against in ("auto", source) and text and text.strip() not in ("", answer.answer.strip()):
            return source
    return None


def _findings(flagged: Sequence[Flagged], pairs: int) -> list[Finding]:
    if not pairs:
        codes = ", ".join(sorted({each.alarm.code for each in flagged if each.answers}))
        code = "nothing_to_harvest"
        message = f"The alarms ({codes}) gave no pair." if codes else "No response was flagged."
        remedy = "Check --alarm and --against." if codes else "`data label` makes pairs from a run."
    elif not _confirmed(flagged):
        code = "unconfirmed"
        message = "No judge or collapse confirmed these alarms, and a pattern may be a good one."
        remedy = "Read some pairs before training on them."
    else:
        return []
    return [Finding(code=code, severity="warn", message=message, remedy=remedy)]
