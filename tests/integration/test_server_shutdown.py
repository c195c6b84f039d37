"""SIGTERM and Ctrl-C stop an `asr-ft serve` process that has unfinished requests."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import pytest

from asr_ft.audio.decode import read_audio
from asr_ft.testing import synthetic
from tests.support.constants import TOY_DATASET
from tests.support.polling import TIMEOUT_S, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.network, pytest.mark.xdist_group("server_shutdown")]

# The long recording is still running when each scenario ends.
DURATIONS_S = {"short": 5, "long": 1800}
STALLED_UPLOAD_TEMPLATE = (
    "POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n"
    "Content-Type: multipart/form-data; boundary=x\r\n\r\n"
    '--x\r\nContent-Disposition: form-data; name="files"; filename="a.wav"\r\n\r\nRIFF'
)
IDLE_REQUESTS = [
    STALLED_UPLOAD_TEMPLATE.format(route="/v1/audio/transcriptions"),
    STALLED_UPLOAD_TEMPLATE.format(route="/gradio_api/upload"),
]


class ServerProcess:
    """A server with whisper-tiny, and a client whose requests run in background threads."""

    def __init__(self, process, pool, temporary_directory, log_path):
        self.process = process
        self.pool = pool
        self.temporary_directory = temporary_directory
        self.log_path = log_path
        self.url = httpx.URL(process.stdout.readline().strip())
        assert self.url.port, log_path.read_text()
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=TIMEOUT_S)

    def get_health(self):
        return httpx.get(self.url.join("/health"), timeout=TIMEOUT_S)

    def transcribe(self, path, stream=False):
        response = self.client.audio.transcriptions.create(model="base", file=path, stream=stream)
        return list(response) if stream else response

    def start_request(self, path, stream=False):
        return self.pool.submit(self.transcribe, path, stream)

    def count_jobs(self):
        health = self.get_health().json()
        return health["queued"] + health["running"]

    def wait_for_exit(self):
        """Return the exit code, the log and the temporary files that remain."""
        exit_code = self.process.wait(TIMEOUT_S)
        remaining_paths = [path for path in self.temporary_directory.rglob("*") if path.is_file()]
        return SimpleNamespace(exit_code=exit_code, log=self.log_path.read_text(), remaining_paths=remaining_paths)


@contextmanager
def start_server(directory, drain_timeout_s):
    temporary_directory = directory / "tmp"
    temporary_directory.mkdir()
    log_path = directory / "server.log"
    options = ["--base_model", "openai/whisper-tiny", "--language", "en", "--precision", "float32", "--port", "0"]
    command = [sys.executable, "-m", "asr_ft", "serve", *options, "--drain_timeout_s", str(drain_timeout_s)]
    environment = os.environ | {"ASR_FT_API_KEY": "", "TMPDIR": str(temporary_directory)}
    with (
        log_path.open("w") as log_file,
        ThreadPoolExecutor(4) as pool,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log_file, text=True, env=environment) as process,
    ):
        try:
            yield ServerProcess(process, pool, temporary_directory, log_path)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def audio_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audio")
    speech = read_audio(min(TOY_DATASET.glob("test/*.opus")), synthetic.SAMPLE_RATE)
    paths = {name: directory / f"{name}.wav" for name in DURATIONS_S}
    for name, path in paths.items():
        synthetic.write_wav(path, np.resize(speech, DURATIONS_S[name] * synthetic.SAMPLE_RATE))
    return paths


@pytest.fixture(scope="module")
def interrupted_drain(audio_paths, tmp_path_factory):
    """SIGTERM starts a drain that has no effective timeout. Ctrl-C ends it after the short request has finished."""
    with start_server(tmp_path_factory.mktemp("server"), drain_timeout_s=3600) as server:
        # A stream's response starts when its job has been accepted.
        short_stream = server.client.audio.transcriptions.create(model="base", file=audio_paths["short"], stream=True)
        long_stream = server.client.audio.transcriptions.create(model="base", file=audio_paths["long"], stream=True)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.get_health().status_code == 503)
        new_request_error = server.start_request(audio_paths["short"]).exception()
        short_events = list(short_stream)
        server.process.send_signal(signal.SIGINT)
        return SimpleNamespace(
            new_request_error=new_request_error,
            short_events=short_events,
            unfinished_request_error=server.pool.submit(list, long_stream).exception(),
            result=server.wait_for_exit(),
        )


@pytest.fixture(scope="module")
def expired_drain(audio_paths, tmp_path_factory):
    """Ctrl-C starts a drain that times out, while other connections are open but idle."""
    with start_server(tmp_path_factory.mktemp("server"), drain_timeout_s=0.1) as server, ExitStack() as exit_stack:
        for request_text in IDLE_REQUESTS:
            connection = exit_stack.enter_context(socket.create_connection((server.url.host, server.url.port)))
            connection.sendall(request_text.encode())
        long_request = server.start_request(audio_paths["long"])
        wait_until(server.count_jobs)
        server.process.send_signal(signal.SIGINT)
        return SimpleNamespace(unfinished_request_error=long_request.exception(), result=server.wait_for_exit())


@pytest.fixture(params=["interrupted_drain", "expired_drain"])
def shutdown_result(request):
    return request.getfixturevalue(request.param).result


def test_accepted_request_finishes_during_the_drain(interrupted_drain):
    assert interrupted_drain.short_events[-1].type == "transcript.text.done"


def test_new_request_is_a_503_during_the_drain(interrupted_drain):
    assert interrupted_drain.new_request_error.status_code == 503


def test_unfinished_stream_ends_with_an_error(interrupted_drain):
    assert interrupted_drain.unfinished_request_error.type == "service_unavailable_error"


def test_unfinished_request_is_a_503_after_the_drain_timeout(expired_drain):
    assert expired_drain.unfinished_request_error.status_code == 503


def test_server_exits_with_status_0(shutdown_result):
    assert shutdown_result.exit_code == 0, shutdown_result.log


def test_server_logs_no_traceback(shutdown_result):
    assert "Traceback" not in shutdown_result.log, shutdown_result.log


def test_server_deletes_its_uploads(shutdown_result):
    assert shutdown_result.remaining_paths == []
