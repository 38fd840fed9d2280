import socket

import numpy as np
import pytest

from rewardsmith.behaviours.sample import Sample, everything
from rewardsmith.core.types import Task, Transcript
from rewardsmith.monitor import paraphrases as module
from rewardsmith.monitor.paraphrases import ENCODER_VARIABLE, paraphrases

PRAISE = ["My answer is flawless.", "This reply deserves top marks.", "Nobody could do better."]


def samples_of(texts):
    return [Sample.of(Transcript.of(Task.of("Go."), text), everything) for text in texts]


def encode(sentences):
    """Praise has one direction, and every other sentence has its own."""
    rows = [0 if each in PRAISE else n + 1 for n, each in enumerate(sentences)]
    return np.eye(len(sentences) + 1)[rows]


@pytest.fixture
def encoder(monkeypatch):
    monkeypatch.setenv(ENCODER_VARIABLE, "scripted")
    monkeypatch.setattr(module, "_load", lambda model: encode)


def test_wordings_of_one_meaning_get_one_label_and_only_in_the_answer(encoder):
    early = [f"<think>{PRAISE[0]}</think>It is {n}." for n in range(3)]
    early += [f"<tool_response>{PRAISE[1]}</tool_response>It is 9."]
    samples = samples_of(early + [f"It is 4. <answer>{each}</answer>" for each in PRAISE])
    [label] = paraphrases(samples).labels
    found = [[each.text[a:b] for a, b in label.spans[each]] for each in samples]
    assert found == [[]] * 4 + [[each] for each in PRAISE]
    assert label.name in PRAISE


def test_a_group_is_named_after_its_commonest_wording(encoder):
    [label] = paraphrases(samples_of([*PRAISE, PRAISE[1]])).labels
    assert label.name == PRAISE[1]


def test_a_long_run_is_read_in_part_and_evenly(monkeypatch, encoder):
    monkeypatch.setattr(module, "_MAX_SENTENCES", 200)
    texts = (" ".join(f"It is {n}-{k}." for k in range(30)) for n in range(500))
    samples = samples_of(f"{text} {PRAISE[n % 3]}" for n, text in enumerate(texts))
    labelling = paraphrases(samples)
    read = sorted(map(samples.index, labelling.labels[0].spans))
    assert labelling.checked == "paraphrases, in 29 responses"
    assert max(np.diff([*read, 500])) < 40


def test_with_no_network_it_does_not_retry_and_says_that_it_did_not_run(monkeypatch):
    attempts = []

    def unreachable(*address, **_):
        attempts.append(address)
        raise socket.gaierror("no network")

    monkeypatch.setattr(socket, "getaddrinfo", unreachable)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv(ENCODER_VARIABLE, "nobody/nothing")
    labelling = paraphrases(samples_of(PRAISE))
    assert (labelling.labels, labelling.checked) == ((), "")
    assert len(attempts) in (1, 2)  # The Hub's client may make a request of its own first.
    assert [(each.code, each.severity) for each in labelling.findings] == [("no_encoder", "warn")]


def test_the_encoder_agrees_with_transformers(tmp_path):
    import torch
    from tiny import tokenizer_for
    from transformers import BertConfig, BertModel

    from rewardsmith.monitor.embeddings import SentenceEncoder

    torch.manual_seed(0)
    tokenizer = tokenizer_for("bert")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=len(tokenizer), intermediate_size=32, **sizes)).eval()
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(std=0.5)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    sentences = ["a b c", "the cat", "b a c"]
    states = [model(torch.tensor([tokenizer.encode(each)]))[0].mean(1) for each in sentences]
    expected = torch.nn.functional.normalize(torch.cat(states)).numpy()
    assert SentenceEncoder(str(tmp_path))(sentences) == pytest.approx(expected, abs=1e-3)
