import json
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors import SafetensorError
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy import metrics_of, scorer, toy_prompts

from rewardsmith.errors import InputError, Interrupted, ScorerError
from rewardsmith.runs.trackers import WeightsAndBiases
from rewardsmith.scorers.function.scorer import FunctionScorer
from rewardsmith.scorers.load import load_scorer
from rewardsmith.train.rl.trainer import PolicyTrainer


def assert_same_run(a, b):
    assert metrics_of(a) == metrics_of(b)
    for name in ("final/model.safetensors", "best/model.safetensors"):
        assert (a / name).read_bytes() == (b / name).read_bytes()


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def before_step(monkeypatch, number, action):
    step = PolicyTrainer.step

    def patched(trainer):
        if trainer.steps + 1 == number:
            action()
        return step(trainer)

    monkeypatch.setattr(PolicyTrainer, "step", patched)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"algo": "grpo", "lora": True}, {"critic": "shared", "train_layers": 1}],
    ids=str,
)
def test_stopping_after_each_step_gives_the_same_run_across_an_epochs_end(train, options):
    for steps in (1, 2, 3):
        resumed = train("resumed", steps=steps, resume=True, **options).out
    assert_same_run(resumed, train("whole", steps=3, **options).out)
    assert checkpoints(resumed) == ["step-00000002", "step-00000003"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded torch")
def test_a_run_killed_at_twenty_random_moments_ends_like_one_left_alone(settings, tmp_path):
    options = settings | {"steps": 24, "checkpoint_every": 1, "eval_every": 4}
    options |= {"judge": scorer("length"), "prompts": toy_prompts(30), "monitor": "warn"}
    script = Path(__file__).with_name("kill_repeatedly.py")
    command = [sys.executable, script, json.dumps(options), tmp_path]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    kills = json.loads(printed.splitlines()[-1])  # If DeepSpeed is installed, it prints too.
    assert len(kills) == 20
    assert len(set(kills)) > 10
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    samples = [(tmp_path / name / "samples.txt").read_text() for name in ("killed", "whole")]
    assert samples[0] == samples[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(train, tmp_path, monkeypatch, number):
    whole = train("whole").out
    before_step(monkeypatch, 2, lambda: signal.raise_signal(number))
    with pytest.raises(Interrupted) as raised:
        train()
    assert raised.value.exit_status == 128 + number
    assert checkpoints(tmp_path / "run") == ["step-00000002"]
    assert_same_run(train(resume=True).out, whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["policy/*.safetensors", "state.json", "SHA256SUMS"])
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(train, caplog, name):
    out = train(steps=3, checkpoint_every=1).out
    (damaged,) = (out / "checkpoints" / "step-00000003").glob(name)
    damaged.write_bytes(damaged.read_bytes()[:-3] + b"xyz")
    assert_same_run(train(resume=True).out, train("whole").out)
    assert "step-00000003 is damaged" in caplog.text


def test_weights_and_checkpoints_are_as_readable_as_the_other_files(train):
    out = train(steps=1).out
    modes = {path.stat().st_mode for path in out.rglob("*.safetensors")}
    assert modes == {(out / "config.toml").stat().st_mode}


def test_a_full_disk_leaves_the_checkpoint_before(train, tmp_path, monkeypatch):
    def fill(*_, **__):
        raise SafetensorError("I/O error: No space left on device")

    train(steps=2, keep_checkpoints=1)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"No space.*--resume"):
        patch.setattr("rewardsmith.backend.workers.tensor_files.save_file", fill)
        train(resume=True, keep_checkpoints=1)
    assert checkpoints(tmp_path / "run") == ["step-00000002"]
    assert_same_run(train(resume=True).out, train("whole").out)


def test_a_failing_scorer_costs_no_finished_step(train, tmp_path, monkeypatch):
    whole = train("whole").out
    broken = load_scorer(lambda prompts, completions: [float("nan")] * len(prompts))
    score = FunctionScorer.score
    with monkeypatch.context() as patch, pytest.raises(ScorerError, match=r"NaN.*2 finished steps"):
        before_step(
            patch,
            3,
            lambda: patch.setattr(FunctionScorer, "score", lambda _, *a: score(broken, *a)),
        )
        train()
    assert checkpoints(tmp_path / "run") == ["step-00000002"]
    assert_same_run(train(resume=True).out, whole)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5}, "--lr was 0.001 and is now 0.5"),
        ({"algo": "rloo"}, "--algo was ppo and is now rloo"),
        ({"kl_coef": 0.1}, "--kl-coef was None and is now 0.1"),
        ({"prompts": toy_prompts(11)}, "the rows of --prompts have changed"),
    ],
)
def test_resuming_with_a_change_names_it(train, change, named):
    train(steps=1)
    with pytest.raises(InputError, match=named):
        train(resume=True, **change)


def test_trackers_get_the_metrics_of_the_log(train):
    out = train(steps=2, tracker=["tensorboard", "wandb"]).out
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    steps = metrics_of(out, without=["step"])
    (offline,) = out.glob("wandb/offline-run-*/*.wandb")
    for name in steps[0]:
        logged = [event.value for event in board.Scalars(name)]
        assert logged == pytest.approx([step[name] for step in steps])
        assert name.encode() in offline.read_bytes()
    assert repr(steps[1]["kl"]).encode() in offline.read_bytes()


def test_wandb_gets_the_steps_that_a_resumed_run_repeats(monkeypatch, tmp_path):
    rows, axes = {}, {}

    def log(values, step=None):
        """As W&B does, this drops a row whose step is behind the run's own counter."""
        following = max(rows, default=-1) + 1
        if step is None or step >= following:
            rows[step or following] = values

    run = SimpleNamespace(log=log, define_metric=lambda name, **how: axes.update({name: how}))
    monkeypatch.setattr("wandb.init", lambda **_: run)
    for kl, steps in ((0.1, [1, 2, 3]), (0.2, [2, 3, 4])):
        tracker = WeightsAndBiases(tmp_path, "id", {})
        for step in steps:
            tracker.log(step, {"kl": kl})
    axis = axes["*"]["step_metric"]
    assert {row[axis]: row["kl"] for row in rows.values()} == {1: 0.1, 2: 0.2, 3: 0.2, 4: 0.2}


@pytest.mark.parametrize("judge", [None, scorer("spaces")])
def test_a_run_that_is_ended_at_its_checkpoint_chooses_best_as_a_short_run_does(train, judge):
    def stop(metrics):
        if metrics.step == 3:
            raise KeyError

    settings = {"judge": judge, "eval_every": 20, "algo": "grpo", "lr": 1e-2}
    with pytest.raises(KeyError):
        train(steps=200, callbacks=stop, **settings)
    ended, short = train(steps=3, resume=True, **settings), train("short", steps=3, **settings)
    assert ended.best_step == short.best_step
    assert (ended.evaluations, ended.conclusion) == (short.evaluations, short.conclusion)
    assert_same_run(ended.out, short.out)
