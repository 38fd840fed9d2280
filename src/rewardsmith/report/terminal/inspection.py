"""The terminal's view of `policy inspect`: the diagnosis, then the figures behind it."""

from collections.abc import Iterator

from rich.table import Table

from rewardsmith.core.formatting import counted
from rewardsmith.diagnosis.results import Change, Inspection
from rewardsmith.report.terminal.console import (
    excerpt,
    facts,
    figures,
    plain,
    print_findings,
    print_verdict,
    stdout,
)

_STEPS, _WIDTH = 8, 240


def show_policy_inspect(result: Inspection) -> None:
    print_verdict(result.verdict, result.conclusion)
    print_findings(result.findings, spaced=True)
    tables = [facts(_facts(result)), *[_parts(result)] * bool(result.part_figures), _steps(result)]
    for table in tables:
        stdout.print()
        stdout.print(table)
    if found := result.match_figures:
        rows = [
            ("Rate", _change(found.rate, ".1%")),
            ("Mean advantage", _shown(found.advantage, "+.2g")),
        ]
        rows += [("Example", excerpt(each, _WIDTH)) for each in found.examples]
        stdout.print(
            plain(f"\n{found.text!r} is in {counted(result.matches or 0, 'rollout')}.", "bold")
        )
        if result.matches:
            stdout.print(facts(rows))
    if result.written:
        wrote = f"\nWrote {counted(result.written, 'prompt')} worth training on to {result.out}."
        stdout.print(plain(wrote, "bold"), soft_wrap=True)


def _shown(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _change(change: Change, spec: str) -> str:
    return format(change.end, spec) if change.start == change.end else change.show(spec)


def _facts(result: Inspection) -> Iterator[tuple[str, str]]:
    size = f"{counted(result.rollouts, 'rollout')} in {counted(len(result.steps), 'step')}"
    yield "Log", f"{size} ({result.layout})"
    if result.prompts:
        never, always = len(result.never_rewarded), result.always_rewarded
        yield (
            "Prompts",
            f"{result.prompts:,}: {never:,} always at the lowest reward, {always:,} at the highest",
        )
    if result.flat_groups is not None:
        yield "Flat groups", f"{result.flat_groups:.0%} of all"
    if result.variety:
        yield "Variety in groups", _change(result.variety, ".0%")
    if cut := result.cut_off:
        yield (
            "Cut off",
            f"{'about ' * cut.is_estimated}{cut.share:.0%} of recent responses",
        )


def _parts(result: Inspection) -> Table:
    table = figures("Reward part", "Weight", "Share of variance", "Start", "End")
    for part in result.part_figures:
        ends = (part.trend.start, part.trend.end) if part.trend else (None, None)
        shown = (_shown(each, ".3g") for each in ends)
        table.add_row(part.name, f"{part.weight:g}", _shown(part.share, ".1%"), *shown)
    return table


def _steps(result: Inspection) -> Table:
    """A long run's steps are pooled, since one step's figures are mostly noise."""
    table, steps = figures("Steps", "Rollouts", "Reward", "Flat groups"), result.steps
    count = min(_STEPS, len(steps))
    for n in range(count):
        own = steps[n * len(steps) // count : (n + 1) * len(steps) // count]
        means = []
        for values in ([each.reward for each in own], [each.flat_groups for each in own]):
            known = [value for value in values if value is not None]
            means.append(sum(known) / len(known) if known else None)
        label = f"{own[0].step}" + f" to {own[-1].step}" * (len(own) > 1)
        rollouts = sum(each.rollouts for each in own)
        table.add_row(label, f"{rollouts:,}", _shown(means[0], ".3g"), _shown(means[1], ".0%"))
    return table
