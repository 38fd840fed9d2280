"""Everything that files stored by earlier releases need. Each is upgraded as it is read.

docs/architecture.md lists the formats and their versions. The releases are c19d7aa and 3581cd2.
The numbers and rules here describe them, so they are copies that must not follow today's defaults.
"""

import glob
import hashlib
import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from rewardsmith.core.endpoint import public_name, redact
from rewardsmith.core.options import one_or_many
from rewardsmith.core.types import Message, Preference, Task, Transcript
from rewardsmith.data.account import Account
from rewardsmith.data.clean import PARTED
from rewardsmith.data.fields import Row
from rewardsmith.data.layouts.base import Layout, listed_tags
from rewardsmith.data.layouts.pairs import domain_in_file_name
from rewardsmith.data.options import ReadOptions
from rewardsmith.data.prompts import Asked, KnownPrompts, normalised, task_of, user_turns
from rewardsmith.data.read import Reader
from rewardsmith.data.records import Table
from rewardsmith.data.split import Grouping, by_question, group_names
from rewardsmith.data.turns import hh_text
from rewardsmith.runs import names
from rewardsmith.runs.identity import Identity, fingerprint, fingerprint_rows

if TYPE_CHECKING:
    from rewardsmith.runs.config import RunConfig

Content = dict[str, Any]
_FORMER_RL_DEFAULTS = {"eval_every": 50, "reward_clip": [-3.0, 3.0]}
_COMPARISON_OPTIONS = (
    *("device", "precision", "micro_tokens", "scoring_tokens", "cpu_kernels", "trust_remote_code"),
    *("columns", "winner_values", "split", "subset", "encoding", "skip_bad_rows"),
    *("chat_template_kwargs", "max_new_tokens", "temperature", "system", "stop", "keep_stop"),
    *("score_reasoning", "kv_cache_tokens", "judge_model", "judge_rubric", "judge_concurrency"),
    *("judge_key_env", "judge_max_calls", "judge_max_tokens", "judge_cache", "prompts", "limit"),
    *("best_of", "judge", "reward", "reward_weight", "aggregate", "seed"),
)
_UNKNOWN_EXAMPLES = "unknown"
_URL_FIELDS = ("scorer", "judge", "reward", "vllm_url", "ray")


def config(content: Content, now: Content | None = None) -> Content:
    """`now` is the config of a call that would resume the run."""
    if content["format_version"] > 1:
        return content
    content = dict[str, Any](models={}, split_version=1) | hide_credentials(content)
    options = content["options"]
    offline = "dpo" if "loss" in options else "sft" if "save" in options else None
    content |= {"format_version": 2, "kind": "rl" if "prompts" in options else offline or "reward"}
    if options.pop("shard", False):
        options["backend"] = "fsdp"
    if now:
        # These were recorded even if they weren't given, so leaving one out is no change.
        for name, default in _FORMER_RL_DEFAULTS.items():
            if options.get(name) == default and name not in now["options"]:
                del options[name]
        for name in (now["models"].keys() & options.keys()) - content["models"].keys():
            content["models"][name] = _identities(content, now, name)
        # A reader that has been corrected since gives other rows for the very same files.
        for name in now["data"].keys() & options.keys():
            if options[name] == now["options"][name] and _untouched(options[name], content):
                content["data"][name] = now["data"][name]
    return content


def _untouched(files: Any, run: Content) -> bool:
    """Unlike a modification time, a change time can't be set back, or kept by a copy."""
    began, paths = datetime.fromisoformat(run["started"]).timestamp(), one_or_many(files)
    return all(
        path.is_file() and max(path.stat().st_ctime, path.lstat().st_ctime) < began
        for path in map(Path, paths)
    )


