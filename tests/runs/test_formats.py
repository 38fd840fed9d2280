"""Every stored format has a version, and what a run records stays comparable."""

import hashlib
import json
import re
from pathlib import Path

import pytest

from rewardsmith.audit.results import Audit
from rewardsmith.backend.kernels.cpu import matmul
from rewardsmith.commands.inputs.identity import read_inputs
from rewardsmith.core.types import Preference, Task, Transcript
from rewardsmith.data.logs.read import open_log
from rewardsmith.data.options import LogOptions
from rewardsmith.errors import InputError
from rewardsmith.evaluate.comparison import Comparison
from rewardsmith.evaluate.results import EvaluatedResponse
from rewardsmith.monitor.results import RunSummary
from rewardsmith.pipelines.harden.results import Hardened
from rewardsmith.pipelines.recipe.results import Stages
from rewardsmith.runs.config import RunConfig
from rewardsmith.runs.identity import fingerprint_rows
from rewardsmith.runs.labels import label_files, register
from rewardsmith.runs.rollouts import RolloutLine
from rewardsmith.train.offline.options import DpoOptions, SftOptions
from rewardsmith.train.reward.options import RewardTrainOptions
from rewardsmith.train.rl.options import PolicyTrainOptions

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "Two.", "reasoning_content": "Easy."},
]
TASK = Task.of([{"role": "user", "content": "1 + 1?", "tools": [{"name": "add"}]}], {"answer": 2})
RUN = {"model": "base", "reward": "rm", "prompts": "prompts.jsonl", "out": "run"}
COMPARE = "policy compare run base --prompts prompts.jsonl --max-new-tokens 1 --out c.json"
RESUME = (
    "policy train --model base --reward rm --prompts prompts.jsonl --out run --resume --steps 2 "
    "--batch-size 4 --max-new-tokens 3"
)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("run/config.toml", RESUME),
        ("run/.rewardsmith-files.json", RESUME),
        ("rm/rewardsmith.json", "reward score rm --data data"),
        ("all/stages.json", "run recipe.toml --out all"),
        ("run/trained-prompts.json", COMPARE),
        ("run/rollouts/step-00000001.jsonl", "policy audit run"),
        *(
            (f"run/{name}", "report run")
            for name in ("config.toml", "summary.json", "comparison.json", "metrics.jsonl")
        ),
        ("run/rollouts/step-00000001.jsonl", "report run"),
    ],
)
def test_a_newer_file_is_refused(project, cli, name, line):
    text = Path(name).read_text()
    if name.endswith("metrics.jsonl"):  # Version 1 has no such key.
        text = text.replace("{", '{"format_version":1,', 1)
    Path(name).write_text(re.sub(r'(format_version"?\s*[:=]\s*)\d', r"\g<1>99", text))
    outcome = cli(*line.split())
    assert outcome.status == 2
    assert "has format version 99" in " ".join(outcome.err.split())


def test_a_newer_checkpoint_is_refused(project, cli):
    state, listing = (
        Path("run/checkpoints/step-00000001", n) for n in ("state.json", "SHA256SUMS")
    )
    old = state.read_bytes()
    state.write_text(json.dumps(json.loads(old) | {"format_version": 99}))
    digests = (hashlib.sha256(content).hexdigest() for content in (old, state.read_bytes()))
    listing.write_text(listing.read_text().replace(*digests))
    assert "has format version 99" in " ".join(cli(*RESUME.split()).err.split())


def test_a_released_registry_of_labels_is_read_and_added_to_and_a_newer_one_is_refused(tmp_path):
    comparison, registry = tmp_path / "c.json", tmp_path / ".c.json.labels"
    registry.write_text('["ann.jsonl", "/moved/ann.jsonl"]\n["cut off\n')
    assert label_files(comparison) == [tmp_path / "ann.jsonl"]
    for name in ("ann.jsonl", "bob.jsonl", "bob.jsonl"):
        register(comparison, tmp_path / name)
    assert label_files(comparison) == [tmp_path / "ann.jsonl", tmp_path / "bob.jsonl"]
    *_, added = registry.read_text().splitlines()
    assert json.loads(added)["format_version"] == 2
    registry.write_text(json.dumps(json.loads(added) | {"format_version": 99}))
    with pytest.raises(InputError, match="has format version 99"):
        label_files(comparison)


def test_a_released_memo_of_the_kernel_is_kept_and_a_newer_one_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(matmul, "_measure", lambda: "onednn")
    monkeypatch.delenv("REWARDSMITH_KERNEL", raising=False)
    choose = matmul.fastest_kernel.__wrapped__
    assert choose() == "onednn"
    (memo,) = tmp_path.iterdir()
    for version, kernel in ((2, "swapped"), (99, "onednn")):
        memo.write_text(json.dumps({"format_version": version, "kernel": "swapped"}))
        assert choose() == kernel
    memo.unlink()
    memo.with_suffix("").write_text("swapped")
    assert choose() == "swapped"


def test_evaluated_responses_read_as_a_log_unless_they_are_newer(tmp_path):
    def read(line):
        path.write_text(line + "\n")
        (rollout,) = open_log(path, LogOptions()).rollouts()
        return rollout.transcript.text, rollout.reward, rollout.finished, rollout.columns

    path = tmp_path / "responses.jsonl"
    released = '{"model":"base","prompt":"Hi","completion":"Hello","score":0.5,"finished":false}'
    today = EvaluatedResponse.parse(released, path).model_dump_json()
    assert json.loads(today) == json.loads(released) | {"format_version": 1, "messages": None}
    assert read(released) == read(today) == ("Hello", 0.5, False, {"model": "base"})
    with pytest.raises(InputError, match="has format version 99"):
        read(json.dumps(json.loads(today) | {"format_version": 99}))


