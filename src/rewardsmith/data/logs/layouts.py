"""Each trainer's layout: how to recognise it, and how to turn its records into flat rows.

A flat row is one rollout, in columns whose names `fields.py` knows. A log that already has such
rows needs no entry here. Arrays with a value for each token are left out, since they are most of a
log's size.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rewardsmith.core.endpoint import redact
from rewardsmith.core.storage import require_known_version
from rewardsmith.data.fields import deserialised
from rewardsmith.data.logs.transcripts import awaits_reply, decoded_response, with_tool_turns
from rewardsmith.data.records import BadRow
from rewardsmith.data.turns import is_conversation

Row = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    name: str
    columns: str
    """The columns that mark it, with spaces between. `name[]` is one that holds a list."""
    rows: Callable[[Row], Iterable[Row]] | None = None
    """None if each record is already a flat row."""
    file: str = ""
    """A pattern that the file's name must have."""
    has_total: bool | None = True
    """False if each reward function has a column, so that even `reward` is only one function's.
    None if it could be either."""

    def matches(self, record: Row, file: str) -> bool:
        return bool(re.search(self.file, file)) and all(
            isinstance(record.get(name[:-2]), list) if name.endswith("[]") else name in record
            for name in self.columns.split()
        )


def _without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}


def _split(messages: Sequence[Any], by_policy: Iterable[Any]) -> Row:
    """The prompt ends at the policy's first message, so it keeps any worked examples."""
    start = next((n for n, flag in enumerate(by_policy) if flag), len(messages))
    return {"prompt": list(messages[:start]), "completion": list(messages[start:])}


def _from_lists(record: Row) -> Iterator[Row]:
    """A record for a whole step or group, with a list in each column that varies."""
    names = {"completions": "completion", "responses": "completion", "rewards": "reward"}
    record = {names.get(name, name): value for name, value in record.items()}
    count = len(record["completion"])
    lists = {name: v for name, v in record.items() if isinstance(v, list) and len(v) == count}
    if is_conversation(lists.get("prompt")):
        del lists["prompt"]
    for values in zip(*lists.values(), strict=True):
        yield record | dict(zip(lists, values, strict=True))


def _verl(record: Row) -> Iterator[Row]:
    row = {"ground_truth": record["gts"]} | record
    if len(uid := str(row.get("uid")).rsplit("_", 2)) == 3:  # PROMPT_ROLLOUT_OUTPUT
        row.setdefault("group", uid[0])
    if "<tool_response>" in str(row["output"]):
        row["output"] = with_tool_turns(row["output"])
    # A reward function that returns a dictionary overwrites `score`, which then lacks DAPO's
    # penalty. One that returns a number has it logged as `acc`.
    if (penalty := row.get("overlong_reward")) is not None:
        accuracy, score = row.get("acc"), row["score"]
        is_total = type(accuracy) is float and math.isclose(accuracy + penalty, score, abs_tol=1e-6)
        row.setdefault("reward", score if is_total else score + penalty)
    yield row


def _nemo_rl(record: Row) -> Iterator[Row]:
    """Each value is a batch of one. `content` has each message's text, but not its role."""
    row = {name: v[0] if isinstance(v, list) and len(v) == 1 else v for name, v in record.items()}
    pieces = row["content"]
    if is_conversation(pieces):  # Validation logs whole messages.
        pieces = [each["content"] for each in pieces]
    start = next((n for n, piece in enumerate(pieces, 1) if awaits_reply(piece)), 1)
    turns = [
        {"role": "tool", "content": piece} if n % 2 else _assistant(decoded_response(piece))
        for n, piece in enumerate(pieces[start:])
    ]
    flat = {name: value for name, value in row.items() if not isinstance(value, list)}
    if turns and turns[-1]["role"] == "tool":  # The policy never saw the environment's last word.
        flat["observation"] = turns.pop()["content"]
    if isinstance(values := row.get("advantages"), list):
        trained = zip(values, row["token_loss_mask"], strict=True)
        flat["advantage"] = fmean([value for value, counts in trained if counts] or [math.nan])
    # With dynamic sampling, `rewards` is from before the rows were filtered.
    flat["reward"] = row.get("filtered_rewards", flat.pop("rewards"))
    yield flat | {"prompt": "".join(pieces[:start]), "completion": turns}


