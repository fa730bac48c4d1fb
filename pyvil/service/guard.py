"""What a request must pass before any of its body is kept."""

import re
import secrets
from dataclasses import dataclass

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)
#: These say nothing of the run.
_OPEN = re.compile(r"/(health|docs|openapi\.json|static-offline-docs/.+)?")


@dataclass
class Guard:
    """FastAPI reads an upload before its own dependencies could refuse it."""

    app: ASGIApp
    token: str | None
    most_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            response = JSONResponse(
                {"detail": refusal.detail}, refusal.status_code, refusal.headers
            )
            return await response(scope, receive, send)
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.most_bytes:  # It stated no length, or a false one.
                raise self._too_large()
            return message

        await self.app(scope, counted, send)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers = Headers(scope=scope)
        is_open = scope["method"] == "GET" and _OPEN.fullmatch(scope["path"])
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self.token is None:
            # A web page could otherwise reach the service under a name of its own.
            if not _LOOPBACK.fullmatch(headers.get("host", "")):
                return HTTPException(400, "without a token, address the service as localhost")
        elif not is_open and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(given.strip().encode(), self.token.encode())
        ):
            detail = "give the service's token in the header 'Authorization: Bearer TOKEN'"
            return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        length = headers.get("content-length", "")
        return self._too_large() if length.isdigit() and int(length) > self.most_bytes else None

    def _too_large(self) -> HTTPException:
        return HTTPException(413, f"the upload is over the limit of {self.most_bytes / 1e6:g} MB")
