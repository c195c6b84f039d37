"""Whisper's long-form transcription: the windows that it decodes, and their prompts."""

import numpy as np
import pytest

from asr_ft import Segment, Transcriber
from asr_ft.audio import vad
from asr_ft.testing import synthetic
from tests.support.audio import generate_sine
from tests.support.generation import script_outputs
from tests.support.mock_vad import accept_all_frames

pytestmark = pytest.mark.xdist_group("whisper-seek-loop")


@pytest.fixture(scope="module")
def transcriber(whisper):
    return Transcriber(whisper, language="en", device="cpu")


@pytest.fixture(scope="module")
def hotword_transcription(transcriber, tmp_path_factory):
    """The result for audio that is silent from 25 s to 95 s, and the context of each prompt that was encoded."""
    audio_path = tmp_path_factory.mktemp("long_silence") / "audio.wav"
    synthetic.write_wav(audio_path, np.concatenate([generate_sine(25), 0 * generate_sine(70), generate_sine(20)]))
    prompt_builder = transcriber.model.spec.prompt_builder
    encode_prompt = prompt_builder.encode_prompt
    contexts = []

    def record_context(context, *arguments, **options):
        contexts.append(tuple(context))
        return encode_prompt(context, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vad, "compute_speech_probabilities", accept_all_frames)
        patch.setattr(prompt_builder, "encode_prompt", record_context)
        # A random model never generates the end token.
        patch.setattr(prompt_builder, "max_length", 24)
        result = transcriber.transcribe(audio_path, "valve")
    return result, contexts


@pytest.mark.slow
def test_seek_loop_prompts_every_window_with_hotwords(hotword_transcription):
    """Contextual biasing also decodes each window without the hotwords."""
    _, contexts = hotword_transcription
    assert len(contexts) > 2
    assert contexts == [("valve",), ()] * (len(contexts) // 2)


@pytest.mark.slow
def test_seek_loop_skips_silent_windows(hotword_transcription):
    result, _ = hotword_transcription
    assert result.known_duration_s == 115
    assert result.segments
    assert not any(32 < segment.start_s < 66 for segment in result.segments)


def test_seek_loop_halves_window_whose_first_segment_loops(transcriber, tmp_path, monkeypatch):
    synthetic.write_wav(tmp_path / "audio.wav", generate_sine(20))
    prompt_builder = transcriber.model.spec.prompt_builder

    def loop_in_long_window(request):
        duration_s = len(request.window.samples) / synthetic.SAMPLE_RATE
        # The loop never reaches the closing timestamp.
        text = "the valve " * 99 if duration_s > 15 else "the valve"
        return prompt_builder.encode_target([Segment(text, 0, min(int(duration_s), 10))], timestamps=True)

    script_outputs(monkeypatch, loop_in_long_window)
    result = transcriber.transcribe(tmp_path / "audio.wav")
    assert result.segments == (Segment("the valve", 0, 10), Segment("the valve", 10, 20))
    assert result.flaws == ("loop",)


def test_repeated_segments_are_not_streamed(transcriber, tmp_path, monkeypatch):
    synthetic.write_wav(tmp_path / "audio.wav", generate_sine(3))
    texts = ["we can", "close that", *["the valve"] * 40]
    segments = [Segment(text, index, index + 1) for index, text in enumerate(texts)]
    script_outputs(monkeypatch, lambda request: request.prompt_builder.encode_target(segments, timestamps=True))
    streamed_segments = []
    result = transcriber.transcribe(tmp_path / "audio.wav", on_segment=streamed_segments.append)
    assert streamed_segments == list(result.segments) == segments[:3]
    assert result.flaws == ("loop",)