def test_a_run_records_its_kind_and_another_command_cannot_resume_it():
    options = {"model": "base", "data": "pairs.jsonl", "out": "run"}
    sft, dpo = (RunConfig.of(kind(**options), {}, {}) for kind in (SftOptions, DpoOptions))
    assert (sft.kind, dpo.kind) == ("sft", "dpo")
    with pytest.raises(InputError, match="another command started it"):
        dpo.require_same_run(sft, DpoOptions(**options))


@pytest.mark.parametrize(
    ("version", "clip", "is_same"), [(1, None, True), (1, (-3, 3), True), (2, None, False)]
)
def test_a_former_default_may_be_left_out_or_given(tmp_path, version, clip, is_same):
    earlier = RunConfig.of(PolicyTrainOptions(**RUN, reward_clip=(-3, 3)), {}, {})
    earlier.model_copy(update={"format_version": version}).write(tmp_path / "config.toml")
    options = PolicyTrainOptions(**RUN | {"out": tmp_path}, reward_clip=clip)
    assert RunConfig.of(options, {}, {}).matches_run_in(options) == is_same


def test_secrets_in_an_old_config_are_hidden_when_it_is_read(tmp_path):
    config = RunConfig.of(PolicyTrainOptions(**RUN), {}, {})
    secrets = {
        "reward": ["https://me:hunter2@example.com/score?key=hunter2"],
        "vllm_args": "--api-key hunter2 --dtype half",
    }
    old = config.model_copy(update={"format_version": 1, "options": config.options | secrets})
    old.write(tmp_path / "config.toml")
    options = RunConfig.read(tmp_path / "config.toml").options
    assert options["reward"] == ["https://example.com/score"]
    assert options["vllm_args"] == "--api-key [hidden] --dtype half"


@pytest.mark.parametrize("kind", [Audit, Comparison, Hardened, Stages])
def test_secrets_in_an_old_result_are_hidden_but_users_text_is_kept(kind):
    text = "See https://example.com/?key=1"
    content = {"format_version": 1, "judge": "https://me:hunter2@example.com", "prompt": text}
    assert kind.upgrade(content, Path("file")) == content | {"judge": "https://example.com"}


def test_an_old_rollout_names_a_remote_reward_without_its_key():
    rewards = {"https://example.com/score?key=hunter2": 1.0}
    line = {"step": 1, "prompt": "a", "completion": "b", "reward": 1.0, "rewards": rewards}
    assert RolloutLine.parse(json.dumps(line), Path()).rewards == {"https://example.com/score": 1.0}


@pytest.mark.parametrize(
    ("stored", "kept"),
    [({"best_step": 0}, 0), ({"best_step": 2}, 1), ({"best_step": 0, "compared": "final"}, 1)],
)
def test_old_examples_of_the_starting_model_against_itself_are_not_shown(stored, kept):
    assert len(RunSummary.upgrade(stored | {"examples": [{}]}, Path())["examples"]) == kept


def test_a_rollout_keeps_its_turns_and_tools():
    transcript = Transcript.of(TASK.with_columns({}), TURNS, finished=False)
    line = RolloutLine.of(1, transcript, 0.5).model_dump_json()
    assert RolloutLine.parse(line, Path()).transcript == transcript
    assert json.loads(line)["completion"] == transcript.text


@pytest.mark.parametrize("line", ["", "[]", "3", '{"step": 1', '{"step": 1}', '{"rewards": 3}'])
def test_a_damaged_line_is_a_value_error(line):
    with pytest.raises(ValueError):
        RolloutLine.parse(line, Path())


def test_rows_have_the_fingerprints_that_3581cd2_gave_them():
    fields = {"id": 7, "margin": 0.5, "votes": (2.0, 1.0)}
    pair = Preference.of(TASK.prompt, [TURNS, "3"], (0, 1), tags=("toy",), **fields)
    assert fingerprint_rows([TASK, Task.of("é")]) == "84052b9359c9a6b6"
    assert fingerprint_rows([pair]) == "a4b3b08c43abeb1c"


PAIR = {"prompt": "Hi", "chosen": "Hello", "rejected": "No"}
STYLES = {"prompt": "Hi", "chosen": list("abc"), "rejected": list("def")}
GRADED = [{"prompt": "Hi", "response": x, "score": len(x), "subset": x} for x in ("a", "bb")]
BY_3581CD2 = {
    "f94985e05d666491": [PAIR | {"tags": ["toy"], "subset": x} for x in ("maths", "", "toy")],
    "814d8febf89a8ccc": [PAIR | {"Subset": 7, "domain": " code "}],
    "47f34b79bc52cccc": GRADED,
    "3ab1b658838edcc2": [STYLES | {"domain": "chat", "subset": "alpaca"}],
    "67f972503e45a21e": [STYLES | {"subset": x} for x in ("math", "algebra")],
}


@pytest.mark.parametrize("recorded", BY_3581CD2)
def test_a_released_run_knows_rows_whose_columns_give_tags(recorded, tmp_path):
    def inputs(rows):
        path.write_text(json.dumps(rows))
        return read_inputs(RewardTrainOptions(data=path, model=tmp_path, out=tmp_path, resume=True))

    path, rows = tmp_path / "math_filtered.json", BY_3581CD2[recorded]
    new, data = inputs(rows)
    assert new.data != {"data": recorded}
    released = new.model_copy(update={"split_version": 1, "data": {"data": recorded}})
    released.write(tmp_path / "config.toml")
    resumed, resumed_data = inputs(rows)
    assert (resumed.data, resumed_data) == (released.data, data)
    assert inputs([row | {"prompt": "Bye"} for row in rows])[0].data != released.data
