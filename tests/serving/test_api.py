"""The API on a real socket, called by OpenAI's client. A fake request queue supplies the events of each job."""

import socket
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import httpx
import openai
import pytest
import uvicorn
from openai.types import AudioResponseFormat, ErrorObject, Model
from openai.types.audio.transcription_create_params import TranscriptionCreateParams

from asr_ft.data.recording import GenerationDetails, Segment, TokenUsage
from asr_ft.errors import UserError
from asr_ft.serving import api
from asr_ft.serving.middleware import SecurityMiddleware
from asr_ft.serving.request_queue import (
    InferenceError,
    QueueFullError,
    QueueStatus,
    ShuttingDownError,
    TranscriptionJob,
)
from asr_ft.testing import synthetic
from tests.support.audio import generate_sine
from tests.support.openai_schemas import (
    RESPONSE_TYPES,
    fetch_validated_events,
    fetch_validated_result,
    validate_strictly,
)
from tests.support.polling import TIMEOUT_S, wait_until

API_KEY = "test-api-key"
MAX_UPLOAD_BYTES = 500_000
ROUTE = "/v1/audio/transcriptions"
# The default size of the thread pool that FastAPI shares between requests is 40.
WAITING_REQUEST_COUNT = 45
GENERATION = GenerationDetails(token_ids=(7, 8, 9), mean_log_prob=-0.25, temperature=0.2, no_speech_prob=0.125)
SEGMENTS = (
    Segment("Hello there.", 0.0, 0.25, speaker=3, generation=GENERATION),
    Segment("你好", 0.25, 0.5, speaker=0, generation=GENERATION),
    Segment("世界", 0.5, 1.0, speaker=3, generation=GENERATION),
)
CLIENT_PARAMETERS = sorted(
    {name for variant in get_args(TranscriptionCreateParams) for name in variant.__annotations__}
)
# Each parameter has a request that uses it, and a predicate on the job and the response that shows its effect.
HONORED_PARAMETERS = {
    "chunking_strategy": ({"chunking_strategy": "auto"}, lambda job, response: response.text),
    "file": ({}, lambda job, response: job.recording.duration_s == 1),
    "keywords": ({"keywords": ["Quillon"]}, lambda job, response: job.recording.context == ("Quillon",)),
    "language": ({"language": "de"}, lambda job, response: job.recording.language == "de"),
    "languages": ({"languages": ["de"]}, lambda job, response: job.recording.language == "de"),
    "model": ({"model": "team/tuned"}, lambda job, response: job.model_name == "team/tuned"),
    "prompt": ({"prompt": "Quillon"}, lambda job, response: job.recording.context == ("Quillon",)),
    "response_format": ({"response_format": "vtt"}, lambda job, response: response.startswith("WEBVTT")),
    "stream": ({"stream": True}, lambda job, response: list(response)[-1].type == "transcript.text.done"),
    "temperature": ({"temperature": 0.5}, lambda job, response: job.decoding.temperature == 0.5),
    "timestamp_granularities": (
        {"timestamp_granularities": ["segment"], "response_format": "verbose_json"},
        lambda job, response: response.segments[0].end == 0.25,
    ),
}
REJECTED_PARAMETERS = {
    "include": ["logprobs"],
    "known_speaker_names": ["agent"],
    "known_speaker_references": ["data:audio/wav;base64,AAAA"],
}


class FakeRequestQueue:
    """Complete each job with `segments` and `job_error` or a result. While `is_paused`, jobs receive no events."""

    model_names = ("team/tuned", "base")

    def __init__(self):
        self.reset()

    def reset(self):
        self.transcriber = SimpleNamespace(model=SimpleNamespace(spec=SimpleNamespace(validate_language=id)))
        self.jobs = []
        self.segments = SEGMENTS
        self.submit_error = None
        self.job_error = None
        self.is_paused = False
        self.status = QueueStatus(queued_count=2, running_count=1, is_accepting=True)

    def get_status(self):
        return self.status

    def submit(self, model_name, recording, decoding):
        if self.submit_error:
            raise self.submit_error
        job = TranscriptionJob(model_name, recording, decoding)
        if not self.is_paused:
            self.complete_job(job)
        self.jobs.append(job)
        return job

    def complete_job(self, job):
        result = replace(job.recording, segments=self.segments, usage=TokenUsage(4, 9), flaws=("loop",))
        for event in (*self.segments, self.job_error or result):
            job.events.put(event)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    request_queue = FakeRequestQueue()
    upload_directory = tmp_path_factory.mktemp("uploads")
    app = SecurityMiddleware(api.create_api(request_queue), "127.0.0.1", API_KEY, MAX_UPLOAD_BYTES, upload_directory)
    uvicorn_server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=uvicorn_server.run, args=([listener],))
        thread.start()
        address = listener.getsockname()
        yield SimpleNamespace(request_queue=request_queue, address=address, url=f"http://127.0.0.1:{address[1]}")
        uvicorn_server.should_exit = True
        thread.join()


