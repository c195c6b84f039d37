"""Voice activity detection (VAD) with the real Silero model."""

import numpy as np
import pytest
import soxr

from asr_ft.audio.decode import read_audio
from asr_ft.audio.vad import FRAME_S, SpeechActivity, detect_speech, isolate_speech, select_language_sample
from tests.support.constants import TOY_DATASET
from tests.support.non_speech import generate_music, generate_noise, generate_ring_tone
from tests.support.subprocesses import run_python_checked

SAMPLE_RATE = 16_000


@pytest.fixture(scope="module")
def speech():
    """A waveform of 7.03 s with two sentences from 0.58 to 6.78 s."""
    return read_audio(TOY_DATASET / "test/00.opus", SAMPLE_RATE)


@pytest.mark.parametrize("generate_audio", [generate_music, generate_ring_tone, generate_noise])
def test_detect_speech_rejects_non_speech(generate_audio):
    assert not detect_speech(generate_audio(10), SAMPLE_RATE).has_speech()


SPEECH_VARIANTS = {
    "quiet": lambda samples: samples / 500,
    "short": lambda samples: samples[round(0.6 * SAMPLE_RATE) : SAMPLE_RATE],
    "telephone": lambda samples: soxr.resample(soxr.resample(samples, SAMPLE_RATE, 8000), 8000, SAMPLE_RATE),
    "quiet after music": lambda samples: np.concatenate([generate_music(20), samples / 100]),
}


@pytest.mark.parametrize("variant", SPEECH_VARIANTS)
def test_detect_speech_detects_degraded_speech(speech, variant):
    assert detect_speech(SPEECH_VARIANTS[variant](speech), SAMPLE_RATE).find_confident_speech()


def test_detect_speech_reports_times_in_seconds_at_any_sample_rate(speech):
    spans = detect_speech(soxr.resample(speech, SAMPLE_RATE, 24_000), 24_000).find_confident_speech()
    assert (spans[0][0], spans[-1][1]) == pytest.approx((0.58, 6.78), abs=0.3)


def test_speech_activity_accepts_low_probability_only_near_speech():
    probabilities = np.zeros(1000)
    probabilities[[0, 100, 900]] = [0.9, 0.4, 0.4]
    activity = SpeechActivity(probabilities)
    assert activity.has_speech(99 * FRAME_S, 102 * FRAME_S)
    assert not activity.has_speech(102 * FRAME_S)


@pytest.mark.slow
def test_detect_speech_preserves_torch_thread_count():
    script = (
        "import numpy, torch; torch.set_num_threads(3); from asr_ft.audio.vad import detect_speech; "
        "detect_speech(numpy.zeros(999, 'f4'), 16000); print(torch.get_num_threads())"
    )
    assert run_python_checked("-c", script).strip() == "3"


def test_isolate_speech_trims_both_ends(speech):
    samples = np.concatenate([generate_music(8), speech, generate_music(8)])
    isolated, offset_s = isolate_speech(samples, SAMPLE_RATE, detect_speech(samples, SAMPLE_RATE))
    assert 7.5 < offset_s < 8.58
    assert 14.78 < offset_s + len(isolated) / SAMPLE_RATE < 16


def test_isolate_speech_mutes_interlude(speech):
    samples = np.concatenate([speech, generate_music(8), speech])
    isolated, _ = isolate_speech(samples, SAMPLE_RATE, detect_speech(samples, SAMPLE_RATE))
    assert not isolated[8 * SAMPLE_RATE : 14 * SAMPLE_RATE].any()
    assert np.array_equal(isolated[-6 * SAMPLE_RATE :], samples[-6 * SAMPLE_RATE :])


def test_isolate_speech_keeps_quiet_background(speech):
    samples = np.concatenate([generate_noise(8, 0.001), speech])
    isolated, _ = isolate_speech(samples, SAMPLE_RATE, detect_speech(samples, SAMPLE_RATE))
    assert np.array_equal(isolated, samples)


def test_select_language_sample_prefers_chunk_with_most_speech(speech):
    chunks = [generate_music(5), speech[: 2 * SAMPLE_RATE], speech, speech[:SAMPLE_RATE]]
    assert np.array_equal(select_language_sample(chunks, SAMPLE_RATE, vad=True), speech)
