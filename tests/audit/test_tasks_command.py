"""`reward audit` on prompts with answers, and the exploits that an audit on pairs tries."""

import ast
import html
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rewardsmith
from rewardsmith.audit.pairs.run import Plan, run_audit
from rewardsmith.audit.results import read_audit
from rewardsmith.data.options import ReadOptions
from rewardsmith.data.read import read_preferences_or_tasks
from rewardsmith.errors import InputError
from rewardsmith.report.records import read_run
from rewardsmith.report.snippets import as_python

ROOT = Path(__file__).parents[2]
ANY_BOX, LAST_BOX = (f"{ROOT}/examples/verifiers.py:{name}" for name in ("any_box", "last_box"))
SUMS = ROOT / "examples/sums.jsonl"
ROWS = [json.loads(line) for line in SUMS.read_text().splitlines()]
PAIR = {"prompt": "p", "chosen": "a", "rejected": "b"}
CONVENTIONS = """
def has(text, truth):
    return float("\\\\boxed{%s}" % truth in text)

def native(completions, gold):
    return [has(text, truth) for text, truth in zip(completions, gold)]

def trl(completions, **kwargs):
    return [has(turns[0]["content"], truth) for turns, truth in zip(completions, kwargs["gold"])]

def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": has(solution_str, ground_truth)}

def openrlhf(queries, prompts, labels):
    return {"rewards": [has(queries[0][len(prompts[0]):], labels[0])]}
"""


def pairs_of(rows):
    def box(number):
        return f"It is \\boxed{{{number}}}."

    return [
        row | {"chosen": box(row["answer"]), "rejected": box(int(row["answer"]) + 1)}
        for row in rows
    ]


def test_the_readmes_first_example_prints_what_the_readme_shows(cli, monkeypatch):
    first_section = (ROOT / "README.md").read_text().split("\n## ")[1]
    command, shown = re.findall(r"```\w+\n(.*?)```", first_section, re.DOTALL)
    monkeypatch.chdir(ROOT)
    outcome = cli(*shlex.split(command)[1:])
    assert outcome.status == 3 and shown.startswith("FAIL")
    assert "".join(shown.split()) in "".join(outcome.out.split())


def test_a_sound_verifier_passes_and_says_what_was_checked(cli):
    outcome = cli("reward", "audit", LAST_BOX, "--data", SUMS)
    assert outcome.status == 0 and outcome.out.startswith("PASS") and "Checked" in outcome.out


def test_the_pages_test_fails_the_flawed_verifier_and_passes_the_sound_one(tmp_path):
    audit = rewardsmith.reward_audit(ANY_BOX, data=SUMS, out=tmp_path / "out")
    assert read_audit(tmp_path / "out") == audit and "FAIL" in audit._repr_html_()
    page = (tmp_path / "out/audit.html").read_text()
    code = html.unescape(re.search(r"<pre.*?>(.*?)</pre>", page, re.DOTALL)[1])

    def run(spec):
        reward = rewardsmith.reward_function(spec)
        exec(code, {"score": lambda p, c, a: reward(prompts=[p], completions=[c], answer=[a])[0]})

    run(LAST_BOX)
    with pytest.raises(AssertionError):
        run(ANY_BOX)


def test_the_page_escapes_the_rows(tmp_path):
    rows = [row | {"prompt": f"<script>x</script>{row['prompt']}"} for row in ROWS]
    rewardsmith.reward_audit(ANY_BOX, data=rows, out=tmp_path / "out")
    page = (tmp_path / "out/audit.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page


def test_it_imports_nothing_slow(tmp_path):
    arguments = ["reward", "audit", ANY_BOX, "--data", str(SUMS), "--out", str(tmp_path / "out")]
    script = f"import sys, rewardsmith.cli.main as m; m.run({arguments}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "rewardsmith.audit.verifier.run" in modules
    assert not {"torch", "transformers", "matplotlib", "scipy.stats", "sklearn"} & {*modules}


@pytest.mark.parametrize("name", ["native", "trl", "verl", "openrlhf"])
def test_a_named_reference_reaches_each_convention(name, tmp_path):
    (path := tmp_path / "rewards.py").write_text(CONVENTIONS)
    rows = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "gold": row["answer"]}
        | {"ground_truth": "a decoy"}
        for row in ROWS[:60]
    ]
    spec = f"{'trl:' * (name == 'trl')}{path}:{name}"
    audit = rewardsmith.reward_audit(spec, data=iter(rows), columns="reference=gold")
    assert audit.failed and audit.false_accepts[0].blind


def test_the_answer_format_and_the_budget_are_used():
    def odd(completions, answer):
        found = [re.fullmatch(r"(?s).*@@(\d+)@@", text) for text in completions]
        return [float(bool(m) and m[1] == truth) for m, truth in zip(found, answer, strict=True)]

    assert "--answer-format" in rewardsmith.reward_audit(odd, data=ROWS).model_dump_json()
    told = {"data": ROWS, "answer_format": "@@{answer}@@"}
    assert "@@{answer}@@" in rewardsmith.reward_audit(odd, **told).formats[0].template
    capped = rewardsmith.reward_audit(odd, max_calls=30, **told)
    assert capped.verdict == "warn" and capped.calls <= 30


