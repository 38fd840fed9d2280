from itertools import groupby

import pytest
import torch
from toy import metrics_of, read_demonstrations, toy_pairs
from transformers import AutoModelForCausalLM, AutoTokenizer

import rewardsmith
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.backend.workers.sampler import load_sampler
from rewardsmith.errors import InputError
from rewardsmith.train.offline.examples import OfflineData, Split
from rewardsmith.train.offline.options import SftOptions

END = "<|im_end|>"
CHAT = [
    ("system", "be"),
    ("user", "why"),
    ("assistant", "one"),
    ("user", "what"),
    ("assistant", "two"),
]
MESSAGES = [{"role": role, "content": text} for role, text in CHAT]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[role], "value": text} for role, text in CHAT]
BOTH, LAST = [f"one{END}", f"two{END}"], [f"two{END}"]


@pytest.fixture(scope="module")
def trained_text(tiny):
    """The runs of tokens that SFT trains on, for some rows."""
    options = SftOptions(model=tiny("llama"), data=[], out="unused", eval_fraction=0)
    sampler = load_sampler(options.model, [], options, WorkerPool.start())

    def spans(source):
        examples = OfflineData.of(
            Split.of(read_demonstrations(source), None, options), sampler, None
        )
        return [
            sampler.model.encoder.tokenizer.decode([token for token, _ in run])
            for example in examples.train
            for each in example.samples
            for trained, run in groupby(zip(each.ids, each.loss_mask, strict=True), lambda x: x[1])
            if trained
        ]

    return spans


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"messages": MESSAGES}], BOTH),
        ([{"conversations": SHAREGPT}], BOTH),
        ([{"prompt": "why", "prompt_id": "a1", "messages": MESSAGES}], BOTH),
        ([{"messages": [*MESSAGES, {"role": "user", "content": "thanks"}]}], BOTH),
        ([{"messages": MESSAGES, "label": "maths"}], BOTH),
        ([{"text": "\n\nHuman: why\n\nAssistant: one\n\nHuman: what\n\nAssistant: two"}], BOTH),
        ([{"prompt": "what", "completion": "two"}], LAST),
        ([{"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]}], LAST),
        ([{"instruction": "what", "input": "cat", "output": "two"}], LAST),
        ([{"question": "what", "answer": "two"}], LAST),
        ([{"prompt": "what", "chosen": "two", "rejected": "one"}], LAST),
        ([{"prompt": "what", "responses": ["one", "two"], "scores": [0.1, 0.9]}], LAST),
        (
            [
                {"prompt": "what", "response_a": "one", "response_b": "two", "winner": w}
                for w in ("b", "tie")
            ],
            LAST,
        ),
        (
            [{"prompt": "what", "completion": t, "score": s} for t, s in (("one", 1), ("two", 5))],
            LAST,
        ),
        (
            [
                {"prompt": t, "completion": t, "label": good}
                for t, good in (("one", False), ("two", True))
            ],
            LAST,
        ),
        (
            [
                {
                    "prompt": "what",
                    "responses": ["two", "one"],
                    "ranks": [0, 1],
                    "tags": ["truncated"],
                }
            ],
            ["two"],
        ),
    ],
)
def test_only_what_the_assistant_should_write_is_trained_on(trained_text, rows, expected):
    assert trained_text(rows) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "why"}, "No known layout fits.*a prompt and a completion"),
        ({"messages": MESSAGES[:2]}, "no assistant's turn"),
        ({"prompt": "why", "responses": ["one", "two"]}, "1 unlabelled"),
    ],
)
def test_rows_with_nothing_to_imitate_are_refused(trained_text, row, cause):
    with pytest.raises(InputError, match=cause):
        trained_text([row])


def test_a_base_model_learns_a_template_and_stops_under_stock_generate(train, tiny):
    assert not AutoTokenizer.from_pretrained(tiny("gpt2")).chat_template
    rows = [{"prompt": pair["prompt"], "completion": "good dog"} for pair in toy_pairs(40)]
    summary = train("sft", model=tiny("gpt2"), data=rows, lr=1e-2, steps=30)
    assert summary.verdict == "pass" and summary.held_out.loss < summary.held_out.start_loss / 5
    assert metrics_of(summary.out)[-1]["eval_loss"] == pytest.approx(summary.held_out.loss)
    assert not (summary.out / "checkpoints").exists()

    tokenizer = AutoTokenizer.from_pretrained(summary.out / "final")
    chat = [{"role": "user", "content": "12ab cat"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        ids = AutoModelForCausalLM.from_pretrained(summary.out / "final").generate(
            **inputs, max_new_tokens=30
        )
    assert (
        tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :])
        == f" good dog{tokenizer.eos_token}"
    )
    (row,) = rewardsmith.policy_sample(summary.out, prompt="12ab cat", temperature=0.1).rows
    assert (row.responses, row.finished) == (["good dog"], [True])


def test_a_model_that_would_never_stop_is_reported(train):
    summary = train("sft", steps=1, lr=1e-9)
    assert summary.verdict == "warn" and "never_stops" in [each.code for each in summary.findings]


def test_long_rows_are_dropped_and_never_cut(train):
    rows = toy_pairs(10) + [pair | {"chosen": "cat " * 90} for pair in toy_pairs(10, seed=1)]
    summary = train("sft", data=rows, max_length=80, eval_fraction=0, batch_size=20)
    assert "10 over-long" in summary.findings[0].message
    assert metrics_of(summary.out)[0]["tokens"] < 10 * 30
    with pytest.raises(InputError, match="never cut"):
        train("sft", "other", max_length=4)


def test_memorising_is_reported(train):
    held_out = [{"prompt": f"{n} why", "completion": "three please what"} for n in range(4)]
    rows = [{"prompt": pair["prompt"], "completion": "good"} for pair in toy_pairs(8)]
    summary = train("sft", data=rows, eval_data=held_out, steps=20, lr=1e-2)
    assert "overfitting" in [each.code for each in summary.findings]
