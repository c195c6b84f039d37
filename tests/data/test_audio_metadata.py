"""Duration resolution reports truncated and unreadable files in the same way as validation."""

from pathlib import Path

import pytest

from asr_ft.audio.decode import read_audio
from asr_ft.data.audio_metadata import clamp_to_file_duration, probe_files, resolve_durations, try_resolve_durations
from asr_ft.data.recording import Recording, Segment, slice_recording
from asr_ft.data.validation import validate_recording
from asr_ft.errors import UserError
from tests.support.media_files import SAMPLE_RATE, generate_sweep, truncate_file, write_media

FORMATS = [
    ("a.wav", "pcm_s16le", {}),
    ("rf64.wav", "pcm_s16le", {"rf64": "always"}),
    ("a.w64", "pcm_s16le", {}),
    ("a.aiff", "pcm_s16be", {}),
    ("a.au", "pcm_s16be", {}),
    ("a.caf", "pcm_s16le", {}),
    ("a.avi", "pcm_s16le", {}),
    ("a.flac", "flac", {}),
    ("a.mp3", "libmp3lame", {}),
    ("a.m4a", "alac", {"movflags": "faststart"}),
    ("a.mka", "flac", {}),
    ("a.flv", "aac", {}),
    ("a.ogg", "flac", {}),
]


@pytest.fixture(params=FORMATS, ids=[name for name, _, _ in FORMATS])
def complete_path(request, tmp_path):
    name, codec, options = request.param
    return write_media(tmp_path / name, generate_sweep(3), codec, options=options)


@pytest.fixture
def truncated_recording(tmp_path):
    path = truncate_file(write_media(tmp_path / "a.ogg", generate_sweep(4), "flac"))
    return Recording(path, (Segment("the valve"),))


def test_try_resolve_durations_does_not_flag_a_complete_file(complete_path):
    (recording,) = try_resolve_durations([Recording(complete_path)])
    assert recording.flaws == ()


def test_try_resolve_durations_flags_a_truncated_file(complete_path):
    (recording,) = try_resolve_durations([Recording(truncate_file(complete_path))])
    assert recording.flaws == ("truncated",)


def test_try_resolve_durations_measures_the_decodable_part_of_a_truncated_file(complete_path):
    (recording,) = try_resolve_durations([Recording(truncate_file(complete_path))])
    assert round(recording.known_duration_s * SAMPLE_RATE) == len(read_audio(complete_path, SAMPLE_RATE))


def test_try_resolve_durations_flags_a_recording_once(truncated_recording):
    (recording,) = try_resolve_durations(try_resolve_durations([truncated_recording]))
    assert recording.flaws == ("truncated",)


def test_resolve_durations_rejects_a_truncated_file_with_the_validation_message(truncated_recording):
    _, (issue,) = validate_recording(truncated_recording, *probe_files([truncated_recording.audio_path]))
    with pytest.raises(UserError, match=r"a\.ogg: is truncated at .* no end page") as error:
        resolve_durations([truncated_recording])
    assert issue.message in str(error.value)


def test_resolve_durations_accepts_a_complete_file_labeled_as_truncated(tmp_path):
    path = write_media(tmp_path / "a.wav", generate_sweep(1), "pcm_s16le")
    assert resolve_durations([Recording(path, flaws=("truncated",))])[0].known_duration_s == 1


@pytest.mark.parametrize("content", [None, b"", b"no audio", b"OggS\x00\x02", b"fLaC"])
def test_try_resolve_durations_returns_the_error_of_probe_files(content, tmp_path):
    path = tmp_path / "a.ogg"
    if content is not None:
        path.write_bytes(content)
    (probe_error,) = probe_files([path])
    (resolve_error,) = try_resolve_durations([Recording(path)])
    assert isinstance(probe_error, UserError)
    assert str(probe_error) == str(resolve_error)


@pytest.mark.parametrize(
    ("start_s", "end_s", "message"),
    [
        (-1.0, None, "The start time, -1 s, is negative"),
        (62.0, 3.0, "The end time, 3 s, is not after the start time, 62 s"),
        (100.0, None, "The start time, 100 s, is past the end of a.wav, which is 13.58 s long"),
        (0.1, 20.3, "The end time, 20.3 s, is past the end of a.wav, which is 13.58 s long"),
    ],
)
def test_time_range_error_names_the_invalid_time(start_s, end_s, message):
    with pytest.raises(UserError, match=message):
        clamp_to_file_duration(slice_recording(Recording(Path("a.wav")), start_s, end_s), 13.58)


def test_clamp_to_file_duration_rejects_an_empty_time_range():
    with pytest.raises(UserError, match="starts at 2 s is empty"):
        clamp_to_file_duration(Recording(Path("a.wav"), offset_s=2, duration_s=0), 13.58)