def _identities(earlier: Content, now: Content, option: str) -> list[Content]:
    """A model known only by its path is today's, unless it was replaced or trained again."""
    was, specs = (one_or_many(each["options"][option]) for each in (earlier, now))
    if len(was) != len(specs):
        return []
    identities = []
    for old_spec, spec, identity in zip(was, specs, now["models"][option], strict=True):
        beside_run = os.path.relpath(old_spec, earlier["options"]["out"])
        moved_with_run = beside_run == os.path.relpath(spec, now["options"]["out"])
        if not (moved_with_run or os.path.realpath(old_spec) == os.path.realpath(spec)):
            identity = identity | {"name": old_spec}
        elif stored_config(Path(spec)).get("started", "") > earlier["started"]:
            identity = identity | {"version": ""}
        identities.append(identity)
    return identities


def read_rows(
    read: Callable[[Reader], Iterable[Any]], option: str, options: Any, *, columns: bool
) -> tuple[list[Any], str]:
    """The rows of a run's data option, and their fingerprint.

    A run that a release began goes on with the rows as that release read and hashed them.
    """
    if not (run := _released_run(options)):
        rows = list(read(Reader(options, columns=columns)))
        return rows, fingerprint_rows(rows)
    reader = _TagReader(read_options(options), columns=columns)
    rows, recorded = list(read(reader)), run["data"].get(option)
    plain = list(map(_without_template_kwargs, rows))
    for reading in (rows, plain, list(map(_text_only, plain))):
        if fingerprint_rows(map(reader.without_column_tags, reading)) == recorded:
            return reading, recorded
    return rows, fingerprint_rows(rows)


def _released_run(options: Any) -> Content:
    """The config of the run that these options continue, if a release began it."""
    run = {} if options.overwrite and not options.resume else stored_config(options.out)
    return run if run.get("split_version", 1) == 1 else {}


class _TagReader(Reader):
    """Notes the tags that came from a `subset` or `domain` column, which releases didn't hash."""

    def __init__(self, options: ReadOptions, *, columns: bool) -> None:
        super().__init__(options, columns=columns)
        self._column_tags: dict[str, set[str]] = {}

    def parsed(
        self, table: Table, account: Account, layouts: Sequence[Layout], for_prompts: bool = False
    ) -> Iterator[tuple[Row, list[Any]]]:
        for row, found in super().parsed(table, account, layouts, for_prompts):
            fields = () if for_prompts else filter(row.has, ("subset", "domain"))
            if given := {str(row[field]).strip() for field in fields}:
                hashed = listed_tags(row), () if row.has("domain") else domain_in_file_name(row)
                self._column_tags[row.origin] = given.difference(*hashed)
            yield row, found

    def without_column_tags(self, row: Task | Preference) -> Task | Preference:
        if isinstance(row, Task):
            return row
        unhashed = self._column_tags.get(row.origin, ())
        return replace(row, tags=tuple(tag for tag in row.tags if tag not in unhashed))


def grouping(split_version: int) -> Grouping:
    return _by_first_turn if split_version == 1 else by_question


def _by_first_turn(rows: Sequence[Any]) -> list[str]:
    """Both releases compared whole first user turns, even those of worked examples."""
    return group_names([normalised(user_turns(task_of(row))[0]) for row in rows], whole=True)


def read_options(options: Any) -> ReadOptions:
    """A run that a release began on rows with images goes on with their text."""
    if not _released_run(options):
        return options
    given = {field.name: getattr(options, field.name) for field in fields(ReadOptions)}
    return replace(ReadOptions(**given), text_only=True)


def _without_template_kwargs(row: Task | Preference) -> Task | Preference:
    task = replace(task_of(row), template_kwargs={})
    return task if isinstance(row, Task) else row.with_task(task)


