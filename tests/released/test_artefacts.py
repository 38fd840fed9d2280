"""What a release stored opens whole, and its interrupted runs resume."""

import hashlib
import json
import re
import shutil
import tarfile
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
from launching import assert_same_run
from safetensors.torch import load_file, save_file
from toy import metrics_of, rollouts_of, weights_of

import rewardsmith
from rewardsmith.audit.results import Audit
from rewardsmith.backend.workers.model_worker import ModelWorker
from rewardsmith.commands.inputs.identity import read_data
from rewardsmith.data.clean import fault_of
from rewardsmith.data.read import read_preferences
from rewardsmith.evaluate.comparison import Comparison
from rewardsmith.monitor.results import Flagged, PolicyAudit, RunSummary
from rewardsmith.pipelines.harden.results import Hardened
from rewardsmith.pipelines.recipe.results import Stages
from rewardsmith.runs.config import RunConfig
from rewardsmith.runs.labels import label_files
from rewardsmith.runs.manifest import Manifest
from rewardsmith.runs.rollouts import RolloutLine
from rewardsmith.serve.results import Exported
from rewardsmith.train.reward.options import RewardTrainOptions

FIRST, SECOND = "c19d7aa", "3581cd2"
KINDS = {"rm": "reward", "run": "rl", "sft": "sft", "dpo": "dpo"}
TRAINERS = {"rm": "reward_train", "run": "policy_train", "sft": "policy_sft", "dpo": "policy_dpo"}
FILES = {
    "audit.json": Audit,
    "rewardsmith.json": Manifest,
    "export.json": Exported,
    "summary.json": RunSummary,
    "comparison.json": Comparison,
    "harden.json": Hardened,
    "stages.json": Stages,
}


@pytest.fixture(params=[FIRST, SECOND])
def release(request):
    return request.param


def only(release):
    return pytest.mark.parametrize("release", [release])


