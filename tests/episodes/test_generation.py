"""Our sampler, on episodes of several turns."""

import threading
import time
from dataclasses import replace

import pytest
import torch
from agents import Agree, Counter, add
from transformers import AutoModelForCausalLM

from rewardsmith.backend.models import decoding, generation
from rewardsmith.backend.models.backbone import Backbone
from rewardsmith.backend.options import SamplingOptions, TuningOptions
from rewardsmith.backend.workers import engine
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.backend.workers.sampler import load_sampler
from rewardsmith.core.types import Task
from rewardsmith.episodes.environment import Environment
from rewardsmith.episodes.episode import Limits

TASKS = [Task.of(text) for text in ("the cat", "why " * 20, "a")]


def sampler_for(folder, environment, tuning=None, cache=None):
    pool = WorkerPool.start()
    pool.settings.budgets.kv_cache_tokens = cache or pool.settings.budgets.kv_cache_tokens
    environment = replace(environment, limits=Limits(turns=4))
    return load_sampler(folder, TASKS, SamplingOptions(max_new_tokens=6), pool, tuning, environment)


def ids_of(rollout):
    return [list(sample.ids) for sample in rollout.samples]


@pytest.fixture
def passes(monkeypatch):
    """The shape of the ids of each forward pass."""
    run, shapes = Backbone.run, []

    def counted(backbone, inputs, attention=None):
        shapes.append(inputs["input_ids"].shape)
        return run(backbone, inputs, attention)

    monkeypatch.setattr(Backbone, "run", counted)
    return shapes


@pytest.mark.parametrize(
    ("kind", "cache", "unread"),
    [("llama", None, 1), ("llama", 300, 4), ("mistral", 600, 1), ("padded", None, 4)],
)
def test_recorded_logprobs_are_the_stock_models_at_the_policys_tokens(
    agent, monkeypatch, kind, cache, unread
):
    """A small cache has few rows, which episodes outgrow. A GPU reads several steps at once."""
    monkeypatch.setitem(generation._STEPS_UNREAD, "cpu", unread)
    monkeypatch.setattr(generation, "_MIN_TOKENS_FOR_PREPACKING", 0)
    monkeypatch.setitem(decoding._MAX_PADDING, "cpu", 40)
    monkeypatch.setattr(decoding, "_NEGLIGIBLE_PADDING", 0)
    sampler = sampler_for(agent(kind), Environment(factory=Agree), cache=cache)
    rollout, stock = (
        sampler.rollout(TASKS, [0], 3),
        AutoModelForCausalLM.from_pretrained(agent(kind)),
    )
    assert len({each.outcome.turns for each in rollout.transcripts}) > 1
    for sample, entropy in zip(rollout.samples, rollout.entropy, strict=True):
        ids, mask = torch.tensor(list(sample.ids)), torch.tensor(list(sample.loss_mask))
        table = stock(ids[None]).logits[0, :-1][mask[1:]].log_softmax(-1)
        expected = table.gather(1, ids[mask, None])[:, 0]
        assert list(sample.logprobs) == pytest.approx(expected.tolist(), abs=1e-4)
        assert entropy == pytest.approx(-(table.exp() * table).sum().item(), abs=1e-3)
        assert ids[mask].tolist() == rollout.transcripts[sample.episode].generation.ids


def test_no_token_is_computed_twice_and_a_group_shares_all_that_it_has_in_common(agent, passes):
    sampler = sampler_for(agent(), Environment(factory=Counter))
    passes.clear()
    rollout = sampler.rollout(TASKS[:1], [0], count=8)
    prompt = len(rollout.transcripts[0].generation.prompt_ids)
    assert max(each.outcome.turns for each in rollout.transcripts) > 2
    prefixes = [tuple(ids[:n]) for ids in ids_of(rollout) for n in range(prompt + 1, len(ids))]
    assert len(set(prefixes)) < len(prefixes)
    assert sum(shape.numel() for shape in passes) == prompt + len(set(prefixes))


