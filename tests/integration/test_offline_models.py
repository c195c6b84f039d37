"""Without a reachable hub, cached models still open and other models give an actionable error."""

import os
import socket

import pytest

from asr_ft.models.checkpoint import PretrainedFiles
from tests.support.subprocesses import run_python_checked

pytestmark = [pytest.mark.slow, pytest.mark.network, pytest.mark.xdist_group("offline-models")]
SCRIPT = """
from asr_ft.errors import UserError
from asr_ft.models.checkpoint import PretrainedFiles

print(PretrainedFiles("openai/whisper-tiny").fetch_weight_files()[0].name)
try:
    PretrainedFiles("nobody/nothing")
except UserError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def output_lines():
    PretrainedFiles("openai/whisper-tiny").fetch_weight_files()
    # The test reserves this port and does not listen on it.
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{closed_socket.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        return run_python_checked("-c", SCRIPT, env=os.environ | environment).splitlines()


def test_cached_model_opens_offline(output_lines):
    assert output_lines[0] == "model.safetensors"


def test_uncached_model_gives_one_error_line(output_lines):
    _, error_line = output_lines
    assert "Check the name and the network" in error_line
