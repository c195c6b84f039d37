"""Kaldi data directories."""

from asr_ft.data.audio_metadata import resolve_durations
from tests.support.label_files import AUDIO_DURATION_S, list_texts, read_directory


def test_kaldi_segments_become_time_ranges(tmp_path):
    files = {"a.wav": None, "text": "u one\nv two\n", "wav.scp": "r a.wav\n", "segments": "u r 0.25 0.75\nv r 0.5 -1\n"}
    recordings = resolve_durations(read_directory(tmp_path, files).recordings)
    ranges_s = {recording.id: recording.get_file_range_s() for recording in recordings}
    assert ranges_s == {"u": (0.25, 0.75), "v": (0.5, AUDIO_DURATION_S)}


def test_kaldi_utt2spk_sets_the_speakers(tmp_path):
    files = {"text": "u one\nv two\n", "wav.scp": "u a.wav\nv b.wav\n", "utt2spk": "u mia\n"}
    recordings = read_directory(tmp_path, files).recordings
    assert [recording.get_global_speaker_ids() for recording in recordings] == [{"mia"}, set()]


def test_kaldi_command_is_rejected_without_being_run(tmp_path):
    files = {
        "text": "u one\nw two\n",
        "wav.scp": f"r a.wav\ns touch {tmp_path}/marker |\n",
        "segments": "u r 0 1\nw s 0 1\n",
    }
    result = read_directory(tmp_path, files)
    assert list_texts(result) == ["one"]
    assert "wav.scp, line 2: s is a command" in str(*result.issues)
    assert not (tmp_path / "marker").exists()