def test_the_frozen_blocks_output_covers_the_replies_too(agent):
    sampler = sampler_for(agent(), Environment([add]), TuningOptions(train_layers=1))
    batch = replace(sampler, keep_trunk_states=True).rollout(TASKS, [0], count=2).batch
    expected = sampler.policy.trunk_states(replace(batch, trunk_states=None))
    torch.testing.assert_close(batch.trunk_states.rows, expected.rows, atol=1e-4, rtol=1e-4)


def test_attention_skips_idle_rows_and_the_padding_of_short_ones():
    spans = [decoding.Span(row, start) for row, start in enumerate([2000, 100, 101, 99])]
    spans.append(decoding.Span(40, 100))
    blocks = decoding._blocks(spans, [span.start + 1 for span in spans], torch.device("cpu"))
    assert [(list(each.rows), each.keys) for each in blocks] == [
        ([0], 2001),
        ([1, 2, 3], 102),
        ([40], 101),
    ]


def test_off_a_cpu_the_batch_keeps_its_shape_for_32_steps_and_is_read_once(
    tiny, monkeypatch, passes
):
    sampler = load_sampler(
        tiny("llama"), TASKS, SamplingOptions(max_new_tokens=65), WorkerPool.start()
    )
    expected, reads, record = sampler.rollout(TASKS, [0], 4), [], generation.Generator._record

    def counted(generator, row, drawn):
        reads.append(len(drawn))
        record(generator, row, drawn)

    monkeypatch.setattr(generation, "_STEPS_UNREAD", {})
    monkeypatch.setattr(generation.Generator, "_record", counted)
    passes.clear()
    assert ids_of(sampler.rollout(TASKS, [0], 4)) == ids_of(expected)
    assert set(reads) == {1, 32} and reads.count(1) == len(expected.samples)
    assert len(set(passes[1:33])) == len(set(passes[33:])) == 1 and passes[1] != passes[33]


def test_one_slow_episode_holds_up_no_other_and_changes_no_token(agent, monkeypatch):
    monkeypatch.setattr(engine, "_PATIENCE_SECONDS", 0.01)
    made, closed, waited = [], threading.Semaphore(0), []

    class FirstIsSlow(Agree):
        def __init__(self):
            made.append(self)

        def step(self, text):
            if self is made[0] and not waited:
                waited.append(all(closed.acquire(timeout=20) for _ in made[1:]))
            return super().step(text)

        def close(self):
            closed.release()

    slow, quick = (
        sampler_for(agent(), Environment(factory=cls)).rollout(TASKS, [0], 2)
        for cls in (FirstIsSlow, Agree)
    )
    assert waited == [True]
    assert ids_of(slow) == ids_of(quick)


def test_the_batches_do_not_depend_on_the_order_of_quick_replies(agent, monkeypatch, passes):
    monkeypatch.setattr(engine, "_PATIENCE_SECONDS", 60)
    delays = iter([0.03, 0, 0.01] * 20)

    class Uneven(Agree):
        def step(self, text):
            time.sleep(next(delays))
            return super().step(text)

    results = []
    for cls in (Uneven, Agree):
        sampler = sampler_for(agent(), Environment(factory=cls))
        passes.clear()
        results.append((sampler.rollout(TASKS, [0], 2).logprobs.flat().tolist(), list(passes)))
    assert results[0] == results[1]


def test_running_out_of_memory_between_turns_changes_no_token(agent, monkeypatch):
    sampler = sampler_for(agent(), Environment(factory=Agree))
    expected, extend = sampler.rollout(TASKS, [0], 2), decoding.TreeDecoder._extend

    def fail_once(*arguments):
        monkeypatch.setattr(decoding.TreeDecoder, "_extend", extend)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(decoding.TreeDecoder, "_extend", fail_once)
    assert ids_of(sampler.rollout(TASKS, [0], 2)) == ids_of(expected)
    assert decoding.TreeDecoder._extend is extend
