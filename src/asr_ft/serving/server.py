"""Serve the API and the web UI as one ASGI application."""

import asyncio
import logging
import os
import signal
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import override

import uvicorn
from starlette.types import ASGIApp

from asr_ft.errors import UserError
from asr_ft.serving.api import create_api
from asr_ft.serving.middleware import SecurityMiddleware, is_loopback
from asr_ft.serving.request_queue import RequestQueue

log = logging.getLogger(__name__)

# After the queue has closed, connections have this long to send their responses.
CONNECTION_CLOSE_TIMEOUT_S = 1
# uvicorn then cancels any handler that has ignored its disconnect for this long.
HANDLER_TIMEOUT_S = 10
SIGNAL_POLL_INTERVAL_S = 0.1


@dataclass(frozen=True)
class ServerConfig:
    """The address, the API key and the limits of the server."""

    host: str
    port: int
    api_key: str | None
    max_upload_bytes: int
    drain_timeout_s: float
    """How long accepted requests may continue after SIGTERM or Ctrl-C."""

    def bind_socket(self) -> socket.socket:
        """Return the listening socket. Call this before loading the model, so that a port in use fails at once."""
        address_family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=address_family)
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on {self.host}:{self.port} ({error}). Choose another `port`.") from error


class _DrainingServer(uvicorn.Server):
    """A server that drains `request_queue` before it stops listening, so that new requests receive a 503."""

    def __init__(self, app: ASGIApp, request_queue: RequestQueue, drain_timeout_s: float, url: str) -> None:
        graceful_timeout_s = CONNECTION_CLOSE_TIMEOUT_S + HANDLER_TIMEOUT_S
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=graceful_timeout_s))
        self._request_queue = request_queue
        self._drain_timeout_s = drain_timeout_s
        self._url = url
        self._should_skip_drain = False

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(self._url, flush=True)

    @override
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's handler raises the signal again on exit, and abandons open requests at a second Ctrl-C.
        if self.should_exit and sig == signal.SIGINT:
            self._should_skip_drain = True
        self.should_exit = True

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._drain_queue()
        asyncio.get_running_loop().call_later(CONNECTION_CLOSE_TIMEOUT_S, self._abort_connections)
        await super().shutdown(sockets)

    async def _drain_queue(self) -> None:
        log.info("Shutting down. Accepted requests have %g s to finish. Ctrl-C ends them now.", self._drain_timeout_s)
        drain_task = asyncio.create_task(asyncio.to_thread(self._request_queue.close, self._drain_timeout_s))
        while not drain_task.done() and not self._should_skip_drain:
            await asyncio.wait([drain_task], timeout=SIGNAL_POLL_INTERVAL_S)
        if not drain_task.done():
            await asyncio.to_thread(self._request_queue.close, 0)
        await drain_task

    def _abort_connections(self) -> None:
        """Disconnect stalled uploads and downloads. Canceling their handlers would log tracebacks."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def run_server(request_queue: RequestQueue, server_config: ServerConfig, server_socket: socket.socket) -> None:
    """Print the URL of the server, and serve on `server_socket` until SIGTERM or Ctrl-C."""
    host = server_config.host
    if not server_config.api_key and not is_loopback(host):
        log.warning("The server on %s has no authentication. Set ASR_FT_API_KEY to require an API key.", host)
    with tempfile.TemporaryDirectory(prefix="asr_ft-") as temporary_directory:
        upload_directory = Path(temporary_directory).resolve()
        _set_gradio_environment(upload_directory)
        app = _create_app(request_queue, server_config, upload_directory)
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{server_socket.getsockname()[1]}"
        _DrainingServer(app, request_queue, server_config.drain_timeout_s, url).run([server_socket])


def _set_gradio_environment(upload_directory: Path) -> None:
    """Disable Gradio's analytics and set its `upload_directory` for this process. Gradio reads both on import."""
    os.environ |= {"GRADIO_ANALYTICS_ENABLED": "False", "GRADIO_TEMP_DIR": str(upload_directory)}


def _create_app(request_queue: RequestQueue, server_config: ServerConfig, upload_directory: Path) -> SecurityMiddleware:
    # This import must follow `_set_gradio_environment`.
    from asr_ft.serving.ui import mount_ui

    app = create_api(request_queue)
    mount_ui(app, request_queue, upload_directory, server_config.max_upload_bytes)
    return SecurityMiddleware(
        app, server_config.host, server_config.api_key, server_config.max_upload_bytes, upload_directory
    )
