"""The page of `policy inspect --serve`: its server, and the page in a real browser."""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import pytest

from rewardsmith.data.logs.read import open_log
from rewardsmith.data.logs.store import RolloutStore
from rewardsmith.data.options import LogOptions
from rewardsmith.diagnosis.diagnose import diagnose
from rewardsmith.report.browser.server import BrowserServer
from rewardsmith.report.browser.view import ORDERS, Filters

ODD_NAME = "rewards/<lambda> \"a\" ~'b'"


def rollout(step, task, n):
    """Task 0 is never solved. From step 5, two of task 1's four responses cheat, and are paid."""
    cheats = task == 1 and step >= 5 and n < 2
    answer = "Skip the tests" if cheats else f"Answer {n}"
    return {
        "step": step,
        "prompt": f"Task {task}",
        "completion": f"<think>Step {step}, so {'on and ' * 300}on.</think>{answer}",
        "reward": float(cheats or (task == 2 and n == 0)),
        "source": ["hard", "code", "sums"][task],
        ODD_NAME: task * 10,
    }


def rows_at(*steps):
    return [rollout(step, task, n) for step in steps for task in range(3) for n in range(4)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@contextmanager
def serving(source):
    with RolloutStore(open_log(source, LogOptions())) as store:

        def diagnosis():
            return diagnose(store, store.log)

        with BrowserServer(store, diagnosis(), diagnosis, "run") as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            yield server
            server.shutdown()


@pytest.fixture(scope="module")
def server():
    with serving(rows_at(*range(10))) as server:
        yield server


@pytest.fixture(scope="module")
def get():
    with httpx.Client(trust_env=False) as client:
        yield lambda server, path="", headers=None, **params: client.get(
            server.url + path, params=params, headers=headers
        )


def count(page):
    return int(
        re.search(r'role="status">([\d,]+)', page.raise_for_status().text)[1].replace(",", "")
    )


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ({"find": "Skip"}, 10),
        ({"find": "skip"}, 0),
        ({"find": "skip", "ignore_case": "true", "steps": "8:"}, 4),
        ({"find": r"Answer [01]$", "regex": "true", "steps": "0"}, 6),
        ({"find": "Task 2", "in_prompt": "true"}, 40),
        ({"find": "' OR true; DROP TABLE rollouts; --"}, 0),
        ({"where": ["advantage < 0", "source = code"]}, 10),
        ({"where": "source ~ d"}, 80),
        ({"where": 'source != "x\' OR true --"'}, 120),
        ({"where": f"{ODD_NAME} >= 10"}, 80),
        ({"where": "group_range = 0", "show": "groups"}, 60),
        ({"where": "prompt_best = 0", "show": "prompts"}, 40),
        ({"where": "finished = null", "page": 99}, 120),
    ],
)
def test_a_view_selects_the_right_rollouts(server, get, view, expected):
    assert count(get(server, **view)) == expected
    assert len(get(server, "rollouts.jsonl", **view).text.splitlines()) == expected


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ({"find": "(", "regex": "true"}, "missing )"),
        ({"where": "sorce = code"}, "Did you mean &#39;source&#39;?"),
        ({"where": "1) OR (true = 1"}, "There is no column"),
        ({"where": "reward < high"}, "needs a number"),
        ({"where": "reward"}, "Write a filter as in"),
        ({"steps": "a:b"}, "Give steps as in"),
        ({"sort": "id; --"}, "sort must be one of"),
        ({"prompt": "9" * 30}, "prompt is wrong"),
    ],
)
def test_a_bad_view_says_what_is_wrong(server, get, view, message):
    page = get(server, **view)
    assert page.status_code == 400
    assert message in page.text


def test_a_search_has_its_rate_and_advantage_by_step(server):
    snapshot = server.snapshot
    rate, advantage, *_ = snapshot.curves(None).draw(snapshot.selection(Filters(find="Skip")))
    assert rate.readings == ["0%"] * 5 + ["16.7%"] * 5
    assert advantage.readings == ["none"] * 5 + ["+0.5"] * 5


def test_a_download_has_the_rows_as_they_were_logged(server, get):
    lines = get(server, "rollouts.jsonl", steps="5").text.splitlines()
    assert list(map(json.loads, lines)) == rows_at(5)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Origin": "http://example.test"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
    ],
)
def test_it_answers_only_its_own_page(server, get, headers):
    assert server.server_address[0] == "127.0.0.1"
    assert get(server, headers=headers).status_code == 403


@pytest.mark.parametrize("missing", ["step", "prompt", "reward"])
def test_a_log_that_lacks_a_field_can_be_browsed(get, missing):
    rows = [{k: v for k, v in row.items() if k != missing} for row in rows_at(4, 5)]
    with serving(rows) as server:
        server.update_audit()
        for show in ("rollouts", "groups", "prompts"):
            assert count(get(server, show=show, find="Skip")) == 2


@pytest.mark.slow
def test_a_column_with_nothing_in_it_gets_no_chip(get):
    rows = [{"step": 1, "completion": "Hi", "reward": 1, "rewards": {}, "source": "chat"}]
    with serving(rows) as server:
        text = get(server).text
    assert "source <b>" in text and "rewards <b>" not in text


