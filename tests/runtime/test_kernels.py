import copy

import pytest
import torch
from launching import assert_same_run
from toy import scorer, toy_prompts
from transformers.pytorch_utils import Conv1D

import rewardsmith
from rewardsmith.backend.kernels.cpu import linear, matmul
from rewardsmith.backend.kernels.cpu.prepacking import prepacked
from rewardsmith.backend.models import generation

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


def pair_of_models(kernel="onednn"):
    torch.manual_seed(0)
    stock = torch.nn.Sequential(torch.nn.Linear(256, 300, bias=False), Conv1D(260, 300))
    fast = copy.deepcopy(stock)
    linear.use_matmul_kernel(fast, kernel)
    return stock, copy.deepcopy(fast)


@pytest.mark.parametrize("kernel", ["torch", "onednn"])
@pytest.mark.parametrize("shape", [(1, 256), (2, 7, 256)])
def test_two_passes_give_torchs_values_and_gradients(kernel, shape):
    results = []
    for model in pair_of_models(kernel):
        inputs = torch.randn(2, *shape, generator=torch.manual_seed(0), requires_grad=True)
        for x in inputs:
            y = model(x)
            (y.sin().sum() + y.sum()).backward()
        results.append([y, inputs.grad, *(weight.grad for weight in model.parameters())])
    assert (model(x.view(-1, 256)).grad_fn.name() == "_LinearBackward") == (kernel == "onednn")
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["swapped", "onednn"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_run_is_the_same_when_every_layer_counts_as_large(
    tiny, tmp_path, monkeypatch, kernel, kind
):
    options = {"model": tiny(kind), "reward": scorer("length"), "prompts": toy_prompts(10)}
    options |= {"steps": 2, "batch_size": 8, "max_new_tokens": 8, "micro_tokens": 40, "lr": 2e-4}
    rewardsmith.policy_train(out=tmp_path / "stock", cpu_kernels=False, **options)
    monkeypatch.setattr("rewardsmith.backend.compute.settings.fastest_kernel", lambda: kernel)
    monkeypatch.setattr(linear, "_MIN_LINEAR_SIZE", 64)
    monkeypatch.setattr(generation, "_MIN_TOKENS_FOR_PREPACKING", 0)
    rewardsmith.policy_train(out=tmp_path / "fast", **options)
    assert_same_run(tmp_path / "fast", tmp_path / "stock", ["final"])


@pytest.mark.parametrize("kernel", ["torch", "swapped", "onednn"])
@pytest.mark.parametrize("rows", [8, 40])
@torch.no_grad()
def test_prepacked_weights_give_torchs_values_and_do_not_outlive_their_context(kernel, rows):
    stock = torch.nn.Sequential(torch.nn.Linear(256, 320), Conv1D(256, 320), Conv1D(300, 256))
    linear.use_matmul_kernel(fast := copy.deepcopy(stock), kernel)
    with prepacked(fast, kernel, rows, fuse=False):
        assert all(layer.prepacked for layer in fast)
        for shape in [(0, 256), (1, 256), (16, 1, 256), (2, 7, 256), (200, 256)]:
            x = torch.randn(shape)
            torch.testing.assert_close(fast(x), stock(x))
    for model in (stock, fast):
        model[0].weight.mul_(2)
    torch.testing.assert_close(fast(x[:5]), stock(x[:5]))


def test_the_choice_is_measured_once_for_a_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "user_cache_path", lambda name: tmp_path)
    monkeypatch.delenv("REWARDSMITH_KERNEL", raising=False)
    for onednn_seconds in (0.5, 5):
        timings = {matmul.onednn_product: onednn_seconds, torch.nn.functional.linear: 1}
        monkeypatch.setattr(matmul, "_seconds", lambda product, _, t=timings: t[product])
        assert matmul.fastest_kernel.__wrapped__() == "onednn"
    monkeypatch.setenv("REWARDSMITH_KERNEL", "torch")
    assert matmul.fastest_kernel.__wrapped__() == "torch"
