"""The routes of the web UI, without a browser."""

import io
import wave

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from asr_ft.audio.decode import read_audio
from asr_ft.serving.playback import SAMPLE_RATE
from asr_ft.serving.ui_routes import create_ui_router
from tests.support.media_files import generate_sweep, write_media
from tests.support.web_ui import ManualRequestQueue


@pytest.fixture
def audio_path(tmp_path):
    (tmp_path / "uploads").mkdir()
    return write_media(tmp_path / "uploads/a.aiff", generate_sweep(3), "pcm_s16be")


@pytest.fixture
def client(audio_path):
    app = FastAPI()
    app.include_router(create_ui_router(ManualRequestQueue(), audio_path.parent))
    return TestClient(app)


@pytest.fixture(params=["outside.aiff", "uploads/../outside.aiff", "uploads/deleted.aiff", "uploads"])
def invalid_path(request, tmp_path, audio_path):
    audio_path.copy(tmp_path / "outside.aiff")
    return tmp_path / request.param


def post_run(client, path, **fields):
    upload = {"path": str(path), "orig_name": "my file.aiff"}
    return client.post("/ui/run", json={"upload": upload, "model_name": "tuned", **fields})


@pytest.mark.parametrize(("start_s", "end_s"), [(0, 3), (0.5, 1.25), (2, 100), (50, 100)])
def test_audio_route_returns_the_samples_of_the_time_range(client, audio_path, start_s, end_s):
    response = client.get("/ui/audio", params={"path": str(audio_path), "start_s": start_s, "end_s": end_s})
    with wave.open(io.BytesIO(response.content)) as reader:
        samples = np.frombuffer(reader.readframes(reader.getnframes()), "<i2") / 32767
    expected = read_audio(audio_path, SAMPLE_RATE)[round(start_s * SAMPLE_RATE) : round(end_s * SAMPLE_RATE)]
    np.testing.assert_allclose(samples, expected, atol=1e-4)


@pytest.mark.parametrize(("first", "last"), [(0, 1), (0, ""), (40, 50), (1001, 2002), (90_000, 10**9)])
def test_audio_route_returns_a_byte_range(client, audio_path, first, last):
    parameters = {"path": str(audio_path)}
    content = client.get("/ui/audio", params=parameters).content
    response = client.get("/ui/audio", params=parameters, headers={"Range": f"bytes={first}-{last}"})
    expected = content[first : last + 1 if last else None]
    assert (response.status_code, response.content) == (206, expected)
    assert response.headers["Content-Range"] == f"bytes {first}-{first + len(expected) - 1}/{len(content)}"


def test_audio_route_rejects_a_byte_range_past_the_end(client, audio_path):
    response = client.get("/ui/audio", params={"path": str(audio_path)}, headers={"Range": "bytes=9999999-"})
    assert response.status_code == 416


def test_audio_route_reads_only_uploads(client, invalid_path):
    assert client.get("/ui/audio", params={"path": str(invalid_path)}).status_code == 404


def test_run_route_reads_only_uploads(client, invalid_path):
    response = post_run(client, invalid_path)
    assert (response.status_code, response.text) == (400, "my file.aiff is no longer on the server. Upload it again.")


def test_run_route_names_an_unreadable_file_without_its_server_path(client, audio_path):
    audio_path.write_text("no audio")
    assert post_run(client, audio_path).text.startswith("my file.aiff: cannot be read as audio")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"start_time": "0:02", "end_time": "1"}, "From 0:02, To 1: The end time, 1 s, is not after the start time"),
        ({"end_time": "1:00"}, "To 1:00: The end time, 60 s, is past the end of a.aiff"),
        ({"temperature": 0.5, "num_beams": 2}, "Temperature 0.5 cannot be combined with Beams 2. Set Temperature to 0"),
        ({"max_new_tokens": -5}, "Max new tokens -5"),
    ],
)
def test_run_route_reports_an_invalid_value_with_its_label(client, audio_path, fields, message):
    assert post_run(client, audio_path, **fields).text.startswith(message)