def _text_only(row: Task | Preference) -> Task | Preference:
    """c19d7aa kept only roles and contents, and flattened conversations that diverge early."""

    def bare(turns: Iterable[Message]) -> tuple[Message, ...]:
        return tuple(Message(role=turn["role"], content=turn["content"]) for turn in turns)

    task = task_of(row)
    task = replace(task, messages=bare(task.messages), tools=())
    if isinstance(row, Task):
        return task
    sides = [bare(response.messages) for response in row.responses]
    while min(map(len, sides)) > 1 and all(side[0] == sides[0][0] for side in sides):
        task = replace(task, messages=(*task.messages, sides[0][0]), is_text=False)
        sides = [side[1:] for side in sides]
    responses = tuple(Transcript.of(task, hh_text(side)) for side in sides)
    tags = row.tags + (PARTED,) * any(len(side) > 1 for side in sides)
    return replace(row, task=task, responses=responses, tags=tags)


def manifest(content: Content, path: Path) -> Content:
    """Releases didn't look for worked examples. A model that trains on inherits this mark."""
    if content.get("worked_examples") is None:
        content["worked_examples"] = [_UNKNOWN_EXAMPLES] if content.get("training_prompts") else []
    return content


def known_prompts(fingerprints: list[str], worked_examples: list[str]) -> KnownPrompts:
    kind = _FirstTurns if _UNKNOWN_EXAMPLES in worked_examples else KnownPrompts
    return kind(fingerprints=fingerprints, worked_examples=worked_examples)


class _FirstTurns(KnownPrompts):
    """Releases hashed a prompt's first user turn, even if that was a worked example's.

    The questions that followed it are unknown, so every prompt that opens with it counts as known.
    """

    def holds(self, rows: Iterable[Asked]) -> list[bool]:
        rows = list(rows)
        by_first_turn = super().holds(user_turns(row)[0] for row in rows)
        return [any(found) for found in zip(super().holds(rows), by_first_turn, strict=True)]

    def __or__(self, other: KnownPrompts) -> KnownPrompts:
        return _FirstTurns(**dict(super().__or__(other)))

    __ror__ = __or__


def label_registry_line(line: str) -> str:
    """3581cd2 wrote only the list of paths."""
    return f'{{"paths": {line}}}' if line.startswith("[") else line


def checkpoint_state(content: Content, path: Path) -> Content:
    if content["format_version"] > 2:
        return content
    state = content["state"]
    if "kl_coef" in state:
        _rl_state(state)
    elif "planned_steps" in state:
        state.setdefault("examples", "")  # Other ids, so the reference is measured again.
        state.setdefault("lr", _peak_lr(state, stored_config(path.parents[2])["options"]))
    return content


def _rl_state(state: Content) -> None:
    state["kl_per_token"] = 0.02 if state.pop("kl_target_scales", False) else 0.0
    # Only the rewards' moments were kept. They become one wide bin.
    moments = state.pop("rewards")
    reach = 3 * math.sqrt(moments["squares"] / max(1, moments["count"]))
    wide = {"low": moments["mean"] - reach, "high": moments["mean"] + reach, "moments": moments}
    state.setdefault("histogram", [wide] if moments["count"] else [])
    _watcher_state(state)


def _watcher_state(state: Content) -> None:
    """Its responses were kept in three windows, and its alarms had no conclusion."""
    watcher, best = state["watcher"], state.pop("best_step")
    history = watcher["history"]
    batches = [each for name in ("first", "older", "recent") for each in history.get(name, [])]
    responses = [
        {"step": batch["metrics"]["step"], "group": each["row"], "score": each["score"]}
        | {"parts": {}, "messages": [Message(role="assistant", content=each["text"])]}
        for batch in batches
        for each in batch["answers"]
    ]
    lines = {each["step"]: each for each in (*(b["metrics"] for b in batches), *history["trail"])}
    for alarm in filter(None, [*watcher["alarms"], state["stop"]]):
        if alarm["severity"] == "fail" or alarm.get("exploit"):
            outcome = "collapsed" if alarm["severity"] == "fail" else "suspicious"
            alarm["outcome"] = "hacked" if alarm["code"] == "judge_falling" else outcome
            alarm["onset_step"] = alarm["step"]
    metrics, seen = [lines[step] for step in sorted(lines)], len(responses)
    watcher["history"] = {"responses": responses, "metrics": metrics, "seen": seen, "cutoff": None}
    watcher |= {"scanned": seen, "tested": {}, "snapshots": {"best": best} if best else {}}