@pytest.fixture(autouse=True)
def request_queue(server):
    server.request_queue.reset()
    return server.request_queue


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0, timeout=TIMEOUT_S) as client:
        yield client


@pytest.fixture(scope="module")
def http_client(server):
    with httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {API_KEY}"}) as client:
        yield client


@pytest.fixture(scope="module")
def audio_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("audio") / "tone.wav"
    synthetic.write_wav(path, generate_sine(1))
    return "meeting.wav", path.read_bytes()


@pytest.fixture
def transcribe(client, audio_file):
    def send_request(**parameters):
        return client.audio.transcriptions.create(**({"model": "base", "file": audio_file} | parameters))

    return send_request


@contextmanager
def expect_error(status_code, error_type="invalid_request_error", *, code, param=None, match=None):
    with pytest.raises(openai.APIStatusError, match=match) as error_info:
        yield
    error = error_info.value
    ErrorObject.model_validate(error.body, strict=True)
    assert (error.status_code, error.type, error.code, error.param) == (status_code, error_type, code, param)


@pytest.mark.parametrize("name", CLIENT_PARAMETERS)
def test_client_parameter_is_honored_or_rejected(transcribe, request_queue, name):
    if name in REJECTED_PARAMETERS:
        with expect_error(400, code="unsupported_parameter", param=name):
            transcribe(**{name: REJECTED_PARAMETERS[name]})
    else:
        parameters, has_effect = HONORED_PARAMETERS[name]
        response = transcribe(**parameters)
        assert has_effect(request_queue.jobs[0], response)


