"""Batches of recordings through the Transcriber, on random models."""

import shutil
import weakref
from pathlib import Path

import pytest

from asr_ft import Decoding, Recording, Segment, Transcriber, UserError
from asr_ft.data.readers import read_recordings
from asr_ft.models.vibevoice.prompt import serialize_segments
from asr_ft.models.whisper.request import WhisperRequest
from asr_ft.progress import report_progress
from asr_ft.testing.synthetic import SAMPLE_RATE, write_wav
from tests.support.audio import generate_sine
from tests.support.generation import script_outputs


@pytest.mark.slow
@pytest.mark.parametrize("model_fixture", ["vibevoice", "whisper"])
def test_beam_search_does_not_depend_on_the_batch(model_fixture, corpus, request):
    transcriber = Transcriber(request.getfixturevalue(model_fixture), language="en", precision="float32")
    recordings = read_recordings([corpus])[:2]
    beam_search = Decoding(num_beams=3, max_new_tokens=8)
    batched_results = transcriber.transcribe_many(recordings, decoding=beam_search)
    assert batched_results == transcriber.transcribe_many(recordings, 1, beam_search)
    assert batched_results != transcriber.transcribe_many(recordings, decoding=Decoding(max_new_tokens=8))


def test_audio_deleted_after_probing_fails_only_its_recording(whisper, corpus, tmp_path, monkeypatch):
    recordings = [Recording(Path(shutil.copy(corpus / f"{index}.wav", tmp_path))) for index in range(3)]

    def delete_audio(*arguments):
        (tmp_path / "1.wav").unlink()
        return report_progress(*arguments)

    monkeypatch.setattr("asr_ft.inference.transcriber.report_progress", delete_audio)
    errors = {}
    transcriber = Transcriber(whisper, language="en")
    results = dict(transcriber.transcribe_each(recordings, 1, Decoding(max_new_tokens=4), on_error=errors.__setitem__))
    assert sorted(results) == [0, 2]
    assert list(errors) == [1]


def test_draft_model_is_rejected_for_whisper(whisper):
    with pytest.raises(UserError, match="cannot use drafts"):
        Transcriber(whisper, draft_model=whisper)


@pytest.mark.slow
def test_draft_transcript_of_a_long_recording_reaches_its_request(vibevoice, whisper, tmp_path, monkeypatch):
    """The draft model transcribes the recording in three chunks, whose times must be joined."""
    write_wav(tmp_path / "long.wav", generate_sine(65))
    draft_transcripts = []

    def get_token_ids(request):
        if isinstance(request, WhisperRequest):
            duration_s = len(request.window.samples) / SAMPLE_RATE
            return request.prompt_builder.encode_target([Segment("valve", 0, duration_s)], timestamps=True)
        draft_transcripts.append(request.input.draft_segments)
        return request.prompt_builder.encode_response(serialize_segments([Segment("the valve", 0.0, 65.0, 0)]))

    script_outputs(monkeypatch, get_token_ids)
    streamed_segments = []
    Transcriber(vibevoice, draft_model=whisper).transcribe(tmp_path / "long.wav", on_segment=streamed_segments.append)
    assert streamed_segments == [Segment("the valve", 0, 65, 0)]
    first_segment, second_segment, last_segment = draft_transcripts[0]
    assert second_segment.start_s == pytest.approx(first_segment.end_s, abs=0.05)
    assert last_segment.end_s == pytest.approx(65, abs=0.05)


@pytest.mark.slow
def test_abandoned_iterator_frees_its_requests(whisper, corpus, monkeypatch):
    def get_token_ids(request):
        duration_s = len(request.window.samples) / SAMPLE_RATE
        return request.prompt_builder.encode_target([Segment("a" * round(duration_s), 0, duration_s)], timestamps=True)

    script_outputs(monkeypatch, get_token_ids)
    transcriber = Transcriber(whisper, language="en")
    results = transcriber.transcribe_each(read_recordings([corpus]))
    next(results)
    decoder = transcriber.get_runners().main.decoder
    assert decoder.keys
    results.close()
    assert not decoder.keys


@pytest.mark.slow
@pytest.mark.parametrize("model_fixture", ["vibevoice", "whisper"])
def test_weights_are_freed_without_the_garbage_collector(model_fixture, corpus, request):
    transcriber = Transcriber(request.getfixturevalue(model_fixture), language="en")
    transcriber.transcribe(corpus / "0.wav", decoding=Decoding(max_new_tokens=4))
    runner_reference = weakref.ref(transcriber.get_runners().main)
    del transcriber
    assert runner_reference() is None
