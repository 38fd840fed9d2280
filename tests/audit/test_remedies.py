"""Advice fits the scorer, and what the user has already done."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from rewardsmith.audit.pairs import biases, gates
from rewardsmith.audit.pairs.run import Plan, run_audit
from rewardsmith.audit.pairs.summary import with_fitting_remedy
from rewardsmith.core.results import Finding
from rewardsmith.monitor.remedies import remedies
from rewardsmith.runs.manifest import InputRecipe, Manifest
from rewardsmith.train.rl.options import PolicyTrainOptions
from rewardsmith.train.rl.run import watch_config

TRAINING = re.compile(r"(?<!policy )train|--length-debias|harvest|add pairs", re.IGNORECASE)
FUNCTION = SimpleNamespace(trainable=False, length_debiased=False)
MODEL = SimpleNamespace(trainable=True, length_debiased=False)
DEBIASED = SimpleNamespace(trainable=True, length_debiased=True)


def algorithm(**changes):
    given = PolicyTrainOptions(model="m", reward="r", prompts="p", out="o", **changes)
    return watch_config(given).algorithm


def test_audit_remedies_depend_on_the_kind_of_scorer(pairs, rule):
    def advice(trainable=True, debiased=False):
        scorer, recipe = rule(len, trainable), InputRecipe(max_length=9, pooling="last-token")
        scorer.manifest = Manifest(base_model="m", input=recipe, length_debiased=debiased)
        audit = run_audit(Plan("rm", scorer, pairs()))
        return " ".join(finding.remedy for finding in audit.findings)

    assert "--length-debias" in advice()
    assert "--length-debias" not in advice(debiased=True)
    assert not TRAINING.search(advice(trainable=False))


@pytest.mark.parametrize("module", [biases, gates])
def test_no_finding_tells_a_function_to_be_trained(module):
    """Reads each finding out of the source, so that a new one can't be forgotten."""
    checked = 0
    for call in ast.walk(ast.parse(Path(module.__file__).read_text())):
        if isinstance(call, ast.Call):
            named = {each.arg: each.value for each in call.keywords}
            given = dict(zip(["code", "message", "remedy"], call.args, strict=False)) | named
            if isinstance(given.get("code"), ast.Constant) and "remedy" in given:
                code, remedy = given["code"].value, ast.unparse(given["remedy"])
                finding = Finding(code=code, severity="warn", message="", remedy=remedy)
                assert not TRAINING.search(with_fitting_remedy(finding, FUNCTION).remedy), code
                checked += 1
    assert checked > 4


def test_monitor_remedies_depend_on_the_reward_and_the_options():
    for_a_function = remedies(algorithm(), FUNCTION)
    assert [c for c, text in for_a_function.items() if TRAINING.search(text)] == ["disagreement"]
    assert "--length-debias" in remedies(algorithm(), MODEL)["length_growth"]
    assert "--length-debias" not in " ".join(remedies(algorithm(), DEBIASED).values())
    fixed = " ".join(remedies(algorithm(kl_coef=0.1, precision="fp32"), DEBIASED).values())
    assert "--kl-target" not in fixed and "--precision" not in fixed
