"""Cutting recordings into Whisper's training windows, and validating the length of their labels."""

import pytest

from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.readers import read_recordings
from tests.support.audio import generate_sine, write_labeled_audio


def create_windows(model, directory, duration_s, **label):
    write_labeled_audio(directory, "a", generate_sine(duration_s), **label)
    return model.create_windows(resolve_durations(read_recordings([directory])))


def make_segment_labels(*rows):
    return [{"start": start_s, "end": end_s, "text": text} for start_s, end_s, text in rows]


@pytest.fixture
def overlong_label_directory(tmp_path):
    write_labeled_audio(tmp_path / "data", "overlong", generate_sine(20), text="好" * 200)
    return tmp_path / "data"


def test_create_windows_merges_overlapping_segments(whisper_model, tmp_path):
    segments = make_segment_labels((1, 5, "the valve"), (2, 3, "and"))
    (window,) = create_windows(whisper_model, tmp_path, 6, segments=segments)
    assert [segment.text for segment in window.segments] == ["the valve and"]


def test_create_windows_drops_sound_tags(whisper_model, tmp_path):
    segments = make_segment_labels((0, 2, "review"), (2, 3, "[Silence]"))
    (window,) = create_windows(whisper_model, tmp_path, 3, segments=segments)
    assert window.text == "review"


def test_create_windows_splits_a_long_segment_without_losing_text(whisper_model, tmp_path):
    long_text = "今天天气很好，" * 12 + " ".join(["we can close that item."] * 12)
    segments = make_segment_labels((1, 5, "the valve"), (2, 3, "and"), (6, 95, long_text), (97, 99, "review"))
    windows = create_windows(whisper_model, tmp_path, 100, segments=segments)
    assert max(window.known_duration_s for window in windows) <= 30
    expected_text = "".join(segment["text"] for segment in segments)
    assert "".join(window.text for window in windows).replace(" ", "") == expected_text.replace(" ", "")


def test_create_windows_retains_transcript_terms_of_an_oversized_context(whisper_model, tmp_path, caplog):
    context = ", ".join([*(f"term{index}" for index in range(200)), "Quillon"])
    (window,) = create_windows(whisper_model, tmp_path, 2, text="the Quillon valve", customized_context=context)
    assert window.context[-1] == "Quillon"
    assert 10 < len(window.context) < 200
    assert "exceeds Whisper's prompt" in caplog.text


def test_train_rejects_an_overlong_label_before_creating_the_run(cli, whisper, overlong_label_directory, tmp_path):
    paths = [f"model.path={whisper}", f"data.dir={overlong_label_directory}", f"output_dir={tmp_path / 'run'}"]
    assert "overlong.json: the text from 0.0 to 20.0 s takes" in cli("train", "model=whisper", *paths, fails=True)
    assert not (tmp_path / "run").exists()


def test_check_reports_an_overlong_label_only_with_a_base_model(cli, whisper, overlong_label_directory):
    cli("check", overlong_label_directory)
    assert "1 error" in cli("check", overlong_label_directory, "--base_model", whisper, fails=True)
