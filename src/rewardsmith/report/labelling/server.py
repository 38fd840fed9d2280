"""Serves a labelling session on loopback, and rejects cross-origin requests."""

import json
import threading
from typing import Any, get_args

from rewardsmith.core.types import Preference
from rewardsmith.errors import InputError
from rewardsmith.report.html.page import render
from rewardsmith.report.html.transcript import prompt_html, response_html
from rewardsmith.report.labelling.session import Choice, RejectedChoice, Session
from rewardsmith.report.loopback import LoopbackHandler, LoopbackServer, until_interrupted

_MAX_REQUEST_BYTES = 1024
_OPENING = 160
_CHOICES = get_args(Choice)


class LabelServer(LoopbackServer):
    def __init__(self, session: Session, port: int) -> None:
        super().__init__(_Handler, port)
        self.session, self.lock = session, threading.Lock()

    def run(self) -> None:
        """Serve until the user finishes on the page, or a signal arrives."""
        greeting = f"Open {self.url} to label. Press Q there, or Ctrl-C here, to finish."
        with until_interrupted(greeting):
            self.serve_forever(poll_interval=0.1)
        with self.lock:  # Wait for any save that is in progress.
            pass


class _Handler(LoopbackHandler):
    server: LabelServer

    def do_GET(self) -> None:
        if not self.is_from_our_page():
            self._fail(403, "This page answers only on 127.0.0.1.")
        elif self.path == "/":
            self.send(200, "text/html", render("label.html"))
        elif self.path == "/state":
            self._act({"action": "look"})
        else:
            self._fail(404, "There is no such page.")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not self.is_from_our_page() or self.headers.get_content_type() != "application/json":
            self._fail(403, "Choices come from the labelling page, as JSON.")
        elif not length.isdecimal() or int(length) > _MAX_REQUEST_BYTES:
            self._fail(413, f"A choice takes at most {_MAX_REQUEST_BYTES} bytes.")
        else:
            try:
                request = dict(json.loads(self.rfile.read(int(length))))
            except (ValueError, TypeError, RecursionError):
                request = {}
            self._act(request)

    def _act(self, request: dict[str, Any]) -> None:
        session, action = self.server.session, request.get("action")
        if action not in (*_CHOICES, "undo", "revisit", "look", "finish"):
            self._fail(400, "The action must be left, right, tie, skip, undo, revisit or finish.")
            return
        status, undone, reply = 200, None, {}
        with self.server.lock:
            try:
                last_id, last_choice = _last_choice(request)
                if action == "undo":
                    if last_choice is None:
                        raise RejectedChoice("This tab has nothing to undo.")
                    undone = session.undo(last_id, last_choice)
                elif action == "revisit":
                    session.revisit()
                elif action in _CHOICES:
                    pair_id = str(request.get("id"))
                    earlier = last_choice if last_id == pair_id else None
                    session.choose(pair_id, request["action"], earlier)
            except RejectedChoice as error:
                status, reply = 409, {"error": str(error)}
            except (InputError, OSError) as error:
                self._fail(409, f"That choice was not saved. {error}")
                return
            reply |= _state(session, undone or session.current)
        self.send(status, "application/json", json.dumps(reply))
        if action == "finish":
            self.server.shutdown()

    def _fail(self, status: int, message: str) -> None:
        self.send(status, "application/json", json.dumps({"error": message}))


def _last_choice(request: dict[str, Any]) -> tuple[str, Choice | None]:
    """The asking tab's latest choice, and its pair's id. Only the tab knows which are its own."""
    last = request.get("last")
    if isinstance(last, dict) and last.get("action") in _CHOICES:
        return str(last.get("id")), last["action"]
    return "", None


def _state(session: Session, pair: Preference | None) -> dict[str, Any]:
    counts = {"labelled": session.labelled, "skipped": session.skipped, "total": len(session.pairs)}
    if pair is None:
        return counts | {"pair": None}
    left, right = map(response_html, pair.responses)
    return counts | {
        "pair": {"id": pair.id},
        "html": {"left": left, "right": right, "prompt": prompt_html(pair.task)},
        "openings": dict(zip(("left", "right"), (t[:_OPENING] for t in pair.texts), strict=True)),
    }
