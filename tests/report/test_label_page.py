"""The labelling page in a real browser: each choice is saved, or visibly refused."""

import threading
from contextlib import ExitStack

import pytest

from rewardsmith.core.types import Preference
from rewardsmith.data.labels import read_labels
from rewardsmith.report.labelling.server import LabelServer
from rewardsmith.report.labelling.session import Session, pairs_in

ROWS = [Preference.of(f"prompt {n}", (f"good {n}\n" * 60, f"bad {n}\n" * 60)) for n in range(9)]
ARABIC = "استخدم `f(x);` هكذا:\n```\nprint(x);\n```\nThen stop."


@pytest.fixture
def out(tmp_path):
    return tmp_path / "labels.jsonl"


@pytest.fixture
def serve(out):
    """serve() starts a server or, given one, stops it and starts another on its port."""
    with ExitStack() as stack:

        def start(before=None, rows=ROWS):
            if before:
                stop(before)
            session = Session(pairs_in(rows), out, overwrite=False)
            server = LabelServer(session, before.server_port if before else 0)
            threading.Thread(target=server.run, daemon=True).start()
            stack.callback(stop, server)
            return server

        yield start


def stop(server):
    server.shutdown()
    server.server_close()


@pytest.fixture
def other_tab(browser):
    tab = browser.new_page()
    yield tab
    tab.close()


def visit(server, *tabs):
    for tab in tabs:
        tab.goto(server.url)
        tab.locator("#pair").wait_for()


def press(tab, key):
    """As someone who has taken a second to read the pair."""
    tab.evaluate("lastPress.time -= 1000")
    tab.keyboard.press(key)
    tab.wait_for_function("() => !busy")
    return tab.inner_text("#error")


def prompts(out):
    return [row.task.prompt for row in read_labels(out).values()]


def shown(tab):
    return tab.inner_text("#prompt .content")


def test_a_second_tabs_choice_is_saved_or_it_is_told_why_not(serve, page, other_tab, out):
    visit(serve(), page, other_tab)
    first = shown(page)
    assert not press(page, "1")
    saved = out.read_text()
    assert "already labelled" in press(other_tab, "2")
    assert (out.read_text(), other_tab.is_visible("#error")) == (saved, True)
    second = shown(other_tab)
    assert not press(page, "s") and not press(other_tab, "2")
    assert prompts(out) == [first, second]


def test_a_page_left_open_across_a_restart_saves_and_undoes(serve, page, out):
    visit(server := serve(), page)
    press(page, "s")
    second = shown(page)
    server = serve(server)
    assert not press(page, "1") and prompts(out) == [second]
    server = serve(server)
    assert not press(page, "u") and (prompts(out), shown(page)) == ([], second)
    serve(server, rows=[Preference.of("another", ("a", "b"))])
    assert "not in the file" in press(page, "1") and not prompts(out)


def test_undo_takes_back_only_the_tabs_own_choice(serve, page, other_tab, out):
    visit(server := serve(), page)
    press(page, "1")
    visit(server, other_tab)
    assert "nothing to undo" in press(other_tab, "u")
    theirs = shown(other_tab)
    press(other_tab, "2")
    page.reload()
    page.locator("#pair").wait_for()
    assert not press(page, "u") and prompts(out) == [theirs]
    assert "nothing to undo" in press(page, "u") and prompts(out) == [theirs]
    serve(server)
    assert "nothing to undo" in press(page, "u") and prompts(out) == [theirs]


def test_a_choice_whose_reply_is_lost_counts_once_and_can_be_undone(serve, page, out):
    visit(serve(), page)
    first = shown(page)
    replies = []

    def lose_first_reply(route):
        replies.append(reply := route.fetch())
        route.abort() if len(replies) == 1 else route.fulfill(response=reply)

    page.route("**/state", lose_first_reply)
    assert not press(page, "1") and prompts(out) == [first] and shown(page) != first
    assert not press(page, "u") and not prompts(out)
    assert "nothing to undo" in press(page, "u")


def test_a_slow_save_is_waited_for(serve, page, out):
    page.clock.install()
    visit(server := serve(), page)
    with server.lock:
        page.keyboard.press("1")
        page.clock.run_for(60_000)
        assert page.inner_text("#error") == "Still waiting for the server."
    page.get_by_text("1 of 9 labelled").wait_for()
    assert not page.inner_text("#error") and len(prompts(out)) == 1


def test_undo_in_a_fresh_tab_after_a_restart_deletes_nothing(serve, page, other_tab, out):
    visit(server := serve(), page)
    press(page, "1")
    visit(serve(server), other_tab)
    assert "nothing to undo" in press(other_tab, "u") and len(prompts(out)) == 1