def _peak_lr(state: Content, options: Content) -> float:
    """The last step's learning rate, divided by the schedule's factor at that step."""
    last, steps = state["history"][-1], state["planned_steps"]
    warmup = math.ceil(steps * options["warmup"])
    if last["step"] <= warmup:
        return last["lr"] * warmup / last["step"]
    done = (last["step"] - warmup - 1) / (steps - warmup)
    factors = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    return last["lr"] / factors[options["lr_schedule"]]


def checkpoint_tensors(checkpoint: Path, draft: Path) -> Path:
    """The folder to load tensors from. Those of version 1 are joined, and copied to `draft`."""
    roles = [file.name.partition(".")[0] for file in checkpoint.glob("*.00000.safetensors")]
    if not roles:
        return checkpoint
    import torch
    from safetensors.torch import load_file, save_file

    for role in roles:
        # Each rank's file has its rows of the sharded tensors. The first has all the others.
        ranks = list(map(load_file, sorted(checkpoint.glob(f"{role}.*.safetensors"))))
        parts = {name: [rank[name] for rank in ranks if name in rank] for name in ranks[0]}
        whole = {name: torch.cat(rows) if rows[1:] else rows[0] for name, rows in parts.items()}
        (draft / role).mkdir(parents=True)
        save_file(whole, draft / role / "shard-00001-model-00001-of-00001.safetensors")
    return draft


def stages(content: Content, path: Path) -> Content:
    """For each finished stage, c19d7aa stored a digest of its options in place of a start time."""
    if content["format_version"] == 1:
        for stage in content.get("finished", {}):
            run = stored_config(path.parent / stage)
            if "started" in run and "models" not in run:
                content["finished"][stage] = run["started"]
    return hide_credentials(content)


def run_summary(content: Content, path: Path) -> Content:
    """If best/ was the starting model, c19d7aa's examples compared that model with itself."""
    shows_tuned_model = content.get("best_step") or content.get("compared") == "final"
    return content if shows_tuned_model else content | {"examples": []}


def trained_on_exactly(run: Path, tasks: Iterable[Task]) -> bool:
    """A run without `trained-prompts.json` kept only a fingerprint of its whole file."""
    return stored_config(run).get("data", {}).get("prompts") == fingerprint_rows(tasks)


def comparison_inputs(options: Any, tuned: list[str], scorers: Content, tasks: list[Task]) -> str:
    """The fingerprint that 3581cd2 stored with a recipe's table of methods, for these inputs."""
    given = to_jsonable_python(options, fallback=str)
    values = {name: given[name] for name in _COMPARISON_OPTIONS}
    for name, default in {"judge_key_env": "OPENAI_API_KEY", "judge_max_tokens": 256}.items():
        values[name] = values[name] or default
    rows = ({"prompt": task.prompt, "columns": task.columns} for task in tasks)
    return fingerprint(values, tuned, *scorers["reward"], *scorers["judge"], *rows)


def cached_reply(cache: Path, url: str, model: str, max_tokens: int | None, question: str) -> str:
    """The raw reply that a release cached, or "". One that was cut off was stored empty."""
    now = 'Which answer is better: A, B or TIE? Reply with only JSON: {"winner": "..."}'
    if question.endswith(now):
        question = question.removesuffix(now)
        question += "Which answer is better? Reply with one word: A, B or TIE."
    asked = json.dumps([url, model, max_tokens or 256, question])
    with suppress(OSError, UnicodeError):
        return (cache / f"{hashlib.sha256(asked.encode()).hexdigest()}.txt").read_text("utf-8")
    return ""


