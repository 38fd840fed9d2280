"""What the trainer, vLLM and Ray's workers are given of a machine's GPUs."""

import io
import pickle
from types import SimpleNamespace

import pytest
import torch
from ray import cloudpickle

from rewardsmith.backend.distributed import cluster
from rewardsmith.backend.options import EngineOptions, TuningOptions
from rewardsmith.backend.vllm.process import plan_servers
from rewardsmith.backend.workers import memory
from rewardsmith.backend.workers.loading import load_classifier, load_language_model
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.core.options import ComputeOptions


@pytest.fixture
def two_gpus(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return gpu


def policy_of(folder, precision="auto", **tuning):
    pool = WorkerPool.start(ComputeOptions(precision=precision))
    return load_language_model(folder, pool, True, TuningOptions(**tuning), {})


def server_of(policy, **options):
    """Its GPUs, and the word after each of its flags. Nothing is started."""
    options = EngineOptions(vllm_python="python", **options)
    (server,) = plan_servers(policy, "model", options, 60)
    flags = dict(zip(server.arguments, server.arguments[1:], strict=False))
    return server.environment["CUDA_VISIBLE_DEVICES"], flags


def test_a_language_model_makes_its_gpu_the_current_one_and_a_scorer_does_not(tiny, two_gpus):
    pool = WorkerPool.start(ComputeOptions(device="cuda:1"))
    load_classifier(tiny("llama", labels=("score",)), pool)
    assert two_gpus.current == 0
    load_language_model(tiny("llama"), pool, True, None, {})
    assert two_gpus.current == 1


def test_a_server_shares_a_gpu_that_the_trainer_also_has(tiny, two_gpus):
    policy = policy_of(tiny("llama"))
    for given, gpus, shares in [((), "0", True), ((0,), "0", True), ((1,), "1", False)]:
        found, flags = server_of(policy, vllm_gpus=given)
        assert (found, "--enable-sleep-mode" in flags) == (gpus, shares)


def test_a_server_s_share_holds_its_weights(tiny, gpu):
    policy = policy_of(tiny("llama"))
    assert server_of(policy)[1]["--gpu-memory-utilization"] == "0.35"
    policy.backbone.model.more = torch.nn.Linear(76_000, 100_000, device="meta")
    assert server_of(policy)[1]["--gpu-memory-utilization"] == "0.8"  # 15.2 + 4 GB, of 24.


@pytest.mark.parametrize(("lora", "dtype"), [(False, "float32"), (True, "auto")])
def test_a_server_on_a_gpu_is_never_asked_for_lora_in_fp32(tiny, gpu, lora, dtype):
    assert server_of(policy_of(tiny("llama"), "fp32", lora=lora))[1]["--dtype"] == dtype


def test_a_server_on_a_cpu_runs_lora_in_fp32_and_shares_nothing(tiny):
    pool, options = WorkerPool.start(ComputeOptions(device="cpu")), EngineOptions(vllm_python="x")
    policy = load_language_model(tiny("llama"), pool, True, TuningOptions(lora=True), {})
    (server,) = plan_servers(policy, "model", options, 60)
    assert "float32" in server.arguments and "--enable-sleep-mode" not in server.arguments


def test_the_estimate_counts_a_server_copied_keys_and_frozen_blocks_outputs(tiny, gpu):
    policy = policy_of(tiny("llama"), train_layers=1)
    tokens = memory.Tokens(sampled=0, trained=100, labelled=1, longest=10)

    def estimate(server=0, **changes):
        return policy.call(memory.estimate_memory, tokens._replace(**changes), server)[0][0]

    assert estimate(server=5e9) == 5e9
    assert estimate(rollout=400) - estimate() == 400 * 32 * 4
    # One tuned block has 16 values in a key and 16 in a value, in bf16.
    assert estimate(rollout=400, keys=3) - estimate(rollout=400) == 2 * 100 * 32 * 2


def test_ray_s_gpu_workers_divide_their_machine_s_cpus():
    nodes = [{"CPU": 4.0}, {"CPU": 66.0, "GPU": 8.0}]
    ray = SimpleNamespace(nodes=lambda: [{"Alive": True, "Resources": each} for each in nodes])
    bundles = cluster._bundles(ray, None, "auto", "policy=8,functions=4")
    assert bundles["policy",] == [{"CPU": 7, "GPU": 1}] * 8


def test_the_copy_of_a_4_bit_model_for_ray_s_driver_holds_no_values(tiny):
    devices = set()

    class Pickler(cloudpickle.CloudPickler):
        def persistent_id(self, value):
            if isinstance(value, torch.Tensor):
                devices.add(value.device.type)

    model = policy_of(tiny("llama"), qlora=True).backbone.without_weights()
    Pickler(io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(model)
    assert devices == {"meta"}
