"""The routes of the OpenAI-compatible API, and the health check."""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from pathlib import Path, PurePath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.recording import Recording, Segment
from asr_ft.errors import UserError, format_suggestion
from asr_ft.models.protocols import SupportsLanguageTokens
from asr_ft.serving.api_errors import INTERNAL_ERROR_MESSAGE, ApiError, attribute_errors_to
from asr_ft.serving.api_request import ResponseFormat, TranscriptionRequest
from asr_ft.serving.api_responses import SegmentFormatter, build_done_event, build_response, format_sse_event
from asr_ft.serving.request_queue import RequestQueue, TranscriptionJob, UnknownModelError

log = logging.getLogger(__name__)

HEADERLESS_SUFFIXES = (".g722", ".gsm")
# Each keyword is one form field.
MAX_FORM_FIELDS = 10_000


def create_api(request_queue: RequestQueue) -> FastAPI:
    """Create the application with `/health` and the `/v1` routes, which submit their jobs to `request_queue`."""
    error_classes = (ApiError, HTTPException, RequestValidationError, Exception)
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(error_classes, _handle_error))
    app.add_middleware(_suppress_disconnect_errors)
    app.include_router(_create_v1_router(request_queue))

    @app.api_route("/health", methods=["GET", "HEAD"])
    def get_health() -> Response:
        # This route needs no API key, so it must not name models or files.
        status = request_queue.get_status()
        body = {
            "status": "ok" if status.is_accepting else "unavailable",
            "queued": status.queued_count,
            "running": status.running_count,
        }
        return JSONResponse(body, 200 if status.is_accepting else 503)

    return app


def build_error_response(status_code: int, message: str, **headers: str) -> JSONResponse:
    """Build a response with `message` in OpenAI's error format."""
    return ApiError(status_code, message).to_response(headers)


def _create_v1_router(request_queue: RequestQueue) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [_describe_model(name) for name in request_queue.model_names]}

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        _require_known_model(request_queue, name)
        return _describe_model(name)

    @router.post("/audio/transcriptions")
    async def create_transcription(
        request: Request, exit_stack: Annotated[AsyncExitStack, Depends(_provide_exit_stack)]
    ) -> Response:
        upload_directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        async with request.form(max_fields=MAX_FORM_FIELDS) as form:
            parameters = TranscriptionRequest.from_form(form)
            job = await run_in_threadpool(_submit_job, request_queue, parameters, upload_directory)
            exit_stack.callback(job.cancel)
        disconnect_task = asyncio.create_task(_cancel_on_disconnect(request, job))
        exit_stack.callback(disconnect_task.cancel)
        events = _iter_job_events(job, disconnect_task, parameters.file.filename)
        if parameters.stream:
            sse_events = _stream_events(events, job.recording, parameters.response_format)
            return StreamingResponse(sse_events, media_type="text/event-stream")
        (result,) = [event async for event in events if isinstance(event, Recording)]
        return build_response(result, parameters.response_format)

    # Without this route, the web UI would answer these requests in its own error format.
    @router.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    async def reject_unknown_route(request: Request) -> None:
        raise ApiError(
            404,
            f"{request.method} {request.url.path} is not supported. "
            "Use POST /v1/audio/transcriptions or GET /v1/models.",
        )

    return router


