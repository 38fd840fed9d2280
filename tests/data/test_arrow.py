"""Parquet, Datasets and data frames must not change a tool's definition or a call's arguments."""

import json

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from chat_templates import assistant, user
from toy import read_demonstrations

from rewardsmith.data.logs.read import open_log
from rewardsmith.data.options import LogOptions
from rewardsmith.data.read import read_preferences, read_prompts


def calling(**arguments):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
    return assistant("", tool_calls=[call])


def tool(**properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": "look", "parameters": parameters}}


def row(call, *tools):
    history = [user("Q"), call, {"role": "tool", "content": "rain"}]
    return {"prompt": history, "tools": list(tools), "chosen": [call], "rejected": [calling(n=1)]}


ROWS = [
    row(calling(city="Oslo", days=[{"from": 1}]), tool(city={"type": "string", "default": "Rome"})),
    row(calling(days=[{"to": 2}]), tool(city={"anyOf": [{"type": "string"}, {"const": "here"}]})),
    row(calling(), tool(days={"type": "array"})),
]


def as_parquet(rows, folder):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    return folder / "rows.parquet"


def saved(rows, folder):
    datasets.Dataset.from_list(rows).save_to_disk(folder / "saved")
    return folder / "saved"


PADDED = {
    "Parquet": as_parquet,
    "saved": saved,
    "Arrow": lambda rows, _: pyarrow.Table.from_pylist(rows),
    "pandas": lambda rows, folder: pandas.read_parquet(as_parquet(rows, folder)),
    "Dataset": lambda rows, _: datasets.Dataset.from_list(rows),
    "DatasetDict": lambda rows, _: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "streamed": lambda rows, _: datasets.Dataset.from_list(rows).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", PADDED)
def test_other_rows_keys_are_not_read_as_null_arguments(kind, tmp_path):
    source = PADDED[kind](ROWS, tmp_path)
    for read in (read_preferences, read_demonstrations):
        assert read(source) == read(ROWS)
    assert [list(task.tools) for task in read_prompts(source)] == [each["tools"] for each in ROWS]
    assert read_preferences(source)[1].responses[0].messages == (calling(days=[{"to": 2}]),)


def test_a_logged_rollout_has_no_padding_either(tmp_path):
    rows = [{"step": 1, "completion": each["chosen"], "reward": 1.0} | each for each in ROWS]
    kept = open_log(as_parquet(rows, tmp_path), LogOptions()).rollouts()
    for rollout, each in zip(kept, ROWS, strict=True):
        task, response = rollout.transcript.task, rollout.transcript.response
        assert [list(task.messages), list(task.tools)] == [each["prompt"], each["tools"]]
        assert response == each["chosen"]


def test_a_null_that_was_written_stays_where_nothing_is_padded(jsonl, tmp_path):
    rows = [*ROWS, row(calling(city=None), tool(city={"type": "string", "default": None}))]
    rows[0] = rows[0] | {"rejected": [assistant("No idea.")]}
    expected = read_preferences(path := jsonl(rows))
    assert expected[-1].responses[0].messages == (calling(city=None),)
    assert list(expected[-1].task.tools) == rows[-1]["tools"]
    # Datasets' JSON loader stores the objects that vary as JSON, and so does its Parquet.
    loaded = datasets.Dataset.from_json(str(path), cache_dir=tmp_path / "cache")
    loaded.to_parquet(tmp_path / "json.parquet")
    assert read_preferences(loaded) == read_preferences(tmp_path / "json.parquet") == expected


def test_a_null_in_arguments_that_are_a_string_stays(tmp_path):
    call = {"function": {"name": "look", "arguments": json.dumps({"city": None})}}
    source = as_parquet([row(assistant("", tool_calls=[call]))], tmp_path)
    assert read_preferences(source)[0].responses[0].messages == (calling(city=None),)
