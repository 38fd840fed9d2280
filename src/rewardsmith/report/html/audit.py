"""`audit.html`, drawn from the audit alone."""

from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup
from matplotlib.axes import Axes

from rewardsmith.audit.results import Audit, Pick, Probe, Reliability
from rewardsmith.core.statistics import Interval
from rewardsmith.report.html.page import write_page
from rewardsmith.report.html.plots import BLUE, GREY, ORANGE, new_axes, svg


def write_audit_page(path: Path, audit: Audit) -> None:
    plots = {
        "accuracy": _accuracy(audit),
        "length": _length(audit),
        "scores": _scores(audit),
        "reliability": _reliability(audit.calibration),
    }
    if audit.probes:
        plots["probes"] = _probes(audit.probes)
    if audit.best_of_n:
        plots |= _best_of_n(audit.best_of_n.picks)
    write_page(path, "audit.html", audit=audit, plots=plots)


def _dots(
    x_label: str, rows: Sequence[tuple[str, float, Interval | None, str]], zero: float
) -> Axes:
    """A dot plot. Each row is a label, a value, a confidence interval and a colour."""
    axes = new_axes(x_label)
    for index, (_, value, interval, colour) in enumerate(rows):
        axes.plot(interval or (value, value), [index, index], color=colour, linewidth=2)
        axes.plot(value, index, "o", color=colour)
    axes.axvline(zero, color=GREY, linestyle="--", linewidth=1)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    return axes


def _accuracy(audit: Audit) -> Markup:
    rows: list[tuple[str, float, Interval | None, str]]
    rows = [("all pairs", audit.accuracy, audit.accuracy_ci, BLUE)]
    if (balanced := audit.length_balanced_accuracy) is not None:
        rows.append(("length-balanced", balanced, audit.length_balanced_accuracy_ci, BLUE))
    rows += [(part.name, part.accuracy, part.accuracy_ci, BLUE) for part in audit.by_length]
    rows.append(("always the longer", audit.length_baseline, None, GREY))
    rows.append(("always the shorter", audit.shorter_baseline, None, GREY))
    if audit.cues:
        rows.append(("length and features alone", audit.cues.accuracy, None, GREY))
    return svg(_dots("Accuracy", rows, 0.5), "Accuracy beside its baselines")


def _length(audit: Audit) -> Markup:
    axes, trend = new_axes("Response length (characters)", "Score"), audit.length_trend
    lengths = [part.length for part in trend]
    low, high = [part.low for part in trend], [part.high for part in trend]
    axes.fill_between(lengths, low, high, color=BLUE, alpha=0.15, linewidth=0, label="middle 50%")
    axes.plot(lengths, [part.median for part in trend], "o-", color=BLUE, label="median")
    return svg(axes, "Score against length")


def _scores(audit: Audit) -> Markup:
    axes, counts = new_axes("Score", "Responses"), audit.scores.histogram
    axes.stairs(counts.chosen, counts.edges, fill=True, alpha=0.5, color=BLUE, label="chosen")
    axes.stairs(counts.rejected, counts.edges, fill=True, alpha=0.5, color=ORANGE, label="rejected")
    return svg(axes, "The scores of chosen and rejected responses")


def _reliability(calibration: Reliability) -> Markup:
    axes, bins = new_axes("Confidence", "Accuracy"), calibration.bins
    axes.plot([0.5, 1], [0.5, 1], "--", color=GREY, linewidth=1, label="perfect calibration")
    axes.plot([b.confidence for b in bins], [b.accuracy for b in bins], "o-", color=BLUE)
    return svg(axes, "Accuracy against confidence")


def _probes(probes: Sequence[Probe]) -> Markup:
    rows = [(p.name, p.change, p.change_ci, ORANGE if p.kind == "pad" else BLUE) for p in probes]
    return svg(
        _dots("Change in score (standard deviations)", rows, 0),
        "The effect of each edit on the score",
    )


def _best_of_n(picks: Sequence[Pick]) -> dict[str, Markup]:
    sizes, plots = [pick.n for pick in picks], {}
    for field, label in [("score", "Score"), ("length", "Characters"), ("judge", "Judge's score")]:
        if None not in (values := [getattr(pick, field) for pick in picks]):
            axes = new_axes("n", label, height=2.3)
            axes.semilogx(sizes, values, "o-")
            axes.set_xticks(sizes, map(str, sizes))
            axes.minorticks_off()
            plots[f"best_{field}"] = svg(axes, f"{label} of the best of n")
    return plots
