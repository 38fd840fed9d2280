"""What the readers carry must survive the commands that store rows."""

from pathlib import Path

import pytest

import rewardsmith
from rewardsmith.core.types import Preference
from rewardsmith.data.read import read_preferences, read_prompts
from rewardsmith.report.labelling.session import Session, pairs_in
from rewardsmith.runs.identity import fingerprint_rows


def test_samples_keep_the_columns_that_a_reward_function_needs(tiny, jsonl, tmp_path):
    prompts = jsonl([{"prompt": "Q", "answer": 7, "chosen": "a", "rejected": "b"}])
    out = tmp_path / "samples.jsonl"
    rewardsmith.policy_sample(tiny("llama"), prompts=prompts, out=out, samples=3, max_new_tokens=2)
    (tmp_path / "f.py").write_text("def f(prompts, completions, answer):\n    return answer\n")
    assert rewardsmith.reward_score(f"{tmp_path}/f.py:f", data=out).rows[0].scores == [7] * 3


@pytest.mark.parametrize("column", ["answer", "solution", "test_cases"])
def test_a_verifiers_column_is_not_called_unused_and_survives_rewriting(column, tmp_path, warned):
    rows = [{"prompt": q, "chosen": "a", "rejected": "b", column: q[::-1]} for q in ("Sea?", "Sky")]
    [file] = rewardsmith.data_check(rows).files
    assert (file.unused, file.other_columns, warned()) == ([], [column], [])
    rewardsmith.data_convert(rows, out=tmp_path / "all.jsonl")
    rewardsmith.data_split(tmp_path / "all.jsonl", out=tmp_path / "split")
    kept = {row.prompt: row.columns[column] for row in read_prompts(tmp_path / "split")}
    assert kept == {"Sea?": "?aeS", "Sky": "ykS"}


def test_grouped_rows_keep_their_columns(tmp_path):
    rows = [
        {"prompt": "Q", "response": text, "score": len(text), "gold": 7} for text in ("a", "bb")
    ]
    rewardsmith.data_convert(rows, out=tmp_path / "all.jsonl")
    assert [row.columns["gold"] for row in read_prompts(tmp_path / "all.jsonl")] == [7]


def test_scores_carry_their_rows_id(cli, jsonl, tmp_path):
    rows = [{"id": name, "prompt": "Q", "response": "abc"} for name in (0, "007", None)]
    (tmp_path / "f.py").write_text("def f(prompts, completions):\n    return [1] * len(prompts)\n")
    lines = cli("reward", "score", f"{tmp_path}/f.py:f", "--data", jsonl(rows)).out.split()
    assert lines == ['{"id":0,"scores":[1.0]}', '{"id":"007","scores":[1.0]}', '{"scores":[1.0]}']


def test_winner_values_are_never_ignored_in_silence(cli, jsonl):
    path = jsonl([{"prompt": "Q", "chosen": "a", "rejected": "b"}])
    refused = cli("policy", "audit", path, "--winner-values", "0,1")
    assert refused.status == 2 and "--winner-values" in refused.err
    assert "has no effect" in cli("data", "check", path, "--winner-values", "0,1").err


def test_a_tag_from_a_column_is_fingerprinted_like_any_other():
    row = {"prompt": "Q", "chosen": "a", "rejected": "b", "tags": ["t"], "subset": "chat"}
    before = fingerprint_rows([Preference.of("Q", ("a", "b"), (0, 1), tags=("t", "chat"))])
    assert fingerprint_rows(read_preferences([row])) == before
    assert fingerprint_rows(read_preferences([row | {"subset": "code"}])) != before


def test_labels_of_tool_calls_survive_a_restart(tmp_path):
    rows = read_preferences(Path(__file__).parent / "rows" / "tool-call.jsonl")
    pairs, out = pairs_in(rows), tmp_path / "labels.jsonl"
    Session(pairs, out, overwrite=False).choose(pairs[0].id, "left")
    saved = out.read_text()
    again = Session(pairs, out, overwrite=False)
    again.save(again.labels)
    assert (again.labelled, out.read_text()) == (1, saved)