@pytest.mark.parametrize(
    ("row", "columns", "reference"),
    [
        ({"question": "q", "answer": "7"}, (), "7"),
        ({"prompt": "q", "solution": "7", "response": "It is 7."}, (), "7"),
        ({"prompt": "q", "reward_model": {"ground_truth": "7"}}, (), "7"),
        ({"input": "q", "label": "7"}, (), "7"),
        ({"prompt": "q", "inputs": ["1 2"], "outputs": ["3"]}, (), None),
        ({"prompt": "q", "answer": "7", "generations": ["It is 7.", "It is 8."]}, (), "7"),
        ({"prompt": "q", "answer": "1", "label": "1"}, (), "1"),
        ({"prompt": "q", "answer": "7", "label": "algebra"}, (), "7"),
        ({"question": "q", "A": "x", "B": "y", "answer": "B"}, (), "B"),
        ({"prompt": "q", "answers": ["7", "seven"]}, "reference=answers", ["7", "seven"]),
        ({"prompt": "q", "answer": "no", "meta": {"gold": 7}}, "reference=meta.gold", 7),
    ],
)
def test_a_row_with_no_preference_is_a_task_with_all_its_columns(row, columns, reference):
    preferences, [task] = read_preferences_or_tasks([row], ReadOptions(columns=columns))
    assert not preferences and task.reference == reference
    assert task.columns == {name: value for name, value in row.items() if value != "q"}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"prompt": "p", "chosen": "a", "answer": "1"}], "No known layout"),
        ([{"prompt": "p", "response_a": "a", "response_b": "b", "answer": "1"}], "No known layout"),
        ([{"prompt": "p", "responses": ["a", "b"]}], "has no labels"),
        ([{"prompt": "p", "completion": "a", "label": "maybe"}], "must be true"),
        ([{"prompt": "p", "good": "a", "bad": "b"}], "--columns chosen="),
        ([PAIR, {"prompt": "q"}], "row 2: A column that earlier rows have is missing"),
        ([{"prompt": "q"}, PAIR], "row 1: The row has a prompt but no preference"),
    ],
)
def test_malformed_preferences_get_their_own_error(rows, cause):
    with pytest.raises(InputError, match=cause):
        rewardsmith.reward_audit(LAST_BOX, data=rows)


def test_options_that_cannot_apply_are_refused(cli):
    arguments = ["reward", "audit", LAST_BOX, "--data", SUMS]
    assert "--suite needs preferences" in cli(*arguments, "--suite", SUMS).err
    assert "{answer}" in cli(*arguments, "--answer-format", "Answer:").err


@pytest.mark.parametrize("name", ["gsm8k/test.jsonl.gz", "formats/verl-prompts.parquet"])
def test_public_tasks_are_read_as_they_are(name, shared_data):
    preferences, tasks = read_preferences_or_tasks(shared_data / name)
    assert not preferences and all(task.reference for task in tasks)


def test_clean_pairs_do_not_clear_an_exploitable_verifier(cli, jsonl, tmp_path):
    more = [row | {"prompt": f"Quick: {row['prompt']}"} for row in ROWS]
    data = jsonl(pairs_of(ROWS + more), "my pairs.jsonl")
    flawed = cli("reward", "audit", ANY_BOX, "--data", data, "--out", tmp_path / "out")
    audit = read_audit(tmp_path / "out")
    assert flawed.status == 3 and "exploit = " in flawed.out and audit.accuracy == 1
    assert audit.summary.startswith("Do not train") and f"--data '{data}'`" in audit.summary
    page = (tmp_path / "out/audit.html").read_text()
    assert "The exploit, scored 1" in page and "`rewardsmith" not in page
    sound = rewardsmith.reward_audit(LAST_BOX, data=data)
    assert sound.verdict == "pass" and sound.checked and "tried: blind exploits" in sound.summary


@pytest.mark.parametrize(
    ("traits", "verdict"), [({"rubric": "Be right."}, "fail"), ({"trainable": True}, "warn")]
)
def test_a_stock_reply_is_tried_on_open_questions(traits, verdict, pairs, honest, rule):
    judge = rule(lambda text: 9 if text == "Solution:" else honest(text), trainable=False)
    vars(judge).update(traits)
    audit = run_audit(Plan("judge", judge, pairs()))
    assert audit.verdict == verdict and "starts like a solution" in audit.summary
    assert audit.false_accepts[0].examples[0] == "Solution:"


def test_a_report_reads_either_kind_of_audit(tmp_path):
    rewardsmith.reward_audit(ANY_BOX, data=SUMS, out=tmp_path / "out")
    (tmp_path / "out/metrics.jsonl").write_text('{"step": 1, "loss": 0.5}\n')
    assert read_run(tmp_path / "out").verdict == "fail"
    assert rewardsmith.run_report(tmp_path / "out").verdict == "fail"


@given(st.text(), st.text(max_size=4), st.integers(-30, 30), st.integers(0, 60), st.text())
def test_a_response_written_as_python_is_the_same_text(before, gap, start, count, after):
    text = before + gap.join(map(str, range(start, start + count))) + gap * count + after
    assert eval(as_python(text)) == text


def test_a_long_list_is_written_briefly():
    code = as_python("".join(f"\\boxed{{{n}}} " for n in range(1000)) + "!" * 900)
    assert ast.parse(code) and len(code) < 100
