"""The exit status of `asr-ft transcribe`, and what its output directory treats as the same job."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from asr_ft import Segment
from asr_ft.models.whisper.long_form import WhisperTask
from asr_ft.testing.synthetic import write_wav
from tests.support.audio import generate_sine
from tests.support.generation import script_outputs


@pytest.fixture
def command(whisper, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(whisper, "model")
    shutil.copy(corpus / "3.wav", "call.wav")
    options = ["--output_dir", "out", "--max_new_tokens", "8", "--no_vad"]
    return ["transcribe", "--base_model", "model", "--audio_file", "call.wav", *options]


@pytest.fixture
def incomplete_results(monkeypatch):
    monkeypatch.setattr(WhisperTask, "build_next_request", lambda _: None)
    monkeypatch.setattr(WhisperTask, "build_result", lambda task: replace(task.recording, flaws=("incomplete",)))


@pytest.mark.parametrize("option", [("--padding", "exact"), ("--precision", "bfloat16"), ("--quantization", "4bit")])
def test_output_directory_refuses_another_numeric_setting(cli, command, incomplete_results, option):
    cli(*command, fails=True)
    assert f"{option[0].lstrip('-')} differs" in cli(*command, *option, fails=True)


def test_output_directory_refuses_replaced_base_weights(cli, command, incomplete_results):
    cli(*command, fails=True)
    weights = load_file("model/model.safetensors")
    weights["model.encoder.conv1.bias"] += 1
    save_file(weights, "model/model.safetensors")
    assert "base_weights differs" in cli(*command, fails=True)


def test_incomplete_transcript_fails_until_it_is_corrected(cli, command, incomplete_results, tmp_path):
    assert "transcript is incomplete" in cli(*command, fails=True)
    assert "Correct out/call.txt" in cli(*command, fails=True)
    (tmp_path / "out/call.txt").write_text("corrected")
    assert cli(*command) == ""


def test_truncated_audio_is_transcribed_and_fails(cli, command, tmp_path):
    audio_path = tmp_path / "call.wav"
    audio_path.write_bytes(audio_path.read_bytes()[:40_000])
    assert "is truncated" in cli(*command, fails=True)
    assert (tmp_path / "out/call.txt").is_file()


@pytest.fixture
def directory_command(cli, whisper, corpus, tmp_path, monkeypatch):
    """A command that has transcribed `0.wav` and failed on an unreadable `1.wav`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "audio").mkdir()
    shutil.copy(corpus / "0.wav", "audio")
    (tmp_path / "audio/1.wav").write_text("no audio")
    command = ["transcribe", "--base_model", whisper, "--audio_dir", "audio", "--output_dir", "out", "--format", "srt"]
    command += ["--max_new_tokens", "6", "--language", "en"]
    assert "1.wav: cannot be read" in cli(*command, fails=True)
    return command


def test_rerun_transcribes_only_the_missing_files(cli, directory_command, corpus, tmp_path):
    (tmp_path / "out/0.srt").write_text("corrected")
    shutil.copy(corpus / "1.wav", "audio")
    assert cli(*directory_command) == "out/1.srt\n"
    assert (tmp_path / "out/0.srt").read_text() == "corrected"


def test_rerun_refuses_another_context(cli, directory_command):
    assert "context differs" in cli(*directory_command, "--context_info", "Quillon", fails=True)


@pytest.fixture
def range_command(whisper, tmp_path):
    write_wav(tmp_path / "long.wav", generate_sine(70))
    options = ["--max_new_tokens", "6", "--language", "en", "--start_time", "0:01:02"]
    return ["transcribe", "--base_model", whisper, "--audio_file", tmp_path / "long.wav", *options]


def test_time_range_is_recorded_in_the_label(cli, range_command):
    label = json.loads(cli(*range_command, "--end_time", "64.5", "--format", "json"))
    assert label["offset"] == 62
    assert label["duration"] == 2.5


def test_text_format_counts_from_the_start_of_the_file(cli, range_command, monkeypatch):
    segments = [Segment("valve", 0.5, 1.0)]
    script_outputs(monkeypatch, lambda request: request.prompt_builder.encode_target(segments, timestamps=True))
    assert cli(*range_command, "--end_time", "64.5", "--no_vad") == "[01:02.50 - 01:03.00] valve\n"


def test_context_file_is_read_as_windows_saves_it(cli, range_command, tmp_path):
    (tmp_path / "terms.txt").write_text("梅陇\r\nQuillon\r\n", encoding="utf-8-sig")
    output = cli(*range_command, "--end_time", "64.5", "--context_file", tmp_path / "terms.txt", "--format", "json")
    assert json.loads(output)["customized_context"] == ["梅陇", "Quillon"]


@pytest.mark.parametrize(
    ("end_time", "message"), [("3", "3 s, is not after the start time, 62 s"), ("soon", "--end_time soon")]
)
def test_invalid_end_time_is_rejected(cli, range_command, end_time, message):
    assert message in cli(*range_command, "--end_time", end_time, fails=True)
