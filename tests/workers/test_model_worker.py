from dataclasses import dataclass, replace
from itertools import groupby

import pytest
import torch
from chat_templates import assistant, user
from transformers import AutoModelForCausalLM

from rewardsmith.backend.compute.settings import TokenBudgets
from rewardsmith.backend.options import TuningOptions
from rewardsmith.backend.text.loss_mask import TrainingEncoder
from rewardsmith.backend.workers.batch import Batch, Ragged, RaggedFields
from rewardsmith.backend.workers.loading import load_language_model
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.core.types import Task, TrainingSample, Transcript
from rewardsmith.train.rl.options import PolicyTrainOptions

# Shared prefixes, a repeat, several spans in one sequence, and a sequence with nothing to train on.
SEQUENCES = [
    TrainingSample(ids, [flag == "1" for flag in mask])
    for ids, mask in [
        ([5, 6, 7, 8, 9, 10, 11], "0011001"),
        ([20, 21], "01"),
        ([5, 6, 7, 30, 31], "00011"),
        ([5, 6, 7, 8, 9, 10, 11], "0100110"),
        ([40, 41, 42], "000"),
    ]
]


def options(**values):
    return PolicyTrainOptions(model="-", reward="-", prompts="-", out="-", **values)


def load(folder, **values):
    return load_language_model(
        folder, WorkerPool.start(options(**values)), False, TuningOptions(), {}
    )


@dataclass(frozen=True)
class WeightedLikelihood(RaggedFields):
    weights: Ragged

    def __call__(self, outputs):
        logprobs = outputs.logprobs(temperature=1)[0]
        return logprobs @ self.weights.flat(), len(logprobs)


@pytest.mark.parametrize("train_tokens", [4, 1000])
@pytest.mark.parametrize("kind", ["llama", "padded"])
def test_any_loss_mask_gives_the_stock_models_logprobs_and_gradients(tiny, kind, train_tokens):
    worker, batch = load(tiny(kind), train_tokens=train_tokens), Batch.of_samples(SEQUENCES)
    stock = AutoModelForCausalLM.from_pretrained(tiny(kind))
    expected = []
    for each in SEQUENCES:
        ids = torch.tensor(each.ids)
        table = stock(ids[None]).logits[0, :-1].log_softmax(-1)
        expected.append(table[range(len(ids) - 1), ids[1:]][torch.tensor(each.loss_mask[1:])])
    torch.testing.assert_close(worker.logprobs(batch, 1).rows, expected, atol=1e-4, rtol=0)

    weights = Ragged.split(torch.linspace(-1, 2, 9), [len(row) for row in expected])
    assert worker.forward_backward(batch, WeightedLikelihood(weights)) == [9]
    (torch.cat(expected) @ weights.flat()).backward()
    for name, weight in worker.backbone.trainable().items():
        torch.testing.assert_close(
            weight.grad, stock.get_parameter(name).grad, atol=1e-4, rtol=1e-3
        )


@pytest.mark.parametrize("group_sizes", [None, [1, 1, 1]])
def test_the_largest_micro_batch_goes_first(tiny, group_sizes):
    samples = [TrainingSample([n] * n, [False] + [True] * (n - 1)) for n in (5, 7, 6)]
    batch = replace(Batch.of_samples(samples), group_sizes=group_sizes)
    cut = load(tiny("llama"), train_tokens=6).runner.local.micro_batches(batch)
    assert [(each.sequences, each.tokens) for each in cut] == [([1], 6), ([2], 5), ([0], 4)]


def test_a_multi_turn_episode_is_one_sample_whose_gaps_get_no_logprobs(tiny):
    worker = load(tiny("llama"))
    encoder = TrainingEncoder(worker.model.encoder, worker.model.stop_ids)
    turns = [assistant("yes"), user("why"), assistant("no")]
    [[episode]] = encoder.encode([Transcript.of(Task.of("cat"), turns)])
    [first], [last] = (
        encoder.encode([Transcript.of(Task.of(prompt), turn["content"])])[0]
        for prompt, turn in (("cat", turns[0]), ([user("cat"), *turns[:2]], turns[2]))
    )
    whole, *apart = worker.logprobs(Batch.of_samples([episode, first, last]), 1).rows
    assert [flag for flag, _ in groupby(episode.loss_mask)] == [False, True, False, True]
    torch.testing.assert_close(whole, torch.cat(apart))


def test_micro_tokens_sets_each_budget_that_is_not_given():
    def budgets(**values):
        return WorkerPool.start(options(**values)).compute.local.budgets

    assert budgets(micro_tokens=10) == TokenBudgets(10, 10, 655_360, 160)
    assert budgets(micro_tokens=10, scoring_tokens=7) == TokenBudgets(10, 7, 655_360, 160)
    given = {"train_tokens": 1, "scoring_tokens": 2, "logit_chunk_size": 3, "kv_cache_tokens": 4}
    assert budgets(**given) == TokenBudgets(**given)


def test_one_switch_leaves_only_stock_modules_and_no_forward_is_patched(tiny):
    def packages(worker):
        modules = list(worker.backbone.model.modules())
        assert not any("forward" in vars(module) for module in modules)
        return {type(module).__module__.partition(".")[0] for module in modules}

    assert packages(load(tiny("llama"), cpu_kernels=False)) == {"torch", "transformers"}
    assert "rewardsmith" in packages(load(tiny("llama")))
