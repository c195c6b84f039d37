"""Serve the web UI in a thread, on a real request queue or on one whose jobs the test advances."""

import asyncio
import queue
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
import uvicorn
from fastapi import FastAPI

from asr_ft.data.recording import TokenUsage
from asr_ft.serving.middleware import SecurityMiddleware
from asr_ft.serving.request_queue import BASE_MODEL_NAME, TranscriptionJob

TIMEOUT_S = 60
MAX_UPLOAD_BYTES = 2_000_000


class ManualJob(TranscriptionJob):
    """A job that makes progress only when a test calls its methods."""

    def __init__(self, model_name, recording, decoding):
        super().__init__(model_name, recording, decoding)
        self.canceled = threading.Event()
        self.segments = []

    def cancel(self):
        self.canceled.set()

    def emit_segments(self, *segments):
        self.is_started = True
        for segment in segments:
            self.segments.append(segment)
            self.transcribed_s = segment.end_s
            self.events.put(segment)

    def finish(self, *segments, flaws=()):
        self.emit_segments(*segments)
        self.events.put(replace(self.recording, segments=tuple(self.segments), flaws=flaws, usage=TokenUsage(4, 12)))


class ManualRequestQueue:
    """The part of `RequestQueue` that the web UI uses. `submit` raises `submit_error` if that is set."""

    def __init__(self):
        self.model_names = ["tuned", BASE_MODEL_NAME]
        self.submit_error = None
        self._jobs = queue.SimpleQueue()

    def submit(self, model_name, recording, decoding):
        if self.submit_error:
            raise self.submit_error
        job = ManualJob(model_name, recording, decoding)
        self._jobs.put(job)
        return job

    def wait_for_jobs(self, job_count=2):
        """Return the next `job_count` jobs in the order of their submission."""
        return [self._jobs.get(timeout=TIMEOUT_S) for _ in range(job_count)]

    def reset(self):
        self.submit_error = None
        self._jobs = queue.SimpleQueue()


class ThreadedServer(uvicorn.Server):
    def __init__(self, app):
        super().__init__(uvicorn.Config(app, log_level="warning"))
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        self.loop = None

    async def startup(self, sockets=None):
        self.loop = asyncio.get_running_loop()
        await super().startup(sockets)

    def abort_connections(self):
        """Close every connection without a response, as the end of the server's process does."""
        for connection in list(self.server_state.connections):
            self.loop.call_soon_threadsafe(connection.transport.abort)


@contextmanager
def serve_web_ui(request_queue, upload_directory):
    """Yield a running `ThreadedServer` with the web UI behind the security middleware."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
        patch.setenv("GRADIO_TEMP_DIR", str(upload_directory))
        from asr_ft.serving.ui import mount_ui

        app = FastAPI()
        mount_ui(app, request_queue, upload_directory, MAX_UPLOAD_BYTES)
        server = ThreadedServer(SecurityMiddleware(app, "127.0.0.1", None, MAX_UPLOAD_BYTES, upload_directory))
        thread = threading.Thread(target=server.run, args=([server.socket],), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.abort_connections()
            server.should_exit = True
            thread.join(TIMEOUT_S)


def upload_file(page, path):
    """Replace the page's file with `path`, and wait until the page has it."""
    remove_file(page)
    page.locator("#upload input[type=file]").set_input_files(path)
    page.locator("#preview").wait_for()


def remove_file(page):
    if page.locator("#preview").is_visible():
        page.locator("#upload").get_by_label("Clear").click()
        page.locator("#preview").wait_for(state="hidden")


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def start_run(page, path):
    upload_file(page, path)
    click_button(page, "Transcribe")


def wait_for_state(page, model_name, state):
    """Return the panel of `model_name` once it is in `state`."""
    panel = page.locator(f"[data-model={model_name}][data-state={state}]")
    panel.wait_for()
    return panel
