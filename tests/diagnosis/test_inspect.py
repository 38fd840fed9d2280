"""Each reason for not learning is found when it is planted, and not otherwise."""

import random
import subprocess
import sys

import pytest
from rollout_logs import WORDS

import rewardsmith
from rewardsmith import InputError, policy_inspect
from rewardsmith.data.read import read_prompts
from rewardsmith.diagnosis.diagnose import why_not_learning


def run(change=lambda row, progress, rng: {}, learns=False, prompts=8):
    """16 steps of groups of 4. A response is right half of the time, or ever more often."""
    rng, rows = random.Random(0), []
    for step in range(16):
        for prompt in range(step * prompts, (step + 1) * prompts):
            for _ in range(4):
                right = float(rng.random() < (0.2 + step / 25 if learns else 0.5))
                text = " ".join(rng.sample(WORDS, rng.randint(5, 9))) + "."
                row = {"step": step, "prompt": f"Q{prompt}", "completion": text, "reward": right}
                rows.append(row | change(row | {"n": prompt}, step / 15, rng))
    return rows


def warnings(result):
    return [each.code for each in result.findings if each.severity == "warn"]


def parts(**scores):
    return scores | {"reward": sum(scores.values())}


def test_a_run_that_learns_is_told_so_even_beside_an_error_code():
    rows = run(learns=True)
    result = policy_inspect(rows)
    assert (result.verdict, result.learning, result.matches) == ("pass", True, None)
    assert result.conclusion.startswith("The run is learning")
    rows[-1]["reward"] = -1e9
    assert policy_inspect(rows).learning


CAUSES = {
    "": lambda row, progress, rng: {},
    "flat_groups never_solved": lambda row, *_: {"reward": row["reward"] * (row["n"] % 4 == 0)},
    "flat_groups always_solved": lambda row, *_: {"reward": max(row["reward"], row["n"] % 4 > 0)},
    "flat_groups": lambda *_: {"reward": 0},
    "constant_part": lambda row, *_: parts(right=row["reward"], tidy=0.0),
    "drowned_part": lambda row, _, rng: parts(right=row["reward"] / 100, long=rng.random()),
    "cut_off": lambda row, _, rng: {"finished": rng.random() < 0.6},
    "cut_off_rewarded": lambda row, _, rng: {"finished": rng.random() > row["reward"] / 2},
    "low_variety": lambda row, progress, _: {"completion": "Yes."} if progress > 0.5 else {},
}


@pytest.mark.parametrize("codes", CAUSES)
def test_a_flat_run_gets_its_own_causes_and_no_others(codes):
    result = policy_inspect(run(CAUSES[codes]))
    assert (result.learning, warnings(result)) == (False, [*codes.split(), "flat_reward"])
    assert all(each.remedy for each in result.findings if each.severity == "warn")


def test_a_reward_that_rises_without_its_main_part_is_not_learning():
    def change(row, progress, rng):
        return parts(right=float(rng.random() < 0.02), tidy=0.5 * (rng.random() < progress))

    result = policy_inspect(run(change))
    assert (result.learning, result.findings[0].code) == (False, "stalled_part")
    assert result.findings[0].part == "right"


def test_a_fall_from_the_peak_is_found():
    def change(row, progress, rng):
        return {"reward": float(rng.random() < (0.9 if 0.25 < progress < 0.75 else 0.2))}

    assert "falling_reward" in warnings(policy_inspect(run(change)))


def test_a_token_limit_shows_in_how_long_responses_end():
    def change(row, progress, rng):
        return {"completion": "and then we go on " * 9 + "to the"} if rng.random() < 0.4 else {}

    cut_off = policy_inspect(run(change)).cut_off
    assert cut_off.is_estimated and cut_off.share == pytest.approx(0.4, abs=0.1)


