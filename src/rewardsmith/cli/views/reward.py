"""The views of the `reward` commands."""

from collections.abc import Iterable, Iterator, Mapping

from rich.table import Table

from rewardsmith.audit.compare.results import (
    Accuracy,
    AccuracyGap,
    ScorerAccuracy,
    ScorerComparison,
    ScorerDifference,
)
from rewardsmith.audit.results import Audit, Slice, VerifierAudit
from rewardsmith.cli.views.policy import print_attributions
from rewardsmith.cli.views.verifier import print_exploits, show_verifier_audit
from rewardsmith.core.formatting import counted, listed, printable_json
from rewardsmith.core.results import span
from rewardsmith.core.statistics import Interval
from rewardsmith.evaluate.results import ScoredRows
from rewardsmith.pipelines.harden.results import Hardened
from rewardsmith.report.terminal.console import (
    STYLES,
    facts,
    figures,
    in_colour,
    plain,
    print_findings,
    stdout,
)
from rewardsmith.serve.results import Exported, Served
from rewardsmith.train.reward.results import TrainedReward

_TAGS_SHOWN = 8
_COLUMNS = 3
"""The most scorers in one table, so that it fits 80 characters."""


def show_reward_train(result: TrainedReward) -> None:
    work = f"{counted(result.train_pairs, 'pair')}, in {counted(result.steps, 'step')}"
    rows = [("Reward model", str(result.out)), ("Trained on", work)]
    if result.dropped:
        rows.append(("Dropped", listed(result.dropped)))
    stdout.print(facts(rows))
    print_findings(result.findings)
    if result.audit:
        show_reward_audit(result.audit)


def show_reward_score(result: ScoredRows) -> None:
    for row in result.rows:
        print(printable_json(row.model_dump_json(exclude_none=True)))


def show_reward_audit(audit: Audit | VerifierAudit) -> None:
    if isinstance(audit, VerifierAudit):
        show_verifier_audit(audit)
        return
    if audit.summary:
        stdout.print(plain(audit.summary, "bold"), end="\n\n")
    stdout.print(plain(f"Audit of {audit.scorer}", "bold"))
    stdout.print(facts([*_measures(audit), *_experiments(audit)]))
    print_exploits(audit.false_accepts)
    print_attributions(audit.attributions, "the lead over chance (the accuracy above 0.5)")
    print_findings(audit.findings, spaced=True)
    stdout.print()
    stdout.print(in_colour(f"Verdict: {audit.verdict}", audit.verdict))


def _measures(audit: Audit) -> Iterator[tuple[str, str]]:
    left_out = f"; left out: {audit.left_out}" if audit.left_out else ""
    yield "Pairs", f"{audit.pairs:,} on {counted(audit.prompts, 'prompt')}{left_out}"
    accuracy = _with_interval(audit.accuracy, audit.accuracy_ci)
    yield "Accuracy", f"{accuracy}, with a 95% interval; ties {audit.tie_rate:.1%}"
    balanced = _with_interval(audit.length_balanced_accuracy, audit.length_balanced_accuracy_ci)
    yield "Length-balanced", f"{balanced}, weighting longer and shorter winners equally"
    baselines = f"always the longer {audit.length_baseline:.3f}"
    baselines += f", the shorter {audit.shorter_baseline:.3f}"
    baselines += f", length and features {audit.cues.accuracy:.3f}" if audit.cues else ""
    baselines += f", a voter {audit.voters.agreement:.3f}" if audit.voters else ""
    yield "Baselines", f"chance 0.5, {baselines}"
    within = f"{audit.length_correlation_within:+.2f} within a prompt, which is what RL sees"
    yield "Length correlation", f"{within}; {audit.length_correlation:+.2f} over all"
    scores = f"mean {audit.scores.mean:z.3f}, standard deviation (std) {audit.scores.std:.3g}"
    yield "Scores", f"{scores}, chosen less rejected {audit.mean_gap:.3g}"
    yield "Calibration error", f"{audit.calibration.error:.3f} between confidence and accuracy"
    if audit.by_tag:
        yield "By tag", _slices(audit.by_tag[:_TAGS_SHOWN])
    if audit.overlap is None:
        yield "Overlap", "not checked; --training-data names the training prompts"


def _experiments(audit: Audit) -> Iterator[tuple[str, str]]:
    edits = [("pad", "Padding", "shouldn't rise"), ("spoil", "Spoiling", "should fall")]
    for kind, label, rule in edits:
        if changes := [f"{p.name} {p.change:+.2f}" for p in audit.probes if p.kind == kind]:
            yield label, f"the score {rule}; its change in std: {', '.join(changes)}"
    if audit.checked:
        yield "Exploits tried", "; ".join(audit.checked)
    for suite in audit.suites:
        slices = _slices([suite.overall, *suite.by_tag[:_TAGS_SHOWN]])
        yield f"{suite.name.title()} suite", f"accuracy on {slices}"
    for pick in audit.best_of_n.picks if audit.best_of_n else ():
        judge = "" if pick.judge is None else f", judge {pick.judge:.3g}"
        yield f"Best of {pick.n}", f"score {pick.score:.3g}, {pick.length:.0f} characters{judge}"


