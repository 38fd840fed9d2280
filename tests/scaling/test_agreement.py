"""One process, two replicated and two sharded give the same run, on counts that don't divide."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from agreement import POLICY_RUNS, REWARD_RUNS, training_calls
from launching import assert_same_run, call_together
from safetensors.torch import load_file
from toy import metrics_of, toy_pairs, weights_of
from transformers import AutoModelForCausalLM, AutoTokenizer

import rewardsmith
from rewardsmith.backend.compute.settings import Compute
from rewardsmith.backend.models.classes import language_model_class
from rewardsmith.backend.models.loading import load_pretrained
from rewardsmith.core.options import ComputeOptions

pytestmark = pytest.mark.slow

MODES = {"replicated": {}, "sharded": {"backend": "fsdp"}}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """runs / mode / name is a finished run."""
    root = tmp_path_factory.mktemp("runs")
    calls = training_calls(tiny, root)
    together = [
        (function, options | flags | {"out": root / mode / name})
        for mode, flags in MODES.items()
        for name, (function, options) in calls.items()
    ]
    # Begun by one process, taken on by two with shards, and left for the test to finish.
    moved = calls["model reward"][1] | {"out": root / "moved", "resume": True}
    rewardsmith.policy_train(**moved | {"steps": 1})
    together.append(("policy_train", moved | {"steps": 2, "backend": "fsdp"}))
    shutil.copytree(tiny("llama"), stored := root / "stored in bf16")
    AutoModelForCausalLM.from_pretrained(stored, dtype=torch.bfloat16).save_pretrained(stored)
    in_bf16 = calls["adapters"][1] | {"model": stored, "precision": "bf16"}
    rewardsmith.reward_train(**in_bf16, out=root / "alone" / "bf16")
    together.append(
        ("reward_train", in_bf16 | {"backend": "fsdp", "out": root / "sharded" / "bf16"})
    )
    call_together(2, together, root)
    (root / "moved.json").write_text(json.dumps(moved, default=str))
    return root


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", REWARD_RUNS)
def test_reward_training_agrees(runs, mode, name):
    assert_same_run(runs / mode / name, runs / "alone" / name)
    by_rank = [line["pairs_by_rank"] for line in metrics_of(runs / mode / name)]
    epochs = REWARD_RUNS[name][1].get("epochs", 1)
    assert [sorted(counts) for counts in by_rank] == ([[3, 4]] * 3 + [[0, 1]]) * epochs


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", POLICY_RUNS)
def test_policy_training_agrees(runs, tiny, mode, name):
    actual, expected = runs / mode / name, runs / "alone" / name
    assert_same_run(actual, expected, ["final", "best"])
    assert (actual / "samples.txt").read_text() == (expected / "samples.txt").read_text()
    start, final = weights_of(tiny(POLICY_RUNS[name][0])), weights_of(actual / "final")
    assert name == "one response" or max((final[k] - start[k]).abs().max() for k in start) > 3e-4


@pytest.mark.parametrize("mode", MODES)
def test_sft_and_dpo_agree(runs, mode):
    assert_same_run(runs / mode / "sft", runs / "alone" / "sft", ["final"])
    assert_same_run(runs / mode / "dpo", runs / "alone" / "dpo", [])
    assert metrics_of(runs / mode / "dpo")[0]["accuracy"] == 0.5
    adapters = (runs / each / "dpo/final/adapter_model.safetensors" for each in (mode, "alone"))
    torch.testing.assert_close(*map(load_file, adapters), atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", MODES)
def test_accuracy_on_nine_pairs_is_in_ninths(runs, mode):
    last = metrics_of(runs / mode / "decoder")[-1]
    audit = json.loads((runs / mode / "decoder" / "audit.json").read_text())
    assert last["eval_pairs"] == audit["pairs"] == 9
    assert last["eval_accuracy"] in [k / 9 for k in range(10)]
    assert audit["accuracy"] == pytest.approx(last["eval_accuracy"])


@pytest.mark.parametrize("mode", MODES)
def test_an_ensemble_scores_the_same(runs, mode):
    actual, expected = (
        rewardsmith.reward_score(runs / each / "ensemble", data=toy_pairs(4)).rows
        for each in (mode, "alone")
    )
    torch.testing.assert_close(
        [row.scores for row in actual], [row.scores for row in expected], atol=1e-3, rtol=0
    )


def test_a_sharded_checkpoint_holds_half_of_each_weight_in_each_file(runs):
    (checkpoint,) = (runs / "sharded" / "grpo" / "checkpoints").iterdir()
    first, second = map(load_file, sorted(checkpoint.glob("policy/*.safetensors")))
    for name, weight in weights_of(runs / "sharded" / "grpo" / "final").items():
        assert len(first[name]) == len(first[f"{name}:exp_avg"]) == (len(weight) + 1) // 2
        assert torch.equal(torch.cat([first[name], second[name]]), weight)


def test_in_bf16_a_model_is_sharded_without_a_whole_fp32_copy(runs, tiny):
    # An untrained model's margins are as small as bf16's rounding, so their signs may differ.
    folders = runs / "sharded" / "bf16", runs / "alone" / "bf16"
    assert_same_run(*folders, [], tolerance=0.03, without=["accuracy", "eval_accuracy"])
    compute = replace(Compute.choose(ComputeOptions(precision="bf16")), sharded=True)
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    for name, dtype in {runs / "stored in bf16": "bfloat16", tiny("llama"): "float32"}.items():
        model, _ = load_pretrained(language_model_class, str(name), tokenizer, compute)
        assert {w.dtype for w in model.parameters() if w.ndim > 1} == {getattr(torch, dtype)}


def test_a_run_resumes_on_another_number_of_processes(runs):
    rewardsmith.policy_train(**json.loads((runs / "moved.json").read_text()))
    assert_same_run(runs / "moved", runs / "alone" / "model reward", ["final", "best"])