def test_the_figures_of_a_small_log(cli, jsonl):
    scores = {(1, "a"): [(0, 0), (0, 0)], (1, "b"): [(2, 1), (0, 0)], (2, "a"): [(0, 0), (0, 0)]}
    scores |= {(2, "c"): [(2, 1), (2, 1)], (3, "b"): [(2, 0), (0, 1)]}
    rows = [
        {"step": step, "prompt": prompt, "completion": f"-x 100%' {x}", **parts(x=x, y=y)}
        for (step, prompt), group in scores.items()
        for x, y in group
    ]
    path = jsonl(rows)
    result = cli("policy", "inspect", path, "--find", "-x 100%' 2", "--json").json()
    figures = [
        [s[k] for k in ("step", "rollouts", "reward", "flat_groups")] for s in result["steps"]
    ]
    assert figures == [[1, 4, 0.75, 0.5], [2, 4, 1.5, 1], [3, 2, 1.5, 0]]
    assert (result["never_rewarded"], result["always_rewarded"]) == (["a"], 1)
    assert (result["parts"], result["matches"]) == ({"x": 0.8, "y": 0.2}, 4)
    assert (result["learning"], result["verdict"]) == (None, "warn")
    assert [each.step for each in policy_inspect(path, steps="2:").steps] == [2, 3]
    shown = cli("policy", "inspect", path, "--steps", "1:2", "--find", "100%")
    assert (shown.status, "is in 8 rollouts" in shown.out) == (0, True)
    for steps, message in (("9:", "no rollouts"), ("3:1", "after the last"), ("x", "FIRST:LAST")):
        with pytest.raises(InputError, match=message):
            policy_inspect(path, steps=steps)


def test_the_prompts_worth_training_on_keep_their_own_columns(tmp_path):
    def change(row, progress, rng):
        score = row["reward"] if row["n"] % 2 else 0.0
        return {
            "answer": str(row["n"]),
            "level": 3,
            "seconds": rng.random(),
            **parts(a=score, b=0.0),
        }

    rows = run(change, prompts=2)
    result = policy_inspect(rows, out=tmp_path / "prompts.jsonl")
    mixed = {row["prompt"] for row in rows if row["reward"]} & {
        r["prompt"] for r in rows if not r["reward"]
    }
    tasks = read_prompts(result.out)
    assert ({task.prompt for task in tasks}, result.written) == (mixed, len(mixed))
    assert all(task.columns == {"answer": task.prompt[1:], "level": 3} for task in tasks)


@pytest.mark.parametrize("missing", ["step", "prompt", "reward"])
def test_a_log_that_lacks_a_field_says_how_to_name_it(missing):
    rows = [{k: v for k, v in row.items() if k != missing} for row in run(learns=True, prompts=2)]
    result = policy_inspect(rows)
    assert result.verdict == "warn"
    assert any(f"--columns {missing}=COLUMN" in each.remedy for each in result.findings)


def test_our_own_run_gets_the_causes_only_if_it_did_not_learn(jsonl, tmp_path):
    assert why_not_learning(tmp_path) == []
    (tmp_path / "rollouts").mkdir()
    jsonl(run(learns=True), "rollouts/step-00000001.jsonl")
    assert why_not_learning(tmp_path) == []
    jsonl(run(CAUSES["flat_groups"]), "rollouts/step-00000001.jsonl")
    assert [each.code for each in why_not_learning(tmp_path)] == ["flat_groups", "flat_reward"]


@pytest.mark.slow
def test_a_run_that_could_not_learn_ends_with_the_reason(tiny, tmp_path):
    summary = rewardsmith.policy_train(
        model=tiny("gpt2"),
        reward=lambda prompts, completions: [0.0] * len(completions),
        prompts=[{"prompt": word} for word in WORDS[:8]],
        algo="grpo",
        steps=2,
        batch_size=8,
        group_size=2,
        max_new_tokens=3,
        out=tmp_path / "run",
    )
    assert "flat_groups" in warnings(summary)


def test_a_real_stalled_run(shared_data):
    result = policy_inspect(shared_data / "logs/ultrasound-json.jsonl.gz")
    assert (result.learning, warnings(result)) == (False, ["stalled_part", "flat_groups"])
    assert {each.part for each in result.findings} == {"numeric", None}


@pytest.mark.slow
def test_inspecting_a_log_imports_no_torch(jsonl):
    code = (
        "import sys, rewardsmith; rewardsmith.policy_inspect(sys.argv[1]);"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, jsonl(run())], check=True)


@pytest.mark.parametrize(("solved", "prompts"), [(6, 4), (5, 8)])
def test_a_rise_in_too_few_groups_is_not_called_flat(solved, prompts):
    def change(row, progress, _):
        return {"reward": float(row["n"] % 8 < (solved if progress > 0.5 else 3))}

    result = policy_inspect(run(change, prompts=prompts))
    assert result.learning is None
    assert "no_trend" in warnings(result)