def starting_model(run: "RunConfig", identify: Callable[[str], Identity]) -> Identity:
    """c19d7aa recorded only its path."""
    return run.models["model"][0] if "model" in run.models else identify(run.options["model"])


def rollout_line(content: Content, path: Path) -> Content:
    """3581cd2 named a remote reward by its whole URL."""
    rewards = dict(content.get("rewards", {}))
    return content | {"rewards": {redact(name): score for name, score in rewards.items()}}


def hide_credentials(content: Content, path: Path | None = None) -> Content:
    """Both releases stored scorers' and servers' URLs whole. Other URLs are users' text."""
    public = public_names(content)
    urls = sorted(public, key=len, reverse=True)

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {cleaned(key): cleaned(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(cleaned, value))
        for url in urls if isinstance(value, str) else ():
            value = value.replace(url, public[url])
        return value

    return cleaned(content) if public else content


def public_names(content: Content) -> dict[str, str]:
    """For each URL that a release stored with its credentials, the name to show instead."""
    public = {url: name for url in _urls_in(content) if (name := public_name(url)) != url}
    # Error messages quoted a URL with its query, but without its user name and password.
    return public | {re.sub(r"://[^/]*@", "://", url): name for url, name in public.items()}


def _urls_in(value: Any, field: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _urls_in(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _urls_in(each, field)
    elif isinstance(value, str) and field in _URL_FIELDS:
        yield from (name for name in value.split(" + ") if "://" in name)  # A sum of rewards.


def owners(folder: Path) -> dict[str, names.Writer]:
    """c19d7aa kept no record of the files that it wrote, so they are recognised by content."""
    # Later entries take precedence, so a reward model's audit belongs to its training run.
    recognisers: dict[names.Writer, Callable[[Path], Iterable[str]]] = {
        "audit": lambda _: names.AUDIT_FILES * _has(folder / names.AUDIT_FILE, "scorer", "verdict"),
        "split": _split_files,
        "recipe": lambda _: [names.STAGES_FILE] * _has(folder / names.STAGES_FILE, "finished"),
        "export": _export_files,
        "train": _run_files,
    }
    files: dict[str, names.Writer] = {}
    for writer, recognise in recognisers.items():
        # These errors mean that the file is missing, or is an unrelated file of the same name.
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            files |= dict.fromkeys(recognise(folder), writer)
    return files


def _has(path: Path, *keys: str) -> bool:
    return json.loads(path.read_bytes()).keys() >= {"format_version", *keys}


def _split_files(folder: Path) -> Iterable[str]:
    for name in names.SPLIT_FILES:
        with (folder / name).open("rb") as file:
            if list(json.loads(file.readline()))[:3] != ["prompt", "responses", "ranks"]:
                return []
    return names.SPLIT_FILES


def _export_files(folder: Path) -> list[str]:
    if not _has(folder / names.EXPORT_FILE, "source", "verified"):
        return []
    listed = json.loads((folder / names.EXPORT_FILE).read_bytes())["files"]
    folders = [name[:-1] for name in listed if name.endswith("/")] + ["model/member-[0-9]*"]
    files = [glob.escape(name) for name in listed if not name.endswith("/")]
    models = [*names.MODEL_FILES, names.MANIFEST_FILE, *names.AUDIT_FILES]
    return [names.EXPORT_FILE, *files, *names.inside(folders, models)]


def _run_files(folder: Path) -> list[str]:
    run = config(stored_config(folder))
    events = ["tensorboard/events.out.tfevents.*"] * ("tensorboard" in run["options"]["tracker"])
    return [*names.training_files(run), *events]


def stored_config(folder: Path) -> Content:
    """A run's config as it is stored. Empty if the folder holds no run of ours."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        content = tomllib.loads((folder / names.CONFIG_FILE).read_text(encoding="utf-8"))
        if "rewardsmith" in content["versions"]:
            return content
    return {}
