"""Columns that change what a model should see are honoured or refused."""

import json

import pytest
from toy import read_demonstrations

import rewardsmith
from rewardsmith.data.clean import clean
from rewardsmith.data.options import ReadOptions
from rewardsmith.data.read import read_preferences, read_prompts
from rewardsmith.errors import InputError
from rewardsmith.train.offline.options import SftOptions

PAIR = {"prompt": "What is this?", "chosen": "A cat.", "rejected": "No."}
ASKED = {"role": "user", "content": "What is this?"}
READERS = [read_preferences, read_demonstrations, read_prompts]
PLAIN = {"enable_thinking": False}


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("media", "named"),
    [
        ({"images": ["a.png"]}, "the column 'images'"),
        ({"Image": {"bytes": None, "path": "a.png"}}, "the column 'Image'"),
        ({"audios": ["a.wav"]}, "the column 'audios'"),
        ({"prompt": [ASKED | {"images": ["a.png"]}]}, "'images' in a message of 'prompt'"),
    ],
)
def test_a_row_with_media_is_refused_unless_the_user_says_what_to_do(read, media, named):
    rows = [PAIR, PAIR | media]
    with pytest.raises(InputError, match=f"row 2: The row has {named}.*--text-only.*--skip-bad"):
        read(rows)
    assert len(read(rows, ReadOptions(text_only=True))) == 2
    assert len(read(rows, ReadOptions(skip_bad_rows=True))) == 1


@pytest.mark.parametrize("empty", [None, "", [], "[]", [None], {"bytes": None, "path": None}])
def test_an_empty_column_is_no_reason_to_refuse(empty):
    [row] = read_preferences([PAIR | {"images": empty, "videos": empty}])
    assert row.texts == ["A cat.", "No."]


def test_media_may_be_described_or_given_to_a_function_but_is_not_lost_by_converting(tmp_path):
    def by_image(prompts, completions, image):
        return list(map(len, image))

    rows = [PAIR | {"image": "python:3.11"}]
    assert rewardsmith.data_check(rows).files[0].unused == ["image"]
    assert rewardsmith.reward_score(by_image, data=rows).rows[0].scores == [11, 11]
    with pytest.raises(InputError, match="the column 'image'"):
        rewardsmith.data_convert(rows, out=tmp_path / "out.jsonl")


@pytest.mark.parametrize("given", [PLAIN, json.dumps(PLAIN), PLAIN | {"padding": None}])
def test_template_variables_reach_the_task_and_survive_rewriting(given, tmp_path):
    rows, out = [PAIR | {"chat_template_kwargs": given}, PAIR], tmp_path / "out.jsonl"
    assert not rewardsmith.data_convert(rows, out=out).files[0].unused
    for source in (rows, out):
        assert [task.template_kwargs for task in read_prompts(source)] == [PLAIN, {}]
        kept = clean(read_preferences(source))[0]
        assert [row.responses[0].task.template_kwargs for row in kept] == [PLAIN, {}]
    chat = {"messages": [ASKED, {"role": "assistant", "content": "A cat."}]}
    [row] = read_demonstrations([chat | {"chat_template_kwargs": given}])
    assert row.task.template_kwargs == PLAIN


def test_template_variables_must_be_an_object():
    with pytest.raises(InputError, match="'chat_template_kwargs' must be an object"):
        read_prompts([PAIR | {"chat_template_kwargs": "no thinking"}])


@pytest.mark.parametrize("read", [read_preferences, read_demonstrations])
def test_a_partial_weight_is_refused_only_where_turns_are_trained(read):
    def rows(weight):
        return [PAIR | {"chosen": [{"role": "assistant", "content": "A cat.", "weight": weight}]}]

    tuning = SftOptions(model="model", data="data", out="out")
    with pytest.raises(InputError, match=r"'weight' is 0\.5"):
        read(rows(0.5), tuning)
    assert read(rows(1.0), tuning)
    assert read(rows(None), tuning)
    assert read(rows(0.5), ReadOptions())