def _suppress_disconnect_errors(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that a disconnect, also during an upload to the mounted web UI, logs no traceback."""

    async def call_app(scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await app(scope, receive, send)

    return call_app


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.to_response()
        case HTTPException():
            return build_error_response(error.status_code, error.detail)
        case RequestValidationError():
            # The web UI's routes raise this. A location is ("body", field, ...), or only ("body",).
            messages = [f"{detail['loc'][:2][-1]}: {detail['msg']}." for detail in error.errors()]
            return build_error_response(400, " ".join(messages))
    # Starlette re-raises an unexpected exception, after which uvicorn logs it and closes the connection.
    return build_error_response(500, INTERNAL_ERROR_MESSAGE, Connection="close")


async def _provide_exit_stack() -> AsyncIterator[AsyncExitStack]:
    """Yield an exit stack that closes when the response has been sent or the client has disconnected."""
    async with AsyncExitStack() as exit_stack:
        yield exit_stack


def _describe_model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "asr_ft"}


def _require_known_model(request_queue: RequestQueue, name: str) -> None:
    if name not in request_queue.model_names:
        suggestion = format_suggestion(name, request_queue.model_names)
        raise ApiError.from_user_error(UnknownModelError(f"Model {name} is unknown. {suggestion}"))


def _submit_job(
    request_queue: RequestQueue, parameters: TranscriptionRequest, upload_directory: Path
) -> TranscriptionJob:
    """Validate `parameters` against the model, save their audio in `upload_directory`, and enqueue it."""
    _require_known_model(request_queue, parameters.model)
    language = parameters.get_language()
    if language and not isinstance(request_queue.transcriber.model.spec, SupportsLanguageTokens):
        name = parameters.language_param
        message = f"{name}={language}: this model has no language input and always detects it. Remove `{name}`."
        raise ApiError(400, message, name, "unsupported_parameter")
    decoding = parameters.to_decoding()
    upload_path = upload_directory / _get_safe_filename(parameters.file.filename)
    recording = Recording(upload_path, context=parameters.to_context(), language=language)
    with upload_path.open("wb") as destination:
        shutil.copyfileobj(parameters.file.file, destination)
    try:
        (recording,) = resolve_durations([recording], allow_truncated=True)
    except UserError as error:
        raise _convert_job_error(error, upload_path, parameters.file.filename) from error
    # The language is the only value that `submit` can still reject.
    with attribute_errors_to(parameters.language_param):
        return request_queue.submit(parameters.model, recording, decoding)


def _get_safe_filename(client_filename: str | None) -> str:
    """Return a fixed name for an upload. A headerless format keeps its suffix, because nothing else identifies it."""
    suffix = PurePath(client_filename or "").suffix.lower()
    return f"file{suffix}" if suffix in HEADERLESS_SUFFIXES else "file"


def _convert_job_error(error: UserError, upload_path: Path, client_filename: str | None) -> ApiError:
    """Convert `error`, with `client_filename` in place of the server's `upload_path`."""
    if str(upload_path) in str(error):
        return ApiError(400, str(error).replace(str(upload_path), client_filename or "file"), "file")
    return ApiError.from_user_error(error)


async def _cancel_on_disconnect(request: Request, job: TranscriptionJob) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.cancel()


async def _iter_job_events(
    job: TranscriptionJob, disconnect_task: asyncio.Task[None], client_filename: str | None
) -> AsyncIterator[Segment | Recording]:
    """Yield the segments of `job` and then its result. Raise `ClientDisconnect` once `disconnect_task` is done."""
    events = job.iter_events()
    # Each job waits in its own thread. In the shared thread pool, waiting jobs would delay all other requests.
    executor = ThreadPoolExecutor(1)
    event = None
    try:
        while not isinstance(event, Recording):
            if disconnect_task.done():
                raise ClientDisconnect
            event = await asyncio.wrap_future(executor.submit(next, events))
            if event is not None:
                yield event
    except UserError as error:
        raise _convert_job_error(error, job.recording.audio_path, client_filename) from error
    finally:
        executor.shutdown(wait=False)


async def _stream_events(
    events: AsyncIterator[Segment | Recording], recording: Recording, response_format: ResponseFormat
) -> AsyncIterator[str]:
    """Yield `events` as server-sent events. The status code has already been sent, so an error is the last event."""
    formatter = SegmentFormatter(recording)
    format_segment = formatter.format_diarized if response_format == "diarized_json" else formatter.format_delta
    try:
        async for event in events:
            if payload := build_done_event(event) if isinstance(event, Recording) else format_segment(event):
                yield format_sse_event(payload)
    except ClientDisconnect:
        return
    except ApiError as error:
        yield format_sse_event(error.to_body())
    except Exception:
        log.exception("A streaming request failed.")
        yield format_sse_event(ApiError(500, INTERNAL_ERROR_MESSAGE).to_body())
