"""ASGI middleware for the API and the web UI: authentication, body size limits, and route and path allowlists."""

import base64
import ipaddress
import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fastapi import HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asr_ft.serving.api import build_error_response

# Gradio has about 70 routes, including a proxy and a code editor. Only those that the web UI needs are allowed.
_ALLOWED_ROUTE_PATTERN = re.compile(
    r"/(|health|config/?|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.*|v1/.*|ui/(run|audio)"
    r"|gradio_api/(info/?|app_id|upload|upload_progress|queue/(join|data)|file=(?P<file>.*)))"
)
_UI_UPLOAD_ROUTE = "/gradio_api/upload"
_UPLOAD_ROUTES = ("/v1/audio/transcriptions", _UI_UPLOAD_ROUTE)
MAX_JSON_BYTES = 1_000_000


@dataclass
class SecurityMiddleware:
    """Validate every HTTP request before it reaches `app`, and reject WebSocket connections."""

    app: ASGIApp
    host: str
    api_key: str | None
    max_upload_bytes: int
    upload_directory: Path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        try:
            receive = await self._validate_request(scope, receive)
        except HTTPException as error:
            response: Response = build_error_response(error.status_code, error.detail, **(error.headers or {}))
            if scope["path"] == _UI_UPLOAD_ROUTE:
                # Gradio displays the body of this response verbatim.
                response = PlainTextResponse(error.detail, error.status_code, error.headers)
            return await response(scope, receive, send)
        return await self.app(scope, receive, send)

    async def _validate_request(self, scope: Scope, receive: Receive) -> Receive:
        """Raise an `HTTPException` for an invalid request, or return the `receive` function that `app` must use."""
        route = scope["path"]
        max_bytes = self.max_upload_bytes if route in _UPLOAD_ROUTES else MAX_JSON_BYTES
        receive = _limit_body_size(receive, max_bytes)
        request = Request(scope, receive)
        self._require_same_origin(request)
        # Health probes of load balancers send no credentials.
        if route != "/health":
            self._require_api_key(request)
        self._require_allowed_route(route)
        if int(request.headers.get("content-length", 0)) > max_bytes:
            raise _create_413_error(max_bytes)
        if request.method != "POST" or not route.startswith("/gradio_api/") or route in _UPLOAD_ROUTES:
            return receive

        # Gradio would fetch any URL that the client sends instead of the path of an upload.
        try:
            body = await request.body()
            json.loads(body, object_hook=self._require_upload_path)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, "The request body is not valid JSON.") from error
        return _replay_body(body, receive)

    def _require_same_origin(self, request: Request) -> None:
        """Reject cross-origin requests and DNS rebinding, by which any website could call a local server."""
        origin = request.headers.get("origin")
        is_cross_origin = origin and urlsplit(origin).netloc != request.headers.get("host", "")
        is_dns_rebinding = not self.api_key and is_loopback(self.host) and not is_loopback(request.url.hostname or "")
        if is_dns_rebinding or is_cross_origin:
            raise HTTPException(403, "Cross-origin requests are not allowed.")

    def _require_api_key(self, request: Request) -> None:
        """Accept the API key as a bearer token, as OpenAI's clients send it, or as the password of HTTP Basic auth."""
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        client_key = credentials.encode()
        if scheme.lower() == "basic":
            with suppress(ValueError):
                client_key = base64.b64decode(client_key).partition(b":")[2]
        if self.api_key and not secrets.compare_digest(client_key, self.api_key.encode()):
            message = "The API key is missing or invalid. In a browser, enter it as the password, with any user name."
            raise HTTPException(401, message, {"WWW-Authenticate": 'Basic realm="asr_ft", charset="UTF-8"'})

    def _require_allowed_route(self, route: str) -> None:
        """Reject a `route` outside the allowlist, and a download of any file that is not an upload."""
        match = _ALLOWED_ROUTE_PATTERN.fullmatch(route)
        if not match or (match["file"] is not None and not is_upload_path(match["file"], self.upload_directory)):
            raise HTTPException(404, "Not found.")

    def _require_upload_path(self, json_object: dict[str, Any]) -> dict[str, Any]:
        if "path" in json_object and not is_upload_path(json_object["path"], self.upload_directory):
            raise HTTPException(400, "`path` must refer to an uploaded file.")
        return json_object


def is_upload_path(value: object, upload_directory: Path) -> bool:
    """Return whether `value`, which a client sent, is an absolute path inside `upload_directory`."""
    if not isinstance(value, str) or "\0" in value:
        return False
    path = Path(value)
    return path.is_absolute() and path.resolve().is_relative_to(upload_directory)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _limit_body_size(receive: Receive, max_bytes: int) -> Receive:
    """Wrap `receive` so that it enforces `max_bytes` on a body without a Content-Length header."""
    received_bytes = 0

    async def receive_with_limit() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > max_bytes:
            raise _create_413_error(max_bytes)
        return message

    return receive_with_limit


def _replay_body(body: bytes, receive: Receive) -> Receive:
    """Wrap `receive` so that it first returns `body`, which the middleware has already consumed."""
    pending_messages: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_with_replay() -> Message:
        return pending_messages.pop() if pending_messages else await receive()

    return receive_with_replay


def _create_413_error(max_bytes: int) -> HTTPException:
    message = f"The request body exceeds {max_bytes / 1e6:g} MB. The server's --max_upload_mb sets the upload limit."
    return HTTPException(413, message)