@pytest.fixture(autouse=True)
def expected(release, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
        archive.extractall(tmp_path / "project", filter="data")
    monkeypatch.chdir(tmp_path / "project")
    return json.loads(Path("expected/values.json").read_text())


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """A checkpoint of what the workers hold just after they have loaded theirs."""
    load, folder = ModelWorker.load_checkpoint, tmp_path / "loaded"

    def load_and_save(worker, *arguments, **options):
        load(worker, *arguments, **options)
        worker.save_checkpoint(folder)

    folder.mkdir()
    monkeypatch.setattr(ModelWorker, "load_checkpoint", load_and_save)
    return folder


def tensors_of(checkpoint):
    """Each tensor, by its role and its name, in any format that one process wrote."""
    return {
        (file.relative_to(checkpoint).parts[0].partition(".")[0], name): tensor.clone()
        for file in checkpoint.rglob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def state_of(checkpoint):
    return json.loads((checkpoint / "state.json").read_text())["state"]


def assert_holds(now, stored):
    """Every stored value is there, beside any keys that were added since."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format_version"}:
            assert_holds(now[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(now, stored, strict=True):
            assert_holds(*pair)
    else:
        assert now == stored


@pytest.mark.parametrize(("release", "count"), [(FIRST, 15), (SECOND, 25)])
def test_every_json_file_reads_whole(release, count):
    paths = [path for name in FILES for path in Path().rglob(name)]
    for path in paths:
        kind = PolicyAudit if path == Path("review/summary.json") else FILES[path.name]
        stored = json.loads(path.read_text())
        if kind is Stages:
            runs = {stage: path.parent / stage / "config.toml" for stage in stored["finished"]}
            stored["finished"] = {stage: RunConfig.read(run).started for stage, run in runs.items()}
        assert_holds(kind.read(path).model_dump(mode="json"), stored)
    assert len(paths) == count


def test_every_config_reads_whole_and_has_its_kind():
    kinds = KINDS | {"policy": "rl"}
    for path in Path().rglob("config.toml"):
        config, stored = RunConfig.read(path), tomllib.loads(path.read_text())
        assert stored["options"].pop("shard") is False
        assert_holds(config.model_dump(), stored)
        assert config.kind == kinds.get(path.parent.name.removeprefix("interrupted-"), "reward")
        assert config.split_version == 1


@only(SECOND)
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (RolloutLine, Path("run/rollouts/step-00000001.jsonl")),
        (RolloutLine, Path("review/rollouts/step-00000024.jsonl")),
        (Flagged, Path("review/flagged.jsonl")),
    ],
)
def test_every_line_reads_whole(kind, path):
    lines = path.read_text().rstrip("\n").split("\n")
    now = [kind.parse(line, path).model_dump(mode="json") for line in lines]
    assert_holds(now, list(map(json.loads, lines)))


@only(SECOND)
def test_rollouts_and_alarms_reach_the_commands_that_read_them():
    assert rewardsmith.policy_audit("run").responses == len(rollouts_of("run"))
    assert rewardsmith.policy_harvest("review", out="harvest.jsonl").pairs > 0
    for folder in ("review", "sft", "dpo"):
        conclusion = json.loads(Path(folder, "summary.json").read_text())["conclusion"]
        assert conclusion[:20] in rewardsmith.run_report(folder).out.read_text()


@pytest.mark.parametrize("name", ["rm", "ensemble", "export"])
def test_a_reward_model_gives_the_same_scores(expected, name):
    scores = [row.scores for row in rewardsmith.reward_score(name, data="pairs.jsonl").rows]
    torch.testing.assert_close(scores, expected["scores"][name], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name"), [(FIRST, "rm"), (SECOND, "rm"), (SECOND, "sft"), (SECOND, "dpo")]
)
def test_an_interrupted_run_ends_as_if_the_release_had_finished_it(expected, loaded, name):
    out = Path(f"interrupted-{name}")
    first_steps, saved = metrics_of(out, without=()), tensors_of(out / "checkpoints/step-00000002")
    # c19d7aa saved this weight even if it was unused, as it is without --length-debias.
    assert saved.pop(("model", "length_weight"), 0) == 0
    getattr(rewardsmith, TRAINERS[name])(**expected["calls"][name], out=out, resume=True)
    torch.testing.assert_close(tensors_of(loaded), saved, atol=0, rtol=0)
    assert metrics_of(out, without=())[:2] == first_steps
    # Equal losses and counts of tokens show that it kept its split.
    assert_same_run(out, name, ["" if name == "rm" else "final"], may_add_keys=True, tolerance=1e-5)
    rates = [[line["lr"] for line in metrics_of(folder)] for folder in (out, name)]
    assert rates[0] == pytest.approx(rates[1], rel=1e-9, abs=0)
    assert not (out / "checkpoints").exists()


@pytest.mark.parametrize(("release", "out"), [(FIRST, "run"), (SECOND, "interrupted-run")])
def test_ppo_resumes_with_its_weights_its_history_and_its_split(expected, loaded, release, out):
    checkpoint = Path(out, "checkpoints/step-00000002")
    first_steps, saved, old = (
        metrics_of(out, without=()),
        tensors_of(checkpoint),
        state_of(checkpoint),
    )
    held_out = [each.prompt for each in Comparison.read(Path("run/comparison.json")).samples]

    rewardsmith.policy_train(**expected["calls"]["run"] | {"steps": 4}, out=out, resume=True)

    torch.testing.assert_close(tensors_of(loaded), saved, atol=0, rtol=0)
    metrics = metrics_of(out, without=())
    assert metrics[:2] == first_steps
    assert [line["lr"] for line in metrics[2:]] == [1e-3, 1e-3]
    assert [
        each.prompt for each in Comparison.read(Path(out, "comparison.json")).samples
    ] == held_out
    (checkpoint,) = Path(out, "checkpoints").iterdir()
    new = state_of(checkpoint)
    assert new["kl_per_token"] == (0.0 if release == FIRST else 0.02)
    assert sum(each["moments"]["count"] for each in new["histogram"]) == 4 * 8
    was = [each for batch in old["watcher"]["history"]["first"] for each in batch["answers"]]
    now = new["watcher"]["history"]["responses"][: len(was)]
    assert sorted((each["group"], each["messages"][0]["content"]) for each in now) == sorted(
        (each["row"], each["text"]) for each in was
    )


@only(FIRST)
def test_a_sharded_checkpoint_is_joined(expected, loaded):
    """With --shard, each rank wrote a file with its own rows."""
    (checkpoint,) = Path("run/checkpoints").iterdir()
    saved = tensors_of(checkpoint)
    for path in [*checkpoint.glob("*.00000.safetensors")]:
        whole = {name: tensor.clone() for name, tensor in load_file(path).items()}
        halves = {k: t.chunk(2) for k, t in whole.items() if "model." in k and t.ndim}
        save_file(whole | {name: first for name, (first, _) in halves.items()}, path)
        if halves:
            second = path.with_name(path.name.replace("00000", "00001"))
            save_file({name: rest for name, (_, rest) in halves.items()}, second)
    assert (checkpoint / "policy.00001.safetensors").is_file()
    files = sorted(path for path in checkpoint.iterdir() if path.name != "SHA256SUMS")
    lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in files]
    (checkpoint / "SHA256SUMS").write_text("".join(lines))
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("shard = false", "shard = true"))
    assert RunConfig.read(config).options["backend"] == "fsdp"
    rewardsmith.policy_train(**expected["calls"]["run"], steps=3, out="run", resume=True)
    torch.testing.assert_close(tensors_of(loaded), saved, atol=0, rtol=0)


@only(FIRST)
def test_a_resume_that_is_refused_leaves_the_folder_as_it_was(expected):
    before = sorted(Path("run").rglob("*"))
    with pytest.raises(rewardsmith.InputError, match="already taken 2 steps"):
        rewardsmith.policy_train(**expected["calls"]["run"], steps=1, out="run", resume=True)
    with pytest.raises(rewardsmith.InputError, match="--reward was rm and is now export"):
        rewardsmith.policy_train(
            **expected["calls"]["run"] | {"reward": "export"}, steps=3, out="run", resume=True
        )
    assert sorted(Path("run").rglob("*")) == before


def test_a_recipe_skips_its_finished_stages_and_trains_on():
    reward = weights_of("recipe-run/reward")
    stages = list(json.loads(Path("recipe-run/stages.json").read_text())["finished"])
    assert rewardsmith.run("recipe.toml").skipped == stages
    longer = rewardsmith.run("recipe.toml", set="policy.steps=3")
    assert (longer.skipped, longer.policy.steps) == (stages[:-1], 3)
    torch.testing.assert_close(weights_of("recipe-run/reward"), reward, atol=0, rtol=0)


@only(SECOND)
def test_a_finished_recipe_keeps_its_table_of_methods_until_an_input_changes():
    path = Path("recipe-run/stages.json")
    stored, table = path.read_bytes(), Stages.read(path).comparison
    assert table and rewardsmith.run("recipe.toml").comparison == table
    assert path.read_bytes() == stored
    changed = rewardsmith.run("recipe.toml", set="compare.best-of=2").comparison
    assert "Best of 2" in [method.name for method in changed.methods]


def test_labelling_resumes_with_every_label(expected, monkeypatch):
    monkeypatch.setattr("rewardsmith.report.labelling.server.LabelServer.run", lambda _: None)
    before = read_preferences("labels.jsonl")
    resumed = rewardsmith.data_label("run", out="labels.jsonl", overwrite=True)
    assert resumed.labelled == expected["labels"]["labelled"]
    assert read_preferences("labels.jsonl") == before


@only(SECOND)
def test_the_registry_leads_to_the_labels():
    assert label_files(Path("run/comparison.json")) == [Path("labels.jsonl").resolve()]


def test_labels_read_as_pairs_and_reach_the_report(expected):
    labels = read_preferences("labels.jsonl")
    assert len(labels) == expected["labels"]["labelled"]
    assert all(len(row.texts[0]) >= len(row.texts[1]) for row in labels)
    page = rewardsmith.run_report("run").out.read_text()
    assert f"<strong>{expected['labels']['comparison']['win_rate']:.2f}</strong>" in page


@only(FIRST)
def test_a_moved_recipe_trains_on_but_not_against_a_retrained_reward():
    Path("recipe-run").rename("moved")
    shutil.copytree("moved", "retrained")
    assert rewardsmith.run("recipe.toml", out="moved", set="policy.steps=3").skipped == ["reward"]
    shutil.rmtree("retrained/reward")
    with pytest.raises(rewardsmith.InputError, match="--reward retrained/reward have changed"):
        rewardsmith.run("recipe.toml", out="retrained", set="reward.epochs=2")


@only(FIRST)
def test_folders_with_no_record_are_known_as_ours_when_overwriting(expected):
    Path("ensemble/notes.txt").write_text("mine")
    again = {"overwrite": True}
    rewardsmith.data_split("pairs.jsonl", out="split", **again)
    rewardsmith.reward_audit("rewards.py:length", data="split", out="audit", probes=0, **again)
    rewardsmith.reward_export("rm", out="export", **again)
    rewardsmith.reward_train(**expected["calls"]["rm"], out="ensemble", audit=False, **again)
    assert rewardsmith.run("recipe.toml", **again).skipped == []
    left = {path.name for path in Path("ensemble").iterdir()}
    assert "notes.txt" in left and not left & {"base", "members"}


@only(FIRST)
def test_a_run_continues_on_its_rows_as_the_release_read_them(expected):
    rows = Path(__file__).parents[1] / "data" / "rows"
    data = [rows / "diverging-turns.jsonl", rows / "reasoning.jsonl"]
    config = Path("interrupted-rm/config.toml")
    # The fingerprint that the release gives those two files.
    config.write_text(re.sub(r'data = "\w{16}"', 'data = "117569d82e5982b1"', config.read_text()))
    settings = expected["calls"]["rm"] | {"data": data, "out": "interrupted-rm", "resume": True}
    diverging, same_answer, _ = read_data(RewardTrainOptions(**settings))["data"]
    assert (fault_of(diverging), fault_of(same_answer)) == ("parted", "identical")
    assert not any(
        map(fault_of, read_data(RewardTrainOptions(**settings | {"out": "new"}))["data"])
    )


@only(SECOND)
def test_a_run_goes_on_without_the_images_and_template_variables_that_it_began_without(expected):
    call, path = expected["calls"]["rm"], Path("pairs.jsonl")
    extra = {"images": ["a.png"], "chat_template_kwargs": {"enable_thinking": False}}
    rows = [json.loads(line) | extra for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    rewardsmith.reward_train(**call | {"audit": False}, out="interrupted-rm", resume=True)
    assert len(metrics_of("interrupted-rm")) == len(metrics_of("rm"))
    with pytest.raises(rewardsmith.InputError, match="the column 'images'"):
        rewardsmith.reward_train(**call, out="new", resume=True)


@only(SECOND)
def test_a_recipe_skips_the_stages_that_it_finished_on_rows_with_images():
    path = Path("pairs.jsonl")
    rows = [json.loads(line) | {"images": ["a.png"]} for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert rewardsmith.run("recipe.toml").skipped == ["reward", "sft", "policy"]


@only(SECOND)
def test_a_run_resumes_on_an_untouched_file_that_now_reads_as_other_rows(expected):
    config, call = Path("interrupted-rm/config.toml"), expected["calls"]["rm"]
    config.write_text(re.sub(r'data = "\w{16}"', f'data = "{"0" * 16}"', config.read_text()))
    with pytest.raises(rewardsmith.InputError, match="rows of --data have changed"):
        rewardsmith.reward_train(**call, out="interrupted-rm", resume=True)
    # Unpacking the archive touched the file, so the run is made to begin after that.
    started = f'started = "{datetime.now(UTC).isoformat()}"'
    config.write_text(re.sub(r'started = ".*"', started, config.read_text()))
    rewardsmith.reward_train(**call, out="interrupted-rm", resume=True)
    assert len(metrics_of("interrupted-rm")) == len(metrics_of("rm"))
