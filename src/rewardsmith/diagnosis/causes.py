"""The rules that turn a log's figures into reasons why it isn't learning."""

from collections.abc import Iterator
from typing import Literal

from rewardsmith.diagnosis.results import Cause, Figures

_COMMON, _MOST = 0.2, 0.5
"""The shares of groups or prompts at which a finding informs, and warns."""
_OFTEN_CUT_OFF, _DROWNED, _NEAR_THE_TOP = 0.1, 0.05, 0.1
_LITTLE_VARIETY = 0.2
_FAULTS_OF_THE_REWARD = ("cut_off_rewarded", "constant_part", "drowned_part")
_EASIER = "Add easier prompts, give partial credit, or fine-tune on worked solutions first."
_KEEP = "`policy inspect --out FILE.jsonl` writes the prompts that do teach."


def causes(figures: Figures, learning: bool) -> Iterator[Cause]:
    """The most decisive first. In a run that learns, most of them only waste compute."""
    for rule in (_stalled, _flat_groups, _prompts, _cut_off, _parts, _variety):
        for cause in rule(figures):
            is_harmless = learning and cause.code not in _FAULTS_OF_THE_REWARD
            yield cause.model_copy(update={"severity": "info"}) if is_harmless else cause


def _severity(is_serious: bool) -> Literal["warn", "info"]:
    return "warn" if is_serious else "info"


def _stalled(figures: Figures) -> Iterator[Cause]:
    for part in figures.part_figures:
        if part.stalled_share and part.trend and part.low < part.high:
            yield Cause(
                code="stalled_part",
                severity="warn",
                part=part.name,
                message=f"'{part.name}' is stuck near its floor. It went from {part.trend.show()}, "
                f"on a range of {part.low:.3g} to {part.high:.3g}, and {part.stalled_share:.0%} of "
                "recent responses get the lowest score.",
                remedy=f"The policy rarely finds what it rewards. {_EASIER}",
            )


def _flat_groups(figures: Figures) -> Iterator[Cause]:
    if not (flat := figures.recent_flat_groups) or flat.share < _COMMON:
        return
    score = f"score for '{flat.part}'" if flat.part else "reward"
    share, message, remedy = max(
        (flat.at_lowest, f"the lowest {score}", f"Sample larger groups. {_EASIER}"),
        (flat.at_highest, f"the highest {score}", "Add harder prompts."),
        (
            flat.share - flat.at_lowest - flat.at_highest,
            f"a middling {score}",
            "Use a finer reward, larger groups or a higher temperature.",
        ),
    )
    message = (
        f"{flat.share:.0%} of recent groups have equal rewards, and so teach nothing. In "
        f"{share / flat.share:.0%} of those, every response gets {message}."
    )
    if flat.at_lowest == flat.at_highest == 1:
        message = "Every response has the same reward, so 100% of groups teach nothing."
        remedy = "Check that the reward can read the responses: `reward audit` tries right ones."
    severity = _severity(flat.share >= _MOST)
    yield Cause(code="flat_groups", severity=severity, message=message, remedy=remedy)


def _prompts(figures: Figures) -> Iterator[Cause]:
    if figures.rollouts < 2 * figures.prompts or len(figures.never_rewarded) == figures.prompts:
        return
    for code, count, words in (
        (
            "never_solved",
            len(figures.never_rewarded),
            "never solved: they get only the lowest reward",
        ),
        (
            "always_solved",
            figures.always_rewarded,
            "always solved: they get only the highest reward",
        ),
    ):
        if (share := count / figures.prompts) >= _COMMON / 2:
            check = "Check their reference answers, or drop them. " * (code == "never_solved")
            yield Cause(
                code=code,
                severity=_severity(share >= _MOST),
                message=f"{count:,} of {figures.prompts:,} prompts ({share:.0%}) are {words}.",
                remedy=(check or "Drop them. ") + _KEEP,
            )


def _cut_off(figures: Figures) -> Iterator[Cause]:
    if not (cut := figures.cut_off):
        return
    message = f"{cut.share:.0%} of recent responses {'seem' if cut.is_estimated else 'are'} cut off"
    if cut.is_rewarded:
        yield Cause(
            code="cut_off_rewarded",
            severity=_severity(cut.share >= 0.01),
            message=f"{message}, and that pays: their mean advantage is {cut.advantage:+.2g}.",
            remedy="Penalise unfinished responses, or leave them out of the loss.",
        )
    elif cut.share >= _OFTEN_CUT_OFF:
        advantage = (
            "" if cut.advantage is None else f" Their mean advantage is {cut.advantage:+.2g}."
        )
        yield Cause(
            code="cut_off",
            severity=_severity(cut.share >= _COMMON),
            message=f"{message}.{advantage}",
            remedy="Raise the limit on a response's tokens, or ask for shorter answers.",
        )


def _parts(figures: Figures) -> Iterator[Cause]:
    if len(parts := figures.part_figures) < 2:
        return
    main = max(parts, key=lambda part: part.share or 0)
    for part in parts:
        name, has_room = part.name, part.level is not None and part.level < 1 - _NEAR_THE_TOP
        if part.low == part.high:
            yield Cause(
                code="constant_part",
                severity=_severity(part.high <= 0),
                part=name,
                message=f"'{name}' is {part.low / part.weight + 0:.3g} for every response, so it "
                "teaches nothing.",
                remedy="Unless that is its best score, check that it can read the responses.",
            )
        elif part.share == 0 and main.share:
            yield Cause(
                code="constant_part",
                severity=_severity(has_room),
                part=name,
                message=f"'{name}' never varies within a group, so it teaches nothing.",
                remedy="Make it depend on the response, or use prompts on which responses differ.",
            )
        elif part.share and part.share < _DROWNED and has_room:
            yield Cause(
                code="drowned_part",
                severity=_severity(not (part.trend and part.trend.direction > 0)),
                part=name,
                message=f"'{name}' is drowned out: it has {part.share:.1%} of the variance within "
                f"groups, and '{main.name}' has {main.share:.0%}.",
                remedy=f"If it matters, raise its weight or lower that of '{main.name}'.",
            )
    if main.share:
        message = (
            f"'{main.name}' drives the advantages, with {main.share:.0%} of the variance within "
            "groups."
        )
        yield Cause(code="main_part", severity="info", part=main.name, message=message)


def _variety(figures: Figures) -> Iterator[Cause]:
    if (variety := figures.variety) and variety.end < max(_LITTLE_VARIETY, variety.start / 2):
        fell = variety.end < variety.start / 2
        yield Cause(
            code="low_variety",
            severity="warn",
            message=f"Variety within groups {'has collapsed' if fell else 'is low'}: two responses "
            f"differ in {variety.end:.0%} of their wording"
            f"{f', down from {variety.start:.0%}' * fell}.",
            remedy="Raise the temperature or the KL penalty, or lower the learning rate.",
        )
