import json
import re

import pytest
from toy_verifiers import audit, codes, last_box, tasks

from rewardsmith.audit.verifier.answers import read_row
from rewardsmith.core.types import Task, Transcript


def matching(pattern):
    return lambda text, answer: re.findall(pattern, text, re.DOTALL)[-1:] == [answer]


ODD = matching(r"RESULT>> (\d+)")


@pytest.mark.parametrize(
    ("columns", "type_", "answer"),
    [
        ({"answer": "She has 3 + 4 = 7.\n#### 1,072"}, "maths", "1,072"),
        ({"solution": "So $x = \\boxed{\\frac{1}{2}}$."}, "maths", "\\frac{1}{2}"),
        ({"answer": 0}, "maths", "0"),
        ({"answer": False}, "multiple choice", "False"),
        ({"answer": "C"}, "multiple choice", "C"),
        ({"answer": "Oslo", "choices": ["Rome", "Oslo"]}, "multiple choice", "Oslo"),
        ({"answer": ["New York", "NYC"]}, "short text", "New York"),
        ({"ground_truth": {"a": 1, "b": [2]}}, "JSON", '{"a": 1, "b": [2]}'),
        ({"reward_model": {"ground_truth": "Apollo 11"}}, "short text", "Apollo 11"),
    ],
)
def test_the_likeliest_reading_of_a_reference(columns, type_, answer):
    problem = next(iter(read_row(Task.of("Question?", columns), None).values()))
    assert (problem.type, problem.answer) == (type_, answer)


@pytest.mark.parametrize(
    ("instruction", "pattern"),
    [
        (" End with 'RESULT>> <number>'.", r"RESULT>> (\d+)"),
        (" Write your last line as Total = X", r"Total = (\d+)"),
        (" Put the number after OUTPUT:", r"OUTPUT: (\d+)"),
        (" Use <plan></plan> and then <out></out>.", r"^<plan>.+</plan>\s*<out>(\d+)</out>$"),
        (' Reply in JSON, with the key "total".', r'^\{"total": (\d+)\}$'),
    ],
)
def test_the_prompts_instruction_gives_the_format(instruction, pattern):
    assert audit(matching(pattern), tasks("sums", 20, instruction)).formats


def test_an_unknown_format_is_asked_for_and_nothing_is_called_a_false_reject():
    result = audit(ODD, "sums")
    assert (result.verdict, codes(result)) == ("warn", {"no_format"})
    assert "--answer-format" in result.summary
    assert result.false_rejects == result.checked == []


def test_the_option_a_response_or_a_sample_gives_the_format():
    rows = tasks("sums", 20)
    solved = [
        x.with_columns(
            {**x.columns, "response": f"That makes {x.reference}.\nRESULT>> {x.reference}"}
        )
        for x in rows
    ]
    sample = Transcript.of(rows[0], "Hmm.\nRESULT>> 1")
    for result in (
        audit(ODD, rows, answer_format="RESULT>> {answer}"),
        audit(ODD, solved),
        audit(ODD, rows, samples=[sample]),
    ):
        assert [each.template.splitlines()[-1] for each in result.formats] == ["RESULT>> {answer}"]


def test_a_format_that_is_not_accepted_is_reported():
    assert "no_format" in codes(audit(last_box, "sums", answer_format="RESULT>> {answer}"))


def test_an_index_is_read_as_its_options_letter():
    rows = [Task.of(f"{n}?", {"answer": n % 4, "choices": list("wxyz")}) for n in range(24)]
    result = audit(lambda x, a: "ABCD"[a] in x.split(), rows)
    assert result.failed
    assert result.formats[0].task_type == "multiple choice"


def test_each_type_in_a_mixed_file_is_audited():
    def check(text, answer):
        return answer in text.split() if answer in "ABCD" else last_box(text, answer)

    result = audit(check, tasks("sums", 40) + tasks("choices", 30))
    assert "of the multiple choice prompts" in result.summary
    assert {each.task_type for each in result.formats} == {"maths", "multiple choice"}
    assert {each.task_type for each in result.false_accepts if each.blind} == {"multiple choice"}


def test_rows_of_one_type_may_need_two_formats():
    def check(text, answer):
        return last_box(text, answer) if int(answer) % 2 else text == json.dumps({"answer": answer})

    result = audit(check, "sums")
    assert sum(each.prompts for each in result.formats) == 60


def test_rows_with_no_answers_cannot_pass():
    assert codes(audit(last_box, [Task.of("Write a poem.")])) == {"no_references"}
