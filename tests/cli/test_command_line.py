import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
from toy import metrics_of, scorer, toy_pairs, toy_prompts

import rewardsmith
from rewardsmith.commands.registry import COMMANDS, FUNCTIONS, load


@pytest.fixture
def names(tiny, jsonl, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path / "damaged")
    (tmp_path / "damaged" / "model.safetensors").write_text("not weights")
    (tmp_path / "typo.toml").write_text("batch-sise = 4")
    (tmp_path / "broken.py").write_text("def f(prompts, completions):\n    return 1 / 0\n")
    return {
        "data": jsonl(toy_pairs(8)),
        "odd": jsonl([{"foo": "a", "bar": "b"}], "odd.jsonl"),
        "model": tiny("llama"),
        "reward": scorer("spaces"),
        "tmp": tmp_path,
    }


REWARD = "reward train --out {tmp}/out "
POLICY = "policy train --out {tmp}/out --model {model} --prompts {data} "


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (REWARD + "--model {model} --data {tmp}/nowhere.jsonl", "nowhere.jsonl"),
        (REWARD + "--model {model} --data {odd}", "foo"),
        (REWARD + "--model {tmp}/nowhere --data {data}", "no model folder"),
        (REWARD + "--model nobody/nothing --data {data}", "nobody/nothing"),
        (REWARD + "--model {tmp} --data {data}", "no config.json"),
        (REWARD + "--model {tmp}/damaged --data {data}", "Can't load"),
        (REWARD + "--data {data}", "--model is required"),
        (REWARD + "--model {model} --data {data} --epochs 0", "--epochs can't be 0"),
        (REWARD + "--model {model} --data {data} --lr fast", "--lr"),
        (REWARD + "--model {model} --data {data} --lr nan", "--lr"),
        (REWARD + "--model {model} --data {data} --epoch 2", "--epochs"),
        (REWARD + "--model {model} --data {data} --config {tmp}/typo.toml", "'batch_size'"),
        (REWARD + "--model {model} --data {data} --device tpu", "--device"),
        (REWARD + "--model {model} --data {data} --max-length 4", "would keep 95%"),
        (POLICY + "--reward {reward} --algo dpo", "--algo"),
        (POLICY + "--reward {reward} --algo grpo --group-size 1", "group of one"),
        (POLICY + "--reward {reward} --algo rloo --group-size 5", "multiple"),
        (POLICY + "--reward {reward} --temperature 0", "greedy"),
        (POLICY + "--reward {reward} --top-k 50", "--top-k"),
        (POLICY + "--reward {reward}x", "no function 'spacesx'"),
        (POLICY + "--reward {tmp}/broken.py:f", "ZeroDivisionError"),
        (POLICY + "--reward {model}", "no trained scoring head"),
        (POLICY + "--reward {reward} --placement policy=2", "needs a cluster"),
        (POLICY + "--reward {reward} --placement actor=2", "no role 'actor'"),
        (POLICY + "--reward {reward} --placement policy=0", "number of devices"),
        (POLICY + "--reward {reward} --placement policy=1,critic+policy=1", "policy twice"),
        (POLICY + "--reward {reward} --backend fsdp --zero-stage 3", "for --backend deepspeed"),
        (POLICY + "--reward {reward} --vllm-url 127.0.0.1:8000", "as http://"),
        (POLICY + "--reward {reward} --vllm-gpus 0,1,2 --vllm-tensor-parallel 2", "must divide"),
        (POLICY + "--reward {reward} --engine vllm", "pip install 'rewardsmith[vllm]'"),
        (POLICY + "--reward {reward} --vllm-python {tmp}/nowhere", "can't be run"),
        ("reward score {reward} --prompt hi", "--response"),
        ("reward trian", "train"),
    ],
)
def test_invalid_input_gives_one_error_and_writes_nothing(cli, names, line, cause):
    outcome = cli(*line.format(**names).split())
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.count("error: ") == 1
    assert cause in outcome.err.partition("error: ")[2]
    assert not (names["tmp"] / "out").exists()


def test_what_a_library_prints_stays_out_of_the_json(cli, names, monkeypatch):
    monkeypatch.setattr("torch.manual_seed", lambda seed: print("A library's warning."))
    outcome = cli(
        *(POLICY + "--reward {reward} --steps 1 --max-new-tokens 2 --json").format(**names).split()
    )
    assert outcome.json()["steps"] == 1 and "A library's warning." in outcome.err


def test_flags_override_the_config_file_and_json_is_alone_on_standard_output(cli, names):
    config = names["tmp"] / "options.toml"
    config.write_text(f"model = '{names['model']}'\nbatch-size = 2\nepochs = 5\naudit = false")
    line = REWARD + "--data {data} --epochs 1 --json"
    outcome = cli(*line.format(**names).split(), "--config", config)
    assert (outcome.status, outcome.json()["steps"], outcome.json()["audit"]) == (0, 4, None)
    assert "step 4/4" in outcome.err


def test_score_prints_a_line_for_each_row_and_ranks_responses_to_a_prompt(cli, jsonl):
    rows = [
        {"prompt": "p", "responses": ["a b", "", "a b c"]},
        {"prompt": "q", "responses": ["x", "x"]},
    ]
    lines = cli("reward", "score", scorer("spaces"), "--data", jsonl(rows)).out.splitlines()
    assert list(map(json.loads, lines)) == [{"scores": [1, 0, 2]}, {"scores": [0, 0]}]
    typed = ["--prompt", "007", "--response", '["a"]', "--response", "- a b"]
    assert cli("reward", "score", scorer("length"), *typed).json() == {
        "scores": [5, 5],
        "order": [0, 1],
    }


