from rewardsmith.commands.reward_audit.view import show as show_audit
from rewardsmith.commands.reward_train.result import TrainedReward
from rewardsmith.counts import counted, listed
from rewardsmith.terminal.console import facts, print_findings, stdout


def show(result: TrainedReward) -> None:
    rows = [
        ("Reward model", str(result.out)),
        (
            "Trained on",
            f"{counted(result.train_pairs, 'pair')}, in {counted(result.steps, 'step')}",
        ),
    ]
    if result.dropped:
        rows.append(("Dropped", listed(result.dropped)))
    stdout.print(facts(rows))
    print_findings(result.findings)
    if result.audit:
        show_audit(result.audit)
