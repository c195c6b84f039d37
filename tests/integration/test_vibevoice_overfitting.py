"""A tiny VibeVoice overfits three recordings in two processes, and every inference path reproduces their labels.

The recordings have equal durations and no context, so only their audio distinguishes them.
"""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from transformers import AutoProcessor, VibeVoiceAsrForConditionalGeneration

from asr_ft import Segment, Transcriber
from asr_ft.audio.decode import read_audio
from asr_ft.data.readers import read_recordings
from asr_ft.models.speech_llm.runner import SpeechLLMRunner
from asr_ft.models.vibevoice.prompt import EOS_TOKEN, SAMPLE_RATE
from asr_ft.models.whisper.request import WhisperRequest
from tests.support.audio import generate_sine, write_labeled_audio
from tests.support.constants import ROOT
from tests.support.generation import script_outputs
from tests.support.subprocesses import run_python_checked

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vibevoice-overfitting")]


def make_label(speaker, start_s, end_s, text):
    return {"speaker": speaker, "start": start_s, "end": end_s, "text": text}


FREQUENCIES_HZ = {"low": (220, 330), "high": (3000, 900), "mixed": (900, 5000)}
LABELS = {
    "low": [make_label(0, 0.0, 0.9, "the valve ships"), make_label(1, 1.1, 2.0, "on friday")],
    "high": [make_label(0, 0.2, 1.8, "we can close that item")],
    "mixed": [
        make_label(0, 0.1, 0.5, "after review"),
        make_label(1, 0.6, 1.2, "你好"),
        make_label(0, 1.3, 1.9, "and the item"),
    ],
}


def run_script(script_path, *arguments):
    """Run a top-level script in this process, which saves the imports of a new interpreter."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(sys, "argv", [script_path, *map(str, arguments)])
        runpy.run_path(str(ROOT / script_path), run_name="__main__")
    assert exit_info.value.code == 0


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for name, frequencies_hz in FREQUENCIES_HZ.items():
        waveform = np.concatenate([generate_sine(1, frequency_hz) for frequency_hz in frequencies_hz])
        write_labeled_audio(directory, name, waveform, segments=LABELS[name])
    return directory


@pytest.fixture(scope="module")
def run_directory(vibevoice, data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("overfitting") / "run"
    paths = [f"model.path={vibevoice}", f"data.dir={data_directory}", f"output_dir={directory}"]
    overrides = ["lora.r=32", "trainer.learning_rate=3e-3", "trainer.num_train_epochs=400"]
    run_python_checked("train.py", *paths, *overrides, "trainer.use_cpu=true", "model.precision=float32", processes=2)
    return directory


@pytest.fixture(scope="module")
def export_directory(run_directory):
    directory = run_directory.parent / "merged"
    run_script("scripts/merge_lora.py", "--lora_path", run_directory, "--output_dir", directory)
    return directory


@pytest.fixture(scope="module")
def processor(export_directory):
    return AutoProcessor.from_pretrained(export_directory)


@pytest.fixture(scope="module")
def upstream_output_ids(export_directory, processor, data_directory):
    """The tokens that transformers generates with the export for the recording "mixed"."""
    module = VibeVoiceAsrForConditionalGeneration.from_pretrained(export_directory)
    inputs = processor.apply_transcription_request(read_audio(data_directory / "mixed.wav", SAMPLE_RATE))
    return module.generate(**inputs, sample=False, max_new_tokens=300)[0, inputs.input_ids.shape[1] :]


def test_infer_lora_script_prints_labels(vibevoice, run_directory, data_directory, capsys):
    model_arguments = ["--base_model", vibevoice, "--lora_path", run_directory]
    run_script("infer_lora.py", *model_arguments, "--audio_file", data_directory / "low.wav")
    expected = "[00:00.00 - 00:00.90] Speaker 0: the valve ships\n[00:01.10 - 00:02.00] Speaker 1: on friday\n"
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize("flag", ["--lora_path", "--base_model"])
def test_transcribe_reproduces_labels(cli, flag, run_directory, export_directory, data_directory):
    model_directory = run_directory if flag == "--lora_path" else export_directory
    results = json.loads(cli("transcribe", flag, model_directory, "--audio_dir", data_directory, "--format", "json"))
    assert {Path(result["audio_path"]).stem: result["segments"] for result in results} == LABELS


def test_evaluate_reports_no_word_errors(cli, run_directory, data_directory):
    scores = json.loads(cli("evaluate", "--lora_path", run_directory, "--data", data_directory, "--json"))
    assert scores["wer"]["errors"] == 0


def test_longer_prompt_in_batch_does_not_change_other_transcripts(run_directory, data_directory):
    recordings = read_recordings([data_directory])
    longer_recording = replace(recordings[0], context=("a context that makes this prompt longer",))
    transcriber = Transcriber(lora_path=run_directory, precision="float32")
    *results, _ = transcriber.transcribe_many([*recordings, longer_recording])
    assert [result.segments for result in results] == [recording.segments for recording in recordings]


@pytest.fixture
def transcribe_with_drafts(run_directory, data_directory, monkeypatch):
    """Return a function that gives the tokens of every segment, and the total number of decode passes."""
    decode = Mock(side_effect=SpeechLLMRunner.decode)
    monkeypatch.setattr(SpeechLLMRunner, "decode", lambda *arguments: decode(*arguments))

    def transcribe(**options):
        decode.reset_mock()
        transcriber = Transcriber(lora_path=run_directory, precision="float32", vad=False, **options)
        results = transcriber.transcribe_many(read_recordings([data_directory]), batch_size=1)
        return [segment.generation.token_ids for result in results for segment in result.segments], decode.call_count

    return transcribe


def test_drafts_give_identical_tokens_in_fewer_passes(transcribe_with_drafts, whisper, data_directory, monkeypatch):
    """The random draft model cannot transcribe, so its output is scripted to be the label."""
    waveforms = {name: read_audio(data_directory / f"{name}.wav", 16_000) for name in LABELS}

    def get_draft_ids(request):
        name = min(waveforms, key=lambda name: np.abs(waveforms[name] - request.window.samples).mean())
        segments = [Segment(label["text"], label["start"], label["end"]) for label in LABELS[name]]
        return request.prompt_builder.encode_target(segments, timestamps=True)

    script_outputs(monkeypatch, get_draft_ids, WhisperRequest)
    schema_tokens, schema_pass_count = transcribe_with_drafts()
    draft_model_tokens, draft_model_pass_count = transcribe_with_drafts(draft_model=whisper)
    monkeypatch.setattr("asr_ft.models.speech_llm.runner.MAX_DRAFT_TOKENS", 0)
    expected_tokens, plain_pass_count = transcribe_with_drafts()
    assert len(expected_tokens) == sum(map(len, LABELS.values()))
    assert schema_tokens == draft_model_tokens == expected_tokens
    assert draft_model_pass_count < schema_pass_count < plain_pass_count


def test_wrong_draft_model_does_not_change_the_scores(cli, run_directory, whisper, data_directory):
    arguments = ["--lora_path", run_directory, "--data", data_directory, "--draft_model", whisper, "--json"]
    assert json.loads(cli("evaluate", *arguments))["wer"]["errors"] == 0


def test_upstream_generation_stops_at_eos_token(processor, upstream_output_ids):
    assert upstream_output_ids[-1] == processor.tokenizer.convert_tokens_to_ids(EOS_TOKEN)


def test_upstream_generation_reproduces_label_text(processor, upstream_output_ids):
    text = processor.decode(upstream_output_ids, return_format="transcription_only")
    assert text == "after review 你好 and the item"
