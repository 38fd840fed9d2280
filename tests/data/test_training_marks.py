"""What a row says about training: which responses were cut off, and which turns are context."""

import json

import pytest
from chat_templates import assistant, user
from toy import read_demonstrations

from rewardsmith.core.types import Preference
from rewardsmith.data.clean import clean
from rewardsmith.data.read import Reader, read_preferences
from rewardsmith.data.write import write_preferences
from rewardsmith.errors import InputError
from rewardsmith.runs.identity import fingerprint_rows

RANKING = {"prompt": "Q", "responses": ["a", "b", "c"], "ranks": [1, 0, 2]}


def chat(last="5", **mark):
    return [user("2+3?"), assistant("70", **mark), user("Check."), assistant(last)]


def marks(row, name):
    return tuple(getattr(response, name) for response in row.responses)


def parts(role, **values):
    content = [{"type": kind, "value": value} for kind, value in values.items()]
    return {"role": role, "content": content, "loss_weight": float(role == "assistant")}


@pytest.mark.parametrize(
    ("rows", "finished"),
    [
        ([RANKING], (True, True, True)),
        ([RANKING | {"finished": [True, True, False]}], (True, True, False)),
        ([RANKING | {"finish_reason": ["length", "stop", None]}], (False, True, True)),
        ([RANKING | {"tags": ["truncated"]}], (True, False, True)),
        ([RANKING | {"ranks": [None, 0, 1], "finished": [True, False, True]}], (False, True)),
        ([RANKING | {"responses": ["", "b", "c"], "finished": [1, 1, 0]}], (True, False)),
        ([RANKING | {"finished": "2024-05-01"}], (True, True, True)),
        (
            [{"prompt": "Q", "response": str(n), "score": n, "finished": n == 0} for n in (0, 1)],
            (True, False),
        ),
    ],
)
def test_each_response_says_whether_it_finished(rows, finished):
    [row], _ = clean(read_preferences(rows))
    assert marks(row, "finished") == finished


@pytest.mark.parametrize("key", ["weight", "loss_weight", "loss", "train", "trainable"])
@pytest.mark.parametrize(
    ("value", "untrained"), [(0, ((0,),)), (False, ((0,),)), (1.0, ((),)), (None, ((),))]
)
def test_a_turn_can_be_marked_as_context(key, value, untrained, warned):
    [row] = read_demonstrations([{"messages": [*chat(**{key: value}), user("Thanks.")]}])
    assert marks(row, "context_only") == untrained and not warned()


def test_each_side_of_a_pair_has_its_own_marks():
    rejected = [user("2+3?"), assistant("6"), user("Check."), assistant("7", train=False)]
    [row] = read_preferences([{"chosen": chat(weight=0), "rejected": rejected}])
    assert marks(row, "context_only") == ((0,), (2,))


def test_marks_are_written_and_read_back(tmp_path):
    pair = {"chosen": chat(weight=0), "rejected": [user("2+3?"), assistant("6", loss=False)]}
    rows = read_preferences([pair | {"finished": [True, False]}])
    write_preferences(tmp_path / "rows.jsonl", rows)
    [row] = read_preferences(tmp_path / "rows.jsonl")
    assert (marks(row, "finished"), marks(row, "context_only")) == (
        (True, False),
        ((0,), (0,)),
    ) and [row] == rows


def test_a_finished_response_stays_finished_beside_the_truncated_tag(tmp_path):
    rows = read_preferences([RANKING | {"tags": ["truncated"], "finished": [True] * 3}])
    write_preferences(tmp_path / "rows.jsonl", rows)
    assert marks(*read_preferences(tmp_path / "rows.jsonl"), "finished") == (True, True, True)


def test_marks_change_neither_the_messages_nor_the_fingerprint():
    [plain] = read_preferences([{"chosen": chat(), "rejected": chat("6")}])
    marked = {"chosen": chat(weight=0), "rejected": chat("6"), "finished": [True, False]}
    [row] = read_preferences([marked])
    assert (row.task, marks(row, "messages")) == (plain.task, marks(plain, "messages"))
    assert fingerprint_rows([row]) == fingerprint_rows([plain])
    assert fingerprint_rows([Preference.of("Q", ("a", "b"), (0, 1))]) == "cdcb0c0b0a2ff511"


def test_llama_factorys_typed_parts_are_read():
    call, asked = {"name": "look", "arguments": {"at": "sky"}}, parts("user", text="Rain?")
    row = {
        "chosen_messages": [asked, parts("assistant", reasoning="Hm.", tool_call=json.dumps(call))],
        "rejected_messages": [asked, parts("assistant", text="No.")],
        "tools": json.dumps([{"name": "look"}]),
    }
    reader = Reader()
    [pair] = reader.preferences([row])
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert pair.task.prompt == [user("Rain?", tools=tools)] and pair.texts[1] == "No."
    calls = [{"type": "function", "function": call}]
    assert pair.responses[0].messages == (assistant("", reasoning_content="Hm.", tool_calls=calls),)
    assert pair.ranks == (0, 1) and not reader.summaries()[0].unused


def test_an_images_address_is_not_read_as_text():
    messages = [parts("user", image_url="cat.png"), parts("assistant", text="A cat.")]
    with pytest.raises(InputError, match="a part that isn't text"):
        read_demonstrations([{"messages": messages}])