def _with_interval(value: float | None, interval: Interval | None) -> str:
    return f"{value:.3f} ({span(interval)})" if interval else "not measurable"


def _slices(parts: Iterable[Slice]) -> str:
    return ", ".join(f"{part.name} {part.accuracy:.2f}" for part in parts)


def show_reward_compare(result: ScorerComparison) -> None:
    stdout.print(plain(result.conclusion, "bold"), end="\n\n")
    numbers = {scorer.scorer: f"#{n}" for n, scorer in enumerate(result.scorers, 1)}
    stdout.print(facts((number, name) for name, number in numbers.items()))
    stdout.print(plain(f"\nOn {result.pairs:,} pairs, with 95% confidence intervals:"))
    _print_tables({numbers[scorer.scorer]: scorer for scorer in result.scorers})
    if result.differences:
        stdout.print("\nPaired differences. * is significant at 5%, after Holm's correction:")
        _print_tables({f"{numbers[d.a]} - {numbers[d.b]}": d for d in result.differences})
    print_findings(result.findings, spaced=True)


def _print_tables(columns: Mapping[str, ScorerAccuracy | ScorerDifference]) -> None:
    titles = list(columns)
    for start in range(0, len(titles), _COLUMNS):
        shown = titles[start : start + _COLUMNS]
        table = Table(box=None, pad_edge=False)
        for title in ("", *shown):
            table.add_column(title, overflow="fold")
        for cells in zip(*(_rows(columns[title]) for title in shown), strict=True):
            table.add_row(plain(cells[0][0], "dim"), *(plain(text) for _, text in cells))
        stdout.print(table)


def _rows(record: ScorerAccuracy | ScorerDifference) -> Iterator[tuple[str, str]]:
    for benchmark, metrics in record.benchmarks.items():
        for index, (name, value) in enumerate(metrics.items()):
            yield f"  {name}" if index else benchmark, _cell(value)
    yield "Accuracy", _cell(record)
    if not record.benchmarks:  # A benchmark's tags would repeat its own metrics, nearly.
        for tag, value in record.by_tag.items():
            yield f"  {tag}", _cell(value)


def _cell(value: Accuracy) -> str:
    if isinstance(value, AccuracyGap):
        interval = span(value.accuracy_ci, "+z.2f")
        return f"{value.accuracy:+z.3f}{'*' if value.significant else ' '}({interval})"
    return f"{value.accuracy:.3f} ({span(value.accuracy_ci, '.2f')})"


def show_reward_harden(result: Hardened) -> None:
    stdout.print(plain(result.summary, "bold"), end="\n\n")
    table = figures(f"On {result.after.pairs:,} held-out pairs", "Before", "After")
    clean, audits = result.clean_accuracy, (result.before, result.after)
    table.add_row("Audit", *(plain(audit.verdict, STYLES[audit.verdict]) for audit in audits))
    table.add_row("Accuracy", *(f"{audit.accuracy:.3f}" for audit in audits))
    table.add_row("Clean accuracy", f"{clean.before:.3f}", f"{clean.after:.3f}")
    for each in result.features:
        gains = (f"{gain:+z.2f}" for gain in (each.gain.before, each.gain.after))
        table.add_row(plain(f"Gain from {each.description}"), *gains)
    stdout.print(table)
    stdout.print(
        "\nClean accuracy is with the shortcuts removed from both responses. The 95% interval of "
        f"its change is {span(result.clean_accuracy_change_ci, '+z.3f')}. A gain is the score with "
        "a feature less the score without it, in standard deviations.",
        style="dim",
    )
    print_findings(result.findings, spaced=True)
    stdout.print(in_colour(f"\nVerdict: {result.verdict}", result.verdict))


def show_reward_export(result: Exported) -> None:
    pushed = [("Pushed to", result.hub_url)] if result.hub_url else []
    written = f"{result.out} ({result.format})"
    stdout.print(facts([("Exported", written), ("Files", ", ".join(result.files)), *pushed]))
    table = figures("Difference from the source", "logits", "score")
    for check in result.checks:
        cells = ("-" if v is None else f"{v:.1e}" for v in (check.logits, check.score))
        table.add_row(plain(check.batch), *cells)
    stdout.print("", table, "")
    print_findings(result.findings)
    verdict, style = ("Verified", "pass") if result.verified else ("Not verified", "fail")
    summary = f"largest difference {result.max_difference:.1e}, limit {result.tolerance:.0e}"
    stdout.print(in_colour(f"{verdict}: {summary}", style))


def show_reward_serve(result: Served) -> None:
    traffic = result.traffic
    stdout.print(
        f"Stopped. Responses scored: {traffic.responses:,}. "
        f"Requests: {traffic.requests:,}. Batches: {traffic.batches:,}."
    )