@pytest.mark.parametrize(
    ("parameters", "param", "code", "message"),
    [
        ({"extra_body": {"keyword": "a"}}, "keyword", "unknown_parameter", "Did you mean keywords"),
        ({"extra_body": {"options": {"a": 1}}}, "options", "unknown_parameter", "`options` is unknown"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy", "unsupported_value", "=auto"),
        ({"chunking_strategy": "none"}, "chunking_strategy", "unsupported_value", "auto"),
        ({"languages": ["de", "en"]}, "languages", "unsupported_value", "several languages"),
        ({"languages": ["de"], "language": "de"}, "languages", "invalid_value", "cannot be combined"),
        ({"response_format": "xml"}, "response_format", "unsupported_value", "xml"),
        ({"stream": True, "response_format": "srt"}, "stream", "unsupported_value", "srt cannot be streamed"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "unsupported_value", "word"),
        ({"timestamp_granularities": ["segment"]}, "timestamp_granularities", "unsupported_value", "verbose_json"),
        ({"prompt": '["a", ["b"]]'}, "prompt", "invalid_value", "not an array of strings"),
        ({"model": ""}, "model", "missing_required_parameter", "`model` is required"),
        ({"file": ("会议 1.wav", b"no audio")}, "file", "invalid_value", "- 会议 1.wav: cannot be read as audio"),
        ({"file": ("empty.wav", b"")}, "file", "invalid_value", "- empty.wav: the file is empty"),
    ],
)
def test_invalid_parameter_is_a_400_that_names_it(transcribe, parameters, param, code, message):
    with expect_error(400, code=code, param=param, match=message):
        transcribe(**parameters)


@pytest.mark.parametrize("temperature", ["nan", "inf", "-inf", "-0.1", "1e400", "7", "warm"])
def test_invalid_temperature_is_a_400(transcribe, temperature):
    with expect_error(400, code="invalid_value", param="temperature"):
        transcribe(temperature=temperature)


@pytest.mark.parametrize(
    ("request_options", "param"),
    [
        ({"json": {"model": "base"}}, "file"),
        ({"data": {"model": "base", "file": "call.mp3"}}, "file"),
        ({"data": {"model": ["base", "team/tuned"]}}, "model"),
        ({"data": {"model": "base"}, "files": {"file": b"a", "prompt": b"b"}}, "prompt"),
        ({"content": b"not multipart", "headers": {"Content-Type": "multipart/form-data; boundary=x"}}, None),
    ],
)
def test_malformed_form_is_a_400(http_client, request_options, param):
    response = http_client.post(ROUTE, **request_options)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_each_keyword_is_one_context_entry_before_the_prompt(transcribe, request_queue):
    transcribe(keywords=["Acme, Inc.", "New\nYork", " ", '["a"]'], prompt="Quillon\nA call about billing.")
    expected_context = ("Acme, Inc.", "New York", '["a"]', "Quillon", "A call about billing.")
    assert request_queue.jobs[0].recording.context == expected_context


def test_list_parameter_needs_no_brackets(http_client, audio_file, request_queue):
    http_client.post(ROUTE, data={"model": "base", "keywords": ["a", "b"]}, files={"file": audio_file})
    assert request_queue.jobs[0].recording.context == ("a", "b")


@pytest.mark.parametrize(("name", "value"), [("language", "de"), ("languages", ["de"])])
def test_language_is_rejected_by_a_model_without_language_input(transcribe, request_queue, name, value):
    request_queue.transcriber.model.spec = object()
    with expect_error(400, code="unsupported_parameter", param=name, match="no language input"):
        transcribe(**{name: value})


@pytest.mark.parametrize("response_format", get_args(AudioResponseFormat))
@pytest.mark.parametrize(
    "segments", [SEGMENTS, (Segment("No times.", generation=GENERATION),)], ids=["timed", "untimed"]
)
def test_response_matches_the_client_type(client, audio_file, request_queue, response_format, segments):
    request_queue.segments = segments
    parameters = {"model": "base", "file": audio_file, "response_format": response_format}
    if response_format in RESPONSE_TYPES:
        result = fetch_validated_result(client, **parameters)
        assert result.text.startswith(segments[0].text)
        assert result.flaws == ["loop"]
    else:
        response = client.audio.transcriptions.with_raw_response.create(**parameters)
        assert segments[0].text in response.parse()
        assert response.headers["X-Transcript-Flaws"] == "loop"


@pytest.mark.parametrize("response_format", RESPONSE_TYPES)
def test_empty_transcript_matches_the_client_type(client, audio_file, request_queue, response_format):
    request_queue.segments = ()
    assert fetch_validated_result(client, response_format, model="base", file=audio_file).text == ""


def test_verbose_segment_has_the_generation_details(transcribe):
    assert transcribe(response_format="verbose_json").segments[1].model_dump() == {
        "id": 1,
        "seek": 25,
        "start": 0.25,
        "end": 0.5,
        "text": "你好",
        "tokens": [7, 8, 9],
        "avg_logprob": -0.25,
        "temperature": 0.2,
        "no_speech_prob": 0.125,
        "compression_ratio": 6 / len(zlib.compress("你好".encode())),
    }


def test_speakers_are_lettered_in_order_of_appearance(transcribe, request_queue):
    request_queue.segments = tuple(Segment("a", 0.0, 1.0, speaker) for speaker in (*range(27, -1, -1), 27, None))
    labels = [segment.speaker for segment in transcribe(response_format="diarized_json").segments]
    assert labels == [*"ABCDEFGHIJKLMNOPQRSTUVWXYZ", "AA", "AB", "A", ""]


@pytest.mark.parametrize("response_format", ["json", "text"])
def test_stream_deltas_concatenate_to_the_transcript(client, audio_file, response_format):
    *deltas, done_event = fetch_validated_events(client, model="base", file=audio_file, response_format=response_format)
    assert len(deltas) == len(SEGMENTS)
    assert "".join(event.delta for event in deltas) == done_event.text


def test_diarized_stream_has_the_segments_of_the_diarized_response(client, audio_file):
    parameters = {"model": "base", "file": audio_file, "response_format": "diarized_json"}
    *segment_events, _ = fetch_validated_events(client, **parameters)
    segments = fetch_validated_result(client, **parameters).segments
    assert [event.model_dump() for event in segment_events] == [segment.model_dump() for segment in segments]


def test_segment_is_streamed_before_the_job_ends(transcribe, request_queue):
    request_queue.is_paused = True
    with transcribe(stream=True) as stream:
        request_queue.jobs[0].events.put(SEGMENTS[0])
        assert next(stream).delta == SEGMENTS[0].text


@pytest.mark.parametrize("name", FakeRequestQueue.model_names)
def test_model_is_retrieved_by_name(client, name):
    model = validate_strictly(Model, client.models.with_raw_response.retrieve(name).text)
    assert model.id == name
    assert model.model_dump() in [listed_model.model_dump() for listed_model in client.models.list()]


def test_retrieving_an_unknown_model_is_a_404(client):
    with expect_error(404, code="model_not_found", param="model", match="Did you mean base"):
        client.models.retrieve("bass")


def test_transcribing_with_an_unknown_model_is_a_404(transcribe):
    with expect_error(404, code="model_not_found", param="model"):
        transcribe(model="whisper-1")


def test_unknown_route_is_a_404(client):
    with expect_error(404, code="unknown_url", match="POST /v1/embeddings"):
        client.embeddings.create(model="base", input="a")


def test_invalid_api_key_is_a_401(client):
    with expect_error(401, code="invalid_api_key"):
        client.with_options(api_key="invalid").models.list()


def test_oversized_upload_is_a_413(transcribe):
    with expect_error(413, code="request_too_large"):
        transcribe(file=("large.wav", bytes(MAX_UPLOAD_BYTES)))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status_code", "error_type", "code"),
    [
        (QueueFullError("Full."), 429, "rate_limit_error", "rate_limit_exceeded"),
        (ShuttingDownError("Closed."), 503, "service_unavailable_error", "server_is_overloaded"),
        (RuntimeError("Private."), 500, "server_error", None),
    ],
)
def test_rejected_job_has_its_status_code(transcribe, request_queue, stream, error, status_code, error_type, code):
    request_queue.submit_error = error
    with expect_error(status_code, error_type, code=code, match="^(?!.*Private)"):
        transcribe(stream=stream)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "error_type", "message"),
    [
        (UserError("The context is too long."), "invalid_request_error", "too long"),
        (InferenceError("Internal error."), "server_error", "Internal error"),
        (ShuttingDownError("Closed."), "service_unavailable_error", "Closed"),
        (RuntimeError("Private."), "server_error", "See the server log"),
    ],
)
def test_failed_job_raises_in_the_client(transcribe, request_queue, stream, error, error_type, message):
    request_queue.job_error = error
    with pytest.raises(openai.APIError, match=message) as error_info:
        list(transcribe(stream=stream))
    assert error_info.value.type == error_type


