"""`asr-ft serve` with whisper-tiny and two adapters, called by OpenAI's client."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import openai
import pytest

from asr_ft import Transcriber
from asr_ft.audio.decode import read_audio
from asr_ft.testing import synthetic
from tests.support.adapters import write_adapter
from tests.support.constants import TOY_DATASET
from tests.support.openai_schemas import fetch_validated_events, fetch_validated_result

pytestmark = [pytest.mark.slow, pytest.mark.network, pytest.mark.xdist_group("serving")]

API_KEY = "test-api-key"
BASE_MODEL = "openai/whisper-tiny"
ADAPTER_NAMES = ["first", "second"]
MODEL_NAMES = [*ADAPTER_NAMES, "base"]
CLIP_COUNT = 2
CLIP_DURATION_S = 3
PROTECTED_ROUTES = ["/", "/config", "/v1/models"]
UPLOAD_ROUTES = ["/v1/audio/transcriptions", "/gradio_api/upload"]
PLAYLIST_TEMPLATES = {
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:5,\n{location}\n#EXT-X-ENDLIST\n",
    "ffconcat": "ffconcat version 1.0\nfile '{location}'\n",
}


@pytest.fixture(scope="module")
def adapter_paths(tmp_path_factory):
    """The directory of each adapter by name. Their weights are large enough to change the transcripts."""
    from huggingface_hub import snapshot_download

    model_path = snapshot_download(BASE_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    paths = {name: tmp_path_factory.mktemp(name) for name in ADAPTER_NAMES}
    for seed, path in enumerate(paths.values()):
        write_adapter(path, model_path, seed=seed, strength=0.05)
    return paths


@pytest.fixture(scope="module")
def clip_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    paths = []
    for index, source_path in enumerate(sorted(TOY_DATASET.glob("test/*.opus"))[:CLIP_COUNT]):
        paths.append(directory / f"{index}.wav")
        synthetic.write_wav(
            paths[-1], read_audio(source_path, synthetic.SAMPLE_RATE)[: CLIP_DURATION_S * synthetic.SAMPLE_RATE]
        )
    return paths


@pytest.fixture(scope="module")
def server_url(adapter_paths, tmp_path_factory):
    """The URL of a running server. The teardown checks that SIGTERM removes its upload directory."""
    adapter_specs = [f"{name}={path}" for name, path in adapter_paths.items()]
    options = ["--language", "en", "--precision", "float32", "--port", "0", "--max_upload_mb", "8"]
    command = [sys.executable, "-m", "asr_ft", "serve", "--lora_path", *adapter_specs, *options]
    temporary_directory = tmp_path_factory.mktemp("server")
    environment = os.environ | {"ASR_FT_API_KEY": API_KEY, "TMPDIR": str(temporary_directory)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        yield server.stdout.readline().strip()
        server.terminate()
    assert not list(temporary_directory.glob("asr_ft-*"))


@pytest.fixture(scope="module")
def openai_client(server_url):
    return openai.OpenAI(base_url=f"{server_url}/v1", api_key=API_KEY, max_retries=0)


@pytest.fixture(scope="module")
def http_client(server_url):
    headers = {"Authorization": f"Bearer {API_KEY}", "Connection": "close"}
    with httpx.Client(base_url=server_url, headers=headers, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def expected_results(adapter_paths, clip_paths):
    """The result for each model name and clip, from a separate `Transcriber` that never switches adapters."""
    results = {}
    for name in MODEL_NAMES:
        transcriber = Transcriber(BASE_MODEL, adapter_paths.get(name), language="en", precision="float32")
        for path in clip_paths:
            results[name, path] = transcriber.transcribe(path)
    assert len({result.text for result in results.values()}) == len(results)
    return results


@pytest.fixture
def base_result(expected_results, clip_paths):
    return expected_results["base", clip_paths[0]]


@pytest.fixture
def request_transcription(openai_client, clip_paths):
    """A function that transcribes the first clip with the base model, unless its `fields` override them."""

    def send_request(**fields):
        return openai_client.audio.transcriptions.create(**({"model": "base", "file": clip_paths[0]} | fields))

    return send_request


def test_server_listens_on_loopback_by_default(server_url):
    assert server_url.startswith("http://127.0.0.1:")


def test_api_lists_every_model(openai_client):
    assert [model.id for model in openai_client.models.list()] == MODEL_NAMES


def test_api_applies_the_requested_adapter_to_concurrent_requests(request_transcription, expected_results):
    keys = list(expected_results) * 2
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(request_transcription, model=name, file=path) for name, path in keys]
    assert [future.result().text for future in futures] == [expected_results[key].text for key in keys]


def test_api_returns_plain_text(request_transcription, base_result):
    assert request_transcription(response_format="text").strip() == base_result.text


@pytest.mark.parametrize(("response_format", "prefix"), [("srt", "1\n00:00:0"), ("vtt", "WEBVTT\n\n00:00:0")])
def test_api_returns_subtitles(request_transcription, response_format, prefix):
    assert request_transcription(response_format=response_format).startswith(prefix)


@pytest.mark.parametrize("response_format", ["verbose_json", "diarized_json"])
def test_api_returns_segments(openai_client, clip_paths, base_result, response_format):
    segments = fetch_validated_result(openai_client, response_format, model="base", file=clip_paths[0]).segments
    expected = [(segment.text, segment.end_s) for segment in base_result.segments]
    assert [(segment.text, segment.end) for segment in segments] == expected


def test_api_streams_deltas_that_concatenate_to_the_transcript(openai_client, clip_paths, base_result):
    *delta_events, done_event = fetch_validated_events(openai_client, model="base", file=clip_paths[0])
    assert "".join(event.delta for event in delta_events) == done_event.text == base_result.text


def test_api_streams_diarized_segments(request_transcription, base_result):
    events = request_transcription(stream=True, response_format="diarized_json")
    assert next(iter(events)).end == base_result.segments[0].end_s


@pytest.mark.parametrize("fields", [{"prompt": "Quillon, Marrowgate"}, {"keywords": ["Quillon", "Marrowgate"]}])
def test_api_passes_hotwords_as_context(request_transcription, base_result, fields):
    assert request_transcription(**fields).usage.input_tokens > base_result.usage.prompt_tokens


def test_api_returns_the_generation_details(request_transcription, base_result):
    segment = request_transcription(response_format="verbose_json").segments[0]
    expected = base_result.segments[0].generation
    assert tuple(segment.tokens) == expected.token_ids
    assert segment.avg_logprob == pytest.approx(expected.mean_log_prob, abs=1e-3)


def test_api_reports_the_language_code(openai_client, clip_paths):
    result = fetch_validated_result(openai_client, "json", model="base", file=clip_paths[0], languages=["English"])
    assert [language.code for language in result.languages] == ["en"]


def test_api_samples_greedily_at_a_subnormal_temperature(request_transcription, base_result):
    assert request_transcription(temperature=1e-40).text == base_result.text


@pytest.mark.parametrize(
    ("fields", "error_class", "message"),
    [
        ({"model": "whisper-1"}, openai.NotFoundError, "Choose from base, first, second"),
        ({"file": ("../a.wav", b"no audio")}, openai.BadRequestError, "- ../a.wav: cannot be read as audio"),
        ({"model": "first", "language": "xx"}, openai.BadRequestError, "language xx"),
        ({"languages": ["xx"]}, openai.BadRequestError, "language xx"),
        ({"temperature": 7}, openai.BadRequestError, "temperature=7"),
        ({"timestamp_granularities": ["word"]}, openai.BadRequestError, "segment"),
    ],
)
def test_api_reports_an_invalid_request_as_an_openai_error(request_transcription, fields, error_class, message):
    with pytest.raises(error_class, match=message):
        request_transcription(**fields)


def test_server_names_an_invalid_field_of_the_web_ui(http_client):
    response = http_client.post("/ui/run", json={"temperature": "warm"})
    assert response.status_code == 400
    assert "temperature: " in response.json()["error"]["message"]


@pytest.mark.parametrize("route", PROTECTED_ROUTES)
def test_middleware_rejects_an_invalid_api_key(http_client, route):
    assert http_client.get(route, auth=("", "invalid")).status_code == 401


@pytest.mark.parametrize("route", PROTECTED_ROUTES)
@pytest.mark.parametrize("basic_auth", [None, ("user", API_KEY)], ids=["bearer", "basic"])
def test_middleware_accepts_the_api_key(http_client, route, basic_auth):
    assert http_client.get(route, auth=basic_auth).status_code == 200


def test_middleware_rejects_a_cross_origin_request(http_client):
    assert http_client.get("/v1/models", headers={"Origin": "http://example.test"}).status_code == 403


@pytest.mark.parametrize("route", UPLOAD_ROUTES)
def test_middleware_accepts_a_body_within_the_upload_limit(http_client, route):
    assert http_client.post(route, content=b"", headers={"Content-Length": "0"}).status_code != 413


@pytest.mark.parametrize("route", UPLOAD_ROUTES)
def test_middleware_limits_a_body_without_content_length(server_url, route):
    part_header = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
    headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "multipart/form-data; boundary=x"}
    chunks = iter([part_header, bytes(8_100_000)])
    assert httpx.post(server_url + route, content=chunks, headers=headers, timeout=60).status_code == 413


@pytest.fixture(params=["url", "path"])
def forbidden_location(request, clip_paths):
    """A URL or a path that the server must not open. The teardown checks that the URL received no request."""
    if request.param == "path":
        yield str(clip_paths[0])
        return
    requested_paths = []

    class RequestRecorder(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), RequestRecorder) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a.wav"
        server.shutdown()
    assert not requested_paths


@pytest.mark.parametrize("template", PLAYLIST_TEMPLATES.values(), ids=PLAYLIST_TEMPLATES)
def test_api_does_not_open_the_entries_of_a_playlist(request_transcription, forbidden_location, template):
    playlist = template.format(location=forbidden_location)
    with pytest.raises(openai.BadRequestError, match="cannot be read as audio"):
        request_transcription(file=("a.m3u8", playlist.encode()))


def test_middleware_rejects_a_gradio_input_that_is_not_an_upload(http_client, forbidden_location):
    inputs = [{"path": forbidden_location, "meta": {"_type": "gradio.FileData"}}]
    assert http_client.post("/gradio_api/queue/join", json={"data": inputs, "fn_index": 0}).status_code == 400


@pytest.mark.parametrize("endpoint", ["file", "proxy"])
def test_middleware_rejects_a_download_that_is_not_an_upload(http_client, forbidden_location, endpoint):
    assert http_client.get(f"/gradio_api/{endpoint}={forbidden_location}").status_code == 404
