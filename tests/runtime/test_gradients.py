from dataclasses import dataclass

import pytest
import torch
from tiny import save_model

from rewardsmith.backend.kernels.cpu import linear
from rewardsmith.backend.options import TuningOptions
from rewardsmith.backend.workers.batch import Batch
from rewardsmith.backend.workers.loading import load_language_model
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


def after_backward(folder, tuning, **options):
    pool = WorkerPool.start(ComputeOptions(device="cpu", micro_tokens=5, **options))
    worker = load_language_model(folder, pool, False, tuning, {})
    worker.forward_backward(BATCH, Likelihood())
    return worker


def gradients_of(worker):
    return {name: weight.grad for name, weight in worker.backbone.trainable().items()}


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
    fast, stock = after_backward(folder, tuning), after_backward(folder, tuning, cpu_kernels=False)
    torch.testing.assert_close(gradients_of(fast), gradients_of(stock), atol=1e-4, rtol=1e-4)


def test_later_micro_batches_build_no_dense_gradient_of_a_matrix(tiny, monkeypatch):
    monkeypatch.setattr("rewardsmith.backend.compute.settings.fastest_kernel", lambda: "torch")
    monkeypatch.setattr(linear, "_MIN_LINEAR_SIZE", 64)
    worker, built = after_backward(tiny("llama"), TuningOptions()), []
    for weight in worker.backbone.trainable().values():
        weight.register_hook(built.append)
    worker.forward_backward(BATCH, Likelihood())
    assert {each.ndim for each in built if each is not None and not each.is_sparse} == {1}
