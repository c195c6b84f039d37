"""File names for transcripts."""

from pathlib import Path

from asr_ft.data.writers import derive_unique_names


def test_derive_unique_names_keeps_suffix_only_for_equal_stems():
    assert derive_unique_names([Path("in/a.wav"), Path("in/a.mp3"), Path("in/x/a.wav")]) == ["a.wav", "a.mp3", "x/a"]
