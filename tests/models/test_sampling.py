from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import save_model, tokenizer_for
from transformers import AutoModelForCausalLM, GenerationConfig

from rewardsmith.backend.models import generation
from rewardsmith.backend.models.generation import SamplingParams
from rewardsmith.backend.options import SamplingOptions, TuningOptions
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.backend.workers.sampler import Sampler, load_sampler
from rewardsmith.core.options import ComputeOptions, build
from rewardsmith.core.types import Task
from rewardsmith.errors import InputError

TOKENIZER = tokenizer_for("llama")
PROMPTS = [Task.of(text) for text in ["the cat", "the cat", "why " * 20, "a", "the cat sat on"]]


def sampler_for(folder, micro_tokens=None, **options):
    pool = WorkerPool.start(ComputeOptions(micro_tokens=micro_tokens))
    options = SamplingOptions(**{"max_new_tokens": 12, **options})
    return load_sampler(str(folder), PROMPTS, options, pool)


def sampled_ids(sampler, tasks, seed=0):
    return [each.generation.ids for each in sampler.respond(tasks, seed=seed)]


def with_stop_ids(sampler, ids):
    policy = sampler.policy.derive(lambda model: replace(model, stop_ids=frozenset(ids)))
    return Sampler.of(policy, sampler.options)


@pytest.mark.parametrize("micro_tokens", [None, 8])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "mistral", "padded"])
def test_recorded_logprobs_are_the_stock_models_on_each_unpadded_sequence(tiny, kind, micro_tokens):
    sampler = with_stop_ids(sampler_for(tiny(kind), micro_tokens, temperature=0.7), range(40))
    stock = AutoModelForCausalLM.from_pretrained(tiny(kind))
    trajectories = sampler.rollout(PROMPTS * 2, [0])
    samples = [each.generation for each in trajectories.transcripts]
    assert len({len(sample.ids) for sample in samples}) > 2
    for row, sample in enumerate(samples):
        logits = stock(torch.tensor([sample.prompt_ids + sample.ids])).logits[0]
        table = (logits[len(sample.prompt_ids) - 1 : -1] / 0.7).log_softmax(-1)
        expected = table[range(len(sample.ids)), sample.ids]
        assert trajectories.logprobs.rows[row].tolist() == pytest.approx(
            expected.tolist(), abs=1e-4
        )
        assert trajectories.entropy[row] == pytest.approx(
            -(table.exp() * table).sum().item(), abs=1e-3
        )


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("qwen2", False), ("qwen3", False), ("mistral", False), ("padded", False), ("llama", True)],
)
@torch.no_grad()
def test_prepacked_blocks_sample_what_the_models_own_do(tmp_path, monkeypatch, kind, lora):
    folder, tuning = save_model(tmp_path, kind, rms_norm_eps=0.01), TuningOptions(lora=lora)
    options = SamplingOptions(max_new_tokens=10)
    sampler = load_sampler(folder, PROMPTS, options, WorkerPool.start(), tuning)
    model, projections = sampler.model.backbone.model, []
    for weight in model.parameters():  # Norms, biases and adapters start at 1 or 0.
        weight += 0.1 * torch.randn_like(weight)
    expected = sampler.rollout(PROMPTS, [0]).logprobs.rows
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: projections.append(1))
    monkeypatch.setattr(generation, "_MIN_TOKENS_FOR_PREPACKING", 0)
    torch.testing.assert_close(sampler.rollout(PROMPTS, [0]).logprobs.rows, expected)
    assert len(projections) == (10 if lora or kind == "padded" else 1)
    projections.clear()
    monkeypatch.setattr(generation, "held_and_free", lambda device: (0, 1000))
    sampler.rollout(PROMPTS, [0])
    assert len(projections) == 10


def test_a_rollout_gives_a_training_sample_and_a_transcript_for_each_episode(tiny):
    sampler = sampler_for(tiny("llama"), system="be good")
    tasks = [Task.of("the cat", {"answer": 7}), Task.of("why")]
    rollout = sampler.rollout(tasks, [0], count=2)
    assert [(s.episode, s.group) for s in rollout.samples] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    for n, (sample, transcript) in enumerate(
        zip(rollout.samples, rollout.transcripts, strict=True)
    ):
        prompt, response = sampler.prompt_ids(transcript.task), transcript.generation.ids
        assert transcript.task is tasks[sample.group]
        assert list(sample.ids) == rollout.batch.ids.rows[n].tolist() == prompt + response
        assert list(sample.loss_mask) == [False] * len(prompt) + [True] * len(response)
        assert list(sample.logprobs) == rollout.logprobs.rows[n].tolist()
    recomputed = sampler.policy.logprobs(rollout.batch, temperature=1)
    torch.testing.assert_close(recomputed.rows, rollout.logprobs.rows, atol=1e-4, rtol=0)
    repeated = sampled_ids(sampler, [task for task in tasks for _ in range(2)])
    assert [each.generation.ids for each in rollout.transcripts] == repeated


def test_tokens_are_drawn_as_often_as_the_model_says(tiny):
    sampler = sampler_for(tiny("gpt2"), max_new_tokens=1, temperature=0.2)
    trajectories = sampler.rollout(PROMPTS[:1], [0], count=2000)
    tokens = [sample.ids[-1] for sample in trajectories.samples]
    chances = dict(zip(tokens, trajectories.logprobs.flat().exp().tolist(), strict=True))
    for token, count in Counter(tokens).most_common(5):
        assert count / 2000 == pytest.approx(chances[token], abs=0.03)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(tiny):
    def ids(seed, micro_tokens=None):
        return sampled_ids(sampler_for(tiny("llama"), micro_tokens), PROMPTS, seed)

    assert ids(0) == ids(0, micro_tokens=1) != ids(1)


