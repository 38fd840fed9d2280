"""Every family in docs/models.md trains, and agrees with stock Transformers."""

import re
from pathlib import Path

import pytest
import torch
from chat_templates import encoded
from families import CONFIGS, ENCODERS, hidden_states, logits_of
from toy import metrics_of, scorer, toy_pairs, toy_prompts
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    dynamic_module_utils,
)

import rewardsmith
from rewardsmith.backend.compute.settings import Compute
from rewardsmith.backend.models.classifier import Classifier
from rewardsmith.backend.models.decoding import Span, TreeDecoder
from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.options import SamplingOptions, TuningOptions
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.backend.workers.sampler import load_sampler
from rewardsmith.core.types import Task

PAGE = Path(__file__).parents[2] / "docs/models.md"
ROW = re.compile(r"^\| (.+?) \|.*\| (stock|ours) \| (yes|no) \| (packed|padded) \|$", re.MULTILINE)
TABLE = {family: cells for family, *cells in ROW.findall(PAGE.read_text())}
DECODERS = [family for family in CONFIGS if family not in ENCODERS]
PAIRS = toy_pairs(16)


@pytest.fixture(autouse=True)
def code_cache(tmp_path, monkeypatch):
    """Transformers copies a folder's code into a cache before it runs it."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))


def test_the_table_lists_these_families():
    assert list(TABLE) == list(CONFIGS)
    assert [family for family, (_, policy, _) in TABLE.items() if policy == "yes"] == DECODERS


@pytest.mark.parametrize("family", CONFIGS)
def test_a_reward_model_learns_and_matches_stock_transformers(family, family_folder, tmp_path):
    head, _, path = TABLE[family]
    out, settings = tmp_path / "rm", {"epochs": 3, "batch_size": 8, "lr": 3e-3, "audit": False}
    rewardsmith.reward_train(
        data=PAIRS, eval_data=toy_pairs(2, seed=1), model=family_folder(family), out=out, **settings
    )
    ours = torch.tensor(
        [r.scores for r in rewardsmith.reward_score(out, data=PAIRS, raw=True).rows]
    )
    assert (ours[:, 0] > ours[:, 1]).float().mean() > 0.8
    assert Classifier.load(str(out), Compute.choose()).backbone.packs == (path == "packed")

    assert any(out.glob("*.py")) == (head == "ours")
    stock = AutoModelForSequenceClassification.from_pretrained(
        out, trust_remote_code=head == "ours"
    )
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        for row in PAIRS
        for side in ("chosen", "rejected")
    ]
    tokenizer = AutoTokenizer.from_pretrained(out)
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    torch.testing.assert_close(stock(**batch).logits[:, 0], ours.flatten(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", DECODERS)
def test_a_policy_trains_and_matches_stock_transformers(
    family, family_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("rewardsmith.report.html.run.svg", lambda *_, **__: "")  # Plots are slow.
    rewardsmith.policy_train(
        model=family_folder(family),
        reward=scorer("length"),
        prompts=toy_prompts(4),
        out=tmp_path / "run",
        steps=2,
        batch_size=8,
        max_new_tokens=4,
        train_layers=1,
        eval_every=0,
        lr=1e-2,
    )
    first, second = metrics_of(tmp_path / "run")
    assert first["kl"] == pytest.approx(0, abs=1e-4) and abs(second["kl"]) > 1e-3
    assert max(first["logprob_mismatch"], second["logprob_mismatch"]) < 1e-4

    final, rows = str(tmp_path / "run/final"), [Task.of("why"), Task.of("tell me about cats")]
    sampler = load_sampler(final, rows, SamplingOptions(max_new_tokens=8), WorkerPool.start())
    assert sampler.model.backbone.packs == (TABLE[family][2] == "packed")
    stock = AutoModelForCausalLM.from_pretrained(final)
    trajectories = sampler.rollout(rows, [0])
    samples = [each.generation for each in trajectories.transcripts]
    for sample, logprobs in zip(samples, trajectories.logprobs.rows, strict=True):
        logits = stock(torch.tensor([sample.prompt_ids + sample.ids])).logits[0]
        table = logits[len(sample.prompt_ids) - 1 : -1].log_softmax(-1)
        expected = table[range(len(sample.ids)), sample.ids]
        assert logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", CONFIGS)
def test_adapters_start_from_the_stock_model_and_are_merged(family, family_folder, tmp_path):
    folder, compute = family_folder(family), Compute.choose()
    tuning = TuningOptions(lora=True, train_layers=1, activation_checkpointing=True)
    classifier = Classifier.for_training(folder, compute, tuning)
    ids = torch.arange(20, 40)[None]
    pretrained = AutoModel.from_pretrained(folder)(ids)[0]
    found = hidden_states(classifier.backbone, ids)
    torch.testing.assert_close(found, pretrained, atol=1e-4, rtol=0)

    weights = classifier.backbone.trainable().values()
    for weight in weights:
        torch.nn.init.normal_(weight, std=0.1)
    sequences = encoded(classifier.encoder, "tell me why", ["the cat sat on the mat", "no"])
    scores = logits_of(classifier, sequences)
    scores.sum().backward()
    assert all(weight.grad is not None for weight in weights)
    classifier.save(tmp_path)
    merged = logits_of(Classifier.load(str(tmp_path), compute), sequences)
    torch.testing.assert_close(merged, scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", [name for name in DECODERS if TABLE[name][2] == "packed"])
@torch.inference_mode()
def test_a_later_turn_is_prefilled_as_if_it_came_with_the_first(family, family_folder):
    backbone = LanguageModel.load(family_folder(family), Compute.choose(), chat=False).backbone
    prompts, decoder = [[*range(5, 25)], [*range(30, 42)]], TreeDecoder(backbone, 2, 20, False)
    expected = decoder.prefill([Span(0, 0, 20), Span(1, 0, 12)], prompts)
    found = decoder.prefill([Span(0, 6, 14), Span(1, 9, 3)], prompts)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
