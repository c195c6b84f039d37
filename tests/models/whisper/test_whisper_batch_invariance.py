"""A Whisper transcript does not depend on its batch."""

from dataclasses import replace

import pytest
import torch

from asr_ft import Decoding, Transcriber
from asr_ft.data.readers import read_recordings
from asr_ft.models.whisper.runner import WhisperRunner

pytestmark = pytest.mark.slow
SHORT_DECODING = Decoding(max_new_tokens=8)
CONTEXTS = [("valve", "梅陇"), (), ("The depot is in Marrowgate.", "ships")]


@pytest.fixture(scope="module", params=["auto", "sdpa", "eager"])
def transcriber(request, whisper):
    return Transcriber(whisper, language="en", precision="float32", attn_implementation=request.param, vad=False)


@pytest.fixture(scope="module")
def recordings(corpus):
    pairs = zip(read_recordings([corpus]), CONTEXTS, strict=False)
    return [replace(recording, context=context) for recording, context in pairs]


@pytest.fixture(scope="module")
def batched_results(transcriber, recordings):
    return transcriber.transcribe_many(recordings, decoding=SHORT_DECODING)


def test_transcription_with_mixed_contexts_is_batch_invariant(transcriber, recordings, batched_results):
    assert transcriber.transcribe_many(recordings, 1, SHORT_DECODING) == batched_results


def test_transcription_without_hotwords_is_greedy_in_a_mixed_batch(transcriber, recordings, batched_results):
    greedy_results = transcriber.transcribe_many(recordings, decoding=replace(SHORT_DECODING, num_beams=1))
    assert batched_results[1] == greedy_results[1]


def test_transcription_survives_out_of_memory(transcriber, recordings, batched_results, monkeypatch, caplog):
    """The error interrupts requests that have tokens, so greedy ones resume and beam searches restart."""
    decode = WhisperRunner.decode

    def decode_with_memory_limit(runner, requests):
        if len(requests) > 1 and len(requests[0].hypotheses[0].tokens) > 3:
            raise torch.OutOfMemoryError
        return decode(runner, requests)

    monkeypatch.setattr(WhisperRunner, "decode", decode_with_memory_limit)
    assert transcriber.transcribe_many(recordings, decoding=SHORT_DECODING) == batched_results
    assert "ran out of memory" in caplog.text
