import json
import re
import subprocess
import sys
import threading

import httpx
import pytest

from rewardsmith.core.types import Preference
from rewardsmith.data.read import read_preferences
from rewardsmith.errors import InputError
from rewardsmith.evaluate.comparison import Comparison, Match
from rewardsmith.evaluate.pairwise import comparison
from rewardsmith.report.labelling.server import LabelServer
from rewardsmith.report.labelling.session import Session, pairs_in

ROWS = [Preference.of(f"prompt {n}", (f"good {n}", f"bad {n}")) for n in range(40)]
# Not through `main`, which hides torch: nothing may even try to import it.
WITHOUT_TORCH = """
import sys
from rewardsmith.cli.main import run
status = run(sys.argv[1:])
sys.exit(99 if "torch" in sys.modules else status)
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "labels.jsonl"


@pytest.fixture
def label(out):
    """Starts `data label`, and returns its process and its address."""
    processes = []

    def start(source):
        command = [sys.executable, "-c", WITHOUT_TORCH, "data", "label", source, "--out", out]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(process := subprocess.Popen([*command, "--json"], **pipes))
        found = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in process.stderr)
        return process, next(filter(None, found))[0]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_a_comparison_is_labelled_from_the_keyboard(label, page, markup, out, tmp_path):
    matches = [Match(prompt=f"{n} {markup}", a=f"good {markup}", b=f"bad\n{n}") for n in range(4)]
    comparison(matches, a="tuned-model", b="base-model", judge=None).write(tmp_path / "c.json")
    process, url = label(tmp_path / "c.json")
    page.goto(url)

    def press(key, labelled):
        page.evaluate("lastPress.time -= 1000")  # The time that it takes to read a pair.
        page.keyboard.press(key)
        page.get_by_text(f"{labelled} of 4 labelled").wait_for()
        assert len(out.read_text().splitlines()) == labelled

    page.get_by_text("0 of 4 labelled").wait_for()
    assert "tuned-model" not in page.content()
    assert markup in page.inner_text("#prompt")
    press("t", 1)
    press("u", 0)
    for labelled in (1, 2, 3):
        good_is_left = page.inner_text("#left") == f"good {markup}"
        press("ArrowLeft" if good_is_left else "2", labelled)
    press("t", 4)
    page.keyboard.press("q")
    result = json.loads(process.communicate(timeout=30)[0])
    assert (process.returncode, result["comparison"]["win_rate"]) == (0, 0.875)
    assert Comparison.read(tmp_path / "c.json").by_labels.wins == 3
    rows = read_preferences(out)
    assert [row.ranks for row in rows] == [(0, 1)] * 3 + [(0, 0)]
    assert {row.texts[0] for row in rows[:3]} == {f"good {markup}"}


def test_labelling_resumes_after_a_kill(label, jsonl, out):
    source = jsonl([{"prompt": "q", "responses": ["a", "b", "c", "c"]}])
    with httpx.Client(trust_env=False) as client:
        for labelled, end in enumerate(["kill", "terminate"]):
            process, url = label(source)
            state = client.get(f"{url}state").json()
            assert (state["labelled"], state["total"]) == (labelled, 3)
            client.post(f"{url}state", json={"action": "left", "id": state["pair"]["id"]})
            getattr(process, end)()
            printed = process.communicate(timeout=30)[0]
    assert (process.returncode, json.loads(printed)["labelled"]) == (0, 2)
    assert len({tuple(row.texts) for row in read_preferences(out)}) == 2


def test_sides_and_order_do_not_reveal_the_model():
    pairs = pairs_in(ROWS)
    assert 12 < sum(pair.texts[0].startswith("good") for pair in pairs) < 28
    assert pairs == pairs_in(Preference(row.task, row.responses[::-1]) for row in ROWS[::-1])


def test_a_stale_choice_or_a_second_writer_loses_nothing(out):
    one, other = (Session(pairs_in(ROWS), out, overwrite=False) for _ in range(2))
    first = one.current.id
    one.choose(first, "left")
    with pytest.raises(InputError, match="already labelled"):
        one.choose(first, "right")
    one.choose(one.current.id, "skip")
    with pytest.raises(InputError, match="Something else has changed"):
        other.choose(first, "tie")
    assert [row.texts[0] for row in read_preferences(out)] == [one.pairs[0].texts[0]]
    assert one.current == one.pairs[2]


def test_cross_origin_and_malformed_requests_are_rejected(out, cli, jsonl):
    session = Session(pairs_in(ROWS), out, overwrite=False)
    choice = json.dumps({"action": "left", "id": session.current.id})
    with LabelServer(session, 0) as server, httpx.Client(trust_env=False) as client:
        threading.Thread(target=server.run, daemon=True).start()

        def post(content=choice, **headers):
            headers = {"content-type": "application/json"} | headers
            return client.post(f"{server.url}state", content=content, headers=headers).status_code

        assert post(origin="http://site.invalid") == post(host="site.invalid") == 403
        assert post(**{"content-type": "text/plain"}) == 403
        assert (post("[1"), post('{"action": []}'), post(" " * 2000)) == (400, 400, 413)
        assert not session.labels
        assert (post(), session.labelled) == (200, 1)
        source = jsonl([{"prompt": "q", "responses": ["a", "b"]}])
        taken = cli("data", "label", source, "--out", out, "--port", server.server_port)
        assert "Choose another --port" in taken.err
        server.shutdown()


def test_a_damaged_label_file_gets_advice_that_keeps_its_labels(out):
    session = Session(pairs_in(ROWS), out, overwrite=False)
    session.choose(session.current.id, "left")
    out.write_text(out.read_text() + '{"prompt": "cut sh')
    with pytest.raises(InputError, match=r"line 2\. .*fix or delete that line"):
        Session(pairs_in(ROWS), out, overwrite=True)


def test_overwrite_replaces_other_files_but_a_restart_with_it_keeps_the_labels(out):
    out.write_text("my notes")
    session = Session(pairs_in(ROWS), out, overwrite=True)
    session.choose(session.current.id, "left")
    assert Session(pairs_in(ROWS), out, overwrite=True).labels == session.labels
    assert Session(pairs_in([Preference.of("new", ("a", "b"))]), out, overwrite=True).labels == {}


def test_a_tab_can_correct_its_own_unconfirmed_choice_but_no_other(out):
    session = Session(pairs_in(ROWS), out, overwrite=False)
    pair = session.current
    session.choose(pair.id, "left")
    with pytest.raises(InputError, match="another tab"):
        session.choose(pair.id, "right", earlier="tie")
    session.choose(pair.id, "right", earlier="left")
    assert [row.texts for row in read_preferences(out)] == [pair.texts[::-1]]
    session.choose(pair.id, "skip", earlier="right")
    assert not out.read_text()


def test_a_label_keeps_what_its_row_says_about_training(out):
    context = {"messages": [{"role": "assistant", "content": "whole", "train": False}]}
    given = {"prompt": "q", "responses": ["cut", context], "finished": [False, True]}
    [source] = read_preferences([given], need_ranks=False)
    [pair] = pairs_in([source])
    Session([pair], out, overwrite=False).choose(
        pair.id, "left" if pair.texts[0] == "cut" else "right"
    )
    again = Session([pair], out, overwrite=False)
    again.save(again.labels)
    [row] = read_preferences(out)
    assert row.responses == again.labels[pair.id].responses == source.responses


def test_a_pairs_id_and_sides_never_change():
    [pair] = pairs_in([Preference.of("q", ("a", "b"))])
    assert (pair.id, pair.texts) == ("label-1c56ced2880a93a4", ["a", "b"])


def test_labels_from_a_later_release_are_refused(out):
    out.write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade rewardsmith"):
        Session(pairs_in(ROWS), out, overwrite=False)


def test_bad_input_changes_no_file(cli, jsonl, out):
    source = jsonl([{"prompt": "q", "responses": ["a", "b"]}])
    out.write_text("my notes")
    assert "did not write its line 1" in cli("data", "label", source, "--out", out).err
    assert "overwrite its FILE" in cli("data", "label", source, "--out", source, "--overwrite").err
    same = jsonl([{"prompt": "q", "responses": ["a", "a"]}], "same.jsonl")
    assert "two different responses" in cli("data", "label", same, "--out", out, "--overwrite").err
    assert out.read_text() == "my notes"
