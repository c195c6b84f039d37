"""Preparing a corpus for training: leak removal and held-out augmentation."""

import numpy as np
import pytest

from asr_ft import UserError
from asr_ft.config.compose import compose_config
from asr_ft.data.audio_loader import load_waveforms
from asr_ft.data.corpus import prepare_training_corpus, read_corpus, validate_corpus
from asr_ft.testing.synthetic import SAMPLE_RATE
from tests.support.audio import generate_sine, write_labeled_audio
from tests.support.constants import TOY_DATASET


def prepare_corpus(*overrides):
    data_config = compose_config(overrides).data
    return prepare_training_corpus(validate_corpus(read_corpus(data_config)), data_config)


def test_prepare_training_corpus_removes_renamed_copy_of_held_out_audio(tmp_path):
    write_labeled_audio(tmp_path / "calls", "a", generate_sine(1, 200), text="a", speaker="Mia")
    write_labeled_audio(tmp_path / "calls", "b", generate_sine(1, 300), text="b", speaker="Wen")
    write_labeled_audio(tmp_path / "held_out", "copy", generate_sine(1, 200), text="a", speaker="Wen")
    corpus = prepare_corpus(f"data.dir={tmp_path / 'calls'}", f"data.eval_dir={tmp_path / 'held_out'}")
    assert [recording.text for recording in corpus.train] == ["b"]
    assert [issue.kind for issue in corpus.issues] == ["shared_audio", "shared_speaker"]


def test_prepare_training_corpus_removes_audio_of_unused_test_split(tmp_path):
    for name, frequency_hz in (("train/a", 200), ("train/b", 300), ("dev/c", 400), ("test/d", 300)):
        write_labeled_audio(tmp_path / name, "clip", generate_sine(1, frequency_hz), text=name)
    corpus = prepare_corpus(f"data.dir={tmp_path}")
    assert [recording.text for recording in corpus.train] == ["train/a"]
    assert [recording.text for recording in corpus.held_out] == ["dev/c"]


@pytest.fixture(scope="module")
def augmentation_overrides(tmp_path_factory):
    """Overrides that augment one held-out recording, which has a 440 Hz tone from 2 to 3 s."""
    directory = tmp_path_factory.mktemp("held_out")
    samples = np.pad(generate_sine(1), (2 * SAMPLE_RATE, SAMPLE_RATE))
    segments = [{"start": 2, "end": 3, "text": "tone"}]
    write_labeled_audio(directory, "a", samples, segments=segments, customized_context="Mia")
    return [
        f"data.dir={TOY_DATASET / 'test'}",
        f"data.eval_dir={directory}",
        "data.eval_augment.speed=[1.2,1.6]",
        "data.eval_augment.snr_db=30",
        "data.eval_augment.non_speech=0.5",
    ]


@pytest.fixture(scope="module")
def augmented_held_out(augmentation_overrides):
    """The augmented recording and one non-speech example."""
    return prepare_corpus(*augmentation_overrides).held_out


def test_eval_augment_rescales_times_by_speed(augmented_held_out):
    recording, _ = augmented_held_out
    (waveform,) = load_waveforms([recording], SAMPLE_RATE)
    tone_bounds_s = np.flatnonzero(np.abs(waveform) > 0.15)[[0, -1]] / SAMPLE_RATE
    assert tone_bounds_s == pytest.approx(recording.get_segment_bounds(recording.segments[0]), abs=0.005)
    assert len(waveform) / SAMPLE_RATE == pytest.approx(recording.known_duration_s, abs=1e-3)
    assert recording.known_duration_s < 3.4


def test_eval_augment_adds_noise_to_silence(augmented_held_out):
    waveform, _ = load_waveforms(augmented_held_out, SAMPLE_RATE)
    assert waveform[: SAMPLE_RATE // 2].any()


def test_eval_augment_non_speech_example_keeps_only_the_context(augmented_held_out):
    _, example = augmented_held_out
    (waveform,) = load_waveforms([example], SAMPLE_RATE)
    assert example.text == ""
    assert example.context == ("Mia",)
    assert np.abs(np.fft.rfft(waveform[2 * SAMPLE_RATE : 3 * SAMPLE_RATE]))[440] < 100


def test_eval_augment_is_deterministic(augmented_held_out, augmentation_overrides):
    assert prepare_corpus(*augmentation_overrides).held_out == augmented_held_out


def test_eval_augment_depends_on_seed(augmented_held_out, augmentation_overrides):
    assert prepare_corpus(*augmentation_overrides, "data.seed=1").held_out != augmented_held_out


@pytest.mark.parametrize("path", ["data/trian", "./dta/train", "dta/train.csv"])
def test_read_corpus_does_not_query_hub_for_mistyped_path(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(UserError, match=r"no such file or directory\. Check the path\.$"):
        prepare_corpus(f"data.dir={path}")
