from dataclasses import dataclass

import pytest
import torch
from tiny import save_model

from rewardsmith.backend.kernels.cpu import linear
from rewardsmith.backend.options import TuningOptions
from rewardsmith.backend.workers.batch import Batch
from rewardsmith.backend.workers.loading import load_language_model
from rewardsmith.backend.workers.optimizer import OptimizerConfig
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.core.options import ComputeOptions
from rewardsmith.core.types import TrainingSample

ROWS = [[5, 6, 7, 5, 9, 10], [20, 21, 6, 6], [30, 5, 31, 32, 7]]
BATCH = Batch.of_samples([TrainingSample(ids, [n > 1 for n in range(len(ids))]) for ids in ROWS])


@dataclass
class Likelihood:
    def select(self, indices):
        return self

    def __call__(self, outputs):
        return outputs.logprobs(1)[0].sum(), 0


def trained(folder, tuning, **options):
    pool = WorkerPool.start(ComputeOptions(device="cpu", micro_tokens=5, **options))
    worker = load_language_model(folder, pool, False, tuning, {})
    # At a rate of 0, every step has the same gradients.
    worker.add_optimizer("all", OptimizerConfig(dict.fromkeys(worker.backbone.trainable(), 0), 1))
    return worker


@pytest.mark.parametrize(
    ("kind", "tied", "checkpointing", "kernel"),
    [
        ("llama", True, True, "torch"),
        ("llama", True, False, "onednn"),
        ("qwen2", False, False, "torch"),
        ("gpt2", True, False, "torch"),
    ],
)
def test_gradients_that_accumulate_in_place_are_autograds(
    tmp_path, monkeypatch, kind, tied, checkpointing, kernel
):
    if kernel == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("no oneDNN")
    monkeypatch.setattr("rewardsmith.backend.compute.settings.fastest_kernel", lambda: kernel)
    monkeypatch.setattr(linear, "_MIN_LINEAR_SIZE", 64)
    folder = save_model(tmp_path, kind, tie_word_embeddings=tied)
    tuning = TuningOptions(activation_checkpointing=checkpointing)
    stock, fast = trained(folder, tuning, cpu_kernels=False), trained(folder, tuning)
    stock.forward_backward(BATCH, Likelihood())
    expected = {name: weight.grad for name, weight in stock.backbone.trainable().items()}
    weights = fast.backbone.trainable()
    for _ in range(2):
        fast.forward_backward(BATCH, Likelihood())
        found = {name: weight.grad for name, weight in weights.items()}
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        fast.optimizer_step("all")


def test_after_the_first_step_autograd_builds_no_dense_gradient_of_a_matrix(tiny, monkeypatch):
    monkeypatch.setattr("rewardsmith.backend.compute.settings.fastest_kernel", lambda: "torch")
    monkeypatch.setattr(linear, "_MIN_LINEAR_SIZE", 64)
    worker, built = trained(tiny("llama"), TuningOptions()), []
    worker.forward_backward(BATCH, Likelihood())
    worker.optimizer_step("all")
    for weight in worker.backbone.trainable().values():
        weight.register_hook(built.append)
    worker.forward_backward(BATCH, Likelihood())
    assert {each.ndim for each in built if each is not None and not each.is_sparse} == {1}