def test_control_characters_in_samples_are_escaped(cli, tiny):
    outcome = cli(
        "policy", "sample", tiny("gpt2"), "--prompt", "\x1b[2J[red]", "--max-new-tokens", 4
    )
    assert outcome.out.startswith("> \\x1b[2J[red]\n")


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.words)
def test_a_commands_options_function_and_view_belong_together(command):
    options, function, view = map(load, (command.options, command.function, command.view))
    assert getattr(rewardsmith, function.__name__) is function
    assert inspect.get_annotations(function)["options"] is options
    (shown,) = inspect.signature(view).parameters.values()
    assert shown.annotation == inspect.signature(function).return_annotation


def test_every_command_is_in_the_registry():
    sources = (file.read_text() for file in Path(rewardsmith.__file__).parent.rglob("*.py"))
    declared = {name for text in sources for name in re.findall(r"@command.*\ndef (\w+)", text)}
    assert {command.name for command in COMMANDS} <= declared <= FUNCTIONS.keys()


@pytest.fixture
def recipe(names, jsonl):
    def write(policy="steps = 2", reward=""):
        path = names["tmp"] / "recipe.toml"
        path.write_text(
            f"out = '{names['tmp']}/all'\nmodel = '{names['model']}'\nseed = 3\n"
            f"[reward]\ndata = '{names['data']}'\n{reward}\n"
            f"[policy]\nprompts = '{jsonl(toy_prompts(10), 'prompts.jsonl')}'\n"
            f"batch-size = 4\nmax-new-tokens = 4\n{policy}\n"
        )
        return path

    return write


def test_a_recipe_runs_each_stage_once(cli, recipe, names):
    first = cli("run", recipe(), "--json").json()
    assert (first["skipped"], first["policy"]["steps"]) == ([], 2)
    assert cli("run", recipe(), "--json").json() == first | {"skipped": ["reward", "policy"]}
    longer = cli("run", recipe("steps = 3"), "--json").json()
    assert longer["skipped"] == ["reward"]
    assert len(metrics_of(names["tmp"] / "all" / "policy")) == 3
    changed = cli("run", recipe(reward="epochs = 2"))
    assert changed.status == 2
    assert "--epochs was 1 and is now 2" in changed.err
    assert cli("run", recipe(reward="epochs = 2"), "--overwrite").status == 0


def test_a_mistake_in_a_later_stage_is_found_before_the_first(cli, recipe, names):
    outcome = cli("run", recipe("stepz = 2"))
    assert outcome.status == 2
    assert "[policy]: Unknown option 'stepz'. Did you mean 'steps'?" in outcome.err
    assert not (names["tmp"] / "all").exists()


def test_set_replaces_a_recipes_keys(cli, recipe, names):
    changes = ["--set", "policy.steps=1", "--set", "reward.eval-fraction=0.25", "--set", "seed=7"]
    assert cli("run", recipe(), *changes, "--json").json()["policy"]["steps"] == 1
    config = (names["tmp"] / "all" / "reward" / "config.toml").read_text()
    assert "seed = 7" in config and "eval_fraction = 0.25" in config
    assert "TABLE.KEY=VALUE" in cli("run", recipe(), "--set", "polcy.steps=1").err


def test_a_failed_audit_ends_a_recipe(cli, recipe, names):
    assert cli("run", recipe(reward=f"eval-data = '{names['data']}'")).status == 3
    assert not (names["tmp"] / "all" / "policy").exists()


def test_the_sentiment_demo_runs_end_to_end_with_tiny_models(cli, tiny, tmp_path, monkeypatch):
    from rewardsmith.pipelines.demo import sentiment as demo

    for name, count in (("pairs.jsonl", 40), ("prompts.txt", 400)):
        lines = (demo.DATA / name).read_text().splitlines(keepends=True)
        (tmp_path / name).write_text("".join(lines[:count]))
    stand_ins = {"REWARD_BASE": tiny("bert"), "POLICY": tiny("gpt2"), "JUDGE": scorer("length")}
    for name, value in (stand_ins | {"DATA": tmp_path}).items():
        monkeypatch.setattr(demo, name, value)
    outcome = cli("demo", "--task", "sentiment", "--out", tmp_path / "demo", "--steps", 1)
    assert outcome.status == 0
    assert "model-labelled" in outcome.err
    assert all(word in outcome.out.lower() for word in ("verdict", "prompt", "by the judge"))
    assert (tmp_path / "demo" / "policy" / "best" / "model.safetensors").is_file()


def test_the_sentiment_demo_keeps_its_folder_and_algorithm(monkeypatch):
    from rewardsmith.pipelines.demo import sentiment as demo

    monkeypatch.setattr(demo, "run_stages", lambda recipe, out, *_, **__: (recipe["policy"], out))
    policy, out = rewardsmith.demo(task="sentiment")
    assert (policy["algo"], policy["steps"], out) == ("ppo", 30, Path("runs/demo"))


def test_score_gives_a_reward_function_its_columns(cli, jsonl):
    example = Path(__file__).parents[2] / "examples" / "gsm8k_reward.py"
    rows = [{"prompt": "2 + 2?", "responses": ["4", "5"], "answer": "#### 4"}]
    outcome = cli("reward", "score", f"{example}:correct", "--data", jsonl(rows))
    assert outcome.json() == {"scores": [1, 0]}


def test_the_type_stub_names_the_public_interface():
    stub = Path(rewardsmith.__file__).with_suffix(".pyi").read_text()
    assert sorted(re.findall(r" as (\w+)", stub)) == sorted(rewardsmith.__all__)
