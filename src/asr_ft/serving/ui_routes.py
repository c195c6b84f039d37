"""The routes that the web UI's script calls: one streams a run, and one serves audio for playback.

A run is one HTTP response, and its jobs are canceled when the connection closes. Gradio's event queue is not used for
it, because that queue delivers the last output of a canceled event and does not report a lost connection to a script.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse, StreamingResponse

from asr_ft.errors import UserError
from asr_ft.serving.form import FormValues, is_stored_upload
from asr_ft.serving.panels import TranscriptPanel, render_panels
from asr_ft.serving.playback import build_wav_response
from asr_ft.serving.request_queue import RequestQueue

REFRESH_INTERVAL_S = 0.1
# Rendering holds the GIL, which the model needs too, so a long transcript is refreshed less often.
MAX_RENDER_TIME_FRACTION = 0.1
# This must be well below `STALL_TIMEOUT_MS` in page.js.
KEEPALIVE_INTERVAL_S = 2


def create_ui_router(request_queue: RequestQueue, upload_directory: Path) -> APIRouter:
    """Create the `/ui` routes, which read only files in `upload_directory`."""
    router = APIRouter(prefix="/ui")

    @router.post("/run")
    def start_run(form: FormValues, panels: Annotated[list[TranscriptPanel], Depends(_provide_panels)]) -> Response:
        try:
            decoding = form.to_decoding()
            recording = form.to_recording(upload_directory)
        except UserError as error:
            return PlainTextResponse(str(error), 400)
        panels.extend(TranscriptPanel(model_name, form.upload, recording) for model_name in form.list_model_names())
        # The selected model is the last panel. It is submitted first, because its transcript is the primary result.
        for panel in reversed(panels):
            panel.submit_job(request_queue, decoding)
        # nginx buffers a response without this header.
        headers = {"X-Accel-Buffering": "no"}
        return StreamingResponse(_stream_panels(panels), headers=headers, media_type="application/x-ndjson")

    @router.get("/audio")
    def get_audio(
        path: Path,
        start_s: Annotated[float, Query(ge=0)] = 0,
        end_s: Annotated[float | None, Query(ge=0)] = None,
        range_header: Annotated[str, Header(alias="range")] = "",
    ) -> Response:
        if not is_stored_upload(path, upload_directory):
            return PlainTextResponse("Not found.", 404)
        try:
            return build_wav_response(path, start_s, end_s, range_header)
        except UserError:
            return PlainTextResponse("The file cannot be read as audio.", 400)

    return router


async def _provide_panels() -> AsyncIterator[list[TranscriptPanel]]:
    """Yield a list of panels, whose jobs are canceled when the response has ended or the client has disconnected."""
    panels: list[TranscriptPanel] = []
    try:
        yield panels
    finally:
        for panel in panels:
            panel.cancel_job()


async def _stream_panels(panels: Sequence[TranscriptPanel]) -> AsyncIterator[str]:
    """Yield a JSON line with the HTML of `panels` whenever they change, and an empty line as a keepalive."""
    last_send_time = None
    is_final = False
    while not is_final:
        changes = [panel.poll_job() for panel in panels]
        is_final = not any(panel.is_active for panel in panels)
        render_duration_s = 0.0
        if last_send_time is None or any(changes):
            render_start_time = time.monotonic()
            html = await run_in_threadpool(render_panels, panels)
            render_duration_s = time.monotonic() - render_start_time
            yield json.dumps({"html": html, "isFinal": is_final}) + "\n"
            last_send_time = time.monotonic()
        elif time.monotonic() - last_send_time >= KEEPALIVE_INTERVAL_S:
            yield "\n"
            last_send_time = time.monotonic()
        if not is_final:
            delay_s = max(REFRESH_INTERVAL_S, render_duration_s / MAX_RENDER_TIME_FRACTION)
            await asyncio.sleep(min(delay_s, KEEPALIVE_INTERVAL_S))