def test_job_error_names_the_client_filename(transcribe, request_queue):
    request_queue.is_paused = True
    stream = transcribe(stream=True)
    (job,) = request_queue.jobs
    job.events.put(UserError(f"{job.recording.audio_path}: cannot be decoded."))
    with pytest.raises(openai.APIError, match=r"^meeting\.wav: cannot be decoded") as error_info:
        list(stream)
    assert error_info.value.param == "file"


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize(("is_accepting", "status_code"), [(True, 200), (False, 503)])
def test_health_status_code_needs_no_api_key(server, request_queue, method, is_accepting, status_code):
    request_queue.status = replace(request_queue.status, is_accepting=is_accepting)
    assert httpx.request(method, f"{server.url}/health").status_code == status_code


def test_health_reports_only_the_status_and_job_counts(http_client):
    assert http_client.get("/health").json() == {"status": "ok", "queued": 2, "running": 1}


def test_upload_is_deleted_after_the_response(transcribe, request_queue):
    transcribe()
    wait_until(lambda: not request_queue.jobs[0].recording.audio_path.parent.exists())


@pytest.fixture
def disable_polling(request_queue, monkeypatch):
    """Make a waiting request block until its job has an event, so that behavior that depends on polling fails."""
    monkeypatch.setattr("asr_ft.serving.request_queue.POLL_INTERVAL_S", None)
    yield
    for job in request_queue.jobs:
        request_queue.complete_job(job)


@contextmanager
def send_pending_request(server, http_client, audio_file, stream):
    """Yield the job of a request whose connection closes when the context exits."""
    server.request_queue.is_paused = True
    request = http_client.build_request(
        "POST", ROUTE, data={"model": "base", "stream": stream}, files={"file": audio_file}
    )
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(server.address) as connection:
        connection.sendall(f"POST {ROUTE} HTTP/1.1\r\n{headers}\r\n".encode() + request.read())
        wait_until(lambda: server.request_queue.jobs)
        yield server.request_queue.jobs[0]


@pytest.mark.usefixtures("disable_polling")
@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_cancels_the_job_without_polling(server, http_client, audio_file, stream):
    with send_pending_request(server, http_client, audio_file, stream) as job:
        assert not job.is_canceled
    wait_until(lambda: job.is_canceled)


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_deletes_the_upload(server, http_client, audio_file, stream):
    with send_pending_request(server, http_client, audio_file, stream) as job:
        assert job.recording.audio_path.exists()
    wait_until(lambda: not job.recording.audio_path.parent.exists())


@pytest.mark.usefixtures("disable_polling")
def test_waiting_requests_do_not_block_a_new_request(transcribe, request_queue):
    request_queue.is_paused = True
    with ThreadPoolExecutor(WAITING_REQUEST_COUNT) as pool:
        futures = [pool.submit(transcribe) for _ in range(WAITING_REQUEST_COUNT)]
        wait_until(lambda: len(request_queue.jobs) == WAITING_REQUEST_COUNT)
        request_queue.is_paused = False
        text = transcribe().text
        assert not any(future.done() for future in futures)
        for job in request_queue.jobs:
            request_queue.complete_job(job)
    assert {future.result().text for future in futures} == {text}


@pytest.mark.parametrize("value", ["-1", "nan", "inf"])
def test_serve_rejects_an_invalid_drain_timeout(cli, value):
    assert f"--drain_timeout_s {value}: must be" in cli("serve", f"--drain_timeout_s={value}", fails=True)