def _assistant(response: Any) -> Row:
    return {"role": "assistant", "content": response} if isinstance(response, str) else response[0]


def _skyrl(record: Row) -> Iterator[Row]:
    score, extras = record["score"], record.get("env_extras") or {}
    row = _without(record, "input_prompt", "output_response", "score")
    if "ground_truth" in (spec := extras.get("reward_spec") or extras.get("reward_model") or {}):
        row["ground_truth"] = spec["ground_truth"]
    yield row | {
        "prompt": record["input_prompt"],
        "completion": decoded_response(record["output_response"]),
        "reward": sum(score) if isinstance(score, list) else score,  # A list is by token.
    }


_LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens")


def _prime_rl(episode: Row) -> Iterator[Row]:
    """An episode has a trace for each agent, and none if it failed before it began."""
    work = (episode.get("run") or {}).get("work") or {}
    shared = _without(episode["task"].get("data") or {}, "prompt", "system_prompt")
    shared |= _without(episode, "traces", "task", "group", "run")
    shared |= {"env": (episode.get("env") or {}).get("id"), "split": work.get("type")}
    shared |= {"group": (episode.get("group") or {}).get("id"), "step": work.get("step")}
    shared = {name: value for name, value in shared.items() if value is not None}
    for trace in episode["traces"]:
        nodes, rewards = _last_branch(trace["nodes"]), trace.get("rewards") or {}
        rewards = {name: each for name, each in rewards.items() if each}
        weighted = [each["score"] * each.get("weight", 1) for each in rewards.values()]
        row = shared | (trace.get("metrics") or {})
        row |= {
            name: trace[name] for name in ("tools", "info", "stop_condition") if trace.get(name)
        }
        row |= _split([each["message"] for each in nodes], [each.get("sampled") for each in nodes])
        row["reward"] = sum(weighted) if weighted else None
        row["rewards"] = {name: each["score"] for name, each in rewards.items()}
        if calls := trace.get("calls"):
            row["finished"] = calls[-1].get("finish_reason") != "length"
            row["finished"] &= trace.get("stop_condition") not in _LIMITS
        yield row


def _last_branch(nodes: Sequence[Row]) -> list[Row]:
    """A trace is a tree, which branches where a turn was retried or the context was rewritten."""
    branch = list(nodes[-1:])
    while branch and (parent := branch[-1].get("parent")) is not None:
        if len(branch) == len(nodes):
            raise BadRow("The trace's messages form a loop.")
        branch.append(nodes[parent])
    return branch[::-1]


def _verifiers(record: Row) -> Iterator[Row]:
    names = {"tool_defs": "tools", "oai_tools": "tools"}
    row = {names.get(name, name): value for name, value in record.items() if name != "trajectory"}
    yield (record.get("metrics") or {}) | _without(row, "metrics") | {"group": row["example_id"]}


def _art(record: Row) -> Iterator[Row]:
    messages, whole = record["messages"], deserialised(record.get("trajectory_json")) or {}
    choices = whole.get("messages_and_choices") or []
    if exchanges := whole.get("exchanges", {}).get("chat_completions"):
        request, choices = exchanges[-1]["request"], exchanges[-1]["response"]["choices"][:1]
        messages = [*request["messages"], choices[0]["message"]]
        start = len(exchanges[0]["request"]["messages"])
        texts = {"prompt": messages[:start], "completion": messages[start:]}
    elif messages:
        is_marked = any(each.get("trainable") for each in messages)
        flags = (m["trainable"] if is_marked else m["role"] == "assistant" for m in messages)
        texts = _split(messages, flags)
    elif whole:
        raise BadRow("The trajectory has neither messages nor chat completions.")
    else:
        return  # The row stands for an empty group.
    row = _without(record, "messages", "metrics", "metadata", "group_json", "trajectory_json")
    for name in ("metadata", "metrics"):
        row = (deserialised(record.get(name)) or {}) | row
    if choices and "finish_reason" in choices[-1]:
        row["finish_reason"] = choices[-1]["finish_reason"]
    row = {name: value for name, value in row.items() if value is not None}
    yield _without(row, "format_version", "step") | texts | {"group": record["group_index"]}


