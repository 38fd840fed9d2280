"""Resuming a release's run takes a URL's credentials out of its files. A mock is the server."""

import hashlib
import json
from pathlib import Path

import httpx
import pytest
from markupsafe import escape
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from toy import metrics_of, rollouts_of, toy_prompts

import rewardsmith
from rewardsmith.runs.scrub import scrub_run

NAME = "http://host.test/score"
FIRST, SECOND = (f"http://{user}:SECRET@host.test/score?key=SECRET&sig=SECRET" for user in "ab")
CONFIG = f"""
format_version = 1
options = {{ reward = ["{FIRST}", "{SECOND}"] }}
versions = {{ rewardsmith = "0" }}
"""


def files(run):
    return [path for path in run.rglob("*") if path.is_file()]


def with_secrets(run):
    return sorted(path.name for path in files(run) if b"SECRET" in path.read_bytes())


def test_a_resumed_run_has_no_secret_and_every_score(tiny, tmp_path, monkeypatch):
    def answer(_, request):
        scores = list(map(len, json.loads(request.content)["responses"]))
        return httpx.Response(200, json={"scores": scores})

    def train(steps):
        settings = {"batch_size": 4, "max_new_tokens": 3, "steps": steps, "resume": True}
        given = {"model": tiny("llama"), "prompts": toy_prompts(10), "reward": [FIRST, SECOND]}
        rewardsmith.policy_train(**given, **settings, eval_every=0, out=run)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    run = tmp_path / "run"
    train(2)
    metrics, rollouts = metrics_of(run, without=()), rollouts_of(run)
    [checkpoint] = (run / "checkpoints").iterdir()
    state, sums = checkpoint / "state.json", checkpoint / "SHA256SUMS"
    digest = hashlib.sha256(state.read_bytes()).hexdigest()
    for path in [run / "config.toml", run / "metrics.jsonl", state, *run.glob("rollouts/*")]:
        text = path.read_text().replace(f'{NAME}", "{NAME}', f'{FIRST}", "{SECOND}')
        text = text.replace(f"{NAME} (2)", SECOND).replace(NAME, FIRST)
        path.write_text(text.replace("format_version = 2", "format_version = 1"))
    stored = json.loads(state.read_text())
    stored["state"]["log_sizes"]["metrics.jsonl"] = (run / "metrics.jsonl").stat().st_size
    state.write_text(json.dumps(stored))
    sums.write_text(
        sums.read_text().replace(digest, hashlib.sha256(state.read_bytes()).hexdigest())
    )
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rewards": {"http://a:SEC')  # Killed after its checkpoint.
    assert {"metrics.jsonl", "step-00000001.jsonl"} < set(with_secrets(run))

    train(3)

    assert not with_secrets(run)
    assert metrics_of(run, without=())[:-1] == metrics
    assert list(metrics[0]["rewards"]) == [NAME, f"{NAME} (2)"]
    assert rollouts_of(run)[: len(rollouts)] == rollouts


def test_pages_and_tensorboard_are_scrubbed_even_if_it_is_interrupted(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text(CONFIG)
    (tmp_path / "report.html").write_text(f"<td>{escape(FIRST)}</td> http://other.test/?id=1")
    with SummaryWriter(tmp_path / "tensorboard") as writer:
        writer.add_scalar(f"rewards/{FIRST}", 0.5, 7)
    move = Path.replace

    def move_until_page(source, target):
        if source.name == "report.html":
            raise KeyboardInterrupt
        return move(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", move_until_page)
        scrub_run(tmp_path, lambda: files(tmp_path))
    scrub_run(tmp_path, lambda: files(tmp_path))

    assert not with_secrets(tmp_path) and len(files(tmp_path)) == 3
    assert (tmp_path / "report.html").read_text() == f"<td>{NAME}</td> http://other.test/?id=1"
    [event] = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars(f"rewards/{NAME}")
    assert (event.step, event.value) == (7, 0.5)
