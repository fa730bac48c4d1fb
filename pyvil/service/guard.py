"""What a request must pass before any of its body is kept, and its line in the log."""

import asyncio
import logging
import re
import secrets
import time
from dataclasses import dataclass, field

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)
#: These say nothing of the run.
_OPEN = re.compile(r"/?|/(health|docs|openapi\.json|static-offline-docs/.+)")
#: Any other path is a client's own text, which may name a file or a patient.
_LOGGED = ("/", "/health", "/docs", "/openapi.json", "/run", "/predict", "/predict/batch")
#: How many uploads may be under way, and as many bytes as how many of the largest.
MOST_UPLOADS, MOST_FULL_UPLOADS = 128, 8
_SILENT_SECONDS = 60

_log = logging.getLogger("pyvil.service")


def busy() -> HTTPException:
    return HTTPException(503, "the service is busy; try again shortly", {"Retry-After": "1"})


@dataclass
class Guard:
    """FastAPI reads an upload before its own dependencies could refuse it."""

    app: ASGIApp
    token: str | None
    most_bytes: int
    #: The size of each upload that is under way.
    _held: dict[int, int] = field(default_factory=dict)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        # Some proxies strip the prefix from the path, and some do not.
        prefix, method, path = scope.get("root_path", ""), scope["method"], scope["path"]
        path = path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path
        # The server drops the body of an answer to HEAD.
        scope = {**scope, "path": prefix + path, "method": "GET" if method == "HEAD" else method}
        started, status = time.monotonic(), 500

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._authorise(scope, path)
            receive = self._metered(scope, receive) if method == "POST" else receive
            await self.app(scope, receive, noted)
        except HTTPException as refusal:
            response = JSONResponse(
                {"detail": refusal.detail}, refusal.status_code, refusal.headers
            )
            await response(scope, receive, noted)
        finally:
            self._held.pop(id(scope), None)
            client, elapsed = (scope.get("client") or "-")[0], 1000 * (time.monotonic() - started)
            _log.info(
                "%s %s %s %d %.0f ms",
                client,
                method,
                path if path in _LOGGED else "-",
                status,
                elapsed,
            )

    def _authorise(self, scope: Scope, path: str) -> None:
        headers = Headers(scope=scope)
        is_open = scope["method"] == "GET" and _OPEN.fullmatch(path)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self.token is None:
            # A web page could otherwise reach the service under a name of its own.
            if not _LOOPBACK.fullmatch(headers.get("host", "")):
                raise HTTPException(400, "without a token, address the service as localhost")
        elif not is_open and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(given.strip().encode(), self.token.encode())
        ):
            detail = "give the service's token in the header 'Authorization: Bearer TOKEN'"
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    def _metered(self, scope: Scope, receive: Receive) -> Receive:
        """Room is made for the length that an upload states, and for any more as it comes."""
        length, received = Headers(scope=scope).get("content-length", ""), 0
        self._hold(id(scope), int(length) if length.isdecimal() else 0)

        async def metered() -> Message:
            nonlocal received
            try:
                message = await asyncio.wait_for(receive(), _SILENT_SECONDS)
            except TimeoutError:
                raise HTTPException(408, f"the upload stalled for {_SILENT_SECONDS} s") from None
            if (received := received + len(message.get("body", b""))) > self._held[id(scope)]:
                self._hold(id(scope), received)
            return message

        return metered

    def _hold(self, upload: int, size: int) -> None:
        if size > self.most_bytes:
            raise HTTPException(
                413, f"the upload is over the limit of {self.most_bytes / 1e6:g} MB"
            )
        held = self._held | {upload: size}
        if len(held) > MOST_UPLOADS or sum(held.values()) > MOST_FULL_UPLOADS * self.most_bytes:
            raise busy()
        self._held = held
