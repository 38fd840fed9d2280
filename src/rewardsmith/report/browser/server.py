"""Serves the page over a store, and keeps the store up to date with a live run."""

import json
import threading
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from uuid import uuid4

from rewardsmith.core.formatting import counted
from rewardsmith.data.logs.store import RolloutStore
from rewardsmith.diagnosis.results import Inspection
from rewardsmith.errors import InputError
from rewardsmith.monitor.results import PolicyAudit
from rewardsmith.report.browser.changes import audit_sample
from rewardsmith.report.browser.curves import Curves
from rewardsmith.report.browser.links import change_view, finding_views
from rewardsmith.report.browser.results import Results
from rewardsmith.report.browser.selection import field_names, field_of, select
from rewardsmith.report.browser.view import ORDERS, View
from rewardsmith.report.html.page import render
from rewardsmith.report.html.transcript import previews
from rewardsmith.report.loopback import LoopbackHandler, LoopbackServer, until_interrupted

_MIN_PAUSE_SECONDS = 1.0
# Reading a large file again takes a while, and the run needs the machine more than we do.
_PAUSE_PER_SECOND_READ = 4
_AUDIT_GROWTH = 1.1
# The monitor takes a core for some seconds, which a search of a larger log would miss.
_AUDITED_UNASKED = 100_000


class Snapshot:
    """The log as it was last read. Turning a page or picking steps doesn't search it again."""

    def __init__(self, store: RolloutStore, inspection: Inspection) -> None:
        self.store, self.inspection, self.version = store, inspection, uuid4().hex
        self.findings = finding_views(store, inspection)
        self.selection = lru_cache(2)(partial(select, store))
        self.curves = lru_cache(4)(partial(Curves, store))

    def results(self, view: View) -> Results:
        return Results(self.store, view, self.selection(view.filters))

    def values(self, view: View) -> dict[str, Any]:
        results, curves = self.results(view), self.curves(view.prompt)
        items = results.items()
        tasks = [item.first.transcript.task for item in items]
        return {
            "results": results,
            "items": list(zip(items, previews(tasks), strict=True)),
            "axis": curves,
            "curves": curves.draw(self.selection(view.filters) if view.is_search else None),
        }


class BrowserServer(LoopbackServer):
    def __init__(
        self,
        store: RolloutStore,
        inspection: Inspection,
        diagnose: Callable[[], Inspection],
        name: str,
        port: int = 0,
    ) -> None:
        super().__init__(_Handler, port)
        self.snapshot, self.lock = Snapshot(store, inspection), threading.Lock()
        self.name, self._diagnose = name, diagnose
        self.read_error = ""
        self.audit: PolicyAudit | None = None
        self.is_audit_wanted = inspection.rollouts <= _AUDITED_UNASKED
        self._audited_rollouts = 0

    def run(self, start: View) -> None:
        """Until Ctrl-C or SIGTERM. This thread reads the log, so either interrupts that too."""
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()
        url = self.url + start.url().removesuffix("?")
        with until_interrupted(f"Open {url} to read the rollouts. Press Ctrl-C here to stop."):
            pause = 0.0
            while True:
                time.sleep(max(pause, _MIN_PAUSE_SECONDS))
                started = time.monotonic()
                self.refresh()
                pause = _PAUSE_PER_SECOND_READ * (time.monotonic() - started)
                self.update_audit()
        self.shutdown()
        self.lock.acquire()  # The store is about to close, so no query may run or start.

    def refresh(self) -> None:
        store = self.snapshot.store
        try:
            if store.refresh():
                self.snapshot = Snapshot(store, self._diagnose())
            self.read_error = ""
        except (InputError, OSError) as error:
            self.read_error = str(error)

    def update_audit(self) -> None:
        """It takes seconds, so the page doesn't wait for it, and not every new step repeats it."""
        rollouts = self.snapshot.inspection.rollouts
        if self.is_audit_wanted and rollouts > _AUDIT_GROWTH * self._audited_rollouts:
            self.audit, self._audited_rollouts = audit_sample(self.snapshot.store), rollouts

    def page(self, query: str) -> tuple[int, str]:
        version, snapshot, view = self.version, self.snapshot, View()
        try:
            view = View.parse(query)
            values, error = snapshot.values(view), ""
        except InputError as problem:
            values, error = {}, str(problem)
        return 400 if error else 200, render(
            "browser.html",
            **values,
            error=error,
            view=view,
            server=self,
            version=version,
            change_view=change_view,
            snapshot=snapshot,
            log=snapshot.store.log,
            fields=field_names(snapshot.store),
            field_of=field_of,
            orders=ORDERS,
            counted=counted,
            as_json=partial(json.dumps, ensure_ascii=False),
        )

    @property
    def version(self) -> str:
        """The page asks for this every few seconds, and loads itself again when it differs."""
        return f"{self.snapshot.version} {self._audited_rollouts} {self.read_error}"


class _Handler(LoopbackHandler):
    server: BrowserServer

    def do_GET(self) -> None:
        server, (path, _, query) = self.server, self.path.partition("?")
        if not self.is_from_our_page():
            self.send(403, "text/plain", "This page answers only on 127.0.0.1.")
        elif path == "/":
            with server.lock:
                status, page = server.page(query)
            self.send(status, "text/html", page)
        elif path == "/rollouts.jsonl":
            self._export(query)
        elif path == "/version":
            self.send(200, "text/plain", server.version)
        elif path == "/browser.js":
            self.send(200, "text/javascript", render("browser.js"))
        else:
            self.send(404, "text/plain", "There is no such page.")

    def do_POST(self) -> None:
        if self.is_from_our_page() and self.path == "/audit":
            self.server.is_audit_wanted = True
            self.send(200, "text/plain", "")
        else:
            self.send(403, "text/plain", "Only the page itself can ask for an audit.")

    def _export(self, query: str) -> None:
        try:
            with self.server.lock:
                lines = self.server.snapshot.results(View.parse(query)).exported()
        except InputError as error:
            self.send(400, "text/plain", str(error))
            return

        def next_line() -> str:
            with self.server.lock:
                return next(lines, "")

        self.send(200, "text/plain", iter(next_line, ""))


def serve(
    store: RolloutStore,
    inspection: Inspection,
    *,
    diagnose: Callable[[], Inspection],
    name: str,
    port: int,
    find: str | None,
) -> None:
    with BrowserServer(store, inspection, diagnose, name or "Rollouts", port) as server:
        server.run(View(find=find or ""))