_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0, "yes": 1.0, "no": 0.0}


def _inspect(sample: Row) -> Iterator[Row]:
    """The reward is the first scorer's. The others are kept as columns."""
    scores: Row = {}
    for name, score in (sample.get("scores") or {}).items():
        values = score["value"] if isinstance(score["value"], dict) else {name: score["value"]}
        scores |= {key: _GRADES.get(str(value), value) for key, value in values.items()}
    messages = list(map(_inspect_message, sample["messages"]))
    by_policy = (each["role"] == "assistant" and each.get("source") != "input" for each in messages)
    texts = _split(messages, by_policy)
    choices = (sample.get("output") or {}).get("choices") or [{}]
    yield {
        **(sample.get("metadata") or {}),
        **{name: sample[name] for name in ("id", "epoch", "error", "limit") if name in sample},
        **scores,
        "prompt": texts["prompt"] or sample["input"],
        "completion": texts["completion"],
        "answer": sample["target"],
        "reward": next(iter(scores.values()), None),
        "stop_reason": choices[0].get("stop_reason"),
    }


def _inspect_message(message: Row) -> Row:
    calls = [
        {"id": call["id"], "name": call["function"], "arguments": call["arguments"]}
        for call in message.get("tool_calls") or ()
    ]
    error = (message.get("error") or {}).get("message")
    content = message["content"] or error or ""
    return message | {"content": content, "tool_calls": calls, "name": message.get("function")}


def _unversioned(record: Row) -> Row:
    require_known_version(record.get("format_version", 1), Path("The log"))
    return _without(record, "format_version")


def _our_evaluation(record: Row) -> Iterator[Row]:
    yield _unversioned(record)


def _ours(record: Row) -> Iterator[Row]:
    row = _unversioned(record)
    row.setdefault("messages", None)  # A log's first file decides its columns, and may have none.
    # An earlier release named a remote reward by its whole URL, credentials included.
    if any("://" in name for name in row["rewards"]):
        row["rewards"] = {redact(name): score for name, score in row["rewards"].items()}
    yield row


TABLE = Layout("table", "", has_total=None)
LAYOUTS = (
    Layout("TRL", "completion advantage", file=r"completions_\d+\.parquet$", has_total=False),
    Layout("ms-swift", "step[] completion[] advantages[]", _from_lists, has_total=False),
    Layout("TRL on W&B", "completion advantage", file=r"\.table\.json$", has_total=False),
    Layout("ms-swift on W&B", "completion advantages", file=r"\.table\.json$", has_total=False),
    Layout("veRL", "input output gts score", _verl),
    Layout("NeMo-RL", "content[] rewards idx", _nemo_rl),
    Layout("SkyRL", "input_prompt output_response score", _skyrl),
    Layout("prime-rl", "task traces[]", _prime_rl),
    Layout("verifiers", "example_id prompt completion reward", _verifiers),
    Layout("ART", "group_index reward messages", _art),
    Layout("Inspect", "id epoch input target messages[]", _inspect),
    Layout("rewardsmith", "step prompt completion reward rewards advantage finished", _ours),
    Layout("policy eval", "format_version model prompt completion score finished", _our_evaluation),
    Layout("lists", "completion[] reward[]", _from_lists),
    Layout("lists", "completions[] rewards[]", _from_lists),
    Layout("lists", "responses[] rewards[]", _from_lists),
    TABLE,
)
"""The first to match is used. In a folder with several, the first is also the one that is read."""
