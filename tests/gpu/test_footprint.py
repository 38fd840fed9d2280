"""The check before loading, the loading itself, and running out of memory."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from families import CONFIGS, logits_of, save_family
from tiny import tokenizer_for
from toy import scorer, toy_pairs, toy_prompts
from transformers import AutoModelForCausalLM, Qwen2Config

import rewardsmith
from rewardsmith.backend.compute.settings import Compute
from rewardsmith.backend.models import backbone
from rewardsmith.backend.models.adapters import Adapter
from rewardsmith.backend.models.backbone import PROBE
from rewardsmith.backend.models.classes import classifier_class, language_model_class
from rewardsmith.backend.models.classifier import Classifier
from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.models.quantised import import_without_hub_kernel
from rewardsmith.backend.options import TuningOptions, Zero
from rewardsmith.backend.workers import footprint
from rewardsmith.backend.workers.optimizer import Optimizer
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.core.options import ComputeOptions
from rewardsmith.errors import InputError

PAIRS = {"data": toy_pairs(8), "eval_data": toy_pairs(2, seed=1)}
RL = {"prompts": toy_prompts(4), "reward": scorer("length")}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Only the shape of Qwen2.5-7B: 7.616 billion weights, or 7.07 without its head."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 3584, "intermediate_size": 18_944, "vocab_size": 152_064}
    sizes |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    Qwen2Config(**sizes).save_pretrained(folder)
    tokenizer_for("qwen2").save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """It takes longer than any of these tests."""
    monkeypatch.setattr(footprint.gc, "collect", lambda: None)


@pytest.mark.parametrize(
    ("command", "options", "gigabytes"),
    [
        ("reward_train", PAIRS, 7.07 * 16),
        ("policy_sft", PAIRS, 7.616 * 16),
        ("policy_dpo", PAIRS | {"lora": True, "precision": "fp32"}, 7.616 * 4),
        ("policy_train", RL | {"algo": "grpo"}, 7.616 * 20),
        ("policy_train", RL | {"algo": "ppo"}, 7.616 * 20 + 7.07 * 12),
        ("policy_train", RL | {"lora": True, "engine": "vllm"}, 17.4 + 7.616 * 2),
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_loading(
    large, tmp_path, gpu, command, options, gigabytes
):
    with pytest.raises(InputError, match=r"24\.0 GB is free") as refusal:
        getattr(rewardsmith, command)(model=large, out=tmp_path, **options)
    needed = re.search(r"at least (\S+) GB", str(refusal.value))[1]
    assert float(needed) == pytest.approx(gigabytes, abs=0.15)


def test_the_refusal_names_only_options_that_fit_and_they_are_accepted(large, tmp_path, gpu):
    with pytest.raises(InputError) as refusal:
        rewardsmith.policy_sft(model=large, out=tmp_path, **PAIRS)
    assert str(refusal.value).endswith(
        "would fit: --lora (17.4 GB); --qlora (7.6 GB); --backend fsdp on 16 GPUs (12.0 GB)."
    )
    with pytest.raises(InputError, match="Can't load the model"):
        rewardsmith.policy_sft(model=large, out=tmp_path, lora=True, **PAIRS)


def test_main_memory_can_swap_so_there_it_is_a_warning(large, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(footprint, "held_and_free", lambda device: (0, 64e9))
    with pytest.raises(InputError, match="Can't load the model"):
        rewardsmith.policy_sft(model=large, out=tmp_path, device="cpu", **PAIRS)
    assert "needs at least 121.8 GB of memory, and 64.0 GB is free" in caplog.text


def test_offloading_is_held_to_main_memory(large, gpu, monkeypatch, caplog):
    gpu.memory, pool = 80e9, WorkerPool.start()
    plain = footprint.Footprint.of(large, language_model_class, pool, TuningOptions())
    for free, is_named in [(200e9, True), (64e9, False)]:
        monkeypatch.setattr(footprint, "_machine_and_free_memory", lambda free=free: ("a", free))
        with pytest.raises(InputError) as refusal:
            plain.check("it", pool)
        assert ("--offload" in str(refusal.value)) == is_named
    replace(plain, compute=replace(plain.compute, zero=Zero(2, offload=True))).check("it", pool)
    assert "at least 121.8 GB of main memory for --offload, and 64.0 GB is free" in caplog.text


@pytest.mark.slow
def test_a_resumed_run_with_no_step_left_needs_no_room_for_gradients(tiny, tmp_path, monkeypatch):
    options = RL | {"model": tiny("llama"), "out": tmp_path, "resume": True, "algo": "grpo"}
    options |= {"batch_size": 2, "group_size": 2, "max_new_tokens": 2, "eval_every": 0}
    rewardsmith.policy_train(steps=1, **options)
    (tmp_path / "summary.json").unlink()
    monkeypatch.setattr(footprint.Footprint, "check", lambda *_: pytest.fail("checked"))
    assert rewardsmith.policy_train(steps=1, **options).steps == 1
    with pytest.raises(pytest.fail.Exception):
        rewardsmith.policy_train(steps=2, **options)


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float16], ids=str)
def in_16_bits(request, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("narrow") / "model")
    AutoModelForCausalLM.from_pretrained(folder, dtype=request.param).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("tuning", [{}, {"lora": True}, {"train_layers": 1}], ids=str)
def test_a_16_bit_checkpoint_is_widened_on_the_gpu_to_the_size_that_was_foreseen(
    in_16_bits, gpu, precision, tuning
):
    def weights_on(device):
        compute = Compute.choose(ComputeOptions(device=device, precision=precision))
        return LanguageModel.load(in_16_bits, compute, True, TuningOptions(**tuning)).backbone.model

    model, expected = weights_on("cuda"), weights_on("cpu").state_dict()
    weights = {key: w for key, w in model.state_dict().items() if "lora_" not in key}
    assert gpu.uploaded[torch.float32] < 0.02 * gpu.uploaded.total()
    assert all(w.dtype == torch.float32 for w in model.parameters() if w.requires_grad)
    for key, weight in weights.items():
        torch.testing.assert_close(weight.cpu(), expected[key], atol=0, rtol=0)
    compute = Compute.choose()
    empty = footprint.meta_model(type(model), model.config, compute)
    parts = footprint.ModelSize.of(empty).frozen_and_trained(
        TuningOptions(**tuning), precision == "bf16"
    )
    assert sum(parts) == sum(weight.nbytes for weight in weights.values())


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [None, {"lora": True}, {"train_layers": 1}], ids=str)
def test_an_adapter_is_merged_in_bf16_only_where_that_loses_nothing(
    in_bf16, tmp_path, gpu, monkeypatch, tuning
):
    import_without_hub_kernel()
    import peft

    settings = {"modules_to_save": ["lm_head"], "init_lora_weights": False}
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], **settings)
    base = AutoModelForCausalLM.from_pretrained(in_bf16, dtype=torch.float32)
    adapted = peft.get_peft_model(base, config)
    torch.nn.init.normal_(base.lm_head.weight)
    adapted.save_pretrained(tmp_path)
    merge, merged_in = Adapter.merge_into, []

    def record(adapter, model):
        merged_in.append(model.model.layers[0].mlp.up_proj.weight.dtype)
        merge(adapter, model)

    def weights_on(device):
        compute = Compute.choose(ComputeOptions(device=device, precision="bf16"))
        loaded = LanguageModel.load(
            str(tmp_path), compute, True, tuning and TuningOptions(**tuning)
        )
        return {
            k: w.cpu() for k, w in loaded.backbone.model.state_dict().items() if "lora_" not in k
        }

    monkeypatch.setattr(Adapter, "merge_into", record)
    torch.testing.assert_close(weights_on("cuda"), weights_on("cpu"), atol=0, rtol=0)
    assert merged_in[0] == (torch.float32 if tuning == {"train_layers": 1} else torch.bfloat16)


def test_tied_embeddings_count_once(tiny):
    compute = Compute.choose()
    model = LanguageModel.load(tiny("gpt2"), compute, False).backbone.model
    size = footprint.ModelSize.of(footprint.meta_model(type(model), model.config, compute))
    assert (size.head, size.body.total) == (0, model.num_parameters())


@pytest.mark.parametrize(
    ("owner", "name", "stage"),
    [
        (backbone, "move_to", "while loading a model"),
        (torch.optim.AdamW, "step", "in the optimiser's step"),
        (Optimizer, "__init__", "during the run"),
    ],
)
def test_running_out_of_memory_is_a_clear_error(tiny, tmp_path, monkeypatch, owner, name, stage):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(InputError, match=f"ran out of memory {stage}. Try .*--lora"):
        rewardsmith.reward_train(model=tiny("llama"), out=tmp_path, **PAIRS)


@pytest.mark.slow
def test_running_out_of_memory_while_quantising_is_a_clear_error(tiny, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError

    import_without_hub_kernel()
    monkeypatch.setattr("transformers.integrations.bitsandbytes.Bnb4bitQuantize.convert", fail)
    with pytest.raises(InputError, match="Either memory ran out"):
        LanguageModel.load(tiny("llama"), Compute.choose(), True, TuningOptions(qlora=True))


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_no_family_s_bound_exceeds_its_weights_or_its_gradients(tmp_path, family):
    folder, pool = save_family(tmp_path, family), WorkerPool.start(ComputeOptions(precision="bf16"))
    for tuning in (TuningOptions(), TuningOptions(train_layers=1)):
        size = footprint.Footprint.of(folder, classifier_class, pool, tuning).model
        frozen, trained = size.frozen_and_trained(tuning, bf16=True)
        classifier = Classifier.for_training(folder, pool.settings, tuning)
        logits_of(classifier, PROBE).sum().backward()
        weights = list(classifier.model.parameters())
        assert 0 < trained <= sum(w.nbytes for w in weights if w.grad is not None)
        assert frozen + trained <= sum(w.nbytes for w in weights)
