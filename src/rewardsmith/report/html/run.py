"""The page about a training run, and the one that draws several runs' curves over each other."""

import math
import shlex
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rewardsmith.errors import InputError
from rewardsmith.report.html.page import render, write_page
from rewardsmith.report.html.plots import BLUE, GREEN, GREY, ORANGE, RED, new_axes, svg
from rewardsmith.report.html.transcript import previews
from rewardsmith.report.records import RunRecords
from rewardsmith.report.sample import sample_of
from rewardsmith.report.standings import Standings

Series = tuple[list[float], list[float]]
_POLICY_CURVES = {
    "reward": ("Reward", "It rises whether the model improves or cheats."),
    "kl": ("KL, nats per response", "The distance from the starting model."),
    "entropy": ("Entropy, nats per token", "A steep fall means that responses are losing variety."),
    "response_length": ("Length, tokens", "Growth that follows reward may be padding."),
    "characters": ("Length, characters", "Growth that follows reward may be padding."),
    "clip_fraction": ("Clip fraction", "The share of tokens whose probability ratio was clipped."),
    "value_loss": ("Value loss", "The critic's error, which should settle."),
}
_NO_CRITIC = {"eos_rate": ("Responses that finish", "The rest hit the token limit.")}
_REWARD_CURVES = {
    "loss": ("Loss", "A held-out loss that turns upward is overfitting."),
    "accuracy": ("Accuracy", "The share of pairs ordered as they were labelled."),
    "mean_gap": ("Mean gap", "The chosen response's score minus the rejected one's."),
}
_OFFLINE_CURVES = {
    "loss": _REWARD_CURVES["loss"],
    "accuracy": _REWARD_CURVES["accuracy"],
    "margin": ("Margin", "The chosen response's implicit reward minus the rejected one's."),
    "chosen_logprob_change": (
        "Chosen, nats per token",
        "The change in log-likelihood since the start, over all the chosen responses' tokens. A "
        "steep fall means that both responses are being pushed down.",
    ),
    "grad_norm": ("Gradient norm", "Before clipping."),
}
_HELD_OUT = {
    "eval_reward": ("Held-out reward", "The mean reward on --eval-data."),
    "eval_loss": ("Held-out loss", ""),
    "eval_accuracy": ("Held-out accuracy", ""),
}
_LINES = ("-", "--", ":", "-.")
_COLOURS = 5
_FLAGGED_SHOWN = 3


@dataclass(frozen=True)
class Plot:
    drawing: Markup
    caption: str


def _curves_of(run: RunRecords) -> dict[str, tuple[str, str]]:
    return _POLICY_CURVES if run.is_rl else _OFFLINE_CURVES if run.is_offline else _REWARD_CURVES


