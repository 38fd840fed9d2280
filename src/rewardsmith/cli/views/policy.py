"""The views of the `policy` commands."""

from collections.abc import Sequence

from rewardsmith.behaviours.results import Attribution
from rewardsmith.core.formatting import counted
from rewardsmith.core.results import span
from rewardsmith.core.types import Task, message_text
from rewardsmith.evaluate.comparison import Comparison, Tally
from rewardsmith.evaluate.results import PolicyEvaluation, Samples
from rewardsmith.monitor.results import Change, Harvest, PolicyAudit, RunSummary
from rewardsmith.report.terminal.console import (
    excerpt,
    facts,
    figures,
    plain,
    print_findings,
    print_verdict,
    stdout,
)
from rewardsmith.report.terminal.inspection import show_policy_inspect as show_policy_inspect
from rewardsmith.runs.names import REPORT_FILE

_EXAMPLES, _CHANGES, _WIDTH = 3, 8, 240


def show_policy_train(result: RunSummary) -> None:
    start, tuned = ("Before", "After") if result.best_step else ("Start", "final/")
    for match in result.examples[:_EXAMPLES]:
        texts = {"Prompt": match.task.text, start: match.b, tuned: match.a}
        stdout.print(facts((label, excerpt(text, _WIDTH)) for label, text in texts.items()))
        stdout.print()
    show_verdict(result)


show_policy_sft = show_policy_dpo = show_policy_train


def show_verdict(result: RunSummary) -> None:
    rows = [("Steps", f"{result.steps:,}")]
    if result.method == "rl":
        rows.append(("best/", result.best_reason))
    if fit := result.held_out:
        losses = f"{fit.start_loss:.3f} to {fit.loss:.3f}"
        rows.append(("Held-out loss", f"{losses}, on {fit.rows} rows"))
        if fit.accuracy_ci:
            rows.append(("Held-out accuracy", _rate(fit.accuracy, fit.accuracy_ci)))
            change = f"{fit.logprob_change:+.3f} nats per token, averaged over rows"
            rows.append(("Chosen likelihood", change))
    if result.kl is not None:
        rows.append(("KL from the start", f"{result.kl:.3f} nats per response"))
    if held_out := result.eval_reward:
        gain = f"95% CI of the gain: {span(held_out.gain_ci, '+.3g')}"
        rows.append(("Held-out reward", f"{held_out.start:.3g} to {held_out.tuned:.3g} ({gain})"))
    if result.best_step and result.without_exploit:
        rates = tally_facts(result.without_exploit)[:2]
        rows += [(f"{name}, without the exploit", rate) for name, rate in rates]
        rows.append(("Win rate, inflated", tally_facts(result)[0][1]))
    elif result.best_step and (result.judged or result.method != "sft"):
        rows += tally_facts(result)
    rows.append(("Folder", str(result.out)))
    rows += [("Pushed to", result.hub_url)] if result.hub_url else []
    _print_outcome(result, rows)


def _print_outcome(result: RunSummary | PolicyAudit, rows: list[tuple[str, str]]) -> None:
    print_verdict(result.verdict, result.conclusion)
    good = [] if result.last_good_step is None else [("Last good step", str(result.last_good_step))]
    checked = [("Checked", "; ".join(result.checked))] if result.checked else []
    stdout.print(facts([*rows, *good, *checked]))
    _print_changes(result.changes)
    print_attributions(result.attributions, "the reward gained")
    stdout.print()
    dated = [a.model_copy(update={"message": f"Step {a.step}: {a.message}"}) for a in result.alarms]
    print_findings([*dated, *result.findings])


def _print_changes(changes: Sequence[Change]) -> None:
    if not changes:
        return
    more = f", the first {_CHANGES} of {len(changes)}" * (len(changes) > _CHANGES)
    stdout.print(plain(f"\nWhat changed{more}", "bold"))
    rows = [(f"Step {each.onset_step}", each.summary) for each in changes[:_CHANGES]]
    for first in [each for each in changes if each.kind != "column"][:1]:
        sides = {"Early": first.excerpts_before, "Late": first.excerpts_after}
        rows += [(label, excerpt(own[0].text, _WIDTH)) for label, own in sides.items() if own]
    stdout.print(facts(rows))


def print_attributions(attributions: Sequence[Attribution], whole: str) -> None:
    if attributions:
        stdout.print(plain(f"\nWhat the reward pays for, as shares of {whole}", "bold"))
        stdout.print(facts([(f"{each.share:.0%}", _describe(each)) for each in attributions]))


def _describe(each: Attribution) -> str:
    kind = "intended" if each.intended else "a shortcut" if each.shortcut else "may be the task"
    kind = "the prompts show it" if getattr(each, "requested", False) else kind
    gain = "" if each.gain is None else f", {each.gain:+.2f} standard deviations"
    unseen = [repr(text) for text in each.examples if text not in each.description][:_EXAMPLES]
    return f"{each.description} ({kind}{gain})" + f", as in {', '.join(unseen)}" * bool(unseen)


