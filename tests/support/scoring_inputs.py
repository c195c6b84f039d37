"""Build in-memory recordings for the tests of the metrics."""

from pathlib import Path

from hypothesis import strategies as st

from asr_ft import Recording, Segment

WORD_SEQUENCES = st.lists(st.sampled_from("abcd"), max_size=12).map(" ".join)


def make_clip(text, *context, path="a.wav", **fields):
    """Return a recording with one untimed segment, or with none if `text` is empty."""
    return Recording(Path(path), (Segment(text),) if text else (), context, **fields)


def make_meeting(*turns, **fields):
    """Return a recording of `turns`, each a tuple of speaker, start, end and text."""
    segments = tuple(Segment(text, start_s, end_s, speaker) for speaker, start_s, end_s, text in turns)
    return Recording(Path("a.wav"), segments, **fields)
