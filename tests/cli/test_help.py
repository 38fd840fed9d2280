import re
import subprocess
import sys

import pytest

from rewardsmith.commands.registry import COMMANDS, load
from rewardsmith.core.options import Topic, flag, flags_of, help_of, parameters_of, sections_of


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.words)
def test_every_option_has_help_in_one_short_section_and_required_ones_come_first(command):
    cls = load(command.options)
    assert not [each.name for each in parameters_of(cls) if not help_of(cls, each.name)]
    sections = sections_of(cls)
    listed = [each.name for section in sections.values() for each in section]
    assert sorted(listed) == sorted(each.name for each in flags_of(cls))
    assert max(map(len, sections.values())) <= 14
    later = [o for t in sections.keys() - {Topic.ARGUMENTS, Topic.COMMON} for o in sections[t]]
    assert not [each.name for each in later if each.default is each.empty]


@pytest.mark.parametrize("width", [80, 120])
def test_policy_trains_help_opens_with_the_common_options(cli, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    text = cli("policy", "train", "--help").out
    titles, panels = re.findall("╭─ (.+?) ─", text), re.split("╭─ .+? ─", text)[1:]
    assert (titles[0], titles[-1]) == ("Common options", "Input and output")
    first = re.findall(r"^│ (--[\w-]+)", panels[0], re.MULTILINE)
    assert first[:4] == ["--model", "--reward", "--prompts", "--out"] and len(first) <= 14
    assert "--kl-estimator" in panels[titles.index("KL penalty")]
    assert max(map(len, text.splitlines())) == width
    # No flag is folded across two lines, which would hide it from a search.
    options = flags_of(load("train.rl.options:PolicyTrainOptions"))
    assert not [each.name for each in options if f"│ {flag(each.name)}" not in text]


def test_help_lists_commands_in_the_order_of_the_work_and_says_which_switches_are_on(cli):
    def listed(*words):
        return re.findall(r"^│ (\w+)", cli(*words, "--help").out, re.MULTILINE)

    assert listed()[:3] == ["data", "reward", "policy"]
    assert listed("policy")[:3] == ["sft", "dpo", "train"]
    text = cli("reward", "serve", "--help").out
    assert "True]" in text and "False]" not in text


def test_no_commands_help_imports_torch():
    script = """
import sys
from rewardsmith.cli.main import COMMANDS, run
statuses = [run([*words, "--help"]) for words in [[], *(c.words.split() for c in COMMANDS)]]
sys.exit(any(statuses) or "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"--kl-target" in done.stdout
