"""With the real VAD, non-speech produces no text and does not affect language detection."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from asr_ft import Decoding, Recording, Segment, Transcriber, UserError
from asr_ft.audio.decode import read_audio
from asr_ft.data.audio_metadata import resolve_durations, try_resolve_durations
from asr_ft.models.vibevoice.prompt import serialize_segments
from asr_ft.models.whisper.model import WhisperModel
from asr_ft.models.whisper.runner import WhisperRunner
from asr_ft.models.whisper.window_encoder import WindowEncoder
from asr_ft.testing.synthetic import SAMPLE_RATE, write_wav
from tests.support.constants import TOY_DATASET
from tests.support.generation import script_outputs
from tests.support.non_speech import generate_music, generate_noise, generate_ring_tone

SPEECH_PATH = TOY_DATASET / "test/00.opus"
SHORT_DECODING = Decoding(max_new_tokens=2)
FAMILY_NAMES = ["whisper", "vibevoice"]

pytestmark = [pytest.mark.usefixtures("real_vad"), pytest.mark.slow]


@pytest.fixture(scope="module")
def speech():
    """A waveform of 7.03 s with two sentences from 0.58 to 6.78 s."""
    return read_audio(SPEECH_PATH, SAMPLE_RATE)


@pytest.fixture(scope="module")
def whisper_tiny():
    return Transcriber("openai/whisper-tiny", device="cpu", precision="float32")


@pytest.fixture(scope="module")
def whisper_transcriber(whisper):
    return Transcriber(whisper)


@pytest.fixture(scope="module")
def vibevoice_transcriber(vibevoice):
    return Transcriber(vibevoice)


@pytest.fixture(scope="module", params=FAMILY_NAMES)
def english_transcriber(request):
    return Transcriber(request.getfixturevalue(request.param), language="en")


def write_audio(directory, *waveforms):
    path = directory / "audio.wav"
    write_wav(path, np.concatenate(waveforms))
    return path


def mock_vibevoice_output(monkeypatch, segments):
    """Make each generation request produce `segments`, and return the set that collects the requests."""
    requests = set()

    def get_token_ids(request):
        requests.add(request)
        return request.prompt_builder.encode_response(serialize_segments(segments))

    script_outputs(monkeypatch, get_token_ids)
    return requests


@pytest.mark.parametrize("duration_s", [5, 40])
@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_transcribe_does_not_decode_music(family_name, duration_s, request, tmp_path):
    transcriber = request.getfixturevalue(f"{family_name}_transcriber")
    result = transcriber.transcribe(write_audio(tmp_path, generate_music(duration_s)))
    assert result.segments == ()
    assert result.flaws == ()
    assert result.language is None
    assert result.known_duration_s == duration_s
    assert result.usage.output_tokens == 0


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_transcribe_with_vad_disabled_decodes_music(family_name, request, tmp_path, monkeypatch):
    # Any attempt to load the VAD model now fails.
    monkeypatch.delattr("asr_ft.audio.vad._load_session")
    transcriber = Transcriber(request.getfixturevalue(family_name), vad=False)
    result = transcriber.transcribe(write_audio(tmp_path, generate_music(31)), decoding=SHORT_DECODING)
    assert result.usage.output_tokens > 0


@pytest.mark.network
@pytest.mark.parametrize("intro_s", [20, 65])
def test_transcribe_starts_after_intro(whisper_tiny, speech, intro_s, tmp_path):
    result = whisper_tiny.transcribe(write_audio(tmp_path, generate_ring_tone(intro_s), speech))
    assert result.language == "en"
    assert result.text.startswith("Customers")
    assert result.segments[0].start_s == pytest.approx(intro_s + 0.58, abs=1)
    assert result.segments[-1].end_s == pytest.approx(intro_s + 6.78, abs=1)


def test_transcribe_detects_language_on_speech_only(whisper_transcriber, speech, tmp_path, monkeypatch):
    durations_s = []

    def detect_language(model, samples):
        durations_s.append(len(samples) / SAMPLE_RATE)
        return "zh"

    monkeypatch.setattr(WhisperModel, "detect_language", detect_language)
    result = whisper_transcriber.transcribe(write_audio(tmp_path, generate_music(65), speech), decoding=SHORT_DECODING)
    assert result.language == "zh"
    assert durations_s == [pytest.approx(7, abs=1)]


@pytest.mark.network
@pytest.mark.parametrize("is_confident", [True, False])
def test_whisper_discards_likely_non_speech_without_confident_vad(whisper_tiny, is_confident, monkeypatch):
    detect_language_and_no_speech = WindowEncoder.detect_language_and_no_speech

    def override_no_speech(window_encoder, sot_states):
        language_log_probs, no_speech_probabilities = detect_language_and_no_speech(window_encoder, sot_states)
        return language_log_probs, torch.full_like(no_speech_probabilities, 0.9)

    monkeypatch.setattr(WindowEncoder, "detect_language_and_no_speech", override_no_speech)
    if not is_confident:
        monkeypatch.setattr("asr_ft.audio.vad.SpeechActivity.find_confident_speech", lambda _: [])
    assert bool(whisper_tiny.transcribe(SPEECH_PATH).segments) == is_confident


@pytest.mark.network
def test_detect_closest_language_ignores_intro(whisper_tiny, speech, tmp_path):
    path = write_audio(tmp_path, generate_music(40), speech)
    assert whisper_tiny.model.detect_closest_language(resolve_durations([Recording(path)])) == "en"


@pytest.mark.network
def test_create_windows_assigns_corpus_language_to_non_speech(whisper_tiny, tmp_path):
    recordings = resolve_durations([Recording(SPEECH_PATH), Recording(write_audio(tmp_path, generate_music(5)))])
    assert [window.language for window in whisper_tiny.model.create_windows(recordings)] == ["en", "en"]


def test_vibevoice_keeps_only_sound_tags_on_music(vibevoice_transcriber, speech, tmp_path, monkeypatch):
    expected = (Segment("Customers keep asking.", 0.5, 7.0, 0), Segment("[Music]", 7.0, 12.0))
    mock_vibevoice_output(monkeypatch, [*expected, Segment("Thanks for watching.", 12.0, 17.0, 0)])
    path = write_audio(tmp_path, speech, generate_music(10))
    streamed_segments = []
    result = vibevoice_transcriber.transcribe(path, on_segment=streamed_segments.append)
    assert result.segments == expected
    assert tuple(streamed_segments) == expected


def test_vibevoice_does_not_retry_trailing_music(vibevoice_transcriber, speech, tmp_path, monkeypatch):
    requests = mock_vibevoice_output(monkeypatch, [Segment("Customers keep asking.", 0.5, 7.0, 0)])
    path = write_audio(tmp_path, speech, generate_music(20), generate_noise(5, 0.001))
    result = vibevoice_transcriber.transcribe(path)
    assert len(requests) == 1
    assert result.flaws == ()


def test_vibevoice_flags_untranscribed_speech(vibevoice_transcriber, speech, tmp_path, monkeypatch):
    mock_vibevoice_output(monkeypatch, [])
    assert vibevoice_transcriber.transcribe(write_audio(tmp_path, speech, speech)).flaws == ("incomplete",)


@pytest.mark.parametrize("content", ["speech", "speech and music", "music"])
def test_transcribe_keeps_truncated_flag(english_transcriber, content, speech, tmp_path, monkeypatch):
    def resolve_as_truncated(recordings):
        return [replace(recording, flaws=("truncated",)) for recording in try_resolve_durations(recordings)]

    monkeypatch.setattr("asr_ft.inference.transcriber.try_resolve_durations", resolve_as_truncated)
    waveforms_by_content = {
        "speech": [speech],
        "speech and music": [speech, generate_music(30)],
        "music": [generate_music(2)],
    }
    path = write_audio(tmp_path, *waveforms_by_content[content])
    assert english_transcriber.transcribe(path, decoding=SHORT_DECODING).flaws.count("truncated") == 1


def test_transcribe_names_parameters_when_out_of_memory(whisper_transcriber, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(WhisperRunner, "prefill", raise_out_of_memory)
    with pytest.raises(UserError, match=r"ran out of memory with a batch of one\. Set `quantization`"):
        whisper_transcriber.transcribe(SPEECH_PATH)
