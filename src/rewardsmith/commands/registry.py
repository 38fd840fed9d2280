"""The list of commands, from which the CLI, `rewardsmith.__all__` and docs/options.md are built."""

from pkgutil import resolve_name
from typing import Any, NamedTuple


class Command(NamedTuple):
    """`options`, `function` and `view` are references for `load`, so nothing is imported early."""

    words: str
    summary: str
    options: str
    function: str
    view: str


def load(reference: str) -> Any:
    """Import "module:name", where the module is relative to this package."""
    return resolve_name(f"{__package__}.{reference}")


GROUPS = {
    "data": "Check, convert, split and label preference data.",
    "reward": "Train, score with, audit, compare, harden, export and serve a reward model.",
    "policy": "Tune a language model by SFT, DPO or RL, evaluate it, and audit any run.",
}
COMMANDS = (
    Command(
        "data check",
        "Report problems in preference data before you train on it.",
        options="data_check.options:CheckOptions",
        function="data_check.command:data_check",
        view="data_check.view:show",
    ),
    Command(
        "data convert",
        "Convert any supported layout to canonical JSONL, keeping every row in order.",
        options="data_convert.options:ConvertOptions",
        function="data_convert.command:data_convert",
        view="data_convert.command:show",
    ),
    Command(
        "data split",
        "Clean the data, then write train.jsonl and eval.jsonl with no prompt in both.",
        options="data_split.options:SplitOptions",
        function="data_split.command:data_split",
        view="data_split.command:show",
    ),
    Command(
        "data label",
        "Label pairs of responses, blind and side by side, on a local web page.",
        options="data_label.options:LabelOptions",
        function="data_label.command:data_label",
        view="data_label.command:show",
    ),
    Command(
        "reward train",
        "Train a reward model on preferences, then calibrate and audit it.",
        options="reward_train.options:RewardTrainOptions",
        function="reward_train.command:reward_train",
        view="reward_train.view:show",
    ),
    Command(
        "reward score",
        "Score each response in a file, or rank responses given on the command line.",
        options="reward_score.options:RewardScoreOptions",
        function="reward_score.command:reward_score",
        view="reward_score.command:show",
    ),
    Command(
        "reward audit",
        "Test a scorer on held-out preferences, and report what a policy would learn from it.",
        options="reward_audit.options:AuditOptions",
        function="reward_audit.command:reward_audit",
        view="reward_audit.view:show",
    ),
    Command(
        "reward compare",
        "Compare scorers on the same pairs, and say which differences are real.",
        options="reward_compare.options:RewardCompareOptions",
        function="reward_compare.command:reward_compare",
        view="reward_compare.view:show",
    ),
    Command(
        "reward harden",
        "Find what a reward model wrongly pays for, train it out, and verify.",
        options="reward_harden.options:HardenOptions",
        function="reward_harden.command:reward_harden",
        view="reward_harden.view:show",
    ),
    Command(
        "reward export",
        "Export a reward model, then check the export's scores against the source's.",
        options="reward_export.options:ExportOptions",
        function="reward_export.command:reward_export",
        view="reward_export.command:show",
    ),
    Command(
        "reward serve",
        "Serve a scorer over HTTP, at /score and OpenRLHF's /get_reward, until interrupted.",
        options="reward_serve.options:ServeOptions",
        function="reward_serve.command:reward_serve",
        view="reward_serve.command:show",
    ),
    Command(
        "policy sft",
        "Fine-tune a language model on the assistant's turns of conversations.",
        options="policy_sft.options:SftOptions",
        function="policy_sft.command:policy_sft",
        view="policy_train.view:show",
    ),
    Command(
        "policy dpo",
        "Tune a language model directly on preferences, with no reward model.",
        options="policy_dpo.options:DpoOptions",
        function="policy_dpo.command:policy_dpo",
        view="policy_train.view:show",
    ),
    Command(
        "policy train",
        "Tune a language model against a reward with PPO, GRPO or RLOO.",
        options="policy_train.options:PolicyTrainOptions",
        function="policy_train.command:policy_train",
        view="policy_train.view:show",
    ),
    Command(
        "policy sample",
        "Sample responses from any causal language model, to read, label or train on.",
        options="policy_sample.options:PolicySampleOptions",
        function="policy_sample.command:policy_sample",
        view="policy_sample.command:show",
    ),
    Command(
        "policy compare",
        "Measure one model's win rate against another, with a blind judge.",
        options="policy_compare.options:CompareOptions",
        function="policy_compare.command:policy_compare",
        view="policy_compare.view:show",
    ),
    Command(
        "policy eval",
        "Measure models' mean scores and pass@k on your own prompts.",
        options="policy_eval.options:PolicyEvalOptions",
        function="policy_eval.command:policy_eval",
        view="policy_eval.view:show",
    ),
    Command(
        "policy audit",
        "Find reward hacking in the logged rollouts of any trainer's run.",
        options="policy_audit.options:PolicyAuditOptions",
        function="policy_audit.command:policy_audit",
        view="policy_audit.view:show",
    ),
    Command(
        "policy harvest",
        "Turn the responses that the monitor flagged into pairs that reject them.",
        options="policy_harvest.options:HarvestOptions",
        function="policy_harvest.command:policy_harvest",
        view="policy_harvest.command:show",
    ),
    Command(
        "report",
        "Write a self-contained HTML report on a run, finished or not.",
        options="report.options:ReportOptions",
        function="report.command:run_report",
        view="report.command:show",
    ),
    Command(
        "run",
        "Run the whole pipeline from one TOML file. A second call skips the finished stages.",
        options="run.options:RunRecipeOptions",
        function="run.command:run",
        view="run.view:show",
    ),
    Command(
        "demo",
        "Run the whole pipeline on bundled data, on a CPU.",
        options="demo.options:DemoOptions",
        function="demo.command:demo",
        view="demo.view:show",
    ),
)
_PYTHON_ONLY = (
    "reward_function.command:reward_function",
    "monitor.monitor:Monitor",
    "monitor.trl:MonitorCallback",
)
FUNCTIONS = {
    reference.partition(":")[2]: reference
    for reference in (*(command.function for command in COMMANDS), *_PYTHON_ONLY)
}