def test_waiting_prompts_take_the_rows_of_responses_that_have_ended(tiny):
    sampler = with_stop_ids(sampler_for(tiny("gpt2"), 16, max_new_tokens=60), range(30))
    shapes = []
    embeddings = sampler.model.backbone.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    responses = sampled_ids(sampler, PROMPTS[:1] * 40)
    rows = [count for count, tokens in shapes if tokens == 1]
    assert sum(rows) == sum(len(ids) - 1 for ids in responses)
    assert max(rows) == 4 and sum(rows) > 3 * len(rows)


def test_the_checkpoints_generation_settings_add_stop_ids_and_nothing_else(tiny, tmp_path):
    save_model(tmp_path, "llama")
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "eos_token_id": [1, 77]}
    GenerationConfig(**settings).save_pretrained(tmp_path)
    sampler = sampler_for(tmp_path)
    assert sampler.model.stop_ids == {1, 77}
    plain = with_stop_ids(sampler_for(tiny("llama")), [1, 77])
    assert sampled_ids(sampler, PROMPTS) == sampled_ids(plain, PROMPTS)


def test_a_stop_id_in_the_last_allowed_place_finishes_the_answer(tiny):
    sampler = with_stop_ids(sampler_for(tiny("llama"), max_new_tokens=3), [])
    (cut,) = sampler.respond(PROMPTS[:1], seed=0)
    (ended,) = with_stop_ids(sampler, cut.generation.ids[-1:]).respond(PROMPTS[:1], seed=0)
    assert ended.generation.ids == cut.generation.ids
    assert (ended.finished, cut.finished) == (True, False)


def test_a_stop_string_ends_the_answer_and_is_left_out(tiny):
    free = sampler_for(tiny("gpt2"), max_new_tokens=40).respond(PROMPTS, seed=0)
    stopped = sampler_for(tiny("gpt2"), max_new_tokens=40, stop="t").respond(PROMPTS, seed=0)
    assert sum(len(t.generation.ids) for t in stopped) < sum(len(t.generation.ids) for t in free)
    for before, after in zip(free, stopped, strict=True):
        assert after.text == before.text.split("t")[0]
        assert after.finished == (before.finished or "t" in before.text)


def test_a_system_message_goes_only_to_prompts_that_have_none(tiny):
    sampler = sampler_for(tiny("gpt2"), system="be good")
    own = Task.of([{"role": "system", "content": "be bad"}, {"role": "user", "content": "hi"}])
    decode = sampler.model.encoder.tokenizer.decode
    assert decode(sampler.prompt_ids(Task.of("hi"))) == "System: be good\nUser: hi\nAssistant:"
    assert decode(sampler.prompt_ids(own)) == "System: be bad\nUser: hi\nAssistant:"


@pytest.mark.parametrize("with_entropy", [False, True])
def test_logits_in_chunks_give_the_same_values_and_gradients(tiny, with_entropy):
    model = sampler_for(tiny("llama"), micro_tokens=1).model
    hidden, tokens = torch.randn(500, 32, requires_grad=True), torch.arange(500) // 2
    rows = []
    head = model.backbone.model.lm_head
    head.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    logprobs, entropy = model.logprobs(hidden, tokens, 0.5, with_entropy=with_entropy)
    (gradient,) = torch.autograd.grad((logprobs + entropy).sum(), hidden)
    assert max(rows) < 250
    whole = torch.distributions.Categorical(logits=head(hidden) / 0.5)
    torch.testing.assert_close(logprobs, whole.log_prob(tokens))
    total = whole.log_prob(tokens) + whole.entropy() * with_entropy
    (expected,) = torch.autograd.grad(total.sum(), hidden)
    torch.testing.assert_close(gradient, expected)


def test_greedy_sampling_is_refused():
    with pytest.raises(InputError, match="greedy"):
        build(SamplingOptions, {"temperature": 0})


def test_an_encoder_or_a_classifier_is_refused_as_a_policy(tiny):
    for folder in (tiny("bert"), tiny("llama", ("score",))):
        with pytest.raises(InputError, match="not a causal language model"):
            sampler_for(folder)


@given(st.text("ab é猫\n", min_size=1, max_size=20), st.integers(0, 19), st.integers(1, 5))
def test_a_stop_string_is_seen_at_the_token_that_completes_it(text, start, length):
    tokenizer, stop = TOKENIZER, text[start : start + length] or "never"
    skipped = frozenset([tokenizer.eos_token_id])
    params = SamplingParams(100, 1, frozenset(), [stop], skipped)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    ids = [each for token in tokens for each in (token, *[tokenizer.eos_token_id] * 3)]
    for end in range(1, len(ids) + 1):
        expected = stop in params.response_text(tokenizer, [5], ids[:end])
        assert params.completes_a_stop(tokenizer, [5], ids[:end]) == expected
        if expected:
            break


def test_in_bf16_the_weights_are_cast_once_and_put_back(tiny):
    pool = WorkerPool.start(ComputeOptions(precision="bf16"))
    options = SamplingOptions(max_new_tokens=3)
    sampler = load_sampler(tiny("llama"), PROMPTS, options, pool, TuningOptions())
    model, used = sampler.model.backbone.model, []
    before = dict(model.named_parameters())
    model.lm_head.register_forward_pre_hook(lambda layer, _: used.append(layer.weight))
    sampler.respond(PROMPTS, seed=0)
    assert len(used) == 3 and used[0] is used[2] and used[0].dtype == torch.bfloat16
    assert all(weight is before[name] for name, weight in model.named_parameters())
