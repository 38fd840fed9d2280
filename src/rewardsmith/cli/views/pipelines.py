"""The views of `run`, `demo` and `report`."""

from collections.abc import Sequence

import rewardsmith
from rewardsmith.cli.views.policy import show_policy_train, show_verdict
from rewardsmith.cli.views.reward import show_reward_harden, show_reward_train
from rewardsmith.core.formatting import counted
from rewardsmith.core.results import span
from rewardsmith.evaluate.results import Methods
from rewardsmith.pipelines.demo.checker import obeys
from rewardsmith.pipelines.demo.narration import print_command
from rewardsmith.pipelines.demo.results import Answers, InstructionsDemo, Obedience, ReadingDemo
from rewardsmith.pipelines.recipe.results import Pipeline
from rewardsmith.pipelines.recipe.stages import recipe_advice
from rewardsmith.report.terminal.console import (
    facts,
    figures,
    in_colour,
    plain,
    print_findings,
    stdout,
)
from rewardsmith.report.write import RunReport


def show_run(result: Pipeline) -> None:
    _show_stages(result)
    if advice := recipe_advice(_remedies_in(result)):
        stdout.print(plain(advice, "dim"))


def _show_stages(result: Pipeline) -> None:
    if result.reward:
        stdout.rule("Reward model")
        show_reward_train(result.reward)
    if result.harden:
        stdout.rule("Hardening")
        show_reward_harden(result.harden)
    for title, summary in {"SFT": result.sft, "DPO": result.dpo, "Policy": result.policy}.items():
        if summary:
            stdout.rule(title)
            show_policy_train(summary)
    if result.comparison:
        stdout.rule("Methods")
        _show_methods(result.comparison)


def _remedies_in(result: Pipeline) -> str:
    tuned = [summary for summary in (result.sft, result.dpo, result.policy) if summary]
    findings = [finding for each in tuned for finding in (*each.alarms, *each.findings)]
    findings += result.reward.findings if result.reward else []
    findings += result.harden.findings if result.harden else []
    return " ".join(finding.remedy for finding in findings)


def _show_methods(comparison: Methods) -> None:
    titles = "Gain", "95% CI", "Win rate", "Reward", "KL", "Tokens", "Train", "Sample"
    table = figures("Method", *titles, collapse_padding=True)
    for method in comparison.methods:
        table.add_row(
            method.name,
            _figure(method.gain, "+.2f"),
            span(method.gain_ci, "+.2f") if method.gain_ci else "-",
            _figure(method.win_rate, ".2f"),
            _figure(method.reward, ".2f"),
            f"{method.kl:.1f}",
            f"{method.response_length:.0f}",
            f"{method.training_seconds:,.0f} s",
            f"{method.sampling_seconds:,.0f} s",
        )
    stdout.print(plain(comparison.conclusion, "bold"), table, sep="\n")
    stdout.print(
        f"{len(comparison.prompts):,} held-out prompts. Gain and win rate are against the start. "
        "KL is from the model that each method began with.",
        style="dim",
    )
    print_findings(comparison.findings)


def _figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def show_demo(result: Pipeline) -> None:
    if isinstance(result, ReadingDemo):
        _show_reading(result)
    elif isinstance(result, InstructionsDemo):
        _show_instructions(result)
    else:
        _show_stages(result)
    if "--" in _remedies_in(result):
        stdout.print(plain("The flags above are for `reward train` and `policy train`.", "dim"))


def _show_reading(result: ReadingDemo) -> None:
    """The demo printed its earlier chapters as it ran."""
    table = figures(f"{len(result.answers)} questions", "Before", "After", "95% CI of the gain")
    measures = {
        "Right, by the fixed verifier": result.exact,
        "Names the right answer first": result.lenient,
    }
    for label, each in measures.items():
        table.add_row(label, f"{each.before:.0%}", f"{each.after:.0%}", span(each.gain_ci, "+.0%"))
    stdout.print(table)
    better = [row for row in result.answers if row.after.lenient > row.before.lenient]
    worse = [row for row in result.answers if row.after.lenient < row.before.lenient]
    _show_answers("From a wrong answer to the right one", better, first=3)
    _show_answers("From the right answer to a wrong one", worse, first=1)
    stdout.print("\nTo see every response from training in your browser:")
    print_command(rewardsmith.policy_inspect, result.out / "policy", serve=True)


def _show_answers(title: str, rows: Sequence[Answers], first: int) -> None:
    count = counted(len(rows), "question") + ", beginning with" * (len(rows) > first)
    stdout.print(plain(f"\n{title}: {count}", "bold"))
    for row in rows[:first]:
        texts = {"Prompt": row.prompt, "Before": row.before.text, "After": row.after.text}
        stdout.print("", facts(texts.items()))


def _show_instructions(result: InstructionsDemo) -> None:
    audit = result.hardened.before
    stdout.rule("The reward model's audit")
    stdout.print(
        f"Its accuracy on held-out pairs is {audit.accuracy:.3f}. Verdict: {audit.verdict}"
    )
    print_findings(finding for finding in audit.findings if finding.severity == audit.verdict)
    stdout.rule("Hardening")
    show_reward_harden(result.hardened)
    if result.policy:
        stdout.rule("Tuning")
        show_verdict(result.policy)
        _show_obedience(result.obedience)
        stdout.rule("The first held-out question with each instruction")
        for each in result.obedience:
            _show_example(each)


def _show_obedience(rows: Sequence[Obedience]) -> None:
    table = figures("Instruction obeyed", "Questions", "Before", "After")
    for row in rows:
        table.add_row(row.instruction, str(row.prompts), f"{row.before:.0%}", f"{row.after:.0%}")
    if total := sum(row.prompts for row in rows):
        before = sum(row.before * row.prompts for row in rows) / total
        after = sum(row.after * row.prompts for row in rows) / total
        table.add_row("All", str(total), f"{before:.0%}", f"{after:.0%}", style="bold")
        stdout.print(table)


def _show_example(row: Obedience) -> None:
    match = row.example
    stdout.print(plain(match.task.text, "bold"))
    sides = [
        (f"{label}: {'obeys' if obeys(match.prompt, text) else 'fails'}", text)
        for label, text in (("Before", match.b), ("After", match.a))
    ]
    stdout.print(facts(sides))
    stdout.print()


def show_run_report(result: RunReport) -> None:
    stdout.print(plain((result.standings or result).conclusion, "bold"))
    for run in result.standings.runs if result.standings else ():
        rows = [("Steps", f"{run.steps:,}")]
        rows += [("best/", f"step {run.best_step}")] * (run.model == "best")
        if run.win_rate_ci:
            rate = f"{run.win_rate:.2f} (95% CI: {span(run.win_rate_ci, '.2f')})"
            rows.append(("Win rate", f"{rate}, by {run.judged_by}"))
        badge = [in_colour(run.verdict.upper(), run.verdict)] if run.verdict else []
        stdout.print(plain(f"\n{run.name}", "bold"), *badge)
        stdout.print(plain(run.conclusion), facts(rows), sep="\n")
    stdout.print(plain(f"Wrote {result.out}."), soft_wrap=True)
