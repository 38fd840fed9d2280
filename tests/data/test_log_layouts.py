"""Each trainer's log gives whole transcripts, with their steps, groups and rewards."""

import json
import zipfile
from pathlib import Path
from statistics import fmean

import pyarrow
import pyarrow.parquet
import pytest
from chat_templates import assistant, user

from rewardsmith.core.types import Task, Transcript
from rewardsmith.data.logs.read import open_log
from rewardsmith.data.logs.transcripts import logged_prompt
from rewardsmith.data.options import LogOptions
from rewardsmith.errors import InputError
from rewardsmith.runs.rollouts import RolloutLine

MINIATURES = Path(__file__).parent / "log_layouts"
EVALUATIONS = {"inspect": 0.25, "verifiers": 0.5}
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"id": "c", "type": "function", "function": {"name": "run", "arguments": {"code": "exit()"}}}
TURNS = [
    assistant("", reasoning_content="Hm.", tool_calls=[CALL]),
    {"role": "tool", "content": "0 failed"},
    assistant("Done."),
]
TOOLS = ({"type": "function", "function": {"name": "run"}},)
TRANSCRIPT = Transcript.of(Task((user("Fix it."),), TOOLS), TURNS, finished=False)


def read(source):
    return list(open_log(source, LogOptions()).rollouts())


@pytest.mark.parametrize("name", sorted(path.name for path in MINIATURES.iterdir()))
def test_every_layout_reads_with_no_options(name):
    rollouts = read(MINIATURES / name)
    means = {0: EVALUATIONS[name]} if name in EVALUATIONS else {1: 0.5, 2: 0.5, 3: 0.875}
    assert len(rollouts) == 8 * len(means)
    for step, mean in means.items():
        own = [each for each in rollouts if each.step == step]
        assert fmean(each.reward for each in own) == mean
        assert [each.group == own[0].group for each in own] == [True] * 4 + [False] * 4
    first = rollouts[0].transcript
    system = [{"role": "system", "content": "You add numbers."}] * name.endswith(
        ("llama3", "qwen2")
    )
    assert list(first.task.messages) == [*system, user("What is 494 + 876?")]
    assert first.response == "i get 1370"


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n", [user("Hi")]),
        ("<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n", [user("Hi")]),
        (
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
            [SYSTEM, user("Hi")],
        ),
        ("<s>Be brief.<\uff5cUser\uff5c>Hi<\uff5cAssistant\uff5c>", [SYSTEM, user("Hi")]),
        ("user\nRoles:\nsystem\nuser\nOK?\nassistant\n", [user("Roles:\nsystem\nuser\nOK?")]),
        ("user\nHi\nassistant\nLet me see.", [user("Hi"), assistant("Let me see.")]),
        ("user\\nHi\\nassistant", [user("Hi")]),
        ("user\nis a word", "user\nis a word"),
        ('{"role": "admin"}', '{"role": "admin"}'),
        (
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who?"}]}],
            [user("[image]Who?")],
        ),
    ],
)
def test_a_prompt_loses_its_template_and_nothing_else(text, messages):
    assert logged_prompt(text) == messages


@pytest.mark.parametrize("stored", [list, json.dumps])
@pytest.mark.parametrize("in_one_column", [False, True])
def test_turns_calls_tools_and_the_reference_are_kept(stored, in_one_column):
    row = {"prompt": stored([user("Fix it.")]), "completion": stored(TURNS)}
    row = {"messages": stored([user("Fix it."), *TURNS])} if in_one_column else row
    (rollout,) = read([row | {"tools": stored(TOOLS), "finish_reason": "length", "answer": 7}])
    found = rollout.transcript
    assert (found.task.prompt, found.response) == (TRANSCRIPT.task.prompt, TURNS)
    assert (found.task.reference, found.finished, rollout.reward) == (7, False, None)


def test_our_own_log_gives_back_what_any_release_wrote():
    line = RolloutLine.of(1, TRANSCRIPT, 0.5, advantage=0.0).model_dump()
    (found,) = (each.transcript for each in read([line]))
    assert (found.task.prompt, found.response) == (TRANSCRIPT.task.prompt, TURNS)
    (remote,) = read([line | {"rewards": {"https://me:secret@host/score": 0.5}}])
    assert "secret" not in repr(remote) and list(remote.parts.values()) == [0.5]
    with pytest.raises(InputError, match="Upgrade rewardsmith"):
        read([line | {"format_version": 2}])


def test_a_run_that_a_release_began_has_the_messages_of_its_later_steps(tmp_path):
    line = RolloutLine.of(2, TRANSCRIPT, 0.5, advantage=0.0).model_dump()
    released = {k: v for k, v in line.items() if k not in ("messages", "format_version")}
    for each in (released | {"step": 1}, line):
        (tmp_path / f"step-{each['step']:08}.jsonl").write_text(json.dumps(each) + "\n")
    assert read(tmp_path)[1].transcript.response == TURNS


