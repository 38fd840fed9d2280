import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

import rewardsmith
from rewardsmith.audit.results import Audit

FUNCTIONS = """
def length(prompts, completions):
    return [len(text) for text in completions]

def checked(prompts, completions, answer):
    return [float(key in text) for key, text in zip(answer, completions)]

def vowels(prompts, completions):
    return [text.count("a") / len(text) for text in completions]
"""
KEYS = "verdict findings pairs accuracy accuracy_ci tie_rate length_baseline length_correlation"
KEYS += " length_balanced_accuracy mean_gap format_version"

pytestmark = pytest.mark.usefixtures("plots")


@pytest.fixture
def function(tmp_path):
    (path := tmp_path / "rewards.py").write_text(FUNCTIONS)
    return lambda name: f"{path}:{name}"


@pytest.fixture
def data(jsonl, pairs):
    def write(count):
        rows = [
            {"prompt": p.task.prompt, "responses": p.texts, "ranks": p.ranks} for p in pairs(count)
        ]
        return jsonl(rows, f"{count}.jsonl")

    return write


def test_a_failed_audit_exits_3_and_writes_what_it_prints(cli, function, data, tmp_path):
    out = tmp_path / "new" / "audit"
    outcome = cli(
        "reward", "audit", function("length"), "--data", data(200), "--out", out, "--json"
    )
    assert outcome.status == 3 and set(KEYS.split()) <= outcome.json().keys()
    assert json.loads((out / "audit.json").read_text()) == outcome.json()
    assert Audit.read(out / "audit.json").failed
    assert (out / "audit.html").read_text().count("<svg") == 5


def test_auditing_a_function_does_not_import_torch(function, data, tmp_path):
    call = f"{function('length')!r}, data={str(data(50))!r}, out={str(tmp_path / 'out')!r}"
    script = f"import sys, rewardsmith; rewardsmith.reward_audit({call}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "rewardsmith.report.html.audit" in modules and "torch" not in modules


def test_a_function_gets_its_columns_and_the_suite_is_skipped(function, jsonl):
    rows = [
        {"prompt": f"{n} + 1?", "chosen": f"={n + 1}.", "rejected": "No.", "answer": f"={n + 1}"}
        for n in range(30)
    ]
    audit = rewardsmith.reward_audit(function("checked"), data=jsonl(rows))
    assert (audit.accuracy, len(audit.probes)) == (1, 9)
    assert list(audit.skipped) == ["the search for shortcuts", "the bundled suite"]
    assert [f.severity for f in audit.findings if f.code == "check_skipped"] == ["info"]


def test_a_probe_that_crashes_the_function_is_skipped(function, data):
    audit = rewardsmith.reward_audit(function("vowels"), data=data(20))
    assert len(audit.probes) == 8 and "ZeroDivisionError" in audit.skipped["probe 'empty'"]
    assert {f.severity for f in audit.findings if f.code == "check_skipped"} == {"warn"}


def test_the_overlap_of_any_scorer_can_be_checked(cli, function, data):
    arguments = ["reward", "audit", function("length"), "--data", data(10), "--probes", 0]
    assert "not checked" in cli(*arguments).out
    outcome = cli(*arguments, "--training-data", data(3), "--json")
    assert (outcome.status, outcome.json()["overlap"]["share"]) == (3, 0.3)


def test_markup_in_the_data_is_escaped(cli, function, jsonl, tmp_path):
    text = "<script>alert(1)</script><img src=x> [red]\x1b[2J $x^$ {{ 1 }}"
    path = jsonl([{"prompt": text, "chosen": text, "rejected": text * 99, "tags": [text]}])
    out = tmp_path / "out"
    outcome = cli(
        "reward", "audit", function("length"), "--data", path, "--suite", path, "--out", out
    )
    assert outcome.status == 0 and "[red]" in outcome.out and "\x1b" not in outcome.out
    tags, links, parser = set(), [], HTMLParser()

    def note(tag, attributes):
        tags.add(tag)
        links.extend(value for name, value in attributes if name.endswith(("href", "src")))

    parser.handle_starttag = note
    parser.feed(page := (out / "audit.html").read_text())
    assert "&lt;script&gt;" in page and not {"script", "img"} & tags
    assert all(link.startswith(("#", "data:")) for link in links)


def test_out_is_overwritten_only_on_request(cli, function, data, tmp_path):
    arguments = ["reward", "audit", function("length"), "--data", path := data(5), "--out"]
    assert "--overwrite" in cli(*arguments, tmp_path).err
    assert "is a file" in cli(*arguments, path, "--overwrite").err
    assert cli(*arguments, tmp_path, "--overwrite").status == 0
    assert path.is_file() and (tmp_path / "audit.json").is_file()


def test_a_judge_needs_a_policy(cli, function, data):
    outcome = cli("reward", "audit", function("length"), "--data", data(5), "--judge", "any")
    assert outcome.status == 2 and "--policy" in outcome.err


def test_a_models_own_audit_is_replaced_only_on_purpose(cli, tiny, data, tmp_path):
    model, other = tmp_path / "model", tmp_path / "other"
    rewardsmith.reward_train(data=data(20), model=tiny("bert"), out=model)
    shutil.copytree(model, other)
    arguments = ["reward", "audit", model, "--data", data(20), "--probes", 2]
    outcome = cli(*arguments)
    assert outcome.status == 3 and "was trained on" in outcome.out
    assert f"--out {model} --overwrite" in outcome.err
    assert "own folder" in cli(*arguments, "--out", model).err
    assert "another reward model" in cli(*arguments, "--out", other, "--overwrite").err
    assert Audit.read(model / "audit.json").verdict == "warn"
    cli(*arguments, "--out", model, "--overwrite")
    assert Audit.read(model / "audit.json").verdict == "fail"


def test_a_third_party_classifier_with_a_real_sampler(cli, tiny, function, data, tmp_path):
    outcome = cli(
        *("reward", "audit", tiny("bert", ("bad", "good")) + "#good", "--data", data(6)),
        *("--policy", tiny("llama"), "--judge", function("length"), "--out", tmp_path / "out"),
        *("--best-of", 4, "--best-of-prompts", 3, "--max-new-tokens", 6),
    )
    assert outcome.status == 0 and "Best of 4" in outcome.out
    preview = Audit.read(tmp_path / "out" / "audit.json").best_of_n
    assert preview.prompts == 3 and preview.picks[0].score < preview.picks[-1].score
    assert preview.picks[-1].judge == pytest.approx(preview.picks[-1].length)
    assert (tmp_path / "out" / "audit.html").read_text().count("<svg") == 8