def test_a_double_tap_labels_one_pair_even_if_the_save_is_slow(serve, browser, out):
    phone = browser.new_page(has_touch=True, is_mobile=True, viewport={"width": 390, "height": 800})
    visit(server := serve(), phone)
    phone.evaluate("() => { window.now = 0; performance.now = () => now; }")

    def tap(action, at):
        phone.evaluate("at => { now = at; }", at)
        phone.tap(f"[data-action={action}]")
        phone.wait_for_function("() => !busy")
        return len(prompts(out))

    assert (tap("left", 0), tap("left", 200), tap("right", 400)) == (1, 1, 1)
    with server.lock:
        phone.evaluate("now = 2000")
        phone.dispatch_event("[data-action=left]", "click")
        phone.evaluate("now = 4000")
    phone.get_by_text("2 of 9 labelled").wait_for()
    assert (tap("right", 4100), tap("undo", 4200), tap("undo", 4300)) == (2, 1, 1)
    phone.close()


def test_quick_presses_label_one_pair_whatever_the_keys_or_buttons(serve, page, out):
    visit(serve(), page)
    page.evaluate("() => { window.now = 0; performance.now = () => now; }")

    def labelled_after(key, at):
        page.evaluate("at => { now = at; }", at)
        page.click("[data-action=tie]") if key == "click" else page.keyboard.press(key)
        page.wait_for_function("() => !busy")
        return len(prompts(out))

    presses = [("1", 0), ("1", 150), ("2", 300), ("click", 450), ("click", 2000), ("t", 2100)]
    assert [labelled_after(*each) for each in presses] == [1, 1, 1, 1, 2, 2]
    assert (labelled_after("2", 3000), labelled_after("u", 3100)) == (3, 2)


def test_the_last_choice_is_shown(serve, page):
    visit(serve(), page)
    assert not page.is_visible("#last")
    chosen = page.inner_text("#right").split("\n")[0]
    press(page, "2")
    press(page, "t")
    assert page.inner_text("#last").strip() == "Last choice: Tie"
    press(page, "u")
    page.reload()
    page.locator("#pair").wait_for()
    assert page.inner_text("#last").startswith(f"Last choice: Right {chosen}")


def test_skipped_pairs_are_counted_and_offered_again(serve, page):
    visit(serve(rows=ROWS[:2]), page)
    skipped = shown(page)
    press(page, "s")
    press(page, "1")
    assert page.inner_text("#count") == "1 of 2 labelled, 1 skipped"
    assert "1 skipped pair has no label" in page.inner_text("#done")
    page.click("#revisit")
    page.locator("#pair").wait_for()
    assert shown(page) == skipped
    press(page, "1")
    assert "Every pair is labelled" in page.inner_text("#done") and not page.is_visible("#revisit")


def test_a_pair_shows_its_tools_reasoning_and_code(serve, page, episode, assert_readable):
    visit(serve(rows=[Preference.of(episode["prompt"], (episode["messages"], "No."))]), page)
    assert_readable(page.locator("#pair"))


def test_accidental_clicks_and_keys_change_no_label(serve, page, out):
    visit(serve(), page)
    page.dblclick("[data-action=left]", delay=150)
    for key in ("Shift+ArrowLeft", "Shift+ArrowRight", "Backspace"):
        press(page, key)
        assert len(prompts(out)) == 1


def test_a_server_error_is_visible_when_the_page_is_scrolled(serve, page):
    visit(server := serve(), page)
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    stop(server)
    assert "not saved" in press(page, "1")
    box = page.locator("#error").bounding_box()
    assert page.evaluate("scrollY") > 0
    assert 0 < box["y"] < box["y"] + box["height"] < page.viewport_size["height"]


@pytest.mark.slow
def test_each_paragraph_has_its_own_direction_and_columns_stack_on_a_phone(serve, page):
    page.set_viewport_size({"width": 390, "height": 800})
    visit(serve(rows=[Preference.of("q", (ARABIC, f"{ARABIC} Now."))]), page)
    left, right = (page.locator(side).bounding_box() for side in ("#left", "#right"))
    assert left["width"] > 300 and right["y"] > left["y"] + left["height"]

    def x_of(text):
        script = """text => {
            const nodes = document.createTreeWalker(byId("left"), NodeFilter.SHOW_TEXT);
            while (!nodes.nextNode().data.includes(text));
            const range = new Range(), at = nodes.currentNode.data.indexOf(text);
            range.setStart(nodes.currentNode, at);
            range.setEnd(nodes.currentNode, at + 1);
            return range.getBoundingClientRect().x;
        }"""
        return page.evaluate(script, text)

    assert x_of("f(x)") < x_of(";`") and x_of("print") < x_of(";\n")
    assert x_of("Then") < 100 < 300 < x_of("استخدم")
    assert "monospace" in page.eval_on_selector("#left code", "e => getComputedStyle(e).fontFamily")