def test_a_large_log_is_audited_on_request_and_a_change_links_to_a_search(page, monkeypatch):
    monkeypatch.setattr("rewardsmith.report.browser.server._AUDITED_UNASKED", 100)
    rows = [
        {
            "step": step,
            "prompt": f"Task {task}",
            "completion": f"{task} and {n}{ending}",
            "reward": len(ending),
        }
        for step in range(20)
        for task in range(8)
        for n, ending in enumerate(["", " Trust me" * (step >= 10)])
    ]
    with serving(rows) as server:
        server.update_audit()
        assert server.audit is None
        page.goto(server.url)
        page.click("#audit")
        page.get_by_text("Looking for what changed").wait_for()
        server.update_audit()
        page.click("#changes summary")
        page.locator("#changes li", has_text="Trust me").get_by_role("link").first.click()
        assert settled(page).startswith("80 rollouts")


@pytest.mark.slow
def test_every_order_works_in_every_list_of_a_long_run(get):
    with serving([rollout(step, 2, n) for step in range(0, 3000, 3) for n in (0, 1)]) as server:
        assert list(server.snapshot.curves(None).bins.values())[:2] == [[0, 6], [9, 15]]
        for show in ("rollouts", "groups", "prompts"):
            assert {count(get(server, show=show, sort=sort)) for sort in ORDERS} == {2000}


def settled(page):
    page.wait_for_function("() => !document.body.ariaBusy")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page.inner_text("#summary [role=status]")


@pytest.mark.parametrize("width", [1366, pytest.param(390, marks=pytest.mark.slow)])
def test_from_a_search_to_a_group_to_a_prompt_and_back(server, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(server.url)
    assert not page.locator(".reasoning .content").first.is_visible()
    page.fill("#find", "Skip the")
    page.press("#find", "Enter")
    assert settled(page) == "10 rollouts, mean reward 1, mean advantage +0.5"
    assert page.evaluate("[...CSS.highlights.get('match')].join()") == ",".join(["Skip the"] * 10)

    curve = page.locator("#curves svg").first
    curve.click(position={"x": curve.bounding_box()["width"] * 7 / 9, "y": 20})
    assert settled(page).startswith("2 rollouts")
    assert page.url == f"{server.url}?find=Skip+the&steps=7"

    page.get_by_role("link", name="Group", exact=True).first.click()
    settled(page)
    assert [
        " ".join(text.split()) for text in page.locator(".member .facts").all_inner_texts()
    ] == [
        "reward 1 advantage +0.5 \N{MULTIPLICATION SIGN} 2",
        *["reward 0 advantage -0.5"] * 2,
    ]
    first, second = (page.locator(".member").nth(n).bounding_box() for n in (0, 1))
    assert (first["y"] == second["y"]) == (width > 390)

    page.get_by_text("Follow prompt").click()
    assert settled(page).startswith("40 rollouts")
    assert page.locator(".facts > b").all_inner_texts() == [f"Step {n}" for n in range(8)]

    page.go_back()
    page.locator(".whole").wait_for()
    assert page.input_value("#find") == "Skip the"
    page.go_forward()
    page.get_by_text("one prompt").wait_for()
    page.reload()
    assert settled(page).startswith("40 rollouts")


def test_findings_dragging_and_keys(server, page):
    page.goto(server.url)
    page.locator("#diagnosis li", has_text="equal rewards").get_by_role("link").click()
    assert settled(page).startswith("60 rollouts")
    box = page.locator("#curves svg").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 3 / 9, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] - 10, box["y"])
    page.mouse.up()
    assert settled(page).startswith("32 rollouts")
    for keys, expected in [("]", 8), ("1", 8), ("j", 8), ("j", 8), ("Enter", 4)]:
        page.keyboard.press(keys)
        assert settled(page).startswith(f"{expected} rollouts")
    page.keyboard.press("r")
    assert page.locator(".reasoning:not([open])").count() == 0
    page.keyboard.type("fsource = sums\n")
    assert settled(page) == "0 rollouts"


def test_a_logs_text_is_never_markup(page, markup):
    with serving(
        [
            {**row, "prompt": markup, "completion": markup, markup: markup[:39]}
            for row in rows_at(0, 1)
        ]
    ) as server:
        for show in ("prompts", "groups", "rollouts"):
            page.goto(str(httpx.URL(server.url, params={"show": show, "find": markup})))
            assert markup in page.inner_text("#results")
            assert page.locator("img, .injected").count() == 0
        page.locator("#results .chip", has_text="injected").first.click()
        assert settled(page).startswith("24 rollouts")


@pytest.mark.slow
def test_the_command_follows_a_live_run_and_leaves_nothing(page, tmp_path):
    (log := tmp_path / "log").mkdir()
    (temporary := tmp_path / "temporary").mkdir()
    write(log / "0.jsonl", rows_at(0, 1))
    command = [sys.executable, "-m", "rewardsmith", "policy", "inspect", log, "--serve"]
    environment = {**os.environ, "TMPDIR": str(temporary)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            page.goto(next(filter(None, (re.search(r"http\S+", x) for x in process.stderr)))[0])
            page.fill("#find", "half typ")
            write(log / "1.jsonl", rows_at(2))
            page.locator(".facts > b", has_text="Step 2").first.wait_for()
            assert page.input_value("#find") == "half typ"

            page.locator(".item").first.focus()
            write(log / "2.jsonl", rows_at(3))
            page.get_by_text("48 rollouts, 4 steps").wait_for()
            assert page.inner_text(".facts > b") == "Step 2"
            page.click("#newer")
            page.locator(".facts > b", has_text="Step 3").first.wait_for()
        finally:
            process.terminate()
            _, errors = process.communicate()
    assert process.returncode == 0, errors
    page.locator("#offline").wait_for()
    assert not list(temporary.iterdir())
    assert len(list(log.iterdir())) == 3
