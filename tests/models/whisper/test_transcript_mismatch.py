"""Forced alignment of long untimed transcripts with whisper-tiny, and the errors for text that does not match."""

import re
from dataclasses import replace

import numpy as np
import pytest

from asr_ft import Recording, Segment, Transcriber, UserError
from asr_ft.audio.decode import read_audio
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.readers import read_recordings
from asr_ft.testing import synthetic
from asr_ft.text.scripts import join_texts
from tests.support.audio import generate_sine
from tests.support.constants import TOY_DATASET

SAMPLE_RATE = 16_000
pytestmark = [pytest.mark.network, pytest.mark.slow]


@pytest.fixture(scope="module")
def tiny_model():
    return Transcriber("openai/whisper-tiny", language="en", device="cpu", precision="float32").model


@pytest.fixture(scope="module")
def dialogues():
    return resolve_durations(read_recordings([TOY_DATASET / f"test/{index:02}.json" for index in range(4)]))


@pytest.fixture(scope="module")
def recording(dialogues, tmp_path_factory):
    """The concatenated dialogues, without a label."""
    path = tmp_path_factory.mktemp("mismatch") / "talk.wav"
    synthetic.write_wav(path, np.concatenate([read_audio(dialogue.audio_path, SAMPLE_RATE) for dialogue in dialogues]))
    return resolve_durations([Recording(path)])[0]


def label_recording(recording, texts):
    return replace(recording, segments=(Segment(join_texts(texts)),))


def parse_mismatch_range(tiny_model, recording):
    with pytest.raises(UserError, match=r"the text does not match talk\.wav from") as error:
        tiny_model.create_windows([recording])
    return tuple(map(float, re.search(r"from ([\d.]+) to ([\d.]+) s", str(error.value)).groups()))


@pytest.mark.parametrize("missing_index", [0, 1, 3])
def test_create_windows_reports_range_of_missing_text(tiny_model, dialogues, recording, missing_index):
    texts = [dialogue.text for index, dialogue in enumerate(dialogues) if index != missing_index]
    start_s, end_s = parse_mismatch_range(tiny_model, label_recording(recording, texts))
    missing_start_s = sum(dialogue.known_duration_s for dialogue in dialogues[:missing_index])
    assert start_s == pytest.approx(missing_start_s, abs=5)
    assert end_s > missing_start_s + 3


def test_create_windows_reports_range_of_extra_text(tiny_model, dialogues, recording):
    extra_text = (
        "Peel the onions and fry them slowly in butter until they turn golden, then add the rice, two cups of stock "
        "and a pinch of salt, and let everything simmer under a lid."
    )
    texts = [dialogue.text for dialogue in dialogues]
    start_s, end_s = parse_mismatch_range(tiny_model, label_recording(recording, [texts[0], extra_text, *texts[1:]]))
    assert start_s - 1 < dialogues[0].known_duration_s < end_s + 1
    assert end_s < recording.known_duration_s / 2


def test_create_windows_rejects_text_of_another_recording(tiny_model, recording):
    (unrelated_recording,) = read_recordings([TOY_DATASET / "train/41.json"])
    start_s, end_s = parse_mismatch_range(tiny_model, label_recording(recording, [unrelated_recording.text]))
    assert end_s - start_s > recording.known_duration_s / 2


def test_create_windows_accepts_correct_text_of_noisy_speech(tiny_model, dialogues, recording, tmp_path):
    samples = read_audio(recording.audio_path, SAMPLE_RATE)
    noise = np.random.default_rng(0).normal(0, samples.std(), len(samples))
    synthetic.write_wav(tmp_path / "noisy.wav", (samples + noise) / 2)
    texts = [dialogue.text for dialogue in dialogues]
    noisy = label_recording(replace(recording, audio_path=tmp_path / "noisy.wav"), texts)
    assert join_texts(window.text for window in tiny_model.create_windows([noisy])) == noisy.text


def test_create_windows_assigns_no_text_to_long_non_speech(tiny_model, dialogues, tmp_path):
    first, second = (read_audio(dialogue.audio_path, SAMPLE_RATE) for dialogue in dialogues[:2])
    synthetic.write_wav(tmp_path / "talk.wav", np.concatenate([generate_sine(40), first, generate_sine(40), second]))
    texts = [dialogue.text for dialogue in dialogues[:2]]
    (recording,) = resolve_durations([Recording(tmp_path / "talk.wav")])
    windows = tiny_model.create_windows([label_recording(recording, texts)])
    assert [window.text for window in windows] == texts