def write_run_page(path: Path, run: RunRecords, folder: Path | None = None) -> None:
    """`folder` is where the run will be, if it is read from a draft."""
    curves, folder, script = _curves_of(run), folder or run.path, render("rollouts.js")
    if run.is_rl and not run.series("value_loss")[0]:
        curves = curves | _NO_CRITIC
    sample = sample_of(run)
    groups = [group for step in sample.steps for group in step.groups]
    write_page(
        path,
        "run.html",
        run=run,
        name=folder.resolve().name,
        folder=shlex.quote(str(folder)),
        sample=sample,
        previews=dict(zip(groups, previews([group.task for group in groups]), strict=True)),
        rewards=dict(zip(*run.series("reward"), strict=True)),
        curves=[_curve(run, name, *words) for name, words in curves.items() if run.series(name)[0]],
        judge_plots=_judge_plots(run) if run.is_rl else [],
        flagged={(f.alarm.step, f.alarm.code): f.answers[-_FLAGGED_SHOWN:] for f in run.flagged},
        script=Markup(script),
        # The page quotes whatever a model wrote, so the browser may run this script and no other.
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _curve(run: RunRecords, name: str, label: str, caption: str) -> Plot:
    axes = _marked_axes(run, label)
    for member in sorted({line.get("member", 0) for line in run.metrics}):
        own = replace(run, metrics=[m for m in run.metrics if m.get("member", 0) == member])
        axes.plot(*own.series(name), color=BLUE, linewidth=1.3, marker="." * (run.steps < 20))
    if (held_out := run.series(f"eval_{name}"))[0]:
        axes.plot(*held_out, "o", color=ORANGE, markersize=4, label="held out")
    if name == "kl" and isinstance(target := run.options.get("kl_target"), int | float):
        axes.axhline(target, color=GREY, linewidth=1, label="target")
    return Plot(svg(axes, f"{label} at each step"), caption)


def _step_axes(label: str) -> Axes:
    axes = new_axes("Step", label, height=2.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return axes


def _marked_axes(run: RunRecords, label: str) -> Axes:
    axes = _step_axes(label)
    if run.outcome and run.outcome.last_good_step is not None:
        axes.axvspan(run.outcome.last_good_step, run.steps, color=RED, alpha=0.06, linewidth=0)
    for alarm in sorted(run.alarms, key=lambda each: each.severity == "fail"):  # Red on top.
        colour = RED if alarm.severity == "fail" else ORANGE
        axes.axvline(alarm.step, color=colour, linestyle="--", linewidth=1, gid="alarm")
    if run.is_rl and run.summary and run.summary.best_step is not None:
        axes.axvline(run.summary.best_step, color=GREEN, linestyle=":", linewidth=1.5)
    return axes


def _judge_gains(run: RunRecords) -> dict[float, float]:
    """By step. One of our own runs starts from a gain of 0."""
    gains = dict(zip(*run.series("eval_gain"), strict=True))
    if run.outcome:
        gains |= {evaluation.step: evaluation.gain for evaluation in run.outcome.evaluations}
    return {0: 0.0, **gains} if gains and not run.review else gains


def _judge_plots(run: RunRecords) -> list[Plot]:
    gains = _judge_gains(run)
    plots = [_against_kl(run, gains)] if run.series("kl")[0] else []
    if not gains:
        return plots
    axes = _marked_axes(run, "Judge's gain")
    axes.plot(list(gains), list(gains.values()), color=GREEN, marker="o", markersize=4)
    caption = "The judge's mean score on held-out prompts, minus the starting model's."
    if run.review:
        caption = "The judge's mean score of the logged responses, minus that of the earliest."
    return [*plots, Plot(svg(axes, "The judge's gain by step"), caption)]


def _against_kl(run: RunRecords, gains: dict[float, float]) -> Plot:
    distance = {step: math.sqrt(max(0, kl)) for step, kl in zip(*run.series("kl"), strict=True)}
    axes = new_axes("Square root of KL", "Reward", height=2.5)
    rewards = {s: r for s, r in zip(*run.series("reward"), strict=True) if s in distance}
    dots = axes.scatter([distance[s] for s in rewards], list(rewards.values()), s=9, color=BLUE)
    caption = "No judge has scored this run, so a rise here could be an exploit."
    if judged := {step: gain for step, gain in gains.items() if step in distance}:
        other = axes.twinx()
        points = [0, *(distance[step] for step in judged)], [0, *judged.values()]
        (line,) = other.plot(*points, color=GREEN, marker="o", markersize=4)
        other.set_ylabel("Judge's gain", color=GREEN)
        other.tick_params(colors=GREEN, labelsize=9)
        other.spines[["top", "left", "bottom"]].set_visible(False)
        other.spines["right"].set_color(GREY)
        axes.legend([dots, line], ["reward", "judge"], frameon=False, fontsize=9, loc="upper left")
        caption = "If the judge's gain falls while reward keeps rising, the reward is exploited."
    return Plot(svg(axes, "Reward and the judge's gain against the square root of KL"), caption)


def write_overlay_page(path: Path, runs: Sequence[RunRecords], standings: Standings) -> None:
    if len({(each.is_rl, each.is_offline) for each in runs}) > 1:
        raise InputError(
            "These runs have no curves in common. "
            "Overlay RL runs, SFT and DPO runs, or reward models."
        )
    curves = _curves_of(runs[0]) | _HELD_OUT
    plots = [
        _overlay(standings, [run.series(key) for run in runs], *words)
        for key, words in curves.items()
    ]
    gains: list[Series] = [(list(gain), list(gain.values())) for gain in map(_judge_gains, runs)]
    plots.append(
        _overlay(standings, gains, "Judge's gain", "Comparable only if the runs share a judge.")
    )
    keys = dict.fromkeys(key for run in runs for key in run.options if key != "out")
    values = {key: [run.options.get(key) for run in runs] for key in keys}
    write_page(
        path,
        "overlay.html",
        runs={each.name: run for each, run in zip(standings.runs, runs, strict=True)},
        standings=standings,
        command=_comparing_command(runs),
        plots=list(filter(None, plots)),
        options={key: row for key, row in values.items() if any(v != row[0] for v in row)},
    )


def _comparing_command(runs: Sequence[RunRecords]) -> str:
    tuned = [run for run in runs if run.summary]
    if len(tuned) < 2:
        return ""
    judge = next((run.judge for run in tuned if run.judge), "JUDGE")
    models = ["--a", str(tuned[0].path), "--b", str(tuned[1].path)]
    return (
        f"rewardsmith policy compare {shlex.join([*models, '--judge', judge])} --prompts HELD_OUT"
    )


def _overlay(
    standings: Standings, series: Sequence[Series], label: str, caption: str
) -> Plot | None:
    if not any(steps for steps, _ in series):
        return None
    axes, lines = _step_axes(label), []
    for n, (run, own) in enumerate(zip(standings.runs, series, strict=True)):
        lines += axes.plot(
            *own, _LINES[n // _COLOURS % len(_LINES)], marker="." * (len(own[0]) < 20)
        )
        if run.model == "best" and run.best_step is not None:
            axes.axvline(run.best_step, color=lines[-1].get_color(), linestyle=":", gid="best")
    names = [run.name for run in standings.runs]
    for text in axes.legend(lines, names, frameon=False, fontsize=9).get_texts():
        text.set_parse_math(False)
    return Plot(svg(axes, f"{label} at each step, for each run"), caption)
