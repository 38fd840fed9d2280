"""A web server that only this machine can reach, and only its own page can call."""

import logging
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from rewardsmith.core.signals import handling_signals
from rewardsmith.errors import InputError

log = logging.getLogger(__name__)
_LOOPBACK = ("127.0.0.1", "localhost")


class LoopbackHandler(BaseHTTPRequestHandler):
    timeout = 10

    def is_from_our_page(self) -> bool:
        """Another site that is open in the browser can send requests to loopback too."""
        host = self.headers.get("Host", "")
        origin = self.headers.get("Origin", f"http://{host}")
        # A request for an image or a script has no Origin. Only a link may come from elsewhere.
        is_embedded = (
            self.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
            and self.headers.get("Sec-Fetch-Dest") != "document"
        )
        is_ours = host.partition(":")[0] in _LOOPBACK and origin == f"http://{host}"
        return is_ours and not is_embedded

    def send(self, status: int, kind: str, text: str | Iterable[str]) -> None:
        with suppress(ConnectionError):  # The tab may have moved on.
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            if isinstance(text, str):  # Otherwise the end of the connection ends the body.
                self.send_header("Content-Length", str(len(text.encode())))
                text = [text]
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.send_header("X-Frame-Options", "DENY")
            self.end_headers()
            self.wfile.writelines(piece.encode() for piece in text)

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)


class LoopbackServer(ThreadingHTTPServer):
    def __init__(self, handler: type[LoopbackHandler], port: int) -> None:
        try:
            super().__init__((_LOOPBACK[0], port), handler)
        except OSError as error:
            raise InputError(
                f"Can't listen on port {port}: {error.strerror}. Choose another --port."
            ) from error
        self.url = f"http://{_LOOPBACK[0]}:{self.server_port}/"


@contextmanager
def until_interrupted(greeting: str) -> Iterator[None]:
    """Log the greeting. Ctrl-C or SIGTERM then leaves the block quietly."""
    with handling_signals(signal.default_int_handler), suppress(KeyboardInterrupt):
        log.info("%s", greeting)
        yield