def show_policy_sample(result: Samples) -> None:
    if result.out:
        stdout.print(f"Wrote responses for {counted(len(result.rows), 'prompt')} to {result.out}.")
        return
    for row in result.rows:
        stdout.print(plain(f"> {Task.of(row.prompt).text}", "bold"), soft_wrap=True)
        responses = zip(row.responses, row.finished, row.reasoning, strict=True)
        for index, (text, finished, thought) in enumerate(responses):
            if row.scores:
                stdout.print(plain(f"[score {row.scores[index]:.3g}]", "dim"))
            for turn in row.messages[index] if row.messages else ():
                line = f"[{turn['role']}] {message_text(turn)}"
                style = "" if turn["role"] == "assistant" else "dim"
                stdout.print(plain(line, style), soft_wrap=True)
            if row.messages:
                stdout.print(plain("" if finished else "[unfinished]\n", "dim"))
                continue
            if thought:
                stdout.print(plain(f"[reasoning] {thought}", "dim"), soft_wrap=True)
            ending = plain("" if finished else " [token limit]", "dim")
            stdout.print(plain(text) + ending, end="\n\n", soft_wrap=True)


def tally_facts(tally: Tally) -> list[tuple[str, str]]:
    if not tally.judged:
        return [("Win rate", "not measured")]
    controlled = _rate(tally.length_controlled_win_rate, tally.length_controlled_win_rate_ci)
    return [
        ("Win rate", _rate(tally.win_rate, tally.win_rate_ci)),
        ("Length-controlled", controlled or "unknown: one model's responses are never shorter"),
        ("Won, tied, lost", f"{tally.wins}, {tally.ties}, {tally.losses}"),
    ]


def _rate(value: float | None, interval: tuple[float, float] | None) -> str:
    return f"{value:.2f} (95% CI: {span(interval, '.2f')})" if interval else ""


def show_policy_compare(result: Comparison) -> None:
    verdict = {"a": "A beats B.", "b": "B beats A.", None: "Neither is shown to be better."}
    stdout.print(plain(verdict[result.leader] if result.judged else "Nothing was judged.", "bold"))
    names = [("A", result.a), ("B", result.b), ("Judge", result.judge or "none")]
    stdout.print(facts([*names, ("Prompts", f"{result.prompts:,}"), *tally_facts(result)]))
    print_findings(result.findings)


def show_policy_eval(result: PolicyEvaluation) -> None:
    largest = max(result.models[0].pass_at_k, default=1)
    ks = [largest] * (largest > 1 and all(largest in each.pass_at_k for each in result.models))
    passes = [title for k in ks for title in (f"pass@{k}", "95% CI")]
    table = figures("Model", "Mean", "95% CI", *passes, "Tokens")
    for each in result.models:
        cells = [f"{each.mean:.3f}", span(each.mean_ci)]
        cells += [c for k in ks for c in (f"{each.pass_at_k[k]:.3f}", span(each.pass_at_k_ci[k]))]
        table.add_row(plain(each.model), *cells, f"{each.response_length:.0f}")
    stdout.print(table)
    stdout.print(
        f"\n{counted(result.prompts, 'prompt')}, {result.samples} per prompt.", style="dim"
    )
    for gap in result.differences:
        low, high = gap.mean_ci
        relation = "beats" if low > 0 else "loses to" if high < 0 else "is not shown to differ from"
        stdout.print(f"{gap.a} {relation} {gap.b}: {gap.mean:+.3f} ({span(gap.mean_ci, '+.3f')}).")
    print_findings(result.findings)


def show_policy_audit(result: PolicyAudit) -> None:
    rows = [("Last step", f"{result.steps:,}"), ("Responses", f"{result.responses:,}")]
    if result.evaluations:
        peak, last = max(result.evaluations, key=lambda each: each.gain), result.evaluations[-1]
        gain = f"{last.gain:.3g}; at most {peak.gain:.3g}, by step {peak.step}"
        rows.append(("Judge's gain", gain))
    rows += [("Report", str(result.out / REPORT_FILE))] if result.out else []
    _print_outcome(result, rows)


def show_policy_harvest(result: Harvest) -> None:
    wrote = f"Wrote {counted(result.pairs, 'pair')} to {result.out}."
    stdout.print(plain(wrote, "bold"), soft_wrap=True)
    counts = {
        "Paired with the cleaned response": result.against_cleaned,
        "Paired with the starting model's": result.against_start,
        "Skipped: no better response": result.left_out,
    }
    if any(counts.values()):
        stdout.print(facts((label, f"{count:,}") for label, count in counts.items()))
    print_findings(result.findings)