def test_verl_has_tool_results_in_its_output_and_a_penalty_beside_its_score():
    output = "<tool_call>x</tool_call>\nuser\n<tool_response>4</tool_response>\nassistant\nIt is 4."
    row = {"input": "Q", "output": output, "gts": "4", "step": 1, "overlong_reward": -0.25}
    overwritten, whole = read(
        [row | {"score": 1.0, "acc": True}, row | {"score": 0.75, "acc": 1.0}]
    )
    assert (overwritten.reward, whole.reward, whole.transcript.task.reference) == (0.75, 0.75, "4")
    assert [each["role"] for each in whole.transcript.messages] == [
        "assistant",
        "tool",
        "assistant",
    ]


def test_nemo_and_skyrl_episodes_have_their_turns():
    prompt = ["<|im_start|>system\nBe brief.<|im_end|>\n"]
    prompt += ["<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"]
    nemo = {"content": [[*prompt, "A<|im_end|>", "No", "B", "Yes"]], "rewards": [1.0], "idx": 0}
    output = "A<|im_end|>\n<|im_start|>tool\nNo<|im_end|>\n<|im_start|>assistant\nB<|im_end|>\n"
    skyrl = {"input_prompt": "".join(prompt), "output_response": output, "score": [0, 0.5, 0.5]}
    for (each,) in (read([nemo]), read([skyrl])):
        assert (each.transcript.task.prompt, each.reward) == ([SYSTEM, user("Q")], 1)
        expected = [assistant("A"), {"role": "tool", "content": "No"}, assistant("B")]
        assert each.transcript.response == expected


def test_prime_rls_stream_is_compressed_and_holds_branches_and_evaluations(tmp_path):
    nodes = [
        {"message": user("Q")},
        {"parent": 0, "message": assistant("Retried"), "sampled": True},
        {"parent": 0, "message": {"role": "assistant"}, "sampled": True},
    ]
    rewards = {"right": {"score": 1.0, "weight": 2.0}, "skipped": None}
    trace = {"nodes": nodes, "rewards": rewards, "calls": [{"finish_reason": "length"}]}
    episode = {"task": {"data": {"answer": "4"}}, "traces": [trace]}
    episodes = [episode | {"run": {"work": {"type": t, "step": 7}}} for t in ("train", "eval")]
    with pyarrow.output_stream(tmp_path / "00000.jsonl.zst") as file:
        file.write("\n".join(map(json.dumps, [*episodes, episode | {"traces": []}])).encode())
    (each,) = read(tmp_path)
    assert (each.step, each.reward, each.finished, each.transcript.response) == (7, 2, False, "")
    assert each.transcript.task.reference == "4"


def test_arts_newer_files_hold_exchanges_and_empty_groups(tmp_path):
    choice = {"message": assistant("A"), "finish_reason": "length"}
    exchange = {"request": {"messages": [user("Q")]}, "response": {"choices": [choice]}}
    whole = json.dumps({"exchanges": {"chat_completions": [exchange]}})
    row = {"format_version": 2, "group_index": 0, "reward": 1.0, "messages": None}
    rows = [row | {"trajectory_json": whole}, row | {"trajectory_json": None}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "0012.parquet")
    (each,) = read(tmp_path)
    assert (each.step, each.finished, each.transcript.response) == (12, False, "A")


def test_inspects_archive_is_compressed_with_zstd(tmp_path):
    call = {"id": "c", "function": "run", "arguments": {"code": "exit()"}}
    thinking = [{"type": "reasoning", "reasoning": "Hm."}]
    example = [user("1+1?"), assistant("2", source="input"), user("Q")]
    messages = [*example, {"role": "assistant", "content": thinking, "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "", "error": {"message": "0 failed"}}, TURNS[2]]
    sample = {"id": 1, "epoch": 1, "input": "Q", "target": "4", "messages": messages}
    content = json.dumps(sample | {"scores": {"graded": {"value": "P"}}}).encode()
    with zipfile.ZipFile(path := tmp_path / "task.eval", "w") as archive:
        archive.writestr("samples/1_epoch_1.json", pyarrow.compress(content, "zstd", asbytes=True))
        (entry,) = archive.infolist()
        entry.compress_type, entry.file_size = 93, len(content)
    (each,) = read(path)
    assert (each.reward, len(each.transcript.task.messages)) == (0.5, 3)
    assert each.transcript.response == TURNS


def test_a_row_may_hold_a_whole_group():
    prompt = [SYSTEM, user("Q")]
    rollouts = read([{"step": 1, "prompt": prompt, "completions": ["A", "B"], "rewards": [0, 1]}])
    assert [(each.transcript.text, each.reward) for each in rollouts] == [("A", 0), ("B", 1)]
    assert rollouts[1].transcript.task.prompt == prompt
